//! The first AMD or Moore Threads device, through the runtime that the library's kernels use.

use super::queue::{Direction, Place, Queue, Replay, Work, by_the_clock};
use super::vendor;
use anyhow::{Context, Result, bail};
use std::ffi::{CStr, c_void};
use std::ptr::null_mut;

const NON_BLOCKING: u32 = 1;

fn check(status: vendor::Status) -> Result<()> {
    if status == vendor::SUCCESS {
        return Ok(());
    }
    // SAFETY: the runtime has a static string for every status.
    bail!("{}", unsafe { CStr::from_ptr(vendor::error_string(status)) }.to_string_lossy())
}

pub struct Gpu(vendor::Stream);

impl Gpu {
    pub fn open() -> Result<Self> {
        let mut stream = null_mut();
        // SAFETY: it only writes `stream`.
        check(unsafe { vendor::stream_create(&mut stream, NON_BLOCKING) })
            .context("there is no usable GPU")?;
        Ok(Self(stream))
    }

    /// The free bytes, and all of them.
    fn memory(&self) -> Result<(usize, usize)> {
        let (mut free, mut total) = (0, 0);
        // SAFETY: it only writes these two.
        check(unsafe { vendor::memory_info(&mut free, &mut total) })?;
        Ok((free, total))
    }
}

impl Drop for Gpu {
    fn drop(&mut self) {
        // SAFETY: `open` created it.
        let _ = unsafe { vendor::stream_destroy(self.0) };
    }
}

struct Graph(vendor::Executable);

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: `record` created it, and every replay has ended.
        let _ = unsafe { vendor::executable_destroy(self.0) };
    }
}

impl Queue for Gpu {
    fn describe(&self) -> Result<String> {
        let (status, name) = vendor::name();
        check(status)?;
        let name = CStr::from_bytes_until_nul(&name)?.to_string_lossy();
        Ok(format!("{name}, {} MiB", self.memory()?.1 >> 20))
    }

    fn stream(&self) -> *mut c_void {
        self.0.cast()
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        Ok(Some(self.memory()?.0))
    }

    fn record<'a>(&'a self, work: Work<'a>) -> Result<Replay<'a>> {
        let (mut captured, mut executable) = (null_mut(), null_mut());
        // SAFETY: the stream is ours, and the captured graph is not used after it is destroyed.
        unsafe {
            check(vendor::begin_capture(self.0, vendor::STRICTEST))?;
            let queued = work();
            check(vendor::end_capture(self.0, &mut captured)).context("the capture failed")?;
            let made = queued.and_then(|()| {
                check(vendor::graph_instantiate(&mut executable, captured, null_mut(), null_mut(), 0))
            });
            check(vendor::graph_destroy(captured)).and(made)?;
        }
        let graph = Graph(executable);
        let launch = by_the_clock(move || {
            let Graph(executable) = &graph;
            // SAFETY: the graph and the stream both live as long as this closure.
            check(unsafe { vendor::graph_launch(*executable, self.0) }).and_then(|()| self.wait())
        });
        // The time includes the graph's launch, but no earlier work.
        Ok(Box::new(move || self.wait().and_then(|()| launch())))
    }

    fn allocate(&self, bytes: usize, place: Place) -> Result<*mut u8> {
        let mut start = null_mut();
        let status = match place {
            #[cfg(topk_hip)]
            // SAFETY: it only writes `start`.
            Place::Host => unsafe { vendor::host_malloc(&mut start, bytes, vendor::MAPPED) },
            // SAFETY: as above.
            _ => unsafe { vendor::malloc(&mut start, bytes) },
        };
        check(status).map(|()| start.cast())
    }

    unsafe fn free(&self, start: *mut u8, _: usize, place: Place) {
        let free = match place {
            #[cfg(topk_hip)]
            Place::Host => vendor::host_free,
            _ => vendor::free,
        };
        // SAFETY: the caller's promise.
        let _ = unsafe { free(start.cast()) };
    }

    unsafe fn fill(&self, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe { vendor::fill(to.cast(), byte.into(), bytes, self.0) })
    }

    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize, way: Direction) -> Result<()> {
        // SAFETY: the caller's promise.
        check(unsafe {
            vendor::copy(to.cast(), from.cast(), bytes, vendor::DIRECTIONS[way as usize], self.0)
        })
    }

    fn wait(&self) -> Result<()> {
        // SAFETY: the stream lives as long as `self`.
        check(unsafe { vendor::synchronize(self.0) })
    }
}
