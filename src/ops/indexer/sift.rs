//! On tensor cores, a large matrix of scores is never written, not even in pieces:
//!
//! 1. Score a sample: one cell, at a scrambled place, of each 64.
//! 2. Select from it a threshold for each row, which about 2k of the row's cells will pass.
//! 3. Score every cell, and list those that pass.
//! 4. Rescue the rows whose list overflowed, or is too short. Whatever the scores, that is about one row in a million.
//! 5. Select from the lists.

use super::abi::{COUNT_PITCH, ListedCall, Operands, RowSlice, SAMPLE_SHIFT, ScorePass, Scoring, Shortlists};
use super::plan::Planner;
use super::steps::Steps;
use super::{IndexerBuffers, IndexerShape};
use crate::Order;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::{self, abi::Kernel};
use crate::ops::Plan;
use crate::ops::topk::plan::GpuPlan;
use crate::ops::topk::{Buffers, Outputs, Shape};
use std::fmt;

pub(super) struct SiftingPlan<'a> {
    shape: &'a IndexerShape,
    planner: Planner,
    slice: RowSlice,
    /// With no memory yet.
    lists: Shortlists,
    /// Where each array starts in scratch. The lists come first, and the sample's scores lie there before them.
    counts_offset: u64,
    sample_best_offset: u64,
    selection_offset: u64,
    scratch_size: u64,
}

impl<'a> SiftingPlan<'a> {
    /// `None` if pieces are quicker, or the lists do not fit.
    pub fn new(shape: &'a IndexerShape, planner: Planner) -> Option<Self> {
        let IndexerShape { top: Shape { rows, cols, k, .. }, scratch_cap, .. } = *shape;
        let small = rows.saturating_mul(cols.into())
            <= (scratch_cap / 4)
                .min(planner.gpu.tuning.indexer_many_scores * u64::from(planner.gpu.device.sms));
        if !planner.may_take_many(&shape.form) || shape.all_scores || small {
            return None;
        }

        // The sampled cells among a row's best n vary no more than a Poisson count does. Both margins are about five
        // of its deviations: too few pass if `depth` winners were sampled, and too many if fewer than `depth` of the
        // best `capacity` were.
        let sampled_winners = f64::from(k) / f64::from(1 << SAMPLE_SHIFT);
        let depth = (sampled_winners + 4.75 * sampled_winners.sqrt() + 4.0).ceil();
        let capacity = ((depth + 5.5 * depth.sqrt() + 8.0) as u32).checked_mul(1 << SAMPLE_SHIFT)?;
        if f64::from(cols) < planner.gpu.tuning.indexer_sifted_margin * f64::from(capacity) {
            return None;
        }
        let lists = Shortlists { depth: depth as u32, capacity, k, ..Shortlists::default() };
        GpuPlan::listed(&shape.top, Kernel::PickListed, capacity, planner.gpu)?;

        let row_bytes = Self::of(shape, planner, lists, 1)?.selection_offset;
        let mut most_rows =
            (scratch_cap.min(isize::MAX as u64) / row_bytes).min(planner.appetite().most_rows.into());
        // The selection's own scratch is known only once the rows are.
        while most_rows > 0 {
            // Slices of one stream's queries are of even size.
            let queries = u64::from(shape.queries);
            let even =
                if most_rows < queries { queries.div_ceil(queries.div_ceil(most_rows)) } else { most_rows };
            let plan = Self::of(shape, planner, lists, even as u32)?;
            if plan.scratch_size <= scratch_cap {
                return Some(plan);
            }
            most_rows /= 2;
        }
        None
    }

