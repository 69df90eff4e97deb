//! Deals the queries and the columns of a scorer's launch to its blocks.

use super::abi::{Columns, Grid, SAMPLE_SHIFT, Scoring};
use crate::gpu::Gpu;

/// A scorer's block, as far as dealing goes. Costs are in any one unit of time.
pub(super) struct Block {
    pub queries: u32,
    /// The cells that it takes at once.
    pub span: u32,
    /// The blocks that share an SM.
    pub per_sm: u32,
    pub start_cost: u32,
    pub span_cost: u32,
}

impl Block {
    /// The grid with the number of waves that ends soonest, and that time.
    pub fn deal(&self, call: &Scoring, Gpu { device, tuning, .. }: Gpu) -> (Grid, u64) {
        let shift = if call.columns == Columns::Sampled { SAMPLE_SHIFT } else { 0 };
        let spans = ((call.end_col - call.first_col) >> shift).div_ceil(self.span);
        let groups = call.slice.queries.div_ceil(self.queries);
        let (all_groups, wave) = (groups * call.slice.streams, device.sms * self.per_sm);
        let timed = (1..=tuning.indexer_waves).map(|waves| {
            let parts = (waves * wave / all_groups).clamp(1, spans.min(device.max_blocks / all_groups));
            let waves = (parts * all_groups).div_ceil(wave);
            let each =
                u64::from(self.start_cost) + u64::from(self.span_cost) * u64::from(spans.div_ceil(parts));
            let discount = tuning.indexer_wave_bonus - waves.min(tuning.indexer_waves);
            (each.saturating_mul(u64::from(waves) * u64::from(discount)), parts)
        });
        let (time, parts) = timed.min().expect("there is a first wave");
        (Grid { queries: self.queries, groups, span: self.span, parts }, time)
    }
}
