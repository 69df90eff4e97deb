//! What the sampler shares with its kernels.

use crate::ops::topk::abi::Call;
use crate::{Bias, Format, Generator, Penalty, SampleParams};

/// Room for the kernels' `Notes` and `Stages`.
pub const NOTES_BYTES: u32 = 1488;
/// Room for the `Head` of a row's scratch.
pub const HEAD_BYTES: u32 = 128;
/// The largest block of `SampleDraw`. A larger one would leave its threads too few registers.
pub const DRAW_THREADS: u32 = 512;
/// The tokens of a shortlist that a thread of `SampleDraw` may have.
pub const LISTED_PER_THREAD: u32 = 2;
/// The cells of a group that each lane of its warp holds.
pub const GROUP_STRIPES: u32 = 4;
/// The groups that each warp of the survey reads.
pub const TILE_GROUPS: u32 = 4;
/// The sums of each bin of a row's histogram.
pub const HISTOGRAM_WEIGHTS: u32 = 3;
/// The entries of the table of quick masses.
pub const OCTAVE_STEPS: u32 = 256;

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
    pub powers: u32,
    pub groups: u32,
    pub tile: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Sampling {
    pub buffers: SampleBuffers,
    pub format: Format,
    /// The lengths of each row's lists.
    pub biases: u32,
    pub penalties: u32,
    pub listed: u32,
    /// The largest top-k that a shortlist serves; 0 if there is no shortlist.
    pub most_wanted: u32,
    /// The largest top-k whose candidates one block collects alone.
    pub alone_wanted: u32,
    /// The longest shortlist of a row whose top-k is off or too large.
    pub few_wanted: u32,
    /// The words of the filter that marks the tokens which a bias or a penalty names.
    pub filter_words: u32,
    /// The bins of a row's histogram.
    pub bins: u32,
    /// The candidates that a row's scratch holds. A histogram fits in their place.
    pub candidates: u32,
    /// The patches that it holds.
    pub patches: u32,
    /// The survey's words for pairs to claim their cells in: a power of two.
    pub claims: u32,
    pub offsets: SampleOffsets,
}

/// The argument of the sampler's kernels.
#[repr(C)]
pub struct SampleCall {
    /// The rows of the launch, and the selection of a shortlist.
    pub select: Call,
    pub sampling: Sampling,
}
