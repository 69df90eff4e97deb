//! The sampler: bias, penalties, top-k, top-p, min-p, temperature and the draw.

use super::boundary::write;
use super::descriptor::{self, Descriptor};
use super::status::guard;
use super::strides::resolve_row;
use super::{Bias, GGML_TOPK_PACKED, Generator, Penalty, SampleParams, ggml_topk_exec, ggml_topk_status};
use crate::Format;
use crate::error::{Result, ensure};
use crate::ops::sample::{SampleBuffers, SampleShape};
use libc::{c_void, size_t};

/// The fastest path.
pub const GGML_TOPK_PATH_AUTO: u32 = 0;
/// GPU: a block for each row, with no scratch. CPU: as `GGML_TOPK_PATH_AUTO`.
pub const GGML_TOPK_PATH_ONE_BLOCK: u32 = 1;
/// No shortcuts and no scratch. GPU: passes over the row by one block. CPU: a sort, which allocates.
pub const GGML_TOPK_PATH_REFERENCE: u32 = 2;

/// What to sample. A stride of 0 gives every row the same data. Outputs are packed.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_sample_desc {
    /// `sizeof(ggml_topk_sample_desc)`.
    pub size: u32,
    /// A `GGML_TOPK_TYPE_*`: what `input` holds.
    pub input_type: u32,
    /// A `GGML_TOPK_PATH_*`. Every path gives the same bytes.
    pub path: u32,
    /// The slots a row of `ids`, `logits` and `probs`.
    pub listed: i32,
    /// The vocabulary: at most 2^31 - 1.
    pub cols: i64,
    /// The rows of logits.
    pub rows: i64,
    /// The first logit.
    pub input: *const c_void,
    /// From one row of `input` to the next.
    pub input_stride: i64,
    /// Each row's settings, read when the work runs.
    pub params: *const SampleParams,
    /// From one row's `params` to the next. With 0, all rows share one.
    pub params_stride: i64,
    /// Each row's biases, applied in their order.
    pub biases: *const Bias,
    /// The length of each row's `biases`: from 0 to 2^30.
    pub bias_count: i64,
    /// From one row's `biases` to the next. With 0, which the init leaves, all rows share one list.
    pub biases_stride: i64,
    /// Each row's tokens to penalise, after the biases and in their order.
    pub penalties: *const Penalty,
    /// The length of each row's `penalties`: from 0 to 2^30.
    pub penalty_count: i64,
    /// From one row's `penalties` to the next. With 0, which the init leaves, all rows share one list.
    pub penalties_stride: i64,
    /// A number from 0 to 1 for each row's draw; any other counts as the nearer end, and NaN as 0.
    /// Set either this or `generators`.
    pub uniforms: *const f32,
    /// A generator for each row, which the call advances.
    pub generators: *mut Generator,
    /// Receives each row's token, or -1 if no logit is above -inf.
    pub tokens: *mut i32,
    /// Optional: receives the number of each row's survivors.
    pub counts: *mut i32,
    /// Optional: receives the first `listed` survivors, best first, padded with -1.
    pub ids: *mut i32,
    /// Optional: receives their logits, after the temperature, padded with -inf.
    pub logits: *mut f32,
    /// Optional: receives their probabilities in the draw, padded with 0.
    pub probs: *mut f32,
}

impl ggml_topk_sample_desc {
    /// Packed rows and parameters, with no buffers yet. Sizes out of range are refused by the call.
    pub fn packed(format: Format, rows: i64, cols: i64) -> Self {
        Self {
            size: size_of::<Self>() as u32,
            input_type: format as u32,
            cols,
            rows,
            input_stride: GGML_TOPK_PACKED,
            params_stride: GGML_TOPK_PACKED,
            ..Self::default()
        }
    }
}

// SAFETY: it starts with its size.
unsafe impl Descriptor for ggml_topk_sample_desc {
    type Op = SampleShape;

    fn parse(&self) -> Result<(SampleShape, SampleBuffers)> {
        let sizes = [self.rows, self.cols, self.bias_count, self.penalty_count, self.listed.into()];
        let format = self.input_type.try_into()?;
        let shape = SampleShape::new(format, sizes.map(i128::from), self.path.try_into()?)?;
        let stride = |count: i64, bytes: usize, stride| resolve_row(count * bytes as i64, stride);
        let buffers = SampleBuffers {
            input: self.input.cast(),
            input_stride: stride(self.cols, format.size(), self.input_stride),
            params: self.params,
            params_stride: stride(1, size_of::<SampleParams>(), self.params_stride),
            biases: self.biases,
            biases_stride: stride(self.bias_count, size_of::<Bias>(), self.biases_stride),
            penalties: self.penalties,
            penalties_stride: stride(self.penalty_count, size_of::<Penalty>(), self.penalties_stride),
            uniforms: self.uniforms,
            generators: self.generators,
            tokens: self.tokens,
            counts: self.counts,
            ids: self.ids,
            logits: self.logits,
            probs: self.probs,
        };
        Ok((shape, buffers))
    }
}

/// Describes rows with parameters of their own, no biases, no penalties and no list.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_sample_desc_init(
    desc: *mut ggml_topk_sample_desc,
    size: size_t,
    input_type: u32,
    rows: i64,
    cols: i64,
) -> ggml_topk_status {
    let packed = || Ok(ggml_topk_sample_desc::packed(input_type.try_into()?, rows, cols));
    // SAFETY: the caller's promise.
    unsafe { descriptor::init(desc, size, packed) }
}

/// Turns every stage off, at temperature 1. Start from this: a `top_p` or a `temperature` left at 0 keeps only the
/// best token.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_sample_params_init(params: *mut SampleParams) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    guard(|| unsafe { write("params", params, SampleParams::default()) })
}

/// Refuses settings that hold a NaN, as the CPU backend does. A GPU call cannot see its settings, so check
/// them here before they are copied to the device.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_sample_params_check(params: *const SampleParams) -> ggml_topk_status {
    guard(|| {
        ensure!(!params.is_null(), NullPointer, "params is null");
        // SAFETY: what is left of the caller's promise is that it is readable.
        unsafe { params.read_unaligned() }.check()
    })
}

/// The scratch of `ggml_topk_sample`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_sample_scratch_size(
    desc: *const ggml_topk_sample_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::scratch_size(desc, exec, bytes) }
}

/// Draws a token from each row, as llama.cpp's CPU chain does: biases, penalties, top-k, top-p, min-p,
/// temperature, draw. Every backend gives the same bytes.
///
/// NaN and -inf never survive, and greedy leaves one survivor. The draw walks the survivors best first, or by
/// id if top-k and top-p are both off.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_sample(
    desc: *const ggml_topk_sample_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::call(desc, exec) }
}
