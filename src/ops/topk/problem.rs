//! The shape of a selection, which is all that planning needs.

use super::{Buffers, Outputs};
use crate::error::{Result, ensure};
use crate::{Algo, Format, Order};
use std::fmt;
use std::ops::Range;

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
        let k = Self::check_k(k, cols)?;
        let negative = extents.iter().any(|&n| n < 0);
        ensure!(!negative, InvalidArgument, "rows is {extents:?}, and cannot be negative");
        let rows = extents.iter().fold(1i128, |rows, &n| rows.saturating_mul(n));
        ensure!(rows <= i64::MAX.into(), Overflow, "the product of rows {extents:?} overflows");
        let extents = extents.map(|n| n as u64);
        Ok(Self { format, order, algo, extents, rows: rows as u64, cols: cols as u32, k })
    }

    #[inline(always)]
    pub fn check_k(k: i128, cols: i128) -> Result<u32> {
        ensure!(k >= 1, InvalidArgument, "k is {k}, and must be at least 1");
        ensure!(k <= cols, InvalidArgument, "k is {k}, more than the {cols} columns of a row");
        Ok(k as u32)
    }
}

impl fmt::Display for Shape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { format, order, rows, cols, k, .. } = self;
        write!(f, "{rows}x{cols} {format} k={k} order={order}")
    }
}

/// The matrix that draft and the sampler select from.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Logits {
    pub format: Format,
    pub rows: u64,
    pub cols: u32,
}

impl Logits {
    pub fn new(format: Format, rows: i128, cols: i128) -> Result<Self> {
        ensure!(rows >= 0, InvalidArgument, "rows is {rows}, and cannot be negative");
        let Shape { rows, cols, .. } =
            Shape::new(format, [rows, 1, 1], cols, cols, Order::Value, Algo::Auto)?;
        Ok(Self { format, rows, cols })
    }

    /// The selection of each row's best `k`, best first.
    pub fn best(self, k: u32) -> Shape {
        let Self { format, rows, cols } = self;
        Shape { format, order: Order::Value, algo: Algo::Auto, extents: [rows, 1, 1], rows, cols, k }
    }
}

/// The cells that a row's start and length leave of its `cols`.
///
/// # Safety
/// Each array is null, or host memory that has this row.
#[inline(always)]
pub(crate) unsafe fn stated_cells(
    starts: *const i32,
    lengths: *const i32,
    row: u64,
    cols: u32,
) -> Range<u32> {
    // SAFETY: the caller's promise.
    let stated = |all: *const i32| (!all.is_null()).then(|| unsafe { *all.add(row as usize) }.max(0) as u32);
    let start = stated(starts).unwrap_or(0).min(cols);
    start..(start + stated(lengths).unwrap_or(cols)).min(cols)
}

impl Buffers {
    /// A matrix, with no outputs.
    pub fn reading(input: *const u8, stride: i64) -> Self {
        Self { input, input_strides: [stride, 0, 0], ..Self::default() }
    }
}

impl Outputs {
    pub fn packed(indices: *mut i32, values: *mut f32, k: usize) -> Self {
        Self { indices, indices_stride: 4 * k as i64, values, values_stride: 4 * k as i64 }
    }
}
