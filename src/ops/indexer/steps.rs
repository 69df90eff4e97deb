//! Every backend takes the matrix of scores a piece at a time:
//!
//! 1. Score a chunk of columns into scratch, behind the scores of the picks so far.
//! 2. Select the top k of both, with the backend's own top-k.
//! 3. Turn the picks' positions into indices, and carry them to the next chunk or to the caller.

use super::abi::{Carry, Operands, Scoring, Tiling};
use super::pieces::{Appetite, Pieces, Slice};
use super::{IndexerBuffers, IndexerShape};
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::ops::topk::{Buffers, Outputs, Shape};
use crate::span::advance;
use crate::workers::Threads;
use crate::{Backend, Order};
use std::fmt;
use std::ptr::{null, null_mut};

/// A backend's three steps. Each sees all that the one before it wrote.
///
/// # Safety
/// Each step's memory is the backend's, and holds what the step names.
pub(super) trait Steps {
    fn uses_tensor_cores(&self) -> bool;
    fn appetite(&self) -> Appetite;
    fn selection_bytes(&self, shape: &Shape) -> Result<usize>;
    unsafe fn score(&self, scoring: &Scoring, exec: &Exec) -> Result<()>;
    unsafe fn select(&self, shape: &Shape, buffers: &Buffers, exec: &Exec) -> Result<()>;
    unsafe fn carry(&self, carry: &Carry, exec: &Exec) -> Result<()>;
}

pub(super) struct IndexerPlan<'a, S> {
    shape: &'a IndexerShape,
    steps: S,
    pieces: Pieces,
}

impl<S: Steps> Plan<IndexerBuffers> for IndexerPlan<'_, S> {
    fn scratch_size(&self) -> usize {
        self.pieces.scratch_size as usize
    }

    unsafe fn run(&self, IndexerBuffers { operands, outputs }: &IndexerBuffers, exec: &Exec) -> Result<()> {
        // Workers that cannot wait for each other leave the steps to the first.
        let alone = exec.backend == Backend::Cpu && !exec.threads.can_wait() && !self.shape.all_scores;
        if alone && !exec.threads.leads() {
            return Ok(());
        }
        let exec = if alone { &Exec { threads: Threads::Own(1), ..*exec } } else { exec };
        for slice in self.pieces.slices(self.shape) {
            let first_row =
                u64::from(slice.first_stream) * u64::from(self.shape.queries) + u64::from(slice.first_query);
            let (scoring, outputs) = (self.scoring(operands, &slice, first_row), outputs.after(first_row));
            // SAFETY: the caller's promise; a slice's rows are among the call's.
            unsafe {
                if self.shape.all_scores {
                    let (scores, scores_stride) = (outputs.values, outputs.values_stride);
                    self.steps.score(&Scoring { scores, scores_stride, ..scoring }, exec)?;
                } else {
                    self.pick(&scoring, slice.rows(), &outputs, exec)?;
                }
            }
        }
        Ok(())
    }
}

impl<'a, S: Steps> IndexerPlan<'a, S> {
    pub fn new(shape: &'a IndexerShape, steps: S) -> Result<Self> {
        let pieces = Pieces::new(shape, &steps.appetite(), |top| steps.selection_bytes(top))?;
        Ok(Self { shape, steps, pieces })
    }

    /// The whole rows of a slice, with nowhere to go yet.
    fn scoring(&self, all: &Operands, slice: &Slice, first_row: u64) -> Scoring {
        let IndexerShape { key_type, heads, mask_streams, top, .. } = *self.shape;
        let Slice { first_stream, streams, first_query, queries } = *slice;
        let operands = Operands {
            q: advance(all.q, first_query, all.q_strides[1]),
            weights: advance(all.weights, first_query, all.weight_strides[0]),
            mask: advance(all.mask, first_query, all.mask_strides[0]),
            lengths: advance(all.lengths, first_row, 4),
            ..*all
        };
        Scoring {
            operands,
            scores: null_mut(),
            scores_stride: 0,
            key_type,
            key_bytes: key_type.size() as u32,
            heads,
            queries,
            streams,
            first_stream,
            mask_streams,
            first_col: 0,
            cols: top.cols,
            tiling: Tiling::default(),
        }
    }

