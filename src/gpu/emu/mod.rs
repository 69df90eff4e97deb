//! The emulated GPU behind the backends `emu32` and `emu64`, and what tests can ask of it.

mod abi;
mod sandbox;

use super::Target;
use super::abi::{Device, Launch, MAX_THREADS, MmaKind};
use crate::Backend;
use crate::error::{Error, Result, Status, ensure};
use crate::exec::Exec;
use crate::span::Span;
use abi::{Arm, Emulation, Region};
use libc::{c_char, c_void};
use std::cell::RefCell;
use std::collections::BTreeSet;
use std::ffi::{CStr, CString};

/// The names under which [`Machine::run`] reports the kernels' branches that depend on the data.
pub const ARMS: [&str; 16] = {
    let mut names = [""; 16];
    names[Arm::WholeRow as usize] = "whole_row";
    names[Arm::Resident as usize] = "resident";
    names[Arm::Scan as usize] = "stream";
    names[Arm::Merge as usize] = "merge";
    names[Arm::Refill as usize] = "refill";
    names[Arm::Retry as usize] = "retry";
    names[Arm::Trim as usize] = "trim";
    names[Arm::Repair as usize] = "repair";
    names[Arm::BelowWindow as usize] = "below_window";
    names[Arm::TiedKeys as usize] = "tied_keys";
    names[Arm::DirectCount as usize] = "direct_count";
    names[Arm::Shortcut as usize] = "shortcut";
    names[Arm::PackedTile as usize] = "packed_tile";
    names[Arm::Rescue as usize] = "rescue";
    names[Arm::WideRange as usize] = "wide_range";
    names[Arm::Eviction as usize] = "eviction";
    names
};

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
    /// Its matrix instructions. `None` gives those of Hopper to `emu32`, and of CDNA to `emu64`.
    pub mma: Option<MmaKind>,
    /// A barrier to leave out: the end of its file's path, and its line. The kernels may then write anywhere, so
    /// each call runs in a child process, and only its outputs come back.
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
            mma: None,
            skipped_barrier: None,
        }
    }
}

#[derive(Default)]
struct State {
    machine: Machine,
    reached: BTreeSet<String>,
    /// The buffers of the call that is running. The last is its scratch.
    regions: Vec<Region>,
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

/// Runs a call, and lets the emulator know its buffers.
///
/// # Safety
/// The outputs are initialised host memory that nothing else uses.
pub(crate) unsafe fn watch(
    outputs: &[Span],
    scratch: &Span,
    inputs: &[Span],
    call: &dyn Fn() -> Result<()>,
) -> Result<()> {
    let region = |span: &Span| Region { start: span.bytes.start, end: span.bytes.end, settled: false };
    let intact = STATE.with_borrow_mut(|state| {
        state.regions = inputs.iter().chain(outputs).chain([scratch]).map(region).collect();
        state.machine.skipped_barrier.is_none()
    });
    // SAFETY: the caller's promise.
    if intact { call() } else { unsafe { sandbox::run(outputs, call) } }
}

/// Adds a fact about a plan to what `Machine::run` returns.
pub(crate) fn note(exec: &Exec, fact: impl FnOnce() -> String) {
    if matches!(exec.backend, Backend::Emu32 | Backend::Emu64) {
        STATE.with_borrow_mut(|state| state.reached.insert(fact()));
    }
}

unsafe extern "C" {
    fn ggml_topk_emu32_launch(_: &Launch, argument: *const c_void, _: &mut Emulation) -> *const c_char;
    fn ggml_topk_emu64_launch(_: &Launch, argument: *const c_void, _: &mut Emulation) -> *const c_char;
}

pub(super) struct Width {
    warp: u32,
    launch: unsafe extern "C" fn(&Launch, *const c_void, &mut Emulation) -> *const c_char,
}

pub(super) static WIDTH_32: Width = Width { warp: 32, launch: ggml_topk_emu32_launch };
pub(super) static WIDTH_64: Width = Width { warp: 64, launch: ggml_topk_emu64_launch };

impl Width {
    fn mma(&self, machine: &Machine) -> MmaKind {
        machine.mma.unwrap_or(if self.warp == 32 { MmaKind::Hopper } else { MmaKind::Cdna })
    }
}

impl Target for Width {
    fn device(&self) -> Result<Device> {
        let machine = STATE.with_borrow(|state| state.machine.clone());
        let mma = self.mma(&machine);
        let Machine { multiprocessors, max_threads, max_blocks, shared_bytes, .. } = machine;
        let lanes = mma == MmaKind::None || (mma == MmaKind::Cdna) == (self.warp == 64);
        let blocks = max_threads.is_power_of_two() && (64..=MAX_THREADS).contains(&max_threads);
        let valid = lanes
            && blocks
            && shared_bytes >= 16 << 10
            && multiprocessors >= 1
            && max_blocks >= 4 * multiprocessors;
        ensure!(valid, Unsupported, "no GPU is like the emulated machine");
        Ok(Device {
            warp: self.warp,
            sms: multiprocessors,
            max_threads,
            max_blocks,
            shared_per_block: shared_bytes,
            dependent_launch: false,
            mma,
        })
    }

    unsafe fn discard(&self, scratch: *mut u8, bytes: usize) {
        // SAFETY: the caller's promise.
        unsafe { scratch.write_bytes(!STATE.with_borrow(|state| state.machine.seed) as u8, bytes) }
    }

    unsafe fn launch(&self, launch: &Launch, argument: *const c_void, _: &Exec) -> Result<()> {
        STATE.with_borrow_mut(|State { machine, reached, regions }| {
            let fits = launch.threads <= machine.max_threads
                && launch.blocks <= machine.max_blocks
                && launch.shared_bytes <= machine.shared_bytes;
            ensure!(fits, Device, "the {:?} kernel's launch exceeds the emulated device", launch.kernel);

            let (skipped_file, skipped_line) = machine
                .skipped_barrier
                .as_ref()
                .map_or((c"".as_ptr(), 0), |(file, line)| (file.as_ptr(), *line));
            let (seed, region_count) = (machine.seed, regions.len());
            let mut emulation = Emulation {
                seed,
                mma: self.mma(machine),
                regions: regions.as_ptr(),
                region_count,
                skipped_file,
                skipped_line,
                arms: 0,
            };
            // SAFETY: the caller's promise.
            let failure = unsafe { (self.launch)(launch, argument, &mut emulation) };
            machine.seed = seed.wrapping_add(1);
            regions.iter_mut().rev().skip(1).for_each(|buffer| buffer.settled = true);
            reached.insert(format!("{:?}", launch.kernel).to_lowercase());
            let taken = (0..).zip(ARMS).filter(|(bit, _)| emulation.arms >> bit & 1 == 1);
            reached.extend(taken.map(|(_, name)| name.to_string()));
            if failure.is_null() {
                return Ok(());
            }
            // SAFETY: the message lives until this thread's next launch.
            Err(Error::new(Status::Device, unsafe { CStr::from_ptr(failure) }.to_string_lossy()))
        })
    }
}
