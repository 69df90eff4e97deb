//! Plans the wide path, for a k that no block can hold.

use super::radix::SCRATCH_CAP;
use super::{GpuPlan, Planner, Step};
use crate::Order;
use crate::gpu::abi::{Device, Kernel};
use crate::ops::topk::Shape;
use crate::ops::topk::abi::{Layout, PROBES, RUN_STRIPES};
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
        let (Shape { rows, cols, k, order, .. }, tuning) = (self.shape, self.gpu.tuning);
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
        let ordering = if order == Order::Value { self.ordering() } else { Vec::new() };
        // The sorted runs take the place of the tables.
        let run_bytes = if ordering.len() > 1 { 8 * u64::from(k) } else { 0 };
        let widest = ordering.iter().map(|step| step.layout.parts).max().unwrap_or(1);
        let most_rows =
            blocks.min(SCRATCH_CAP / run_bytes.max(1)).min((self.gpu.device.max_blocks / widest).into());
        let batch = rows.div_ceil(rows.div_ceil(most_rows).max(1)).max(1);
        let worthwhile =
            cols.div_ceil(part_cells).min(tuning.wide_cheap_parts).max(cols.div_ceil(2 * part_cells));
        let parts = ((blocks / batch) as u32).min(worthwhile);

        let rounds = u32::BITS.div_ceil(step.layout.bins.ilog2());
        let kernels = repeat_n(Kernel::Count, rounds as usize).chain([Kernel::Write]);
        let step = Step { layout: Layout { scratch_pitch, ..step.layout }, ..step }.in_parts(parts);
        let numbered = |(kernel, round)| Step { kernel, layout: Layout { round, ..step.layout }, ..step };
        let steps: Vec<Step> = kernels.zip(0..).map(numbered).chain(ordering).collect();
        self.batched(steps, batch, batch * run_bytes.max((parts * 2 * scratch_pitch).into()))
    }

    /// The launches that turn index order into value order.
    fn ordering(&self) -> Vec<Step> {
        let (k, Device { max_threads, max_blocks, .. }, tuning) =
            (self.shape.k, self.gpu.device, self.gpu.tuning);
        let sorting = |capacity| {
            self.step(Kernel::Order, max_threads, Layout { capacity, ..Layout::default() }, 8 * capacity)
        };
        // Short runs are sorted on more SMs, and every winner searches every run.
        let longest = RUN_STRIPES * max_threads;
        let wanted = (k / tuning.order_runs).next_power_of_two().clamp(max_threads, longest);
        let runs = (0..).find_map(|halvings| sorting(wanted >> halvings)).expect("a run of none fits");
        let (length, threads) = (runs.layout.capacity, tuning.interleave_threads.min(max_threads));
        if k <= length {
            vec![runs.in_parts(1)]
        } else if 8 * u64::from(k) <= SCRATCH_CAP && k.div_ceil(threads.min(length)) <= max_blocks {
            let interleave = Step { layout: runs.layout, ..Step::new(Kernel::Interleave, threads, 0) };
            vec![runs.in_parts(k.div_ceil(length)), interleave.in_parts(k.div_ceil(threads))]
        } else {
            vec![sorting(0).expect("every device has room for a histogram").in_parts(1)]
        }
    }
}
