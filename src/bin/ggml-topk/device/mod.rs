//! A backend's memory, and one queue of work on it. In this module a stream is always such a GPU queue.

pub mod arena;
mod buffer;
pub mod card;
#[cfg(topk_cuda)]
mod cuda;
mod host;
#[cfg(any(topk_hip, topk_musa))]
mod runtime;
#[cfg(any(topk_hip, topk_musa))]
#[cfg_attr(topk_hip, path = "hip.rs")]
#[cfg_attr(topk_musa, path = "musa.rs")]
mod vendor;

pub use buffer::{Buffer, Copies};

use anyhow::{Result, bail};
use ggml_topk::{Algo, Backend};
use std::ffi::c_void;
use std::time::{Duration, Instant};

/// Queues calls on a device's stream.
pub type Work<'a> = Box<dyn Fn() -> Result<()> + 'a>;
/// Runs recorded work to its end, and says how long the device took.
pub type Replay<'a> = Box<dyn Fn() -> Result<Duration> + 'a>;

/// Everything is ordered on the device's own stream. It belongs to the thread that opened it.
pub trait Device {
    fn backend(&self) -> Backend;
    fn describe(&self) -> Result<String>;
    fn stream(&self) -> *mut c_void;
    /// The free memory of a GPU. Host backends have none.
    fn free_bytes(&self) -> Result<Option<usize>>;
    /// Captures `work` as a graph. Without graphs, each replay does the work again.
    fn record<'a>(&'a self, work: Work<'a>) -> Result<Replay<'a>>;
    /// At least one byte, aligned to `ALIGNMENT`.
    fn allocate(&self, bytes: usize) -> Result<*mut u8>;

    // Each of these needs its device addresses inside live allocations, and its two sides apart.
    unsafe fn free(&self, start: *mut u8, bytes: usize);
    unsafe fn fill(&self, to: *mut u8, byte: u8, bytes: usize) -> Result<()>;
    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()>;
    unsafe fn upload(&self, to: *mut u8, from: &[u8]) -> Result<()>;
    unsafe fn download(&self, to: &mut [u8], from: *const u8) -> Result<()>;
}

pub const ALIGNMENT: usize = 256;

/// Opens a new stream on `backend`.
pub fn open(backend: Backend) -> Result<Box<dyn Device>> {
    match backend {
        _ if !ggml_topk::is_built(backend, Algo::Auto) => {
            let feature = backend.name().trim_end_matches(char::is_numeric);
            bail!("the {backend} backend was not built: it needs the cargo feature `{feature}`")
        }
        _ if on_host(backend) => Ok(Box::new(host::Host(backend))),
        #[cfg(topk_cuda)]
        Backend::Cuda => Ok(Box::new(cuda::Cuda::open()?)),
        #[cfg(any(topk_hip, topk_musa))]
        Backend::Hip | Backend::Musa => Ok(Box::new(runtime::Gpu::open()?)),
        _ => bail!("this command cannot drive a {backend} device"),
    }
}

/// The first GPU that opens, or else the CPU.
pub fn best() -> Result<Box<dyn Device>> {
    let gpu = [Backend::Cuda, Backend::Hip, Backend::Musa].into_iter().find_map(|gpu| open(gpu).ok());
    gpu.map_or_else(|| open(Backend::Cpu), Ok)
}

/// A replay that does the work again, timed by the host's clock.
fn without_graph(work: Work<'_>) -> Replay<'_> {
    Box::new(move || {
        let start = Instant::now();
        work().map(|()| start.elapsed())
    })
}

pub fn on_host(backend: Backend) -> bool {
    matches!(backend, Backend::Cpu | Backend::Emu32 | Backend::Emu64)
}
