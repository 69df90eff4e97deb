//! What each backend must do for a `Device`, and how the host does it.

use anyhow::{Result, ensure};
use ggml_topk::Backend;
use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ffi::c_void;
use std::time::{Duration, Instant};

pub const ALIGNMENT: usize = 256;

/// Queues calls on a device's stream.
pub type Work<'a> = Box<dyn Fn() -> Result<()> + 'a>;
/// Runs recorded work to its end, and says how long the device took.
pub type Replay<'a> = Box<dyn Fn() -> Result<Duration> + 'a>;

/// Where a copy goes: to the device, to the host, or within the device.
pub enum Direction {
    Up,
    Down,
    Within,
}

/// Where memory lies.
#[derive(Clone, Copy, Debug)]
pub enum Place {
    Device,
    /// In host memory that kernels can reach. A backend that has none gives its own.
    Host,
}

/// Everything is ordered on its own stream. The defaults are for host memory, where work is done once it is queued.
pub trait Queue {
    fn describe(&self) -> Result<String>;
    /// At least one byte, aligned to `ALIGNMENT`.
    fn allocate(&self, bytes: usize, place: Place) -> Result<*mut u8>;

    // Each of these needs its addresses inside live allocations until the next wait, and its two sides apart.
    unsafe fn free(&self, start: *mut u8, bytes: usize, place: Place);
    unsafe fn fill(&self, to: *mut u8, byte: u8, bytes: usize) -> Result<()>;
    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize, way: Direction) -> Result<()>;

    fn wait(&self) -> Result<()> {
        Ok(())
    }

    fn stream(&self) -> *mut c_void {
        std::ptr::null_mut()
    }

    /// The free memory of a GPU.
    fn free_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    /// Captures `work` as a graph.
    fn record<'a>(&'a self, work: Work<'a>) -> Result<Replay<'a>> {
        Ok(by_the_clock(work))
    }
}

/// A replay that does the work again, timed by the host's clock.
pub fn by_the_clock<'a>(work: impl Fn() -> Result<()> + 'a) -> Replay<'a> {
    Box::new(move || {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    })
}

/// The CPU and the emulators: host memory, and calls that finish before they return.
pub struct Host(pub Backend);

pub fn all_threads() -> u32 {
    std::thread::available_parallelism().map_or(1, |count| count.get() as u32)
}

impl Queue for Host {
    fn describe(&self) -> Result<String> {
        Ok(match self.0 {
            Backend::Cpu => {
                let level = format!("{:?}", fearless_simd::Level::new());
                let vectors = level.split('(').next().unwrap_or_default().to_lowercase();
                format!("{} with {vectors}, {} threads", std::env::consts::ARCH, all_threads())
            }
            _ => "the GPU kernels, emulated on the CPU".into(),
        })
    }

    fn allocate(&self, bytes: usize, _: Place) -> Result<*mut u8> {
        // SAFETY: the size is not zero.
        let start = unsafe { alloc_zeroed(Layout::from_size_align(bytes.max(1), ALIGNMENT)?) };
        ensure!(!start.is_null(), "out of memory");
        Ok(start)
    }

    unsafe fn free(&self, start: *mut u8, bytes: usize, _: Place) {
        // SAFETY: `allocate` accepted the same layout.
        unsafe { dealloc(start, Layout::from_size_align_unchecked(bytes.max(1), ALIGNMENT)) }
    }

    unsafe fn fill(&self, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.write_bytes(byte, bytes) };
        Ok(())
    }

    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize, _: Direction) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
        Ok(())
    }
}
