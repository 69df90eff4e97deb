//! Every backend can take the matrix of scores a piece at a time:
//!
//! 1. Score a chunk of columns into scratch, behind the scores of the picks so far.
//! 2. Select the top k of both, with the backend's own top-k.
//! 3. Turn the picks' positions into indices, and carry them to the next chunk or to the caller.
//!
//! A call for the best score of each block reduces the chunk to those, in place of the last two steps.

use super::abi::{CandidateCall, Carry, Columns, LEAST_BLOCK_CELLS, MaximaCall, Scoring, SeenCall};
use super::pieces::{Pieces, RowLimits};
use super::plan::Planner;
use super::{IndexerBuffers, IndexerShape, Yields};
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::cache::abi::Visibility;
use crate::ops::topk::{Buffers, Outputs, Shape};
use crate::ops::{Plan, for_log, plan_of};
use crate::span::advance;
use crate::{Backend, Order};
use std::ops::Range;
use std::ptr::{null, null_mut};

/// A backend's steps. Each sees all that the one before it wrote.
///
/// # Safety
/// Each step's memory is the backend's, and holds what the step names.
pub(super) trait Steps: Copy {
    /// The planner of a GPU that rounds heads and keys to halves.
    fn rounding(&self) -> Option<Planner>;
    fn row_limits(&self) -> RowLimits;
    fn selection(&self, shape: &Shape) -> Result<impl Plan<Buffers>>;
    /// Columns outside which no row sees a cell, as far as the host can know.
    unsafe fn live_cols(&self, scoring: &Scoring) -> Range<u32>;
    unsafe fn mark(&self, call: &CandidateCall, exec: &Exec) -> Result<()>;
    unsafe fn score(&self, scoring: &Scoring, exec: &Exec) -> Result<()>;
    unsafe fn carry(&self, carry: &Carry, exec: &Exec) -> Result<()>;
    unsafe fn pick_seen(&self, call: &SeenCall, exec: &Exec) -> Result<()>;
    unsafe fn block_maxima(&self, call: &MaximaCall, exec: &Exec) -> Result<()>;
}

struct Piecewise<S> {
    shape: IndexerShape,
    steps: S,
    pieces: Pieces,
}

pub(super) fn plan(shape: IndexerShape, steps: impl Steps) -> Result<impl Plan<IndexerBuffers>> {
    let pieces @ Pieces { slice, chunk, scratch_size, .. } = Pieces::new(&shape, &steps)?;
    let (op, columns) =
        if shape.yields.picks() { ("indexer", Columns::Seen) } else { ("scores", Columns::All) };
    let name = for_log(|| {
        let scorer = if steps.rounding().is_some() { "tensor" } else { "portable" };
        let (heads, kind, rows) = (shape.form.heads, shape.form.keys.kind, slice.rows());
        format!("{op}({scorer},heads={heads},keys={kind},piece={rows}x{chunk}) scratch={scratch_size}")
    });
    let piecewise = Piecewise { shape, steps, pieces };
    // SAFETY: the promise of `Plan::run`; a slice's rows are among the call's.
    Ok(plan_of(name, scratch_size as usize, move |all: &IndexerBuffers, exec| unsafe {
        shape.slices(slice).try_for_each(|slice| {
            let (whole, to) =
                (shape.scoring(&all.operands, slice, columns), all.outputs.after(slice.first_row));
            let (scores, scores_stride) = (to.values, to.values_stride);
            match shape.yields {
                Yields::Scores => steps.score(&Scoring { scores, scores_stride, ..whole }, exec),
                Yields::Maxima(shift) => piecewise.reduce(&whole, shift, &to, exec),
                Yields::Picks { drop_masked } => piecewise.pick(&whole, drop_masked, &to, exec),
            }
        })
    }))
}

impl<S: Steps> Piecewise<S> {
    /// # Safety
    /// As for `pick`.
    unsafe fn reduce(&self, whole: &Scoring, shift: u32, outputs: &Outputs, exec: &Exec) -> Result<()> {
        let (chunk, scores) = (self.pieces.chunk, exec.scratch.cast::<f32>());
        (0..whole.end_col).step_by(chunk as usize).try_for_each(|first_col| {
            let (cols, scores_stride) = (chunk.min(whole.end_col - first_col), 4 * i64::from(chunk));
            let scoring = Scoring { scores, scores_stride, first_col, end_col: first_col + cols, ..*whole };
            let call = MaximaCall {
                scores,
                maxima: outputs.values.wrapping_add((first_col >> shift) as usize),
                maxima_stride: outputs.values_stride,
                rows: whole.slice.rows(),
                row_vectors: chunk / LEAST_BLOCK_CELLS,
                cols,
                shift,
                threads: 0,
            };
            // SAFETY: the caller's promise, and the scratch holds a piece.
            unsafe { self.steps.score(&scoring, exec).and_then(|()| self.steps.block_maxima(&call, exec)) }
        })
    }

