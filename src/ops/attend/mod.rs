//! Sparse attention: for each head of each query, a softmax over the cells that its lists name.

pub(crate) mod abi;
pub(crate) mod cells;
mod cpu;
mod dequantise;
mod lanes;
pub(crate) mod plan;

use super::cache::{MAX_COUNT, at};
use super::host_cache::through::ReadsCells;
use super::{Op, Plan};
use crate::error::{Result, count, ensure};
use crate::gpu::Gpu;
use crate::span::{Span, Spans};
use crate::workers::Threads;
use crate::{Backend, Format};
use abi::{CellsShape, HeadBuffers};

/// The most scratch that a call asks for, on any backend.
const SCRATCH_CAP: u64 = 32_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct AttendShape {
    cells: CellsShape,
    heads: u32,
    q_format: Format,
    result_format: Format,
    scale: f32,
    /// Whether it is called for one range of cells after another, and adds each to the result.
    in_passes: bool,
}

pub(crate) type AttendBuffers = cells::CellBuffers<HeadBuffers>;

impl AttendShape {
    pub fn new(cells: CellsShape, heads: i64, formats: [Format; 2], scale: f32) -> Result<Self> {
        let (kv_heads, [q_format, result_format]) = (i64::from(cells.batch.kv_heads), formats);
        ensure!(
            heads >= 1 && heads % kv_heads == 0,
            InvalidArgument,
            "heads is {heads}, and must be a positive multiple of kv_heads, {kv_heads}"
        );
        let heads = count("heads", heads, MAX_COUNT)?;
        count("queries x streams x heads", i128::from(cells.batch.rows()) * i128::from(heads), MAX_COUNT)?;
        // Zero is what a forgotten scale looks like.
        ensure!(scale.is_normal(), InvalidArgument, "scale is {scale:?}, not a normal number");
        Ok(Self { cells, heads, q_format, result_format, scale, in_passes: false })
    }

    /// The heads that share a KV head.
    fn group_heads(&self) -> u32 {
        self.heads / self.cells.batch.kv_heads
    }
}

impl Op for AttendShape {
    type Buffers = AttendBuffers;

    fn describe(&self) -> String {
        format!("{} heads={}", self.cells.describe(), self.heads)
    }

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<AttendBuffers>> {
        cpu::plan(self, threads)
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<AttendBuffers>> {
        gpu.ensure_radix("attention")?;
        dequantise::plan(self, gpu)
    }

    fn spans(&self, all: &AttendBuffers, backend: Backend) -> Result<(impl Spans, impl Spans)> {
        let HeadBuffers { q, q_strides, sinks, result, result_strides } = all.own;
        let axes = |strides| self.cells.batch.axes(self.heads, strides);
        let alignment = |format: Format| if backend == Backend::Cpu { format.size() } else { 16 };
        let bytes =
            |format: Format, side: usize| i128::from(self.cells.formats[side].size) * format.size() as i128;

        let mut read = self.cells.spans(&all.lists, backend)?;
        read.push(Span::new("q", q, alignment(self.q_format), bytes(self.q_format, 0), &axes(q_strides))?);
        read.push(Span::optional("sinks", sinks, self.heads, self.cells.batch.rows().min(1))?);
        let (row_bytes, axes) = (bytes(self.result_format, 1), axes(result_strides));
        let written = Span::new("result", result, alignment(self.result_format), row_bytes, &axes)?;
        Span::ensure_distinct_rows("result", row_bytes, axes)?;
        Ok(([written], read))
    }
}

impl ReadsCells for AttendShape {
    type Own = HeadBuffers;

    fn cells(&mut self) -> &mut CellsShape {
        &mut self.cells
    }

    fn skip(&self, heads: &mut HeadBuffers, query: u32, stream: u32) {
        heads.q = at(heads.q, [0, query, stream], heads.q_strides);
        heads.result = at(heads.result, [0, query, stream], heads.result_strides).cast_mut();
    }

    /// Any other result would be rounded once for each pass.
    fn in_passes(&self) -> Option<Self> {
        (self.result_format == Format::F32).then_some(Self { in_passes: true, ..*self })
    }

    fn before_last_pass(heads: &mut HeadBuffers) {
        heads.sinks = std::ptr::null();
    }
}
