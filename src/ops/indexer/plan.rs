//! The indexer's steps on a GPU: launches, which the stream keeps in order.

use super::abi::{
    BOUNDS_BYTES, Carry, FEW_THREADS, Form, MANY_THREADS, Operands, PACKED_SPAN, PANEL_HEADS, QUERY_BYTES,
    QUEUE_PLACES, ROSTER_BYTES, SAMPLE_SHIFT, ScorePass, Scoring, SeenCall, Tiling,
};
use super::pieces::Appetite;
use super::steps::Steps;
use super::{HEAD_SIZE, IndexerShape};
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::abi::{Kernel, Launch};
use crate::gpu::{self, Gpu, SharedMemory};
use crate::ops::topk::abi::CONTROL_BYTES;
use crate::ops::topk::{Buffers, Shape};
use crate::ops::{Op, Plan};
use crate::{Flags, KeyType};
use std::ops::Range;

/// Enough for the smallest block of `score_few` or `score_many`.
const LEAST_SHARED_BYTES: u32 = 56 << 10;
const WARPGROUP_THREADS: u32 = 128;

#[derive(Clone, Copy)]
pub(super) struct Planner {
    pub gpu: Gpu,
    pub tensor_cores: bool,
    /// Whether the matrix of scores is large, in long rows.
    large: bool,
    /// Whether it is so large that sifting pays for the slower products of many heads.
    huge: bool,
    /// Those of a stream, in the whole call.
    queries: u32,
}

impl Steps for Planner {
    fn uses_tensor_cores(&self) -> bool {
        self.tensor_cores
    }

    fn appetite(&self) -> Appetite {
        // Top-k gives each row an SM.
        Appetite {
            rows: 1 << self.gpu.device.sms.ilog2(),
            most_rows: self.gpu.device.max_blocks.min(1 << 20),
        }
    }

    fn selection_bytes(&self, shape: &Shape) -> Result<usize> {
        Ok(shape.plan_gpu(self.gpu)?.scratch_size())
    }

    unsafe fn live_cols(&self, scoring: &Scoring) -> Range<u32> {
        scoring.first_col..scoring.end_col
    }

    unsafe fn score(&self, scoring: &Scoring, exec: &Exec) -> Result<()> {
        let (launch, tiling) = if !self.tensor_cores {
            self.portable(scoring)
        } else if self.takes_decode(&scoring.form, &scoring.operands) {
            self.decode(scoring).unwrap_or_else(|| self.many(scoring))
        } else if self.takes_many(&scoring.form, &scoring.operands) {
            self.many(scoring)
        } else {
            self.few(scoring)
        };
        // SAFETY: the caller's promise.
        unsafe { gpu::launch(&launch, &Scoring { tiling, ..*scoring }, exec) }
    }

    unsafe fn select(&self, shape: &Shape, buffers: &Buffers, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { shape.plan_gpu(self.gpu)?.run(buffers, exec) }
    }

    unsafe fn carry(&self, carry: &Carry, exec: &Exec) -> Result<()> {
        let threads = carry.k.min(self.gpu.device.max_threads).next_multiple_of(self.gpu.device.warp);
        // SAFETY: the caller's promise.
        unsafe {
            gpu::launch(&self.gpu.launch_of(Kernel::Carry, carry.rows, threads, CONTROL_BYTES), carry, exec)
        }
    }

    unsafe fn pick_seen(&self, call: &SeenCall, exec: &Exec) -> Result<()> {
        let Scoring { form, slice, .. } = call.scoring;
        let threads = form.cols.min(self.gpu.device.max_threads).next_multiple_of(self.gpu.device.warp);
        let launch = self.gpu.launch_of(Kernel::PickSeen, slice.rows(), threads, CONTROL_BYTES);
        let tiling = Tiling { queries: 1, groups: slice.queries, parts: 1, ..Tiling::default() };
        // SAFETY: the caller's promise.
        unsafe {
            gpu::launch(&launch, &SeenCall { scoring: Scoring { tiling, ..call.scoring }, ..*call }, exec)
        }
    }
}

/// The slots of a panel that a query's heads take.
fn padded(heads: u32) -> u32 {
    if heads <= 4 { 4 } else { heads.next_power_of_two().max(16) }
}

/// Whether `score_few` can read the keys.
fn suits_few(form: &Form, from: &Operands) -> bool {
    form.key_type == KeyType::F16 && form.head_size == HEAD_SIZE as u32 && from.key_scales.is_null()
}

