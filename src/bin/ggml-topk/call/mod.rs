//! A call of any op through the C API.

mod guarded;

pub use guarded::{Buffers, Guarded, Output};

use crate::device::Replay;
use anyhow::{Result, bail};
use ggml_topk::{Algo, Flags, Order, ffi};
use std::ffi::CStr;

/// An op's descriptor, with its inputs, outputs and scratch in place on a device.
pub trait Call {
    /// What the outputs are compared with.
    type Expected: ?Sized;

    fn buffers(&self) -> &Buffers<'_>;
    /// Queues the call. `turn` picks the copy of the input and the set of outputs, where there are several.
    fn launch(&self, turn: usize) -> Result<()>;
    /// Reads the outputs, and describes the first that is wrong.
    fn compare(&self, expected: &Self::Expected) -> Result<()>;

    /// Overwrites the outputs, so that an earlier launch's results cannot pass for the next one's.
    fn poison(&self) -> Result<()> {
        self.buffers().poison()
    }

    /// Launches once and waits. Fails if anything was written around the outputs.
    fn run(&self) -> Result<()> {
        self.launch(0)?;
        self.buffers().check_guards()
    }

    /// Waits for the device. Fails if the outputs are wrong, or if anything was written around them.
    fn verify(&self, expected: &Self::Expected) -> Result<()> {
        self.buffers().check_guards()?;
        self.compare(expected)
    }

    /// Captures a graph of back-to-back launches, which cycle through the first `turns` turns.
    fn capture(&self, launches: usize, turns: usize) -> Result<Replay<'_>> {
        let work = move || (0..turns).cycle().take(launches).try_for_each(|turn| self.launch(turn));
        self.buffers().device.record(Box::new(work))
    }
}

/// How to make a call. An op ignores the fields that it has no use for.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub order: Order,
    pub algo: Algo,
    pub flags: Flags,
    pub threads: u32,
    /// Whether to ask for the winners' values too.
    pub values: bool,
    /// The unused elements after each row of an output.
    pub gap: usize,
    /// How many separate sets of outputs there are to launch into.
    pub sets: usize,
}

impl Default for Settings {
    fn default() -> Self {
        let (order, algo, flags) = (Order::Any, Algo::Auto, Flags::NONE);
        Self { order, algo, flags, threads: 1, values: false, gap: 0, sets: 1 }
    }
}

/// Turns a failing status into an error with the library's message.
pub fn succeed(status: ffi::ggml_topk_status) -> Result<()> {
    if status != ffi::GGML_TOPK_OK {
        // SAFETY: the message lives until this thread's next failure.
        bail!("{}", unsafe { CStr::from_ptr(ffi::ggml_topk_last_error()) }.to_string_lossy());
    }
    Ok(())
}
