//! Top-k from a plain descriptor.

use super::boundary::{Descriptor, Growable};
use super::{ggml_topk_exec, ggml_topk_status};
use crate::Format;
use crate::error::Result;
use crate::ops::topk::{Buffers, Outputs, Shape};
use libc::{c_void, size_t};

/// What to select. `ggml_topk_desc_init` fills it for packed rows; all strides are in bytes.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ggml_topk_desc {
    /// `sizeof(ggml_topk_desc)`. Later versions add fields at the end, with zero as their default.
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

// SAFETY: it starts with its size, and every field may be zero.
unsafe impl Growable for ggml_topk_desc {
    const NAME: &str = "ggml_topk_desc";
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, values_stride) + size_of::<i64>();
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
        let row_bytes = cols.saturating_mul(format.size() as i64);
        let all_bytes = row_bytes.saturating_mul(rows);
        Self {
            input_type: format as u32,
            k,
            cols,
            rows: [rows, 1, 1],
            input_strides: [row_bytes, all_bytes, all_bytes],
            indices_stride: k.saturating_mul(4),
            values_stride: k.saturating_mul(4),
            ..Self::default()
        }
    }
}

impl Descriptor for ggml_topk_desc {
    type Op = Shape;

    #[inline(always)]
    fn shape(&self) -> Result<Shape> {
        let (format, order, algo) =
            (self.input_type.try_into()?, self.order.try_into()?, self.algo.try_into()?);
        Shape::new(format, self.rows.map(i128::from), self.cols.into(), self.k.into(), order, algo)
    }

    fn buffers(&self) -> Buffers {
        let Self { input_strides, starts, lengths, indices, indices_stride, values, values_stride, .. } =
            *self;
        let outputs = Outputs { indices, indices_stride, values, values_stride };
        Buffers { input: self.input.cast(), input_strides, starts, lengths, outputs }
    }
}

/// Fills `desc`, of `size` bytes, for a packed matrix and packed outputs in any order. The buffers are left
/// null.
/// If it fails, it sets `desc->size` to 0, and every call refuses the descriptor.
///
/// # Safety
/// `desc` is null or writable for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_desc_init(
    desc: *mut ggml_topk_desc,
    size: size_t,
    input_type: u32,
    rows: i64,
    cols: i64,
    k: i64,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe {
        Descriptor::init(desc, size, || Ok(ggml_topk_desc::packed(input_type.try_into()?, rows, cols, k)))
    }
}

/// Stores in `bytes` the scratch that `ggml_backend_topk` needs for the same arguments on the same device.
/// It ignores the buffers and strides of `desc`, and the stream and scratch of `exec`.
///
/// # Safety
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_scratch_size(
    desc: *const ggml_topk_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::scratch_size(desc, exec, bytes) }
}

/// Selects the top k of each row: larger values first, equal values by lower index, NaN last.
///
/// A GPU call only queues work on the stream: it never allocates or synchronises, and may be captured in a
/// graph. A refused call writes nothing, and `ggml_topk_last_error` names the cause.
///
/// # Safety
/// The buffers and the scratch have the stated extents, in the backend's memory, until the work is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_backend_topk(
    desc: *const ggml_topk_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::call(desc, exec) }
}
