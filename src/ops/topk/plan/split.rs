//! Plans the split of a few long rows among many blocks, and its merge.

use super::radix::SCRATCH_CAP;
use super::{GpuPlan, Planner, Step};
use crate::Order;
use crate::gpu::abi::{Device, Kernel};
use crate::ops::topk::Shape;
use crate::ops::topk::abi::{DEPTH, EDGES, FEW, HANDFUL, Layout, MAX_PARTS, SMALL_BLOCK};

impl Planner {
    /// Many blocks a row, and a merge.
    pub(super) fn split(&self, kernels: [Kernel; 2]) -> Option<GpuPlan> {
        let (Device { sms, max_threads, .. }, tuning) = (self.gpu.device, self.gpu.tuning);
        let (Shape { cols, k, .. }, rows, vectors) =
            (self.shape, self.shape.rows.max(1) as u32, self.vectors());
        // The merge needs room for the parts' margins, and dense winners leave a scan too little to drop.
        let wide_is_rival = k > tuning.wide_winners * max_threads;
        let too_dense = wide_is_rival && cols / tuning.split_cells_per_winner < k;
        if !self.is_mostly_idle() || k > self.most_candidates() / 2 || too_dense {
            return None;
        }

        // Small blocks have the quickest barriers, but each adds a margin for the merge to go through. So take
        // the smallest that reads its part in one pass, or else fill the device with passes of equal size.
        let (threads_per_row, spare) = (sms * max_threads / rows, sms / rows);
        let block = |divisor| self.holding(self.least_capacity(FEW), max_threads / divisor);
        let smallest = (8, tuning.split_small_parts.min(2 * spare));
        let halves = if k > tuning.split_halving_winners { MAX_PARTS / 2 } else { MAX_PARTS };
        // Each is the divisor of a block's size, and the most parts of that size.
        let sizes: &[_] = if k <= FEW {
            &[smallest, (4, MAX_PARTS)]
        } else {
            &[smallest, (4, spare.min(2 * tuning.split_small_parts)), (2, halves), (1, spare.min(MAX_PARTS))]
        };
        let in_one_pass = (sizes.iter().map(|&(divisor, parts)| (block(divisor), parts)))
            .find(|&(threads, parts)| vectors <= DEPTH * threads_per_row.min(threads * parts));
        let filling = block(if threads_per_row / block(4) > MAX_PARTS { 2 } else { 4 });
        let threads = in_one_pass.map_or(filling, |found| found.0);
        let most_parts = (threads_per_row / threads).min(MAX_PARTS).min(sms * 4);
        // A large k leaves the merge room for fewer margins.
        (0..).map(|halvings| most_parts >> halvings).take_while(|&parts| parts >= 2).find_map(|most_parts| {
            let passes = vectors.div_ceil(DEPTH * threads * most_parts).max(1);
            // The wide path reads a long row four times, but with the whole device.
            let too_idle =
                passes > tuning.split_idle_passes && tuning.split_idle_sms * rows * most_parts < sms;
            let parts = vectors.div_ceil(DEPTH * threads * passes).max(2);
            self.split_into(kernels, parts, threads, passes).filter(|_| !(too_idle && wide_is_rival))
        })
    }

    /// Whether a block a row would leave so many SMs idle that a second launch pays.
    pub(super) fn is_mostly_idle(&self) -> bool {
        let (Shape { rows, cols, k, .. }, tuning) = (self.shape, self.gpu.tuning);
        let cells_per_thread = f64::from(cols) / f64::from(self.gpu.device.max_threads);
        let share = |short_cells: f64, middling: f64| {
            let grown = middling + cells_per_thread / tuning.split_share_growth_cells;
            (cells_per_thread / short_cells).min(grown).min(tuning.split_most_share)
        };
        let busiest = match k {
            ..=HANDFUL => {
                (cells_per_thread / tuning.split_short_cells_handful).min(tuning.split_handful_share)
            }
            _ if k <= FEW => share(tuning.split_short_cells_few, tuning.split_share),
            _ if k <= tuning.split_many_winners => share(tuning.split_short_cells, tuning.split_share),
            _ => share(tuning.split_short_cells, tuning.split_share_many_winners),
        };
        rows <= 1 || rows as f64 <= busiest * f64::from(self.gpu.device.sms)
    }

    fn split_into(
        &self,
        [split, merge]: [Kernel; 2],
        parts: u32,
        threads: u32,
        passes: u32,
    ) -> Option<GpuPlan> {
        let (Shape { rows, cols, k, order, .. }, tuning) = (self.shape, self.gpu.tuning);
        let Device { warp, sms, max_threads, max_blocks, .. } = self.gpu.device;
        let share = f64::from(k) / f64::from(parts);
        let keep =
            ((share + tuning.split_deviations * share.sqrt()) as u32 + tuning.split_spare_cells).min(k);
        let threads = self.holding(self.least_capacity(2 * keep), threads);
        // A slot that holds all the candidates saves its part a selection, if the merge can afford it.
        let with_margin = |cells: f64, deviations: f64| (1.125 * cells + deviations * cells.sqrt()) as u32;
        let candidates = self.candidates(keep, self.vectors().div_ceil(parts), threads).max(keep.into());
        let affordable = (tuning.merge_affordable_cells * max_threads / parts).min(4 * keep + FEW);
        let slot = with_margin(candidates, 2.0 + 4.0 * f64::from(passes - 1).sqrt())
            .min(affordable.max(with_margin(1.25 * f64::from(keep), 2.0)))
            .next_multiple_of(2);
        // Small pieces spread a cluster of winners, and large ones suit DRAM.
        let holds_a_chunk = keep == k || keep >= self.chunk_cells();
        let reported = parts * slot + EDGES;
        let both = Layout {
            resident: self.longest_short_row(threads),
            parts,
            parts_reciprocal: u32::MAX / parts + 1,
            piece_shift: if holds_a_chunk { warp.ilog2() } else { 2 + u32::from(passes > 1) },
            keep,
            slot,
            reported,
            scratch_pitch: 8 * (reported + parts.next_multiple_of(2)),
            ..Layout::default()
        };

        let capacity = self.least_capacity(slot).max(4 * threads);
        let sorted = if order == Order::Value { k.min(both.resident) } else { 0 };
        let split = self.step(split, threads, Layout { capacity, ..both }, 8 * capacity.max(sorted))?;

        // A few winners are put in order by warps that each rank some in turn, so that wants warps too.
        let ranking = if order != Order::Any && k <= FEW { 8 * k } else { 0 };
        let largest = if k <= HANDFUL { SMALL_BLOCK } else { max_threads / 2 };
        let wanted =
            (reported / tuning.merge_cells_per_thread).max(ranking).max(max_threads / 8).min(largest);
        let threads = self.holding(reported.max(self.least_capacity(k)), wanted);
        let spare = (u64::from(sms) / rows.max(1)) as u32;
        let mergers = if self.has_windows() {
            cols.div_ceil(tuning.merge_window_cells * threads).min(spare)
        } else {
            1
        };
        let merge = self.selecting(merge, threads, Layout { mergers, capacity: 2 * k, ..both })?;

        let steps = [Step { blocks: parts, ..split }, Step { blocks: mergers, ..merge }];
        let scratch_size = rows * u64::from(both.scratch_pitch);
        let fits = reported <= self.most_candidates() && scratch_size <= SCRATCH_CAP;
        fits.then(|| self.batched(steps, max_blocks.into(), scratch_size))
    }
}
