//! Draft: top-k with log-probabilities, for speculative decoding.

use super::descriptor::{self, Descriptor};
use super::strides::resolve_row;
use super::topk::outputs;
use super::{GGML_TOPK_PACKED, ggml_topk_exec, ggml_topk_status};
use crate::Format;
use crate::error::Result;
use crate::ops::draft::DraftShape;
use crate::ops::topk::Buffers;
use libc::{c_void, size_t};

/// Probabilities sum to 1 over the whole row.
pub const GGML_TOPK_NORMALIZE_ROW: u32 = 0;
/// Probabilities sum to 1 over the k winners, as in llama.cpp's drafting.
pub const GGML_TOPK_NORMALIZE_WINNERS: u32 = 1;

/// What to draft.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_draft_desc {
    /// `sizeof(ggml_topk_draft_desc)`.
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
            input_stride: GGML_TOPK_PACKED,
            ids_stride: GGML_TOPK_PACKED,
            logprobs_stride: GGML_TOPK_PACKED,
            ..Self::default()
        }
    }
}

// SAFETY: it starts with its size.
unsafe impl Descriptor for ggml_topk_draft_desc {
    type Op = DraftShape;

    fn parse(&self) -> Result<(DraftShape, Buffers)> {
        let (format, sizes) = (self.input_type.try_into()?, [self.rows, self.cols, self.k].map(i128::from));
        let shape = DraftShape::new(format, sizes, self.temperature, self.normalize.try_into()?)?;
        let stride = resolve_row(self.cols * format.size() as i64, self.input_stride);
        let outputs = outputs(self.k, (self.ids, self.ids_stride), (self.logprobs, self.logprobs_stride));
        Ok((shape, Buffers { outputs, ..Buffers::reading(self.input.cast(), stride) }))
    }
}

/// Describes a draft at temperature 1, over the whole row.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_draft_desc_init(
    desc: *mut ggml_topk_draft_desc,
    size: size_t,
    input_type: u32,
    rows: i64,
    cols: i64,
    k: i64,
) -> ggml_topk_status {
    let packed = || Ok(ggml_topk_draft_desc::packed(input_type.try_into()?, rows, cols, k));
    // SAFETY: the caller's promise.
    unsafe { descriptor::init(desc, size, packed) }
}

/// The scratch of `ggml_topk_draft`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_draft_scratch_size(
    desc: *const ggml_topk_draft_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::scratch_size(desc, exec, bytes) }
}

/// Gives the top k of each row, best first, with their log-probabilities.
///
/// NaN and -inf get -inf. If a row has +inf, those cells share all of its mass.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_draft(
    desc: *const ggml_topk_draft_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::call(desc, exec) }
}
