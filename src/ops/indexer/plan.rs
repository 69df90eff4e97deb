//! The indexer's steps on a GPU: launches, which the stream keeps in order.

use super::abi::{Carry, KEY_VALUES, SCORE_THREADS, Scoring, Tiling, WARP_HEADS};
use super::pieces::Appetite;
use super::steps::Steps;
use crate::Flags;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::abi::{Kernel, Launch};
use crate::gpu::{self, Gpu, SharedMemory};
use crate::ops::topk::{Buffers, Shape};
use crate::ops::{Op, Plan};

/// The shared memory of the smallest tile of the widest keys, with the mask of one warp.
const LEAST_SHARED_BYTES: u32 = 56 << 10;

pub(super) struct Planner {
    gpu: Gpu,
    pub tensor_cores: bool,
}

impl Steps for Planner {
    fn uses_tensor_cores(&self) -> bool {
        self.tensor_cores
    }

    fn appetite(&self) -> Appetite {
        Appetite { rows: self.busy_rows(), most_rows: self.gpu.device.max_blocks.min(1 << 20) }
    }

    fn selection_bytes(&self, shape: &Shape) -> Result<usize> {
        Ok(shape.plan_gpu(self.gpu)?.scratch_size())
    }

    unsafe fn score(&self, scoring: &Scoring, exec: &Exec) -> Result<()> {
        let (launch, tiling) = self.scoring(scoring);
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
        unsafe { gpu::launch(&self.gpu.launch_of(Kernel::Carry, carry.rows, threads, 0), carry, exec) }
    }
}

impl Planner {
    pub fn new(gpu: Gpu, portable: bool) -> Result<Self> {
        gpu.ensure_radix("the indexer")?;
        let roomy =
            gpu.device.max_threads >= SCORE_THREADS && gpu.device.shared_per_block >= LEAST_SHARED_BYTES;
        Ok(Self { gpu, tensor_cores: gpu.device.tensor_cores && roomy && !portable })
    }

    /// Top-k gives each row an SM, and groups of queries come in powers of two.
    fn busy_rows(&self) -> u32 {
        1 << self.gpu.device.sms.ilog2()
    }

    fn scoring(&self, piece: &Scoring) -> (Launch, Tiling) {
        let Gpu { device, tuning, flags, .. } = self.gpu;
        let (launch, tiling) =
            if self.tensor_cores { self.tensor_block(piece) } else { self.portable_block() };
        let (groups, tiles) = (piece.queries.div_ceil(tiling.queries), piece.cols.div_ceil(tiling.cells));
        let all_groups = groups * piece.streams;

        // Take the number of waves that ends soonest. Starting a block costs about as much as a tile.
        let wave = device.sms * if self.tensor_cores { 1 } else { tuning.indexer_portable_blocks };
        let most_parts = tiles.min(device.max_blocks / all_groups);
        let parts = |waves: u32| (waves * wave / all_groups).clamp(1, most_parts);
        let time = |&waves: &u32| {
            u64::from((parts(waves) * all_groups).div_ceil(wave))
                * u64::from(tiles.div_ceil(parts(waves)) + 1)
                * u64::from(tuning.indexer_wave_bonus - waves)
        };
        let parts = parts((1..=tuning.indexer_waves).min_by_key(time).unwrap_or(1));
        let warpgroups = !flags.contains(Flags::NO_WARPGROUPS);
        (Launch { blocks: parts * all_groups, ..launch }, Tiling { groups, parts, warpgroups, ..tiling })
    }

    fn tensor_block(&self, piece: &Scoring) -> (Launch, Tiling) {
        let Gpu { device, tuning, .. } = self.gpu;
        // With few heads the work is soon done, and reading the queries of eight warps would be much of it.
        let (kernel, heads, most_warps) = match piece.heads {
            ..=4 => (Kernel::Score4, 4, if piece.queries > self.busy_rows() { 8 } else { 4 }),
            5..=32 => (Kernel::Score32, 32, 8),
            _ => (Kernel::Score64, 64, 8),
        };
        let block = |warps: u32, cells: u32| {
            // The spare vector in each row of terms spreads the queries over the banks.
            let (queries, terms_pitch) = (warps * WARP_HEADS / heads, 2 * cells + 16);
            let mut memory = SharedMemory { bytes: cells * 2 * KEY_VALUES };
            let landing_offset = memory.add(cells * piece.key_bytes);
            let terms_offsets = [(); 3].map(|()| memory.add(queries * terms_pitch));
            let tiling =
                Tiling { queries, cells, landing_offset, terms_offsets, terms_pitch, ..Tiling::default() };
            (self.gpu.launch_of(kernel, 1, SCORE_THREADS, memory.bytes), tiling)
        };
        let warps = piece.queries.div_ceil(WARP_HEADS / heads).next_power_of_two().min(most_warps);
        let groups = piece.queries.div_ceil(warps * WARP_HEADS / heads) * piece.streams;
        let long =
            heads > 4 && (piece.cols / 256).saturating_mul(groups) >= tuning.indexer_long_tiles * device.sms;
        let mut blocks = [256, 128, 64].into_iter().skip(usize::from(!long)).map(|cells| block(warps, cells));
        blocks.find(|block| block.0.shared_bytes <= device.shared_per_block).unwrap_or_else(|| block(1, 64))
    }

    fn portable_block(&self) -> (Launch, Tiling) {
        let threads = self.gpu.device.max_threads.min(SCORE_THREADS / 2);
        let tiling = Tiling { queries: 8, cells: threads, ..Tiling::default() };
        (self.gpu.launch_of(Kernel::ScorePortable, 1, threads, 0), tiling)
    }
}
