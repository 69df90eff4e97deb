//! Each op through the C API, with the test of its results.

pub mod draft;
mod guarded;
pub mod indexer;
pub mod logits;
pub mod sample;
pub mod topk;
pub mod verify;

use crate::device::Device;
use anyhow::{Result, bail};
use ggml_topk::ffi::{self, ggml_topk_exec};
use ggml_topk::{Algo, Flags, Order};
use std::ffi::CStr;

#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub order: Order,
    pub algo: Algo,
    pub flags: Flags,
    pub threads: u32,
    pub values: bool,
    /// The words between two rows of an output.
    pub gap: usize,
    /// How many separate outputs there are to launch into.
    pub outputs: usize,
}

impl Default for Settings {
    fn default() -> Self {
        let (order, algo, flags) = (Order::Any, Algo::Auto, Flags::NONE);
        Self { order, algo, flags, threads: 1, values: false, gap: 0, outputs: 1 }
    }
}

impl Settings {
    /// With no scratch yet.
    fn exec(&self, device: &dyn Device) -> ggml_topk_exec {
        let (backend, flags, stream) = (device.backend() as u32, self.flags.bits(), device.stream());
        ggml_topk_exec { backend, flags, threads: self.threads, stream, ..Default::default() }
    }
}

fn succeed(status: ffi::ggml_topk_status) -> Result<()> {
    if status != ffi::GGML_TOPK_OK {
        // SAFETY: the message lives until this thread's next failure.
        bail!("{}", unsafe { CStr::from_ptr(ffi::ggml_topk_last_error()) }.to_string_lossy());
    }
    Ok(())
}