    /// # Safety
    /// As for `Plan::run`, with `outputs` at the first row of `whole`.
    unsafe fn pick(&self, whole: &Scoring, drop_masked: bool, outputs: &Outputs, exec: &Exec) -> Result<()> {
        let Shape { cols, k, order, .. } = self.shape.top;
        let Pieces { chunk, front, pitch, selection_offset, .. } = self.pieces;
        let Visibility { starts, lengths, visible, .. } = whole.operands.visibility;
        let [starts, lengths] = [starts, lengths].map(|all| advance(all, whole.slice.first_row, 4));
        let (rows, chunked, drop_hidden) = (whole.slice.rows(), chunk < cols, !visible.is_null());

        let word = |at: u64| exec.scratch.cast::<i32>().wrapping_add(at as usize);
        let list = |words: u64| word(u64::from(rows) * (pitch + words));
        let (scores, scores_stride) = (word(front).cast::<f32>(), 4 * pitch as i64);
        let carried = scores.wrapping_sub(k as usize);
        let (mut picks, mut earlier) = (list(0), list(k.into()));
        let next_lengths =
            if starts.is_null() && lengths.is_null() { null_mut() } else { list(2 * u64::from(k)) };
        let next_starts = if starts.is_null() { null_mut() } else { list(2 * u64::from(k) + 1) };
        let selecting = Exec { scratch: word(selection_offset / 4).cast(), ..*exec };
        let carries = chunked || drop_masked || drop_hidden;
        // Until the context outgrows k, every cell is picked whatever its score.
        let unscored = k == cols && order != Order::Value && !drop_masked && outputs.values.is_null();
        if unscored && drop_hidden {
            // SAFETY: the caller's promise.
            return unsafe { self.steps.pick_seen(&SeenCall { scoring: *whole, to: *outputs }, exec) };
        }

        // SAFETY: the caller's promise.
        let live = unsafe { self.steps.live_cols(whole) };
        let mut first_col = 0;
        while first_col < cols {
            let end_col = first_col + chunk.min(cols - first_col);
            let (last, next_col) = (end_col == cols, self.pieces.next_chunk(cols, end_col, &live));
            let scoring = Scoring { scores, scores_stride, first_col, end_col, ..*whole };

            let selection = self.pieces.selection(&self.shape, rows, first_col);
            let listed = if chunked {
                Outputs::packed(picks, null_mut(), k as usize)
            } else {
                Outputs { values: null_mut(), ..*outputs }
            };
            let (row, row_starts, row_lengths) = match first_col {
                0 => (scores, starts, lengths),
                _ => (carried, next_starts.cast_const(), next_lengths.cast_const()),
            };
            let buffers = Buffers {
                starts: row_starts,
                lengths: row_lengths,
                outputs: if carries { listed } else { *outputs },
                ..Buffers::reading(row.cast(), scores_stride)
            };

            let carry = Carry {
                positions: listed.indices,
                positions_stride: listed.indices_stride,
                scores: row,
                scores_stride,
                earlier: if first_col == 0 { null() } else { earlier },
                starts,
                lengths,
                next_starts: if last { null_mut() } else { next_starts },
                next_lengths: if last { null_mut() } else { next_lengths },
                to: if last {
                    *outputs
                } else {
                    Outputs { values: carried, values_stride: scores_stride, ..listed }
                },
                rows,
                cols,
                k,
                first_col,
                next_col,
                drop_masked: last && drop_masked,
                drop_hidden: last && drop_hidden,
            };

            // SAFETY: the caller's promise, and `Pieces` sized each part of the scratch.
            unsafe {
                if !unscored {
                    self.steps.score(&scoring, exec)?;
                }
                self.steps.selection(&selection)?.run(&buffers, &selecting)?;
                // A team's selection returns without waiting for its other workers.
                if exec.backend == Backend::Cpu {
                    exec.threads.wait();
                }
                if carries {
                    self.steps.carry(&carry, exec)?;
                }
            }
            (picks, earlier, first_col) = (earlier, picks, next_col);
        }
        Ok(())
    }
}
