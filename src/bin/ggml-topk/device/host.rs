//! The CPU and the emulators: host memory, and calls that finish before they return.

use super::queue::{ALIGNMENT, Direction, Place, Queue};
use anyhow::{Result, ensure};
use ggml_topk::Backend;
use std::alloc::{Layout, alloc_zeroed, dealloc};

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
