//! The emulated GPU behind the backends `emu32` and `emu64`, and what tests can ask of it.

use super::{Argument, Target};
use crate::error::{Error, Result, Status, ensure};
use crate::exec::Exec;
use crate::plan::abi::{Device, Launch};
use libc::{c_char, c_void};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString};

/// The arms that depend on the data, in the order of `Arm` in `kernels/launch.h`.
pub const ARMS: [&str; 12] = [
    "whole_row",
    "resident",
    "stream",
    "merge",
    "refill",
    "retry",
    "trim",
    "repair",
    "below_window",
    "tied_keys",
    "direct_count",
    "shortcut",
];

/// An emulated device. The default is small, so that a few short rows reach every kernel.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Machine {
    /// Picks the order of blocks, warps and lanes, and the garbage in shared memory and scratch.
    pub seed: u64,
    /// What the planner tries to fill.
    pub multiprocessors: u32,
    /// The largest block: a power of two from 64 to 1024.
    pub max_threads: u32,
    /// The largest grid.
    pub max_blocks: u32,
    /// A block's shared memory: at least 16 KB.
    pub shared_bytes: u32,
    /// A barrier to leave out: the end of its file's path, and its line.
    pub skipped_barrier: Option<(CString, u32)>,
}

impl Default for Machine {
    fn default() -> Self {
        let (max_blocks, shared_bytes) = (65535, 64 << 10);
        Self {
            seed: 0,
            multiprocessors: 8,
            max_threads: 256,
            max_blocks,
            shared_bytes,
            skipped_barrier: None,
        }
    }
}

#[derive(Default)]
struct State {
    machine: Machine,
    reached: BTreeSet<String>,
}

thread_local!(static STATE: RefCell<State> = RefCell::default());

impl Machine {
    /// Runs `calls` with this as the thread's emulated device. Returns the kernels and the arms that ran,
    /// and how rows were dealt, as `deal PARTS PIECE_VECTORS`.
    pub fn run(&self, calls: impl FnOnce()) -> BTreeSet<String> {
        let outer = STATE.replace(State { machine: self.clone(), ..State::default() });
        calls();
        STATE.replace(outer).reached
    }
}

#[repr(C)]
struct Settings {
    seed: u64,
    skipped_file: *const c_char,
    skipped_line: u32,
    arms: [u64; ARMS.len()],
}

unsafe extern "C" {
    fn ggml_topk_emu32_launch(
        launch: &Launch,
        argument: *const c_void,
        settings: &mut Settings,
    ) -> *const c_char;
    fn ggml_topk_emu64_launch(
        launch: &Launch,
        argument: *const c_void,
        settings: &mut Settings,
    ) -> *const c_char;
}

pub(super) struct Width {
    warp: u32,
    launch: unsafe extern "C" fn(&Launch, *const c_void, &mut Settings) -> *const c_char,
}

pub(super) static WIDTH_32: Width = Width { warp: 32, launch: ggml_topk_emu32_launch };
pub(super) static WIDTH_64: Width = Width { warp: 64, launch: ggml_topk_emu64_launch };

impl Target for Width {
    fn device(&self) -> Result<Device> {
        let Machine { multiprocessors, max_threads, max_blocks, shared_bytes, .. } =
            STATE.with_borrow(|state| state.machine.clone());
        let blocks = max_threads.is_power_of_two() && (64..=1024).contains(&max_threads);
        let valid =
            blocks && shared_bytes >= 16 << 10 && multiprocessors >= 1 && max_blocks >= 4 * multiprocessors;
        ensure!(valid, Unsupported, "no GPU is like the emulated machine");
        Ok(Device {
            warp: self.warp,
            multiprocessors,
            max_threads,
            max_blocks,
            shared_per_block: shared_bytes,
            dependent_launch: 0,
            tensor_cores: (self.warp == 32).into(),
        })
    }

    unsafe fn soil(&self, scratch: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { scratch.write_bytes(!STATE.with_borrow(|state| state.machine.seed) as u8, bytes) }
    }

    unsafe fn launch(&self, launch: &Launch, argument: Argument, _: &Exec) -> Result<()> {
        STATE.with_borrow_mut(|State { machine, reached }| {
            let fits = launch.threads <= machine.max_threads
                && launch.blocks <= machine.max_blocks
                && launch.shared_bytes <= machine.shared_bytes;
            ensure!(fits, Device, "the {:?} kernel's launch exceeds the emulated device", launch.kernel);
            if let Argument::Call(call) = argument {
                reached.insert(format!("deal {} {}", call.layout.parts, 1 << call.layout.piece_shift));
            }

            let (skipped_file, skipped_line) = machine
                .skipped_barrier
                .as_ref()
                .map_or((c"".as_ptr(), 0), |(file, line)| (file.as_ptr(), *line));
            let mut settings =
                Settings { seed: machine.seed, skipped_file, skipped_line, arms: [0; ARMS.len()] };
            // SAFETY: the caller's promise.
            let failure = unsafe { (self.launch)(launch, argument.address(), &mut settings) };
            machine.seed = settings.seed;
            reached.insert(format!("{:?}", launch.kernel).to_lowercase());
            reached
                .extend(ARMS.iter().zip(settings.arms).filter(|arm| arm.1 > 0).map(|arm| arm.0.to_string()));
            if failure.is_null() {
                return Ok(());
            }
            // SAFETY: the message lives until this thread's next launch.
            Err(Error::new(Status::Device, unsafe { CStr::from_ptr(failure) }.to_string_lossy()))
        })
    }
}
