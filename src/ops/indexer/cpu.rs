//! The indexer's steps on the CPU. Workers share the columns of a piece, so one query keeps them all busy.

use super::abi::{CandidateCall, Candidates, Carry, LEAST_BLOCK_CELLS, MaximaCall, Scoring, SeenCall};
use super::pieces::RowLimits;
use super::plan::Planner;
use super::scorer::{MOST_QUERIES, Scorer, TILE};
use super::steps::Steps;
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::topk::{Buffers, Shape, stated_cells};
use crate::ops::{Op, Plan};
use crate::span::advance;
use crate::workers::{Threads, Workers, share_rows};
use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

/// The products of a head and a key that pay for starting a thread.
const DOTS_PER_THREAD: u64 = 1 << 16;

impl Steps for Threads {
    fn rounding(&self) -> Option<Planner> {
        None
    }

    fn row_limits(&self) -> RowLimits {
        RowLimits { busy: MOST_QUERIES as u32, most: MOST_QUERIES as u32 }
    }

    fn selection(&self, shape: &Shape) -> Result<impl Plan<Buffers>> {
        shape.plan_cpu(*self)
    }

    unsafe fn live_cols(&self, scoring: &Scoring) -> Range<u32> {
        // SAFETY: the caller's promise.
        unsafe { scoring.cols_to_score(0..scoring.slice.rows()) }
    }

    unsafe fn mark(&self, call: &CandidateCall, exec: &Exec) -> Result<()> {
        let Candidates { blocks, count, size } = call.scoring.operands.candidates;
        let words = call.scoring.form.cols.div_ceil(32) as usize;
        // SAFETY: the caller's promise, and each row has one worker.
        unsafe {
            share_rows(call.scoring.slice.rows(), exec, |row| {
                let (mask, bits) = (call.scoring.row_mask(row as u32), call.bits.add(row as usize * words));
                bits.write_bytes(0, words);
                let bits = from_raw_parts_mut(bits, words);
                for slot in 0..count as usize {
                    let block = *blocks.add(row as usize * count as usize + slot) as u32;
                    let mut cell = block.saturating_mul(size);
                    let end = cell.saturating_add(size).min(mask.cells.end);
                    while cell < end {
                        let next = end.min((cell | 31) + 1);
                        bits[cell as usize / 32] |= mask.seen(&(cell..next)) << (cell % 32);
                        cell = next;
                    }
                }
            })
        }
    }

    unsafe fn score(&self, scoring: &Scoring, exec: &Exec) -> Result<()> {
        let Scoring { form, slice, .. } = *scoring;
        // SAFETY: the caller's promise, and each tile has one worker.
        unsafe {
            let dots = u64::from(form.heads * slice.rows()) * self.live_cols(scoring).len() as u64;
            let workers = Workers::new(exec.threads.available(dots / DOTS_PER_THREAD), 0)?;
            workers.run(exec.threads, &|worker| {
                for stream in 0..slice.streams {
                    let cols = scoring.cols_to_score(stream * slice.queries..(stream + 1) * slice.queries);
                    let tiles = workers.deal(worker, cols.len() as u64, TILE as u64);
                    let mut tiles =
                        tiles.map(|tile| cols.start + tile.start as u32..cols.start + tile.end as u32);
                    Scorer::score(scoring, stream, &mut tiles);
                }
            });
        }
        exec.threads.wait();
        Ok(())
    }

    unsafe fn carry(&self, carry: &Carry, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise, and each row has one worker.
        unsafe { share_rows(carry.rows, exec, |row| carry_row(carry, row)) }
    }

    unsafe fn pick_seen(&self, SeenCall { scoring, to }: &SeenCall, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise, and each row has one worker.
        unsafe {
            share_rows(scoring.slice.rows(), exec, |row| {
                let mask = scoring.row_mask(row as u32);
                let mut seen = mask.cells.clone().filter(|&cell| mask.bias(cell).is_some());
                for slot in 0..scoring.form.cols as usize {
                    *to.after(row).indices.add(slot) = seen.next().map_or(-1, |cell| cell as i32);
                }
            })
        }
    }

    unsafe fn block_maxima(&self, call: &MaximaCall, exec: &Exec) -> Result<()> {
        const LANES: usize = LEAST_BLOCK_CELLS as usize;
        let best = |so_far: f32, score: f32| if score > so_far { score } else { so_far };
        // SAFETY: the caller's promise, and each row has one worker.
        unsafe {
            share_rows(call.rows, exec, |row| {
                let scores = call.scores.add(row as usize * call.row_vectors as usize * LANES);
                let maxima = advance(call.maxima, row, call.maxima_stride).cast_mut();
                for (i, block) in
                    from_raw_parts(scores, call.cols as usize).chunks(1 << call.shift).enumerate()
                {
                    let (vectors, rest) = block.as_chunks::<LANES>();
                    let lanes = vectors.iter().fold([f32::NEG_INFINITY; LANES], |so_far, scores| {
                        std::array::from_fn(|lane| best(so_far[lane], scores[lane]))
                    });
                    *maxima.add(i) = lanes.iter().chain(rest).copied().fold(f32::NEG_INFINITY, best);
                }
            })
        }
    }
}

/// `kernels/indexer/carry.h` explains the steps.
///
/// # Safety
/// As for `Steps::carry`. No other thread has this row.
unsafe fn carry_row(carry: &Carry, row: u64) {
    let Carry { k, first_col, next_col, .. } = *carry;
    let (scores, positions) = (
        advance(carry.scores, row, carry.scores_stride),
        advance(carry.positions, row, carry.positions_stride),
    );
    let (earlier, to) = (advance(carry.earlier, row, 4 * i64::from(k)), carry.to.after(row));
    let carried = if earlier.is_null() { 0 } else { k };
    // SAFETY: the caller's promise. A slot is written only after it, and the score at its place, were read.
    unsafe {
        let Range { start, end } = stated_cells(carry.starts, carry.lengths, row, carry.cols);
        let so_far = k.min(end.min(next_col) - start.min(next_col));
        let gap = if end > next_col { k - so_far } else { 0 };
        let mut filled = 0;
        let mut put = |index: i32, value: f32| {
            *to.indices.add(filled) = index;
            if !to.values.is_null() {
                *to.values.add(filled) = value;
            }
            filled += 1;
        };
        let mut hidden = 0;
        for slot in 0..k {
            let position = match gap {
                0 => u32::try_from(*positions.add(slot as usize)).ok(),
                _ => (slot >= gap).then(|| carried + (next_col - first_col) - k + slot),
            };
            let value = position.map_or(f32::NEG_INFINITY, |at| *scores.add(at as usize));
            match position {
                _ if carry.drop_hidden && value.is_nan() => hidden += 1,
                _ if carry.drop_masked && value == f32::NEG_INFINITY => put(-1, value),
                None => put(-1, value),
                Some(at) if at < carried => put(*earlier.add(at as usize), value),
                Some(at) => put((at - carried + first_col) as i32, value),
            }
        }
        (0..hidden).for_each(|_| put(-1, f32::NEG_INFINITY));
        if !carry.next_lengths.is_null() {
            *carry.next_lengths.add(row as usize) = (so_far + end.saturating_sub(start.max(next_col))) as i32;
        }
        if !carry.next_starts.is_null() {
            *carry.next_starts.add(row as usize) = (gap + start.saturating_sub(next_col)) as i32;
        }
    }
}
