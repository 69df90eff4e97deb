//! Chooses among the radix kernels, and plans those that give a row one block or less.

use super::{GpuPlan, Planner, Step};
use crate::Order;
use crate::gpu::abi::Kernel;
use crate::ops::topk::Shape;
use crate::ops::topk::abi::{
    DEPTH, EDGES, FEW, GUARD_STRIPES, HANDFUL, LANE_CELLS, Layout, MOST_STRIPES, SMALL_BLOCK,
};

/// The most scratch that a radix plan asks for.
pub(super) const SCRATCH_CAP: u64 = 4_000_000;

impl Planner {
    pub(super) fn radix(&self) -> GpuPlan {
        let single = |step| self.plan([step]);
        (self.lanes().or_else(|| self.whole_rows()).or_else(|| self.resident()).map(single))
            .or_else(|| self.split([Kernel::Split, Kernel::Merge]))
            .or_else(|| self.rows(Kernel::Rows).filter(|_| !self.wide_is_faster()).map(single))
            .unwrap_or_else(|| self.wide())
    }

    /// A warp a row.
    fn lanes(&self) -> Option<Step> {
        let (Shape { rows, cols, k, .. }, warp, tuning) = (self.shape, self.gpu.device.warp, self.gpu.tuning);
        // With SMs to spare, a whole block and its shortcut beat a warp on the longer rows.
        let idle = k <= HANDFUL && self.rows_per_sm() == 1;
        let cells = if idle { tuning.lanes_cells_when_idle.min(LANE_CELLS) } else { LANE_CELLS };
        let threads = self.gpu.whole_warps(rows.min(tuning.lanes_rows.into()) as u32 * warp);
        let step = Step { rows: threads / warp, ..Step::new(Kernel::Lanes, threads, 0) };
        (k <= u32::BITS && cols <= cells * warp).then_some(step)
    }

    /// Every cell wins, and none needs reading.
    fn whole_rows(&self) -> Option<Step> {
        let Shape { cols, k, order, .. } = self.shape;
        let step = self.step(Kernel::Resident, self.gpu.whole_warps(cols / 4), Layout::default(), 0);
        step.filter(|_| k == cols && order != Order::Value)
    }

    /// A block holds the row in registers. It selects once where a scan selects twice, but works harder on each
    /// cell that a scan would drop.
    fn resident(&self) -> Option<Step> {
        let (Shape { cols, k, order, .. }, tuning) = (self.shape, self.gpu.tuning);
        let (most_threads, crowded) = (self.gpu.device.max_threads, self.rows_per_sm() > 1);
        let (per_thread, per_winner) = match (k <= HANDFUL, crowded, self.is_mostly_idle()) {
            (true, true, _) => (tuning.resident_handful_cells_when_crowded, 0),
            (true, _, true) => (tuning.resident_handful_cells_when_idle, 0),
            (_, true, _) => {
                (tuning.resident_cells_when_crowded, tuning.resident_cells_per_winner_when_crowded)
            }
            (_, _, true) => (tuning.resident_cells_when_idle, tuning.resident_cells_per_winner),
            _ => (tuning.resident_cells, tuning.resident_cells_per_winner),
        };
        let worthwhile = k.saturating_mul(per_winner).saturating_add(per_thread * most_threads);
        if cols > worthwhile.min(MOST_STRIPES * most_threads) {
            return None;
        }
        let spreads = !crowded && cols <= tuning.resident_spread_cells * most_threads;
        let takes_shortcut = k <= HANDFUL && cols <= MOST_STRIPES * SMALL_BLOCK;
        let threads = if takes_shortcut { SMALL_BLOCK.min(most_threads) } else { most_threads };
        let stripes = cols.div_ceil(threads).next_multiple_of(4).max(GUARD_STRIPES >> u32::from(spreads));
        let sorted = if order == Order::Value { k } else { 0 };
        self.step(
            Kernel::Resident,
            self.gpu.whole_warps(cols.div_ceil(stripes)),
            Layout::default(),
            8 * sorted,
        )
    }

    /// A block scans each row. Blocks that share an SM keep its loads going while one of them selects.
    pub(super) fn rows(&self, kernel: Kernel) -> Option<Step> {
        let (Shape { cols, k, .. }, tuning) = (self.shape, self.gpu.tuning);
        let (most_threads, sharing) =
            (self.gpu.device.max_threads, self.rows_per_sm().min(tuning.rows_blocks_per_sm));
        let smallest = if sharing > 2 && k <= FEW / 2 { most_threads / 8 } else { most_threads / 4 };
        let busy =
            cols / (tuning.rows_cells_per_thread * sharing.min(2)) + k / tuning.rows_winners_per_thread;
        let wanted = (most_threads / sharing.next_power_of_two()).min(busy.max(smallest));
        let threads = self.holding(k.saturating_mul(2).max(self.least_capacity(k)), wanted);
        let capacity = (tuning.rows_buffer_margin * self.candidates(k, self.vectors(), threads)) as u32;
        let layout =
            Layout { resident: self.longest_short_row(threads), capacity, mergers: 1, ..Layout::default() };
        self.selecting(kernel, threads, layout)
    }

    /// The longest row that a scanning block holds in registers instead. A scan needs a whole vector, so the
    /// very shortest rows are always held.
    pub(super) fn longest_short_row(&self, threads: u32) -> u32 {
        if self.holds_short_rows {
            (GUARD_STRIPES * threads).min(self.shape.cols - 1).max(EDGES)
        } else {
            EDGES
        }
    }

    /// The cells of `vectors` that will pass the kernels' `Scan::likely_threshold`, if neighbours do not correlate.
    pub(super) fn candidates(&self, wanted: u32, vectors: u32, threads: u32) -> f64 {
        let warp = self.gpu.device.warp;
        let passes = f64::from(vectors.div_ceil(DEPTH * threads).max(1));
        let [wanted, vectors, cells] = [wanted, vectors.max(1), self.vector_cells()].map(f64::from);
        let mean = wanted / passes;
        let mut maxima = (mean + 11.0 * mean.sqrt() + 8.0).max(f64::from(DEPTH * warp * 5 / 4)).min(wanted);
        if wanted <= f64::from(HANDFUL) && threads <= SMALL_BLOCK {
            // The shortcut sees only the best of each lane's group, so its threshold is a little lower.
            maxima = -f64::from(warp) * (1.0 - wanted / f64::from(warp)).ln();
        }
        let passing_vectors = (maxima * passes / vectors).min(1.0);
        vectors * cells * (1.0 - (1.0 - passing_vectors).powf(1.0 / cells))
    }

    pub(super) fn vectors(&self) -> u32 {
        self.shape.cols / self.vector_cells()
    }

    pub(super) fn rows_per_sm(&self) -> u32 {
        self.shape.rows.div_ceil(self.gpu.device.sms.into()).clamp(1, u32::MAX.into()) as u32
    }
}
