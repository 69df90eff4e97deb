//! The indexer's steps on a GPU: launches, which the stream keeps in order.

use super::abi::{
    BOUNDS_BYTES, Carry, FEW_THREADS, Form, MANY_THREADS, Operands, PACKED_SPAN, PANEL_HEADS, QUERY_BYTES,
    QUEUE_PLACES, SAMPLE_SHIFT, ScorePass, Scoring, Tiling,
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

/// The shared memory of the smallest tile of the widest keys, with the mask of one warp.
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
        let (launch, tiling) = match (self.tensor_cores, self.takes_many(&scoring.form, &scoring.operands)) {
            (true, true) => self.many(scoring),
            (true, false) => self.few(scoring),
            (false, _) => self.portable(scoring),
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
        Ok(Self { gpu, tensor_cores: device.tensor_cores && roomy && !shape.portable, large, huge })
    }

    /// Whether `score_many` may serve the form, with some operands.
    pub fn may_take_many(&self, form: &Form) -> bool {
        self.tensor_cores && (self.large || form.head_size != HEAD_SIZE as u32)
    }

    /// The two tensor kernels add in different orders, so this must not depend on k, the cap or the flags.
    pub fn takes_many(&self, form: &Form, from: &Operands) -> bool {
        let only_many_can = form.head_size != HEAD_SIZE as u32 || !from.key_scales.is_null();
        let hides = !from.starts.is_null() || !from.visible.is_null();
        // `score_few` is at its best with 32 heads and keys that it need not convert.
        let pays_when_huge = form.heads > 32 || form.key_type != KeyType::F16;
        only_many_can
            || self.large && (hides || form.heads <= self.gpu.tuning.indexer_many_heads)
            || self.huge && pays_when_huge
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

    /// Larger groups read the keys less often, and smaller ones start sooner.
    fn many(&self, call: &Scoring) -> (Launch, Tiling) {
        let Gpu { device, tuning, flags, .. } = self.gpu;
        let Form { heads, head_size, .. } = call.form;
        let (rescues, sifts) = (call.pass == ScorePass::Rescue, call.pass == ScorePass::Sift);
        let padded_heads = if heads <= 4 { 4 } else { heads.next_power_of_two().max(16) };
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
        let fitting = (1..=most_panels.min(tuning.indexer_panels))
            .map(with_panels)
            .take_while(|plan| plan.1.shared_bytes <= device.shared_per_block);
        let (_, launch, tiling) = fitting.min_by_key(|plan| plan.0).expect("one panel fits");
        (launch, tiling)
    }

    fn few(&self, call: &Scoring) -> (Launch, Tiling) {
        let (Gpu { device, tuning, flags, .. }, from, queries) =
            (self.gpu, &call.operands, call.slice.queries);
        // With few heads the work is soon done, and reading the queries of eight warps would be much of it.
        let (kernel, heads, most_warps) = match call.form.heads {
            ..=4 => (Kernel::Score4, 4, if queries > self.appetite().rows { 8 } else { 4 }),
            5..=32 => (Kernel::Score32, 32, 8),
            _ => (Kernel::Score64, 64, 8),
        };
        let warps = queries.div_ceil(PANEL_HEADS / heads).next_power_of_two().min(most_warps);
        let groups = queries.div_ceil(warps * PANEL_HEADS / heads);
        let warpgroups = !flags.contains(Flags::NO_WARPGROUPS);
        // Only such keys are known to be wanted, and to lie in one run, before anything has been read.
        let known = from.pages.is_null()
            && from.starts.is_null()
            && from.lengths.is_null()
            && from.key_strides[0] == call.form.key_bytes.into();
        let prefetched_bytes = if known && warpgroups && groups == 1 && call.form.key_type == KeyType::F16 {
            tuning.indexer_prefetched_bytes
        } else {
            0
        };
        let block = |warps: u32, span: u32| {
            // The spare vector in each row of terms spreads the queries over the banks.
            let (queries, terms_pitch) = (warps * PANEL_HEADS / heads, 2 * span + 16);
            let mut memory = SharedMemory { bytes: span * 2 * HEAD_SIZE as u32 };
            let tiling = Tiling {
                queries,
                span,
                landing_offset: memory.add(span * call.form.key_bytes),
                terms_offsets: [(); 3].map(|()| memory.add(queries * terms_pitch)),
                terms_pitch,
                weights_offset: memory.add(4 * warps * PANEL_HEADS),
                factors_offset: memory.add(4 * span),
                prefetched_tiles: prefetched_bytes / (span * call.form.key_bytes),
                warpgroups,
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
