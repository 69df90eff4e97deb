//! What the calls of `draft` and `sample` share.

use super::Settings;
use super::guarded::Scratch;
use crate::device::{Copies, Device};
use crate::input::matrix::Matrix;
use anyhow::Result;
use ggml_topk::ffi::ggml_topk_exec;
use std::ffi::c_void;

/// A matrix on a device, in one copy or several, and how calls run there.
pub struct Logits<'d> {
    pub device: &'d dyn Device,
    pub matrix: Matrix,
    pub copies: Copies<'d>,
    settings: Settings,
}

impl<'d> Logits<'d> {
    pub fn new(device: &'d dyn Device, matrix: Matrix, copies: usize, settings: Settings) -> Result<Self> {
        Ok(Self { device, copies: Copies::new(device, &matrix.bytes, copies)?, matrix, settings })
    }

    /// A copy's first row, and the stride.
    pub(super) fn input(&self, copy: usize) -> (*const c_void, i64) {
        let desc = self.matrix.desc(1, self.copies.start(copy));
        (desc.input, desc.input_strides[0])
    }

    pub(super) fn sizes(&self) -> [usize; 2] {
        [self.matrix.layout.rows(), self.matrix.layout.cols]
    }

    pub(super) fn scratch(
        &self,
        query: impl FnOnce(&ggml_topk_exec, &mut usize) -> Result<()>,
    ) -> Result<Scratch<'d>> {
        Scratch::new(self.device, self.settings, query)
    }
}

/// What `bench` needs of either call.
pub trait Launch {
    /// Queues the call on one copy of the logits.
    fn launch(&self, copy: usize) -> Result<()>;
    /// Waits for the results that a caller cannot do without, and copies them to the host.
    fn fetch(&self) -> Result<()>;
    fn scratch_size(&self) -> usize;
    fn poison(&self) -> Result<()>;
}