/// Whether the queries of a stream may well see different parts of it.
fn hides(from: &Operands) -> bool {
    !from.starts.is_null() || !from.visible.is_null()
}

/// What a block costs, in any unit of time.
struct Cost {
    start: u64,
    span: u64,
}

impl Planner {
    pub fn new(gpu: Gpu, shape: &IndexerShape) -> Result<Self> {
        gpu.ensure_radix("the indexer")?;
        let (Gpu { device, tuning, .. }, Shape { rows, cols, .. }) = (gpu, shape.top);
        let roomy = device.max_threads >= FEW_THREADS && device.shared_per_block >= LEAST_SHARED_BYTES;
        let large = rows.saturating_mul(cols.into()) > tuning.indexer_many_scores * u64::from(device.sms)
            && cols >= tuning.indexer_many_cells * device.max_threads;
        let huge =
            large && rows.saturating_mul(cols.into()) > tuning.indexer_huge_scores * u64::from(device.sms);
        Ok(Self {
            gpu,
            tensor_cores: device.tensor_cores && roomy && !shape.portable,
            large,
            huge,
            queries: shape.queries,
        })
    }

    /// Whether `score_many` may serve the form, with some operands.
    pub fn may_take_many(&self, form: &Form) -> bool {
        self.tensor_cores && (self.large || form.head_size != HEAD_SIZE as u32)
    }

    /// `score_few` adds in another order than `score_decode` and `score_many` do, so this and `takes_many` must not
    /// depend on k, the cap or the flags.
    fn takes_decode(&self, form: &Form, from: &Operands) -> bool {
        let tuning = self.gpu.tuning;
        let most_panels =
            if hides(from) { tuning.indexer_decode_hiding_panels } else { tuning.indexer_decode_panels };
        // Where both can serve, `score_decode` starts sooner, and `score_few` has less to do for each key.
        let is_brief = form.heads <= 4 || form.cols < tuning.indexer_decode_cells * self.gpu.device.sms;
        let beats_few = hides(from) || self.queries == 1 && (is_brief || !from.pages.is_null());
        self.queries <= tuning.indexer_decode_queries
            && self.queries * padded(form.heads) <= most_panels * PANEL_HEADS
            && (beats_few || !suits_few(form, from))
    }

    pub fn takes_many(&self, form: &Form, from: &Operands) -> bool {
        let few_heads = form.heads <= self.gpu.tuning.indexer_many_heads;
        form.head_size != HEAD_SIZE as u32
            || !suits_few(form, from) && !self.takes_decode(form, from)
            || form.heads <= 4 && self.queries > self.appetite().rows
            || self.large && (hides(from) || few_heads)
            // `score_few` is at its best with 32 heads.
            || self.huge && form.heads > 32
    }

    /// Divides the columns among the number of waves that ends soonest, and returns that time too.
    fn spread(
        &self,
        call: &Scoring,
        block: Launch,
        tiling: Tiling,
        wave: u32,
        cost: Cost,
    ) -> (u64, Launch, Tiling) {
        let Gpu { device, tuning, .. } = self.gpu;
        let shift = if call.pass == ScorePass::Sample { SAMPLE_SHIFT } else { 0 };
        let spans = ((call.end_col - call.first_col) >> shift).div_ceil(tiling.span);
        let groups = call.slice.queries.div_ceil(tiling.queries);
        let all_groups = groups * call.slice.streams;
        let most_parts =
            if call.pass == ScorePass::Rescue { 1 } else { spans.min(device.max_blocks / all_groups) };
        let timed = (1..=tuning.indexer_waves).map(|waves| {
            let parts = (waves * wave / all_groups).clamp(1, most_parts);
            let (waves, each) = (
                (parts * all_groups).div_ceil(wave),
                cost.start + cost.span * u64::from(spans.div_ceil(parts)),
            );
            let discount = tuning.indexer_wave_bonus - waves.min(tuning.indexer_waves);
            (each.saturating_mul(u64::from(waves) * u64::from(discount)), parts)
        });
        let (time, parts) = timed.min().expect("there is a first wave");
        (time, Launch { blocks: parts * all_groups, ..block }, Tiling { groups, parts, ..tiling })
    }

    /// The tiles of `cells` keys that a block asks for before the previous kernel has ended.
    fn prefetched_tiles(&self, call: &Scoring, cells: u32) -> u32 {
        let (from, key_bytes) = (&call.operands, call.form.key_bytes);
        // Only such keys are likely to be wanted, and known to lie in one run, before anything has been read.
        let known = from.pages.is_null()
            && from.starts.is_null()
            && from.lengths.is_null()
            && from.key_strides[0] == key_bytes.into();
        let prefetches = known && !self.gpu.flags.contains(Flags::NO_WARPGROUPS);
        if prefetches { self.gpu.tuning.indexer_prefetched_bytes / (cells * key_bytes) } else { 0 }
    }

