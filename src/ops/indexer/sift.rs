//! On a GPU, a large matrix of scores is never written, not even in pieces:
//!
//! 1. Score a sample: one cell, at a scrambled place, of each 64.
//! 2. Select from it a threshold for each row, which about 2k of the row's cells will pass.
//! 3. Score every cell, and list those that pass.
//! 4. Rescue the rows whose list overflowed, or is too short. Whatever the scores, that is about one row in a million.
//! 5. Select from the lists.

use super::abi::{COUNT_PITCH, Columns, ListedCall, RowSlice, SAMPLE_SHIFT, Scoring, Shortlists};
use super::plan::{Epilogue, Planner};
use super::steps::Steps;
use super::{IndexerBuffers, IndexerShape, Yields};
use crate::Order;
use crate::exec::Exec;
use crate::gpu::{self, Gpu, abi::Kernel};
use crate::ops::topk::plan::GpuPlan;
use crate::ops::topk::{Buffers, Outputs, Shape};
use crate::ops::{Plan, for_log, plan_of};

/// The lists, with no memory yet. `None` if pieces are quicker, or no block can select from a list.
fn shortlists(shape: &IndexerShape, gpu: Gpu) -> Option<Shortlists> {
    let IndexerShape { top: Shape { rows, cols, k, .. }, scratch_cap, .. } = *shape;
    let Gpu { device, tuning, .. } = gpu;
    let most_stored = (scratch_cap / 4).min(tuning.indexer_sifted_scores * u64::from(device.sms));
    let large = rows.saturating_mul(cols.into()) > most_stored
        && cols >= tuning.indexer_sifted_cells * device.max_threads;
    // One query's scores are little beside its keys, which `score_decode` reads faster.
    if !shape.yields.picks() || !large || shape.form.batch.queries == 1 {
        return None;
    }

    // The sampled cells among a row's best n vary no more than a Poisson count does. Both margins are about five
    // of its deviations: too few pass if `depth` winners were sampled, and too many if fewer than `depth` of the
    // best `capacity` were.
    let sampled_winners = f64::from(k) / f64::from(1 << SAMPLE_SHIFT);
    let depth = (sampled_winners + 4.75 * sampled_winners.sqrt() + 4.0).ceil();
    let capacity = ((depth + 5.5 * depth.sqrt() + 8.0) as u32).checked_mul(1 << SAMPLE_SHIFT)?;
    if f64::from(cols) < tuning.indexer_sifted_margin * f64::from(capacity) {
        return None;
    }
    GpuPlan::listed(&shape.top, Kernel::PickListed, capacity, gpu)?;
    Some(Shortlists { depth: depth as u32, capacity, k, ..Shortlists::default() })
}

/// The largest slice that fits the cap. With it come the offsets in scratch of the counts, the sample's best, the
/// selection's own and the end. The lists come first, and the sample's scores lie there before them.
fn lay_out(shape: &IndexerShape, lists: Shortlists, planner: Planner) -> Option<(RowSlice, [u64; 4])> {
    let at_most = |most_rows: u32| {
        let slice = shape.slice_of(most_rows);
        let (rows, sample_bytes) = (u64::from(slice.rows()), 4 * u64::from(sample_pitch(shape)));
        let counts_offset = rows * sample_bytes.max(8 * u64::from(lists.capacity));
        let best_offset = counts_offset + rows * 4 * u64::from(COUNT_PITCH);
        let selection_offset = best_offset + (rows * 8 * u64::from(lists.depth)).next_multiple_of(16);
        let selections = shape.slice_rows(slice).map(|rows| sample_selection(shape, rows, lists.depth));
        let [first, last] = selections.map(|top| Some(planner.selection(&top).ok()?.scratch_size()));
        let end = selection_offset + first?.max(last?) as u64;
        Some((slice, [counts_offset, best_offset, selection_offset, end]))
    };
    let (cap, row_bytes) = (shape.scratch_cap, at_most(1)?.1[2]);
    let mut most_rows = (cap.min(isize::MAX as u64) / row_bytes).min(planner.row_limits().most.into());
    // The selection's own scratch is known only once the rows are.
    while most_rows > 0 {
        // Slices of one stream's queries are of even size.
        let queries = u64::from(shape.form.batch.queries);
        let even =
            if most_rows < queries { queries.div_ceil(queries.div_ceil(most_rows)) } else { most_rows };
        let (slice, offsets) = at_most(even as u32)?;
        if offsets[3] <= cap {
            return Some((slice, offsets));
        }
        most_rows /= 2;
    }
    None
}

