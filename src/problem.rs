//! One top-k call: its shape, which is all that planning needs, and its buffers.

use crate::error::{Error, Result, Status, ensure};
use crate::span::Span;
use crate::{Algo, Format, Order};
use std::ptr::{null, null_mut};

/// The most columns that a row may have: every index fits an `i32`.
pub const MAX_COLS: usize = i32::MAX as usize;

/// A shape within the contract's limits.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Shape {
    pub format: Format,
    pub order: Order,
    pub algo: Algo,
    /// ggml's three outer dimensions, innermost first.
    pub extents: [u64; 3],
    /// The product of `extents`.
    pub rows: u64,
    pub cols: u32,
    pub k: u32,
}

impl Shape {
    /// Takes the sizes wide, so that no caller truncates one before it is checked.
    #[inline(always)]
    pub fn new(
        format: Format,
        extents: [i128; 3],
        cols: i128,
        k: i128,
        order: Order,
        algo: Algo,
    ) -> Result<Self> {
        ensure!(cols >= 1, InvalidArgument, "cols is {cols}, and must be at least 1");
        ensure!(cols <= MAX_COLS as i128, InvalidArgument, "cols is {cols}, over the limit of {MAX_COLS}");
        ensure!(k >= 1, InvalidArgument, "k is {k}, and must be at least 1");
        ensure!(k <= cols, InvalidArgument, "k is {k}, more than the {cols} columns of a row");
        ensure!(
            extents.iter().all(|&n| n >= 0),
            InvalidArgument,
            "rows is {extents:?}, and cannot be negative"
        );
        let rows =
            i64::try_from(extents.iter().fold(1i128, |rows, &n| rows.saturating_mul(n))).map_err(|_| {
                Error::new(Status::Overflow, format!("the product of rows {extents:?} overflows"))
            })?;
        let extents = extents.map(|n| n as u64);
        Ok(Self { format, order, algo, extents, rows: rows as u64, cols: cols as u32, k: k as u32 })
    }
}

/// The caller's memory. Strides are in bytes; `lengths` and `values` may be null.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Buffers {
    pub input: *const u8,
    pub input_strides: [i64; 3],
    pub lengths: *const i32,
    pub indices: *mut i32,
    pub indices_stride: i64,
    pub values: *mut f32,
    pub values_stride: i64,
}

impl Buffers {
    /// A matrix, with no outputs.
    pub fn reading(input: *const u8, stride: i64) -> Self {
        let (lengths, indices, values) = (null(), null_mut(), null_mut());
        let input_strides = [stride, 0, 0];
        Self { input, input_strides, lengths, indices, indices_stride: 0, values, values_stride: 0 }
    }

    /// Refuses null, misaligned, overflowing and overlapping buffers.
    pub fn check(&self, shape: &Shape, scratch: Span) -> Result<()> {
        let (rows, cell) = (shape.rows, shape.format.size());
        let rows_unless = |absent: bool| if absent { 0 } else { rows };

        let axes = [0, 1, 2].map(|axis| (shape.extents[axis], self.input_strides[axis]));
        let input =
            Span::new("input", self.input.cast(), cell, i128::from(shape.cols) * cell as i128, &axes)?;
        let lengths =
            Span::new("lengths", self.lengths.cast(), 4, 4, &[(rows_unless(self.lengths.is_null()), 4)])?;
        let indices = Span::output("indices", self.indices.cast(), shape.k, rows, self.indices_stride)?;
        let values = Span::output(
            "values",
            self.values.cast(),
            shape.k,
            rows_unless(self.values.is_null()),
            self.values_stride,
        )?;
        Span::ensure_apart(&[indices, values, scratch], &[input, lengths])
    }
}