    /// `None` if the pass sifts, or a warpgroup's keys do not fit shared memory.
    fn decode(&self, call: &Scoring) -> Option<(Launch, Tiling)> {
        let Gpu { device, flags, .. } = self.gpu;
        let Form { heads, head_size, key_type, key_bytes, .. } = call.form;
        let (slots, halves) = (self.queries * padded(heads), head_size.div_ceil(128));
        // Neighbouring keys must not start in the same banks.
        let padding = if matches!(key_type, KeyType::F16 | KeyType::Bf16) { 64 } else { 16 };
        let landing_pitch = key_bytes + if matches!(key_bytes, 128 | 256 | 512) { padding } else { 0 };
        let tile_bytes = device.warp / halves * landing_pitch;

        let mut memory = SharedMemory { bytes: slots.next_multiple_of(PANEL_HEADS) * halves * 256 };
        let weights_offset = memory.add(4 * slots.next_multiple_of(PANEL_HEADS));
        let fitting = device.shared_per_block.saturating_sub(memory.bytes) / (ROSTER_BYTES + tile_bytes);
        // Idle warps would hold the registers with which the next kernel could start early.
        let runs = (call.end_col - call.first_col).div_ceil(device.warp).saturating_mul(call.slice.streams);
        let busy = runs.div_ceil(device.sms).next_multiple_of(4).max(8);
        let warps = fitting.min(busy).min(MANY_THREADS.min(device.max_threads) / device.warp) / 4 * 4;
        if warps == 0 || !matches!(call.pass, ScorePass::Matrix | ScorePass::Piece) {
            return None;
        }
        let tiling = Tiling {
            queries: self.queries,
            span: device.warp,
            head_shift: padded(heads).ilog2(),
            weights_offset,
            queues_offset: memory.add(warps * ROSTER_BYTES),
            landing_offset: memory.add(warps * tile_bytes),
            landing_pitch,
            copied_bytes: key_type.alignment().min(1 << key_bytes.trailing_zeros()) as u32,
            key_reciprocal: u32::MAX / key_bytes + 1,
            prefetched_tiles: self.prefetched_tiles(call, device.warp),
            // One warp can leave out the empty slots of a panel, and a warpgroup cannot.
            warpgroups: !flags.contains(Flags::NO_WARPGROUPS) && slots > 4,
            ..Tiling::default()
        };
        let block = self.gpu.launch_of(Kernel::ScoreDecode, 1, warps * device.warp, memory.bytes);
        let (_, launch, tiling) =
            self.spread(call, block, tiling, device.sms, Cost { start: warps.into(), span: 1 });
        Some((launch, tiling))
    }

    /// Larger groups read the keys less often, and smaller ones start sooner.
    fn many(&self, call: &Scoring) -> (Launch, Tiling) {
        let Gpu { device, tuning, flags, .. } = self.gpu;
        let Form { heads, head_size, .. } = call.form;
        let (rescues, sifts) = (call.pass == ScorePass::Rescue, call.pass == ScorePass::Sift);
        let padded_heads = padded(heads);
        let threads = if rescues { device.warp } else { MANY_THREADS.min(device.max_threads) };
        // A key of 256 values takes the registers of two.
        let halves = head_size.div_ceil(128);
        let side_by_side = threads.min(WARPGROUP_THREADS) / halves;
        let aligned = (call.scores.addr() | call.scores_stride as usize).is_multiple_of(16);

        let with_panels = |panels: u32| {
            let (slots, room) = (panels * PANEL_HEADS, panels * PANEL_HEADS / padded_heads);
            let queries = if rescues { 1 } else { room };
            let mut memory = SharedMemory { bytes: slots * halves * 256 };
            // Looking for the visible cells reads a word of each query's, so it pays only for a small group.
            let packs = sifts && !call.operands.visible.is_null() && queries <= tuning.indexer_packed_queries;
            let tiling = Tiling {
                queries,
                span: if packs { PACKED_SPAN } else { side_by_side },
                head_shift: padded_heads.ilog2(),
                weights_offset: memory.add(4 * slots),
                queries_offset: memory.add(room * QUERY_BYTES),
                bounds_offset: memory.add(BOUNDS_BYTES),
                queues_offset: memory.add(if sifts || rescues {
                    threads / device.warp * QUEUE_PLACES * 12
                } else {
                    0
                }),
                warpgroups: !rescues && !flags.contains(Flags::NO_WARPGROUPS),
                writes_vectors: padded_heads <= 16
                    && halves == 1
                    && aligned
                    && !sifts
                    && !rescues
                    && call.slice.queries > 4,
                ..Tiling::default()
            };
            let cost = Cost {
                start: (tuning.indexer_start_cycles + tuning.indexer_panel_start_cycles * panels * halves)
                    .into(),
                span: u64::from(
                    tiling.span / side_by_side
                        * (tuning.indexer_key_cycles + tuning.indexer_panel_cycles * panels),
                ),
            };
            self.spread(
                call,
                self.gpu.launch_of(Kernel::ScoreMany, 1, threads, memory.bytes),
                tiling,
                device.sms,
                cost,
            )
        };
        let most_panels = if rescues { 1 } else { call.slice.queries.div_ceil(PANEL_HEADS / padded_heads) };
        // A group with the queries of two sequences scores the cells of both. Batches are often divided by halves.
        let fitting = (1..=most_panels.min(tuning.indexer_panels))
            .filter(|panels| call.operands.visible.is_null() || panels.is_power_of_two())
            .map(with_panels)
            .take_while(|plan| plan.1.shared_bytes <= device.shared_per_block);
        let (_, launch, tiling) = fitting.min_by_key(|plan| plan.0).expect("one panel fits");
        (launch, tiling)
    }

