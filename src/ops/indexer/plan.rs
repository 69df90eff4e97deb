//! Plans a launch of each GPU scorer: its block, that block's shared memory, and the grid.

use super::QUANTISED_LOAD_BYTES;
use super::abi::*;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::abi::{Kernel, Launch};
use crate::gpu::{self, Gpu, SharedMemory};
use crate::{Flags, KeyType};

/// The least with which the scorers of halves are planned: one panel of wide heads fits, and the queues.
const LEAST_SHARED_BYTES: u32 = 48 << 10;
/// Their block without cp.async, where operands take more registers.
const LEAST_THREADS: u32 = 256;

#[derive(Clone, Copy)]
pub(super) struct Planner {
    pub gpu: Gpu,
    /// Whether heads and keys are rounded to halves, as all scorers but `score_portable` do.
    pub rounds: bool,
}

/// What `score_many` does with its scores.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Epilogue {
    /// Writes them, and empties the rows' lists if there are any.
    Store,
    /// Lists the cells that pass their row's sampled threshold.
    Sift,
    /// Sifts again the rows whose threshold let too few or too many pass: a warp a row, with no guess.
    Rescue,
}

/// A launch, with the argument that its kernel takes.
pub(super) struct Planned<Call>(Launch, Call);

impl<Call> Planned<Call> {
    /// # Safety
    /// As for `Steps::score`.
    pub unsafe fn run(&self, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { gpu::launch(&self.0, &self.1, exec) }
    }
}

/// A scorer's block, as far as dealing goes. Costs are in any one unit of time.
struct Block {
    queries: u32,
    /// The cells that it takes at once.
    span: u32,
    /// The blocks that share an SM.
    per_sm: u32,
    start_cost: u32,
    span_cost: u32,
}

