//! A call of top-k.

use super::guarded::{Outputs, Scratch, Winners};
use super::{Settings, succeed};
use crate::device::Device;
use anyhow::Result;
use ggml_topk::ffi::{self, ggml_topk_desc};

pub struct Call<'d> {
    desc: ggml_topk_desc,
    scratch: Scratch<'d>,
    outputs: Outputs<'d>,
}

impl<'d> Call<'d> {
    /// Adds outputs and scratch to the input that `desc` describes.
    ///
    /// # Safety
    /// The input and the lengths of `desc` are memory of `device` that outlives the call.
    pub unsafe fn new(device: &'d dyn Device, desc: ggml_topk_desc, settings: Settings) -> Result<Self> {
        let desc = ggml_topk_desc { order: settings.order as u32, algo: settings.algo as u32, ..desc };
        // SAFETY: three references.
        let query =
            |exec: &_, bytes: &mut _| succeed(unsafe { ffi::ggml_topk_scratch_size(&desc, exec, bytes) });
        let scratch = Scratch::new(device, settings, query)?;
        let outputs =
            Outputs::new(device, desc.rows.iter().product::<i64>() as usize, desc.k as usize, settings)?;
        Ok(Self { desc, scratch, outputs })
    }

    pub fn scratch_size(&self) -> usize {
        self.scratch.exec.scratch_size
    }

    pub fn poison(&self) -> Result<()> {
        self.outputs.poison()
    }

    /// Queues the call, into one of its outputs.
    pub fn launch(&self, output: usize) -> Result<()> {
        // SAFETY: the input is the one that `new` was promised.
        unsafe { self.launch_shifted(output, 0) }
    }

    /// The same on another copy of the input.
    ///
    /// # Safety
    /// That copy lies `shift` bytes after the first.
    pub unsafe fn launch_shifted(&self, output: usize, shift: usize) -> Result<()> {
        let (indices, values, stride) = self.outputs.place(output);
        let (input, indices_stride, values_stride) =
            (self.desc.input.wrapping_byte_add(shift), stride, stride);
        let desc = ggml_topk_desc { input, indices, indices_stride, values, values_stride, ..self.desc };
        // SAFETY: the input is the caller's promise, and the rest is ours.
        succeed(unsafe { ffi::ggml_backend_topk(&desc, &self.scratch.exec) })
    }

    pub fn finish(&self) -> Result<Winners> {
        self.scratch.check().and_then(|()| self.outputs.finish())
    }
}
