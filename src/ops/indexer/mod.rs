//! The lightning indexer and its top-k in one call.

mod abi;
mod candidates;
mod cpu;
mod gpu;
mod pieces;
mod plan;
mod range;
mod scorer;
mod sift;
mod steps;

pub(crate) use abi::{Candidates, Form, LEAST_BLOCK_CELLS, MOST_BLOCK_CELLS, Operands};

use super::cache::abi::Batch;
use super::topk::{Outputs, Shape};
use super::{Op, Plan};
use crate::Backend;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::Gpu;
use crate::span::{Span, Spans};
use crate::workers::Threads;
use abi::{Columns, Grid, RowSlice, Scoring};
use std::ptr::null_mut;

/// The values of a head, and of a key, unless the caller says otherwise.
pub const HEAD_SIZE: usize = 128;
const MAX_HEAD_SIZE: usize = 256;
pub(crate) const MAX_HEADS: i64 = 64;
/// A GPU reads quantised keys two words at a time.
const QUANTISED_LOAD_BYTES: u32 = 8;
pub(crate) const DEFAULT_SCRATCH_CAP: u64 = 32_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexerShape {
    /// The selection from the matrix of scores. Its rows are the queries of each stream.
    pub top: Shape,
    pub form: Form,
    pub portable: bool,
    pub yields: Yields,
    pub has_candidates: bool,
    pub scratch_cap: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Yields {
    /// The matrix itself.
    Scores,
    /// The best of each 2^this cells.
    Maxima(u32),
    Picks {
        drop_masked: bool,
    },
}

impl Yields {
    pub fn picks(self) -> bool {
        matches!(self, Self::Picks { .. })
    }
}

impl IndexerShape {
    /// Whether the call would round to halves, or why it cannot run.
    pub fn support(&self, operands: &Operands, exec: &Exec) -> Result<bool> {
        operands.spans(&self.form, exec.backend)?;
        self.scratch_size(exec)?;
        Ok(exec.backend != Backend::Cpu && plan::Planner::new(Gpu::open(exec)?, self.portable)?.rounds)
    }

    /// The first slice of at most `rows`.
    fn slice_of(&self, rows: u32) -> RowSlice {
        let queries = self.form.batch.queries.clamp(1, rows);
        let streams = (rows / queries).min(self.form.batch.streams).max(1);
        RowSlice { first_row: 0, first_stream: 0, streams, first_query: 0, queries }
    }

    /// All the rows, in slices like `first`.
    fn slices(&self, first: RowSlice) -> impl Iterator<Item = RowSlice> + use<> {
        let Batch { streams, queries: all_queries, .. } = self.form.batch;
        let all_streams = if all_queries == 0 { 0 } else { streams };
        (0..all_streams).step_by(first.streams as usize).flat_map(move |first_stream| {
            (0..all_queries).step_by(first.queries as usize).map(move |first_query| RowSlice {
                first_row: u64::from(first_stream) * u64::from(all_queries) + u64::from(first_query),
                first_stream,
                streams: first.streams.min(all_streams - first_stream),
                first_query,
                queries: first.queries.min(all_queries - first_query),
            })
        })
    }

    /// Each of those slices has one of these numbers of rows.
    fn slice_rows(&self, first: RowSlice) -> [u32; 2] {
        let last = |all: u32, each: u32| (all - 1) % each + 1;
        [
            first.rows(),
            last(self.form.batch.streams, first.streams) * last(self.form.batch.queries, first.queries),
        ]
    }

    /// The whole rows of a slice, with nowhere to go yet.
    fn scoring(&self, operands: &Operands, slice: RowSlice, columns: Columns) -> Scoring {
        Scoring {
            operands: *operands,
            form: self.form,
            slice,
            columns,
            floor: if operands.visibility.visible.is_null() { f32::NAN } else { f32::NEG_INFINITY },
            first_col: 0,
            end_col: self.top.cols,
            scores: null_mut(),
            scores_stride: 0,
            grid: Grid::default(),
        }
    }
}

impl Op for IndexerShape {
    type Buffers = IndexerBuffers;

    fn describe(&self) -> String {
        self.top.describe()
    }

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<IndexerBuffers>> {
        candidates::plan(self, threads)
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<IndexerBuffers>> {
        candidates::plan(self, plan::Planner::new(gpu, self.portable)?)
    }

    fn spans(&self, all: &IndexerBuffers, backend: Backend) -> Result<(impl Spans, impl Spans)> {
        let (rows, out, picks) = (self.top.rows, all.outputs, self.yields.picks());
        let written = [picks, !picks || !out.values.is_null()].map(|written| if written { rows } else { 0 });
        Ok((out.spans(self.top.k, written)?, all.operands.spans(&self.form, backend)?))
    }
}

impl RowSlice {
    pub fn rows(&self) -> u32 {
        self.streams * self.queries
    }
}

pub(crate) struct IndexerBuffers {
    pub operands: Operands,
    pub outputs: Outputs,
}

impl Operands {
    fn spans(&self, &Form { batch, keys, heads, cols }: &Form, backend: Backend) -> Result<[Span; 11]> {
        let (q_alignment, key_alignment) =
            if backend == Backend::Cpu { (4, 1) } else { (16, keys.alignment(QUANTISED_LOAD_BYTES)) };
        let (q_axes, [query, stream]) = (batch.axes(heads, self.q_strides), self.weight_strides);
        let q = Span::new("q", self.q.cast(), q_alignment, 4 * i128::from(keys.size), &q_axes)?;
        let scale_bytes = if self.cache.sides[1].start.is_null() { 0 } else { 4 };
        let sides = [("keys", key_alignment, keys.bytes), ("key_scales", 4, scale_bytes)];
        let [keys, scales, pages] = self.cache.spans(&batch, cols, sides)?;
        let weights = Span::of("weights", self.weights, heads, &batch.axes(1, [0, query, stream]))?;
        let [mask, visible, sequences, starts, lengths] = self.visibility.spans(&batch, cols)?;
        let Candidates { blocks, count, .. } = self.candidates;
        let blocks = Span::of("candidates", blocks, count, &[(batch.rows(), 4 * i64::from(count))])?;
        Ok([q, keys, scales, pages, weights, mask, visible, sequences, starts, lengths, blocks])
    }
}
