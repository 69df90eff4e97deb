//! What the sampler shares with its kernels.

use crate::ops::topk::abi::Call;
use crate::{Bias, Generator, Penalty, SampleParams};

/// Room for the kernels' `Notes`.
pub const NOTES_BYTES: u32 = 1024;

/// The caller's memory, as `ggml_topk_sample_desc` explains it.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SampleBuffers {
    pub input: *const u8,
    pub input_stride: i64,
    pub params: *const SampleParams,
    pub params_stride: i64,
    pub biases: *const Bias,
    pub biases_stride: i64,
    pub penalties: *const Penalty,
    pub penalties_stride: i64,
    pub uniforms: *const f32,
    pub generators: *mut Generator,
    pub tokens: *mut i32,
    pub counts: *mut i32,
    pub ids: *mut i32,
    pub logits: *mut f32,
    pub probs: *mut f32,
}

/// Where each array of the kernels' `SampleMemory` starts in shared memory.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct SampleOffsets {
    pub notes: u32,
    pub sorted: u32,
    pub masses: u32,
    pub counts: u32,
    pub filter: u32,
    pub claims: u32,
    pub list: u32,
    pub touched: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Sampling {
    pub buffers: SampleBuffers,
    /// The lengths of each row's lists.
    pub biases: u32,
    pub penalties: u32,
    pub listed: u32,
    /// The largest top-k that a shortlist serves; 0 if there is no shortlist.
    pub most_wanted: u32,
    /// The length of the shortlist for any other row.
    pub few_wanted: u32,
    /// The words of the filter that marks the tokens which a bias or a penalty names.
    pub filter_words: u32,
    pub offsets: SampleOffsets,
}

/// The argument of the sampler's kernels.
#[repr(C)]
pub struct SampleCall {
    /// The selection of the shortlist.
    pub select: Call,
    pub sampling: Sampling,
}
