//! A GPU or the emulator, as the planners and their launches see it.

pub(crate) mod abi;
#[cfg(feature = "emu")]
pub mod emu;
#[cfg(topk_gpu)]
mod runtime;

use crate::error::{Error, Result};
use crate::exec::Exec;
use crate::tuning::Tuning;
use crate::{Algo, Backend, Flags, Format, built};
use abi::{Device, Kernel, Launch, MmaKind};
use libc::c_void;

/// What runs kernels.
pub(crate) trait Target {
    fn device(&self) -> Result<Device>;

    /// # Safety
    /// As for the function `launch`.
    unsafe fn launch(&self, launch: &Launch, argument: *const c_void, exec: &Exec) -> Result<()>;

    /// Says that the next launch must expect garbage in its scratch. The emulator puts some there.
    ///
    /// # Safety
    /// The scratch has that many bytes.
    unsafe fn discard(&self, _scratch: *mut u8, _bytes: usize) {}

    /// Copies `up` to the device, or down from it, after the stream's work, and waits.
    ///
    /// # Safety
    /// Each side has that many bytes.
    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize, _up: bool, _: &Exec) -> Result<()> {
        // SAFETY: the caller's promise, and an emulator's memory is the host's.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
        Ok(())
    }
}

/// `backend` was built.
pub(crate) fn target(backend: Backend) -> &'static dyn Target {
    match backend {
        #[cfg(topk_gpu)]
        Backend::Cuda | Backend::Hip | Backend::Musa => &runtime::Runtime,
        #[cfg(feature = "emu")]
        Backend::Emu32 => &emu::WIDTH_32,
        #[cfg(feature = "emu")]
        Backend::Emu64 => &emu::WIDTH_64,
        _ => unreachable!("the {backend} backend has no kernels"),
    }
}

/// All that a GPU plan depends on, beside its shape.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Gpu {
    pub backend: Backend,
    pub device: Device,
    pub flags: Flags,
    pub tuning: &'static Tuning,
}

impl Gpu {
    pub fn open(exec: &Exec) -> Result<Self> {
        let Exec { backend, flags, .. } = *exec;
        built::resolve(backend, Algo::Auto)?;
        let mut device = target(backend).device()?;
        if flags.contains(Flags::SMALL_SHARED_MEMORY) {
            let kilobytes = match device.mma {
                MmaKind::None if device.warp == 32 => 48,
                MmaKind::Turing => 64,
                _ => 99,
            };
            device.shared_per_block = device.shared_per_block.min(kilobytes << 10);
        }
        Ok(Self { backend, device, flags, tuning: Tuning::current() })
    }

    pub fn has_wgmma(&self) -> bool {
        self.device.mma == MmaKind::Hopper && !self.flags.contains(Flags::NO_WARPGROUPS)
    }

    /// Every op but top-k is compiled only with the radix kernels.
    pub fn ensure_radix(&self, op: &str) -> Result<()> {
        let built = built::resolve(self.backend, Algo::Radix);
        built.map(drop).map_err(|error| Error::new(error.status(), format!("{op} cannot run: {error}")))
    }

    /// The block size that is nearest to `wanted` threads.
    pub fn whole_warps(&self, wanted: u32) -> u32 {
        wanted.clamp(1, self.device.max_threads).next_multiple_of(self.device.warp)
    }

    /// For a kernel that is not compiled for each type of cell.
    pub fn launch_of(&self, kernel: Kernel, blocks: u32, threads: u32, shared_bytes: u32) -> Launch {
        let dependent = self.device.dependent_launch && !self.flags.contains(Flags::NO_DEPENDENT_LAUNCH);
        Launch { kernel, format: Format::F32, blocks, threads, shared_bytes, dependent }
    }

    /// Launches for that many blocks in all, each with the number of its first block.
    pub fn grids(&self, launch: Launch, blocks: u64) -> impl Iterator<Item = (Launch, u64)> {
        let most = u64::from(self.device.max_blocks);
        let grid = move |first: u64| (Launch { blocks: most.min(blocks - first) as u32, ..launch }, first);
        (0..blocks).step_by(most as usize).map(grid)
    }
}

/// Lays out a block's shared memory. The planner passes the offsets on, so no kernel adds them up again.
#[derive(Clone, Copy, Default)]
pub(crate) struct SharedMemory {
    pub bytes: u32,
}

impl SharedMemory {
    /// The offset of a new array of that many bytes.
    pub fn add(&mut self, bytes: u32) -> u32 {
        self.bytes += bytes;
        self.bytes - bytes
    }
}

/// # Safety
/// The launch was planned for the backend's device, its kernel takes this type of argument, and the argument
/// points to the backend's memory.
pub(crate) unsafe fn launch<A>(launch: &Launch, argument: &A, exec: &Exec) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { target(exec.backend).launch(launch, std::ptr::from_ref(argument).cast(), exec) }
}
