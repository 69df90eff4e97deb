//! The CPU and the emulators: host memory, and calls that finish before they return.

use super::{ALIGNMENT, Device, Replay, Work};
use anyhow::{Result, ensure};
use ggml_topk::Backend;
use std::alloc::{Layout, alloc_zeroed, dealloc};
use std::ffi::c_void;

pub struct Host(pub Backend);

impl Device for Host {
    fn backend(&self) -> Backend {
        self.0
    }

    fn describe(&self) -> Result<String> {
        Ok(match self.0 {
            Backend::Cpu => {
                let level = format!("{:?}", fearless_simd::Level::new());
                let vectors = level.split('(').next().unwrap_or_default().to_lowercase();
                format!("{} with {vectors}, {} threads", std::env::consts::ARCH, crate::all_threads())
            }
            _ => "the GPU kernels, emulated on the CPU".into(),
        })
    }

    fn stream(&self) -> *mut c_void {
        std::ptr::null_mut()
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        Ok(None)
    }

    fn record<'a>(&'a self, work: Work<'a>) -> Result<Replay<'a>> {
        Ok(super::without_graph(work))
    }

    fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        // SAFETY: the size is not zero.
        let start = unsafe { alloc_zeroed(Layout::from_size_align(bytes.max(1), ALIGNMENT)?) };
        ensure!(!start.is_null(), "cannot allocate {bytes} bytes");
        Ok(start)
    }

    unsafe fn free(&self, start: *mut u8, bytes: usize) {
        // SAFETY: `allocate` accepted the same layout.
        unsafe { dealloc(start, Layout::from_size_align_unchecked(bytes.max(1), ALIGNMENT)) }
    }

    unsafe fn fill(&self, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.write_bytes(byte, bytes) };
        Ok(())
    }

    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { to.copy_from_nonoverlapping(from, bytes) };
        Ok(())
    }

    unsafe fn upload(&self, to: *mut u8, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to, from.as_ptr(), from.len()) }
    }

    unsafe fn download(&self, to: &mut [u8], from: *const u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.copy(to.as_mut_ptr(), from, to.len()) }
    }
}
