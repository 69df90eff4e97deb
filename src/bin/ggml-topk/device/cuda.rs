//! The first NVIDIA device, through the primary context that the library's runtime calls share.
//!
//! Memory is raw: cudarc's slices record events as they are used, which a capture would swallow.

use super::queue::{Direction, Place, Queue, Replay, Work};
use anyhow::{Context, Result, ensure};
use cudarc::driver::{CudaContext, CudaStream, result, sys};
use std::ffi::c_void;
use std::slice;
use std::sync::Arc;
use std::time::Duration;

pub struct Cuda(Arc<CudaStream>);

impl Cuda {
    pub fn open() -> Result<Self> {
        // SAFETY: it only loads the driver. Every other call of cudarc's panics without one.
        ensure!(unsafe { sys::is_culib_present() }, "there is no usable GPU: the NVIDIA driver is missing");
        let context = CudaContext::new(0).context("there is no usable GPU")?;
        // SAFETY: there are no slices to track.
        unsafe { context.disable_event_tracking() };
        Ok(Self(context.new_stream()?))
    }
}

impl Queue for Cuda {
    fn describe(&self) -> Result<String> {
        let context = self.0.context();
        let (name, (major, minor)) = (context.name()?, context.compute_capability()?);
        let count = context.attribute(sys::CUdevice_attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?;
        Ok(format!("{name}, sm_{major}{minor}, {count} multiprocessors, {} MiB", context.total_mem()? >> 20))
    }

    fn stream(&self) -> *mut c_void {
        self.0.cu_stream().cast()
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        Ok(Some(self.0.context().mem_get_info()?.0))
    }

    fn record<'a>(&'a self, work: Work<'a>) -> Result<Replay<'a>> {
        // The strictest mode: an allocation or a synchronisation in the library fails the capture.
        self.0.begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_GLOBAL)?;
        let queued = work();
        let captured = self.0.end_capture(sys::CUgraphInstantiate_flags(0));
        queued?;
        let graph = captured.context("the capture failed")?.context("the capture gave no graph")?;
        graph.upload()?;
        let event = || self.0.context().new_event(Some(sys::CUevent_flags::CU_EVENT_DEFAULT));
        let (start, end) = (event()?, event()?);
        Ok(Box::new(move || {
            start.record(&self.0)?;
            graph.launch()?;
            end.record(&self.0)?;
            end.synchronize()?;
            Ok(Duration::from_secs_f64(f64::from(start.elapsed_ms(&end)?) / 1e3))
        }))
    }

    fn allocate(&self, bytes: usize, place: Place) -> Result<*mut u8> {
        // SAFETY: `open` made the context current on this thread.
        Ok(unsafe {
            match place {
                Place::Device => result::malloc_sync(bytes)? as *mut u8,
                // With unified addressing, kernels find it at the host's address.
                Place::Host => result::malloc_host(bytes, sys::CU_MEMHOSTALLOC_DEVICEMAP)?.cast(),
            }
        })
    }

    unsafe fn free(&self, start: *mut u8, _: usize, place: Place) {
        // SAFETY: the caller's promise.
        let _ = unsafe {
            match place {
                Place::Device => result::free_sync(start as _),
                Place::Host => result::free_host(start.cast()),
            }
        };
    }

    unsafe fn fill(&self, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        Ok(unsafe { result::memset_d8_async(to as _, byte, bytes, self.0.cu_stream()) }?)
    }

    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize, way: Direction) -> Result<()> {
        let stream = self.0.cu_stream();
        // SAFETY: the caller's promise.
        Ok(unsafe {
            match way {
                Direction::Up => {
                    result::memcpy_htod_async(to as _, slice::from_raw_parts(from, bytes), stream)
                }
                Direction::Down => {
                    result::memcpy_dtoh_async(slice::from_raw_parts_mut(to, bytes), from as _, stream)
                }
                Direction::Within => result::memcpy_dtod_async(to as _, from as _, bytes, stream),
            }
        }?)
    }

    fn wait(&self) -> Result<()> {
        Ok(self.0.synchronize()?)
    }
}