    /// # Safety
    /// As for `run`, with `outputs` at the first of the `rows` of `slice`.
    unsafe fn pick(&self, slice: &Scoring, rows: u32, outputs: &Outputs, exec: &Exec) -> Result<()> {
        let IndexerShape { top: Shape { cols, k, order, .. }, drop_masked, .. } = *self.shape;
        let Pieces { chunk, carries, front, pitch, selection_offset, .. } = self.pieces;
        let word = |at: u64| exec.scratch.cast::<i32>().wrapping_add(at as usize);
        let list = |i: u64| word(u64::from(rows) * (pitch + i * u64::from(k)));
        let (scores, scores_stride) = (word(front).cast::<f32>(), 4 * pitch as i64);
        let (carried, lengths) = (scores.wrapping_sub(k as usize), slice.operands.lengths);
        let (mut picks, mut earlier) = (list(0), list(1));
        let next_lengths = if lengths.is_null() { null_mut() } else { list(2) };
        let selecting = Exec { scratch: word(selection_offset / 4).cast(), ..*exec };
        // Until the context outgrows k, every cell is picked whatever its score.
        let unscored = k == cols && order != Order::Value && !drop_masked && outputs.values.is_null();

        for first_col in (0..cols).step_by(chunk as usize) {
            let next_col = first_col + chunk.min(cols - first_col);
            let scoring = Scoring { scores, scores_stride, first_col, cols: next_col - first_col, ..*slice };

            let indices_stride = 4 * i64::from(k);
            let listed = Outputs { indices: picks, indices_stride, values: null_mut(), values_stride: 0 };
            let (row, row_lengths) =
                if first_col == 0 { (scores, lengths) } else { (carried, next_lengths.cast_const()) };
            let to = if carries { listed } else { *outputs };
            let buffers =
                Buffers { lengths: row_lengths, outputs: to, ..Buffers::reading(row.cast(), scores_stride) };

            let (last, selection) = (next_col == cols, self.pieces.selection(self.shape, rows, first_col));
            let onward = Outputs { values: carried, values_stride: scores_stride, ..listed };
            let carry = Carry {
                positions: picks,
                scores: row,
                scores_stride,
                earlier: if first_col == 0 { null() } else { earlier },
                lengths,
                next_lengths,
                to: if last { *outputs } else { onward },
                rows,
                k,
                first_col,
                next_col,
                drop_masked: last && drop_masked,
            };

            // SAFETY: the caller's promise, and `Pieces` sized each part of the scratch.
            unsafe {
                if !unscored {
                    self.steps.score(&scoring, exec)?;
                }
                self.steps.select(&selection, &buffers, &selecting)?;
                if carries {
                    self.steps.carry(&carry, exec)?;
                }
            }
            (picks, earlier) = (earlier, picks);
        }
        Ok(())
    }
}

impl Outputs {
    pub(super) fn after(&self, rows: u64) -> Self {
        let indices = advance(self.indices, rows, self.indices_stride).cast_mut();
        Self { indices, values: advance(self.values, rows, self.values_stride).cast_mut(), ..*self }
    }
}

impl<S: Steps> fmt::Display for IndexerPlan<'_, S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (IndexerShape { heads, key_type, .. }, Pieces { slice, chunk, .. }) = (self.shape, self.pieces);
        let op = if self.shape.all_scores { "scores" } else { "indexer" };
        let name = if self.steps.uses_tensor_cores() { "tensor" } else { "portable" };
        let (rows, scratch) = (slice.rows(), self.scratch_size());
        write!(f, "{op}({name},heads={heads},keys={key_type},piece={rows}x{chunk}) scratch={scratch}")
    }
}
