//! The soak's view of a device. Its buffers are cut from one allocation, because a GPU's own `free` would wait
//! for every other GPU stream.

use super::{ALIGNMENT, Buffer, Device, Replay, Work};
use anyhow::{Result, ensure};
use ggml_topk::Backend;
use std::cell::Cell;
use std::ffi::c_void;

/// Allocation starts again from the front whenever no buffer is left.
pub struct Arena<'d> {
    device: &'d dyn Device,
    memory: Buffer<'d>,
    used: Cell<usize>,
    buffers: Cell<usize>,
}

impl<'d> Arena<'d> {
    pub fn new(device: &'d dyn Device, bytes: usize) -> Result<Self> {
        Ok(Self { device, memory: Buffer::new(device, bytes)?, used: 0.into(), buffers: 0.into() })
    }
}

impl Device for Arena<'_> {
    fn allocate(&self, bytes: usize) -> Result<*mut u8> {
        let start = self.used.get();
        ensure!(start + bytes <= self.memory.len(), "{bytes} more bytes do not fit the arena");
        self.used.set((start + bytes).next_multiple_of(ALIGNMENT));
        self.buffers.update(|count| count + 1);
        Ok(self.memory.at(start, bytes))
    }

    unsafe fn free(&self, _: *mut u8, _: usize) {
        self.buffers.update(|count| count - 1);
        if self.buffers.get() == 0 {
            self.used.set(0);
        }
    }

    fn backend(&self) -> Backend {
        self.device.backend()
    }

    fn describe(&self) -> Result<String> {
        self.device.describe()
    }

    fn stream(&self) -> *mut c_void {
        self.device.stream()
    }

    fn free_bytes(&self) -> Result<Option<usize>> {
        self.device.free_bytes()
    }

    fn record<'a>(&'a self, work: Work<'a>) -> Result<Replay<'a>> {
        // A capture would fail on what the other threads do meanwhile, so each replay queues the work anew.
        Ok(super::without_graph(work))
    }

    unsafe fn fill(&self, to: *mut u8, byte: u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.fill(to, byte, bytes) }
    }

    unsafe fn copy(&self, to: *mut u8, from: *const u8, bytes: usize) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.copy(to, from, bytes) }
    }

    unsafe fn upload(&self, to: *mut u8, from: &[u8]) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.upload(to, from) }
    }

    unsafe fn download(&self, to: &mut [u8], from: *const u8) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.device.download(to, from) }
    }
}
