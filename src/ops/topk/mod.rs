//! Top-k: the best k cells of each row.

pub(crate) mod abi;
pub(crate) mod cpu;
pub(crate) mod plan;

pub(crate) use abi::{Buffers, Outputs};

use super::{Op, Plan};
use crate::error::{Result, ensure};
use crate::gpu::Gpu;
use crate::span::{Span, Spans, advance};
use crate::workers::Threads;
use crate::{Algo, Backend, Format, Order, built};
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
        ensure!(k >= 1, InvalidArgument, "k is {k}, and must be at least 1");
        ensure!(k <= cols, InvalidArgument, "k is {k}, more than the {cols} columns of a row");
        let negative = extents.iter().any(|&n| n < 0);
        ensure!(!negative, InvalidArgument, "rows is {extents:?}, and cannot be negative");
        let rows = extents.iter().fold(1i128, |rows, &n| rows.saturating_mul(n));
        ensure!(rows <= i64::MAX.into(), Overflow, "the product of rows {extents:?} overflows");
        let extents = extents.map(|n| n as u64);
        Ok(Self { format, order, algo, extents, rows: rows as u64, cols: cols as u32, k: k as u32 })
    }

    /// The matrix that draft and the sampler select from: each row's best `k`, best first.
    pub fn of_logits(format: Format, [rows, cols, k]: [i128; 3]) -> Result<Self> {
        ensure!(rows >= 0, InvalidArgument, "rows is {rows}, and cannot be negative");
        Self::new(format, [rows, 1, 1], cols, k, Order::Value, Algo::Auto)
    }

    /// The same selection from a matrix of that many rows.
    pub fn with_rows(self, rows: u32) -> Self {
        Self { extents: [rows.into(), 1, 1], rows: rows.into(), ..self }
    }
}

impl Op for Shape {
    type Buffers = Buffers;

    fn describe(&self) -> String {
        let Self { format, order, rows, cols, k, .. } = self;
        format!("{rows}x{cols} {format} k={k} order={order}")
    }

    #[inline(always)]
    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<Buffers>> {
        built::resolve(Backend::Cpu, self.algo)?;
        cpu::CpuPlan::new(self, threads)
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<Buffers>> {
        Ok(plan::GpuPlan::new(self, built::resolve(gpu.backend, self.algo)?, gpu))
    }

    #[inline(always)]
    fn spans(&self, buffers: &Buffers, _: Backend) -> Result<(impl Spans, impl Spans)> {
        let Buffers { input, input_strides, starts, lengths, outputs: out } = *buffers;
        let (rows, cell) = (self.rows, self.format.size());
        let axes = [0, 1, 2].map(|axis| (self.extents[axis], input_strides[axis]));
        let read = [
            Span::new("input", input, cell, i128::from(self.cols) * cell as i128, &axes)?,
            Span::optional("starts", starts, 1, rows)?,
            Span::optional("lengths", lengths, 1, rows)?,
        ];
        Ok((out.spans(self.k, [rows, if out.values.is_null() { 0 } else { rows }])?, read))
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

    pub fn after(&self, rows: u64) -> Self {
        let indices = advance(self.indices, rows, self.indices_stride).cast_mut();
        Self { indices, values: advance(self.values, rows, self.values_stride).cast_mut(), ..*self }
    }

    /// Those of that many rows of indices, and of values.
    #[inline(always)]
    pub fn spans(&self, k: u32, [indexed, valued]: [u64; 2]) -> Result<[Span; 2]> {
        let indices = Span::output("indices", self.indices, k, indexed, self.indices_stride)?;
        Ok([indices, Span::output("values", self.values, k, valued, self.values_stride)?])
    }
}