/// Selects the best `depth` of each row's sample.
fn sample_selection(shape: &IndexerShape, rows: u32, depth: u32) -> Shape {
    Shape { cols: shape.top.cols >> SAMPLE_SHIFT, k: depth, order: Order::Value, ..shape.top.with_rows(rows) }
}

/// The cells from one row of the sample's scores to the next.
fn sample_pitch(shape: &IndexerShape) -> u32 {
    (shape.top.cols >> SAMPLE_SHIFT).next_multiple_of(32)
}

/// For a planner that rounds. `None` if pieces are quicker, or the lists do not fit.
pub(super) fn plan(shape: IndexerShape, planner: Planner) -> Option<impl Plan<IndexerBuffers>> {
    let lists = shortlists(&shape, planner.gpu)?;
    let (largest, [offsets @ .., scratch]) = lay_out(&shape, lists, planner)?;
    let name = for_log(|| {
        let (heads, kind, rows, capacity) =
            (shape.form.heads, shape.form.keys.kind, largest.rows(), lists.capacity);
        format!("indexer(tensor,heads={heads},keys={kind},lists={rows}x{capacity}) scratch={scratch}")
    });
    Some(plan_of(name, scratch as usize, move |IndexerBuffers { operands, outputs }: &_, exec| {
        let [counts, best, selecting] = offsets.map(|offset| exec.scratch.wrapping_add(offset as usize));
        let (ranks, counts, sample_places) = (exec.scratch.cast(), counts.cast(), best.cast::<i32>());
        let sample_scores =
            sample_places.wrapping_add(largest.rows() as usize * lists.depth as usize).cast::<f32>();
        let lists = Shortlists { ranks, counts, sample_places, sample_scores, ..lists };
        let drop_masked = shape.yields == Yields::Picks { drop_masked: true };
        let (scores, scores_stride) = (exec.scratch.cast(), 4 * i64::from(sample_pitch(&shape)));
        let sample = Buffers {
            outputs: Outputs::packed(sample_places, sample_scores, lists.depth as usize),
            ..Buffers::reading(exec.scratch, scores_stride)
        };

        for slice in shape.slices(largest) {
            let scorer = |columns, epilogue| {
                let scoring = Scoring { scores, scores_stride, ..shape.scoring(operands, slice, columns) };
                planner.many(&scoring, epilogue, lists)
            };
            let (top, sampled) =
                (shape.top.with_rows(slice.rows()), sample_selection(&shape, slice.rows(), lists.depth));
            let picking = GpuPlan::listed(&top, Kernel::PickListed, lists.capacity, planner.gpu);
            let picks = Buffers { outputs: outputs.after(slice.first_row), ..Buffers::default() };
            // SAFETY: the promise of `Plan::run`, `lay_out` sized each part of the scratch, and the kernel takes a `ListedCall`.
            unsafe {
                scorer(Columns::Sampled, Epilogue::Store).run(exec)?;
                planner.selection(&sampled)?.run(&sample, &Exec { scratch: selecting, ..*exec })?;
                scorer(Columns::Seen, Epilogue::Sift).run(exec)?;
                scorer(Columns::Seen, Epilogue::Rescue).run(exec)?;
                picking.expect("`shortlists` planned it").each_launch(&picks, exec, |launch, call| {
                    gpu::launch(launch, &ListedCall { call, lists, drop_masked }, exec)
                })?;
            }
        }
        Ok(())
    }))
}