impl Block {
    /// The grid with the number of waves that ends soonest, and that time.
    fn deal(&self, call: &Scoring, Gpu { device, tuning, .. }: Gpu) -> (Grid, u64) {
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

impl Form {
    /// The slots of a panel that a query's heads take.
    fn padded_heads(&self) -> u32 {
        if self.heads <= 4 { 4 } else { self.heads.next_power_of_two().max(16) }
    }

    /// A key of 256 values takes the registers, or the threads, of two.
    fn halves(&self) -> u32 {
        self.keys.size.div_ceil(128)
    }
}

impl Planner {
    pub fn new(gpu: Gpu, portable: bool) -> Result<Self> {
        gpu.ensure_radix("the indexer")?;
        let device = gpu.device;
        let roomy = device.max_threads >= LEAST_THREADS && device.shared_per_block >= LEAST_SHARED_BYTES;
        // Between a model's other kernels, one that starts early is slower to get its instructions.
        let gpu = Gpu { flags: gpu.flags | Flags::NO_DEPENDENT_LAUNCH, ..gpu };
        Ok(Self { gpu, rounds: roomy && !portable })
    }

    fn launch(&self, kernel: Kernel, call: &Scoring, threads: u32, memory: SharedMemory) -> Launch {
        let blocks = call.slice.streams * call.grid.groups * call.grid.parts;
        self.gpu.launch_of(kernel, blocks, threads, memory.bytes)
    }

    /// Shared memory starts with the panels and their weights.
    fn lay_out_panels(&self, form: &Form, panels: u32, wgmma: bool) -> (SharedMemory, PanelLayout) {
        let mut memory = SharedMemory { bytes: panels * form.halves() * PANEL_BYTES };
        let weights_offset = memory.add(4 * panels * PANEL_HEADS);
        let wgmma = wgmma && self.gpu.has_wgmma();
        (memory, PanelLayout { head_shift: form.padded_heads().ilog2(), weights_offset, wgmma })
    }

    /// `None` without cp.async, if `many` is quicker, or if four warps' keys do not fit shared memory.
    pub fn decode(&self, call: &Scoring) -> Option<Planned<DecodeCall>> {
        let Gpu { device, tuning, .. } = self.gpu;
        let Scoring { form, operands: Operands { visibility, .. }, .. } = call;
        let (queries, key_bytes) = (form.batch.queries, form.keys.bytes);
        let slots = queries.saturating_mul(form.padded_heads());
        // By single warps, more queries gain only if they see different cells, whose products this kernel skips.
        let (most_queries, most_panels) = match self.gpu.has_wgmma() || visibility.sequence_count > 1 {
            true => (tuning.indexer_decode_queries, tuning.indexer_decode_panels),
            false => (2, 1),
        };
        if !device.mma.has_cp_async() || queries > most_queries || slots > most_panels * PANEL_HEADS {
            return None;
        }
        // Neighbouring keys must not start in the same banks.
        let padding = if matches!(form.keys.kind, KeyType::F16 | KeyType::Bf16) { 64 } else { 16 };
        let staging_pitch = key_bytes + if matches!(key_bytes, 128 | 256 | 512) { padding } else { 0 };
        let tile_bytes = device.warp / form.halves() * staging_pitch;
        // A warp's MMA can leave out the empty slots of a panel, and a warpgroup's cannot.
        let (mut memory, panels) = self.lay_out_panels(form, slots.div_ceil(PANEL_HEADS), slots > 4);
        let fitting = device.shared_per_block.saturating_sub(memory.bytes) / (ROSTER_BYTES + tile_bytes);
        let warps = fitting.min(MANY_THREADS.min(device.max_threads) / device.warp);
        let warps = if panels.wgmma { warps / 4 * 4 } else { warps };
        if warps < 4 {
            return None;
        }
        let block = Block { queries, span: device.warp, per_sm: 1, start_cost: warps, span_cost: 1 };
        let call = DecodeCall {
            scoring: Scoring { grid: block.deal(call, self.gpu).0, ..*call },
            panels,
            rosters_offset: memory.add(warps * ROSTER_BYTES),
            staging_offset: memory.add(warps * tile_bytes),
            staging_pitch,
            copy_bytes: form.keys.alignment(QUANTISED_LOAD_BYTES),
            key_reciprocal: u32::MAX / key_bytes + 1,
        };
        Some(Planned(self.launch(Kernel::ScoreDecode, &call.scoring, warps * device.warp, memory), call))
    }

    /// Larger groups read the keys less often, and smaller ones start sooner.
    pub fn many(&self, call: &Scoring, epilogue: Epilogue, lists: Shortlists) -> Planned<ManyCall> {
        let (Gpu { device, tuning, .. }, form) = (self.gpu, &call.form);
        let (stores, rescues) = (epilogue == Epilogue::Store, epilogue == Epilogue::Rescue);
        let kernel = if stores { Kernel::ScoreMany } else { Kernel::SiftMany };
        let most_threads = if device.mma.has_cp_async() { MANY_THREADS } else { LEAST_THREADS };
        let threads = if rescues { device.warp } else { most_threads.min(device.max_threads) };
        let (panel_queries, has_bits) =
            (PANEL_HEADS / form.padded_heads(), !call.operands.visibility.visible.is_null());
        let side_by_side = threads.min(4 * device.warp) / form.halves();

        let with_panels = |panels: u32| {
            let queries = panels * panel_queries;
            // Looking for the visible cells reads a word of each query's, so it pays only for a small group.
            let packs = epilogue == Epilogue::Sift && has_bits && queries <= tuning.indexer_packed_queries;
            let span = if packs { PACKED_LANE_CELLS * device.warp } else { side_by_side };
            let start_cost =
                tuning.indexer_start_cycles + tuning.indexer_panel_start_cycles * panels * form.halves();
            let span_cost =
                span / side_by_side * (tuning.indexer_key_cycles + tuning.indexer_panel_cycles * panels);
            let (grid, time) = match rescues {
                true => (Grid { queries: 1, groups: call.slice.queries, span, parts: 1 }, 0),
                false => Block { queries, span, per_sm: 1, start_cost, span_cost }.deal(call, self.gpu),
            };
            let (mut memory, panels) = self.lay_out_panels(form, panels, !rescues);
            let call = ManyCall {
                scoring: Scoring { grid, ..*call },
                panels,
                lists,
                queries_offset: memory.add(queries * QUERY_BYTES),
                bounds_offset: memory.add(BOUNDS_BYTES),
                queues_offset: memory.add(if stores { 0 } else { threads * QUEUE_LANE_BYTES }),
                rescues,
            };
            (time, Planned(self.launch(kernel, &call.scoring, threads, memory), call))
        };
        let most_panels = if rescues { 1 } else { call.slice.queries.div_ceil(panel_queries) };
        // A group with the queries of two sequences scores the cells of both. Batches are often divided by halves.
        let fitting = (1..=most_panels.min(tuning.indexer_panels))
            .filter(|panels| !has_bits || panels.is_power_of_two())
            .map(with_panels)
            .take_while(|(_, Planned(launch, _))| launch.shared_bytes <= device.shared_per_block);
        fitting.min_by_key(|(time, _)| *time).expect("one panel fits").1
    }

    pub fn portable(&self, call: &Scoring) -> Planned<Scoring> {
        let (threads, per_sm) =
            (self.gpu.device.max_threads.min(128), self.gpu.tuning.indexer_portable_blocks);
        let block =
            Block { queries: 8, span: threads / call.form.halves(), per_sm, start_cost: 1, span_cost: 1 };
        let call = Scoring { grid: block.deal(call, self.gpu).0, ..*call };
        Planned(self.launch(Kernel::ScorePortable, &call, threads, SharedMemory::default()), call)
    }
}