    fn few(&self, call: &Scoring) -> (Launch, Tiling) {
        let (Gpu { device, tuning, flags, .. }, queries) = (self.gpu, call.slice.queries);
        // With few heads the work is soon done, and reading the queries of eight warps would be much of it.
        let (kernel, heads, most_warps) = match call.form.heads {
            ..=4 => (Kernel::Score4, 4, 4),
            5..=32 => (Kernel::Score32, 32, 8),
            _ => (Kernel::Score64, 64, 8),
        };
        let warps = queries.div_ceil(PANEL_HEADS / heads).next_power_of_two().min(most_warps);
        let groups = queries.div_ceil(warps * PANEL_HEADS / heads);
        let block = |warps: u32, span: u32| {
            // The spare vector in each row of terms spreads the queries over the banks.
            let (queries, terms_pitch) = (warps * PANEL_HEADS / heads, 2 * span + 16);
            let mut memory = SharedMemory { bytes: span * call.form.key_bytes };
            let tiling = Tiling {
                queries,
                span,
                landing_offset: memory.add(span * call.form.key_bytes),
                terms_offsets: [(); 3].map(|()| memory.add(queries * terms_pitch)),
                terms_pitch,
                weights_offset: memory.add(4 * warps * PANEL_HEADS),
                prefetched_tiles: if groups == 1 { self.prefetched_tiles(call, span) } else { 0 },
                warpgroups: !flags.contains(Flags::NO_WARPGROUPS),
                ..Tiling::default()
            };
            (self.gpu.launch_of(kernel, 1, FEW_THREADS, memory.bytes), tiling)
        };
        let long_tiles = ((call.end_col - call.first_col) / 256).saturating_mul(groups * call.slice.streams);
        let long = heads > 4 && long_tiles >= tuning.indexer_long_tiles * device.sms;
        let mut blocks = [256, 128, 64].into_iter().skip(usize::from(!long)).map(|span| block(warps, span));
        let (block, tiling) = blocks
            .find(|block| block.0.shared_bytes <= device.shared_per_block)
            .unwrap_or_else(|| block(1, 64));
        // Starting a block costs about as much as a tile.
        let (_, launch, tiling) = self.spread(call, block, tiling, device.sms, Cost { start: 1, span: 1 });
        (launch, tiling)
    }

    fn portable(&self, call: &Scoring) -> (Launch, Tiling) {
        let Gpu { device, tuning, .. } = self.gpu;
        let threads = device.max_threads.min(128);
        // Two threads share a key of 256 values.
        let tiling =
            Tiling { queries: 8, span: threads / call.form.head_size.div_ceil(128), ..Tiling::default() };
        let (block, wave) = (
            self.gpu.launch_of(Kernel::ScorePortable, 1, threads, 0),
            device.sms * tuning.indexer_portable_blocks,
        );
        let (_, launch, tiling) = self.spread(call, block, tiling, wave, Cost { start: 1, span: 1 });
        (launch, tiling)
    }
}
