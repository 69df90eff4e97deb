//! Top-k with log-probabilities, for speculative decoding.

use super::boundary::{Descriptor, Growable};
use super::{ggml_topk_exec, ggml_topk_status};
use crate::Format;
use crate::error::Result;
use crate::ops::draft::DraftShape;
use crate::ops::topk::{Buffers, Outputs};
use libc::{c_void, size_t};

/// Probabilities sum to 1 over the whole row.
pub const GGML_TOPK_NORMALIZE_ROW: u32 = 0;
/// Probabilities sum to 1 over the k winners, as in llama.cpp's drafting.
pub const GGML_TOPK_NORMALIZE_WINNERS: u32 = 1;

/// What to draft. `ggml_topk_draft_desc_init` fills it for packed rows; all strides are in bytes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ggml_topk_draft_desc {
    /// `sizeof(ggml_topk_draft_desc)`. Later versions add fields at the end, with zero as their default.
    pub size: u32,
    /// A `GGML_TOPK_TYPE_*`: what `input` holds.
    pub input_type: u32,
    /// A `GGML_TOPK_NORMALIZE_*`.
    pub normalize: u32,
    /// Divides the logits: a positive, normal number.
    pub temperature: f32,
    /// The winners of each row: from 1 to `cols`.
    pub k: i64,
    /// The vocabulary: at most 2^31 - 1.
    pub cols: i64,
    /// The rows of logits.
    pub rows: i64,
    /// The first logit.
    pub input: *const c_void,
    /// From one row of `input` to the next.
    pub input_stride: i64,
    /// Receives k token ids a row, best first.
    pub ids: *mut i32,
    /// From one row of `ids` to the next.
    pub ids_stride: i64,
    /// Receives their natural log-probabilities.
    pub logprobs: *mut f32,
    /// From one row of `logprobs` to the next.
    pub logprobs_stride: i64,
}

// SAFETY: it starts with its size, and every field may be zero.
unsafe impl Growable for ggml_topk_draft_desc {
    const NAME: &str = "ggml_topk_draft_desc";
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, logprobs_stride) + size_of::<i64>();
}

impl ggml_topk_draft_desc {
    /// Packed rows at temperature 1, with no buffers yet. Sizes out of range are refused by the call.
    pub fn packed(format: Format, rows: i64, cols: i64, k: i64) -> Self {
        Self {
            size: size_of::<Self>() as u32,
            input_type: format as u32,
            temperature: 1.0,
            k,
            cols,
            rows,
            input_stride: cols.saturating_mul(format.size() as i64),
            ids_stride: k.saturating_mul(4),
            logprobs_stride: k.saturating_mul(4),
            // SAFETY: every field may be zero.
            ..unsafe { std::mem::zeroed() }
        }
    }
}

impl Descriptor for ggml_topk_draft_desc {
    type Op = DraftShape;

    fn shape(&self) -> Result<DraftShape> {
        let sizes = [self.rows, self.cols, self.k].map(i128::from);
        DraftShape::new(self.input_type.try_into()?, sizes, self.temperature, self.normalize.try_into()?)
    }

    fn buffers(&self) -> Buffers {
        let Self {
            ids: indices,
            ids_stride: indices_stride,
            logprobs: values,
            logprobs_stride: values_stride,
            ..
        } = *self;
        let outputs = Outputs { indices, indices_stride, values, values_stride };
        Buffers { outputs, ..Buffers::reading(self.input.cast(), self.input_stride) }
    }
}

/// Fills `desc`, of `size` bytes, for packed rows, at temperature 1 and over the whole row. The buffers are
/// left null.
/// If it fails, it sets `desc->size` to 0, and every call refuses the descriptor.
///
/// # Safety
/// `desc` is null or writable for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_draft_desc_init(
    desc: *mut ggml_topk_draft_desc,
    size: size_t,
    input_type: u32,
    rows: i64,
    cols: i64,
    k: i64,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe {
        Descriptor::init(desc, size, || {
            Ok(ggml_topk_draft_desc::packed(input_type.try_into()?, rows, cols, k))
        })
    }
}

/// Stores in `bytes` the scratch that `ggml_topk_draft` needs for the same arguments on the same device. It
/// ignores the buffers and strides of `desc`, and the stream and scratch of `exec`.
///
/// # Safety
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_draft_scratch_size(
    desc: *const ggml_topk_draft_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::scratch_size(desc, exec, bytes) }
}

/// Gives the top k of each row, best first, with their log-probabilities.
///
/// NaN and -inf get -inf. If a row has +inf, those cells share all of its mass. It runs and fails as
/// `ggml_backend_topk` does.
///
/// # Safety
/// The buffers and the scratch have the stated extents, in the backend's memory, until the work is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_draft(
    desc: *const ggml_topk_draft_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::call(desc, exec) }
}