    fn of(shape: &'a IndexerShape, planner: Planner, lists: Shortlists, most_rows: u32) -> Option<Self> {
        let slice = shape.slice_of(most_rows);
        let (rows, sample_bytes) = (u64::from(slice.rows()), 4 * u64::from(sample_pitch(shape)));
        let counts_offset = rows * sample_bytes.max(8 * u64::from(lists.capacity));
        let sample_best_offset = counts_offset + rows * 4 * u64::from(COUNT_PITCH);
        let selection_offset = sample_best_offset + (rows * 8 * u64::from(lists.depth)).next_multiple_of(16);
        let mut plan = Self {
            shape,
            planner,
            slice,
            lists,
            counts_offset,
            sample_best_offset,
            selection_offset,
            scratch_size: 0,
        };
        let [first, last] =
            shape.slice_rows(slice).map(|rows| planner.selection_bytes(&plan.sample_selection(rows)).ok());
        plan.scratch_size = selection_offset + first?.max(last?) as u64;
        Some(plan)
    }

    pub fn serves(&self, operands: &Operands) -> bool {
        self.planner.takes_many(&self.shape.form, operands)
    }

    fn sample_selection(&self, rows: u32) -> Shape {
        let (rows, cols) = (u64::from(rows), self.shape.top.cols >> SAMPLE_SHIFT);
        Shape {
            extents: [rows, 1, 1],
            rows,
            cols,
            k: self.lists.depth,
            order: Order::Value,
            ..self.shape.top
        }
    }
}

/// The cells from one row of the sample's scores to the next.
fn sample_pitch(shape: &IndexerShape) -> u32 {
    (shape.top.cols >> SAMPLE_SHIFT).next_multiple_of(32)
}

impl Plan<IndexerBuffers> for SiftingPlan<'_> {
    fn scratch_size(&self) -> usize {
        self.scratch_size as usize
    }

    unsafe fn run(&self, IndexerBuffers { operands, outputs }: &IndexerBuffers, exec: &Exec) -> Result<()> {
        let Self { shape, planner, .. } = *self;
        let at = |offset: u64| exec.scratch.wrapping_add(offset as usize);
        let sample_places = at(self.sample_best_offset).cast::<i32>();
        let sample_scores =
            sample_places.wrapping_add(self.slice.rows() as usize * self.lists.depth as usize).cast::<f32>();
        let lists = Shortlists {
            ranks: at(0).cast(),
            counts: at(self.counts_offset).cast(),
            sample_places,
            sample_scores,
            ..self.lists
        };
        let (scores, scores_stride) = (at(0).cast(), 4 * i64::from(sample_pitch(shape)));
        let sample = Buffers {
            outputs: Outputs::packed(sample_places, sample_scores, lists.depth as usize),
            ..Buffers::reading(at(0), scores_stride)
        };

        for slice in shape.slices(self.slice) {
            let scoring =
                |pass| Scoring { scores, scores_stride, lists, ..shape.scoring(operands, slice, pass) };
            let rows = u64::from(slice.rows());
            let picking = GpuPlan::listed(
                &Shape { extents: [rows, 1, 1], rows, ..shape.top },
                Kernel::PickListed,
                lists.capacity,
                planner.gpu,
            );
            let picks = Buffers { outputs: outputs.after(slice.first_row), ..Buffers::default() };
            // SAFETY: the caller's promise, `of` sized each part of the scratch, and the kernel takes a `ListedCall`.
            unsafe {
                planner.score(&scoring(ScorePass::Sample), exec)?;
                planner.select(
                    &self.sample_selection(slice.rows()),
                    &sample,
                    &Exec { scratch: at(self.selection_offset), ..*exec },
                )?;
                planner.score(&scoring(ScorePass::Sift), exec)?;
                planner.score(&scoring(ScorePass::Rescue), exec)?;
                picking.expect("`new` planned it").each_launch(&picks, exec, |launch, call| {
                    gpu::launch(launch, &ListedCall { call, lists, drop_masked: shape.drop_masked }, exec)
                })?;
            }
        }
        Ok(())
    }
}

impl fmt::Display for SiftingPlan<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "lists={}x{}", self.slice.rows(), self.lists.capacity)
    }
}
