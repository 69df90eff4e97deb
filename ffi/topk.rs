//! Top-k.

use super::descriptor::{self, Descriptor};
use super::strides::{resolve, resolve_row};
use super::{GGML_TOPK_PACKED, ggml_topk_exec, ggml_topk_status};
use crate::Format;
use crate::error::Result;
use crate::ops::topk::{Buffers, Outputs, Shape};
use libc::{c_void, size_t};

/// IEEE single precision.
pub const GGML_TOPK_TYPE_F32: u32 = 0;
/// IEEE half precision.
pub const GGML_TOPK_TYPE_F16: u32 = 1;
/// The upper half of a float.
pub const GGML_TOPK_TYPE_BF16: u32 = 2;

/// Whichever order is fastest. It may change from run to run.
pub const GGML_TOPK_ORDER_ANY: u32 = 0;
/// The ranking: best first.
pub const GGML_TOPK_ORDER_VALUE: u32 = 1;
/// Ascending index.
pub const GGML_TOPK_ORDER_INDEX: u32 = 2;

/// The fastest algorithm that was built, and the only choice on the CPU.
pub const GGML_TOPK_ALGO_AUTO: u32 = 0;
/// The tuned selection.
pub const GGML_TOPK_ALGO_RADIX: u32 = 1;
/// A portable sort.
pub const GGML_TOPK_ALGO_ARGSORT: u32 = 2;
/// CUB's DeviceTopK, a row at a time.
pub const GGML_TOPK_ALGO_CUB: u32 = 3;

/// What to select.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ggml_topk_desc {
    /// `sizeof(ggml_topk_desc)`.
    pub size: u32,
    /// A `GGML_TOPK_TYPE_*`: what `input` holds.
    pub input_type: u32,
    /// A `GGML_TOPK_ORDER_*`.
    pub order: u32,
    /// A `GGML_TOPK_ALGO_*`.
    pub algo: u32,
    /// The winners of each row: from 1 to `cols`.
    pub k: i64,
    /// The adjacent cells of each row: at most 2^31 - 1.
    pub cols: i64,
    /// The rows along three dimensions, innermost first; ggml's `ne[1..3]`. A matrix has {rows, 1, 1}.
    pub rows: [i64; 3],
    /// The first cell.
    pub input: *const c_void,
    /// The stride of each dimension of `rows`; ggml's `nb[1..3]`.
    pub input_strides: [i64; 3],
    /// Optional: the length of each row, read when the work runs and clamped to 0..cols. Cells at or past it
    /// are never read.
    pub lengths: *const i32,
    /// Receives k indices a row. A row with fewer than k cells is padded with -1.
    pub indices: *mut i32,
    /// From one row of `indices` to the next, through all three dimensions.
    pub indices_stride: i64,
    /// Optional: receives the winners' own values, padded with -inf.
    pub values: *mut f32,
    /// From one row of `values` to the next.
    pub values_stride: i64,
    /// Optional: the first cell of each row, read and clamped as `lengths` is. A length counts from it, and the cells
    /// before it are never read. Indices still count from the row's column 0.
    pub starts: *const i32,
}

impl Default for ggml_topk_desc {
    fn default() -> Self {
        // SAFETY: every field may be zero.
        Self { size: size_of::<Self>() as u32, ..unsafe { std::mem::zeroed() } }
    }
}

impl ggml_topk_desc {
    /// Packed rows in any order, with no buffers yet. Sizes out of range are refused by the call.
    pub fn packed(format: Format, rows: i64, cols: i64, k: i64) -> Self {
        Self {
            input_type: format as u32,
            k,
            cols,
            rows: [rows, 1, 1],
            input_strides: [GGML_TOPK_PACKED; 3],
            indices_stride: GGML_TOPK_PACKED,
            values_stride: GGML_TOPK_PACKED,
            ..Self::default()
        }
    }
}

// SAFETY: it starts with its size.
unsafe impl Descriptor for ggml_topk_desc {
    type Op = Shape;

    #[inline(always)]
    fn parse(&self) -> Result<(Shape, Buffers)> {
        let Self { k, cols, rows, starts, lengths, indices, values, .. } = *self;
        let (format, order, algo) =
            (self.input_type.try_into()?, self.order.try_into()?, self.algo.try_into()?);
        let shape = Shape::new(format, rows.map(i128::from), cols.into(), k.into(), order, algo)?;
        let input_strides = resolve(cols * format.size() as i64, rows, self.input_strides);
        let outputs = outputs(k, (indices, self.indices_stride), (values, self.values_stride));
        Ok((shape, Buffers { input: self.input.cast(), input_strides, starts, lengths, outputs }))
    }
}

/// Rows of `slots`, from the start and the stride of each output.
#[inline(always)]
pub(super) fn outputs(slots: i64, indices: (*mut i32, i64), values: (*mut f32, i64)) -> Outputs {
    let [indices_stride, values_stride] = [indices.1, values.1].map(|stride| resolve_row(4 * slots, stride));
    Outputs { indices: indices.0, indices_stride, values: values.0, values_stride }
}

/// Describes a matrix, whose winners may come in any order.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_desc_init(
    desc: *mut ggml_topk_desc,
    size: size_t,
    input_type: u32,
    rows: i64,
    cols: i64,
    k: i64,
) -> ggml_topk_status {
    let packed = || Ok(ggml_topk_desc::packed(input_type.try_into()?, rows, cols, k));
    // SAFETY: the caller's promise.
    unsafe { descriptor::init(desc, size, packed) }
}

/// The scratch of `ggml_backend_topk`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_scratch_size(
    desc: *const ggml_topk_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::scratch_size(desc, exec, bytes) }
}

/// Selects the top k of each row: larger values first, equal values by lower index, NaN last.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_backend_topk(
    desc: *const ggml_topk_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::call(desc, exec) }
}
