//! A backend's memory, and one queue of work on it. In this module a stream is always such a GPU queue.

mod buffer;
mod card;
#[cfg(topk_cuda)]
mod cuda;
mod queue;
#[cfg(any(topk_hip, topk_musa))]
mod runtime;
#[cfg(any(topk_hip, topk_musa))]
#[cfg_attr(topk_hip, path = "hip.rs")]
#[cfg_attr(topk_musa, path = "musa.rs")]
mod vendor;

pub use buffer::Buffer;
pub use card::{Card, Limits, emulating};
pub use queue::{ALIGNMENT, Place, Replay, all_threads};

use anyhow::{Context, Result, anyhow, bail, ensure};
use ggml_topk::{Algo, Backend};
use queue::{Queue, Work};
use std::cell::Cell;

/// It belongs to the thread that opened it.
pub struct Device {
    pub backend: Backend,
    pub queue: Box<dyn Queue>,
    arena: Option<Arena>,
}

/// One allocation that buffers are cut from. It starts again from the front whenever no buffer is left.
struct Arena {
    start: *mut u8,
    len: usize,
    used: Cell<usize>,
    buffers: Cell<usize>,
}

impl Device {
    /// Opens a new stream on `backend`.
    pub fn open(backend: Backend) -> Result<Self> {
        let queue: Box<dyn Queue> = match backend {
            _ if !ggml_topk::is_built(backend, Algo::Auto) => {
                let feature = backend.name().trim_end_matches(char::is_numeric);
                bail!("the {backend} backend was not built: it needs the cargo feature `{feature}`")
            }
            _ if on_host(backend) => Box::new(queue::Host(backend)),
            #[cfg(topk_cuda)]
            Backend::Cuda => Box::new(cuda::Cuda::open()?),
            #[cfg(any(topk_hip, topk_musa))]
            Backend::Hip | Backend::Musa => Box::new(runtime::Gpu::open()?),
            _ => bail!("this command cannot drive a {backend} device"),
        };
        Ok(Self { backend, queue, arena: None })
    }

    /// The first GPU that opens, or else the CPU.
    pub fn best() -> Result<Self> {
        let gpu =
            [Backend::Cuda, Backend::Hip, Backend::Musa].into_iter().find_map(|gpu| Self::open(gpu).ok());
        gpu.map_or_else(|| Self::open(Backend::Cpu), Ok)
    }

    /// For one thread among others, which a GPU's own `free` would wait for. Its buffers then come from `len` bytes.
    pub fn with_arena(mut self, len: usize) -> Result<Self> {
        let start = self.allocate(len, Place::Device)?;
        self.arena = Some(Arena { start, len, used: 0.into(), buffers: 0.into() });
        Ok(self)
    }

    /// The line that opens a command's output.
    pub fn title(&self) -> Result<String> {
        Ok(format!("{}: {}", self.backend, self.queue.describe()?))
    }

    /// Captures `work` as a graph, unless there are other threads, whose work would fail the capture.
    pub fn record<'a>(&'a self, work: Work<'a>) -> Result<Replay<'a>> {
        if self.arena.is_some() { Ok(queue::by_the_clock(work)) } else { self.queue.record(work) }
    }

    /// An arena serves both places, since freeing mapped memory would wait for other threads too.
    fn allocate(&self, bytes: usize, place: Place) -> Result<*mut u8> {
        let Some(Arena { start, len, used, buffers }) = &self.arena else {
            let failure = || format!("cannot allocate {bytes} bytes on the {}", crate::output::word(place));
            return self.queue.allocate(bytes, place).with_context(failure);
        };
        let offset = if buffers.get() == 0 { 0 } else { used.get() };
        ensure!(offset + bytes <= *len, "{bytes} more bytes do not fit the arena");
        used.set((offset + bytes).next_multiple_of(ALIGNMENT));
        buffers.update(|count| count + 1);
        Ok(start.wrapping_add(offset))
    }

    /// # Safety
    /// `allocate` gave exactly this, and no later work uses it.
    unsafe fn free(&self, start: *mut u8, bytes: usize, place: Place) {
        if let Some(arena) = &self.arena {
            return arena.buffers.update(|count| count - 1);
        }
        // An error here is a failed kernel's, which the next download reports.
        let _ = self.queue.wait();
        // SAFETY: the caller's promise, and the stream is done with the memory.
        unsafe { self.queue.free(start, bytes, place) }
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        if let Some(Arena { start, len, .. }) = self.arena.take() {
            // SAFETY: `with_arena` allocated it, and every buffer borrowed the device.
            unsafe { self.free(start, len, Place::Device) }
        }
    }
}

/// Runs `job` on `count` threads at once. Each gets its number and a stream of its own.
pub fn at_once(
    backend: Backend,
    count: usize,
    job: impl Fn(usize, Result<Device>) -> Result<()> + Sync,
) -> Result<()> {
    let run = &|n| job(n, Device::open(backend));
    std::thread::scope(|scope| {
        let threads: Vec<_> = (0..count).map(|n| scope.spawn(move || run(n))).collect();
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a panic"))))
    })
}

pub fn on_host(backend: Backend) -> bool {
    matches!(backend, Backend::Cpu | Backend::Emu32 | Backend::Emu64)
}
