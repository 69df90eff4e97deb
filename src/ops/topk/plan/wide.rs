//! Plans the wide path, for a k that no block can hold.

use super::radix::SCRATCH_CAP;
use super::{GpuPlan, Grid, Planner, Step};
use crate::Order;
use crate::gpu::abi::{Device, Kernel};
use crate::ops::topk::Shape;
use crate::ops::topk::abi::{Layout, PROBES};
use std::iter::repeat_n;

impl Planner {
    /// Compares costs, in the cells that a scan reads in the same time. A scan pays for each winner, and the
    /// wide path for its launches and for reading the row four times.
    pub(super) fn wide_is_faster(&self) -> bool {
        let (Device { sms, max_threads, .. }, tuning) = (self.gpu.device, self.gpu.tuning);
        let [cols, k, threads] = [self.shape.cols, self.shape.k, max_threads].map(f64::from);
        let dense = cols < tuning.scan_dense_cells * k;
        let per_winner = if dense { tuning.scan_dense_winner_cost } else { tuning.scan_winner_cost };
        let scan = f64::from(self.rows_per_sm()) * (cols + per_winner * k);
        let cells_per_sm = self.shape.rows as f64 * cols / f64::from(sms);
        let wide = tuning.wide_launch_cost * threads + tuning.wide_cell_cost * cells_per_sm;
        self.shape.k > tuning.wide_winners * max_threads && wide < scan
    }

    /// Any k: a launch for each round of the selection, and one to write.
    pub(super) fn wide(&self) -> GpuPlan {
        let (Shape { rows, cols, order, .. }, tuning) = (self.shape, self.gpu.tuning);
        let Device { sms, max_threads, .. } = self.gpu.device;
        let part_cells = tuning.wide_part_cells * max_threads;
        // Small blocks have the quicker barriers, while they can still hold their segments all at once.
        let few_cells = rows.saturating_mul(cols.into()) <= u64::from(2 * sms * part_cells);
        let threads = if few_cells { (max_threads / 2).max(PROBES) } else { max_threads };
        let step = self.step(Kernel::Count, threads, Layout::default(), 3 * 4 * PROBES);
        let step = step.expect("every device has room for a histogram");
        // A table has an entry for each bin, a spare vector, and the entries of its first level. A block has two.
        let scratch_pitch = 4 * (step.layout.bins + 4 + PROBES);
        let blocks = u64::from(sms).min(SCRATCH_CAP / u64::from(2 * scratch_pitch));
        let batch = rows.div_ceil(rows.div_ceil(blocks).max(1)).max(1);
        let worthwhile =
            cols.div_ceil(part_cells).min(tuning.wide_cheap_parts).max(cols.div_ceil(2 * part_cells));
        let parts = ((blocks / batch) as u32).min(worthwhile);

        let rounds = u32::BITS.div_ceil(step.layout.bins.ilog2());
        let kernels = repeat_n((Kernel::Count, parts), rounds as usize)
            .chain([(Kernel::Write, parts)])
            .chain((order == Order::Value).then_some((Kernel::Order, 1)));
        let numbered = |((kernel, blocks), round)| {
            let layout = Layout { parts, round, scratch_pitch, ..step.layout };
            Step { kernel, grid: Grid::BlocksPerRow(blocks), layout, ..step }
        };
        let steps: Vec<Step> = kernels.zip(0..).map(numbered).collect();
        self.batched(steps, batch, batch * u64::from(parts * 2 * scratch_pitch))
    }
}
