//! Sizes the launches of the indexer's own kernels.

use super::abi::{Device, Kernel, Launch};
use crate::indexer::abi::{Carry, Scoring, Tiling};
use crate::{Flags, Format};

// The kernels' own constants.
const THREADS: u32 = 256;
const WARP_HEADS: u32 = 64;
const ROW_BYTES: u32 = 256;
/// What the smallest tile of the widest keys takes, with the mask of one warp.
const LEAST_SHARED_BYTES: u32 = 56 << 10;

pub(crate) struct Planner {
    pub device: Device,
    pub tensor_cores: bool,
    flags: Flags,
}

/// A block of a scoring kernel.
struct Block {
    kernel: Kernel,
    threads: u32,
    shared_bytes: u32,
    queries: u32,
    cells: u32,
}

impl Planner {
    pub fn new(device: Device, flags: Flags, portable: bool) -> Self {
        let roomy = device.max_threads >= THREADS && device.shared_per_block >= LEAST_SHARED_BYTES;
        Self { device, tensor_cores: device.tensor_cores != 0 && roomy && !portable, flags }
    }

    /// Top-k gives each row a multiprocessor, and groups of queries come in powers of two.
    pub fn busy_rows(&self) -> u32 {
        1 << self.device.multiprocessors.ilog2()
    }

    pub fn scoring(&self, piece: &Scoring) -> (Launch, Tiling) {
        let block = if self.tensor_cores { self.tensor(piece) } else { self.portable() };
        let Block { kernel, threads, shared_bytes, queries, cells } = block;
        let (groups, tiles) = (piece.queries.div_ceil(queries), piece.cols.div_ceil(cells));
        let all_groups = groups * piece.streams;

        // Take the waves of blocks that end soonest. A tensor block fills a multiprocessor, and starting it
        // costs about as much as a tile. Masks make blocks uneven, so each further wave is worth a little.
        let wave = self.device.multiprocessors * if self.tensor_cores { 1 } else { 16 };
        let most_parts = tiles.min(self.device.max_blocks / all_groups);
        let parts = |waves: u32| (waves * wave / all_groups).clamp(1, most_parts);
        let time = |waves| {
            u64::from((parts(waves) * all_groups).div_ceil(wave))
                * u64::from(tiles.div_ceil(parts(waves)) + 1)
        };
        let parts = parts((1..=8).min_by_key(|&waves| time(waves) * u64::from(128 - waves)).unwrap_or(1));

        let warpgroups = (!self.flags.contains(Flags::NO_WARPGROUPS)).into();
        let launch = self.launch(kernel, parts * all_groups, threads, shared_bytes);
        (launch, Tiling { queries, groups, cells, parts, warpgroups })
    }

    pub fn carrying(&self, carry: &Carry) -> Launch {
        let threads = carry.k.min(self.device.max_threads).next_multiple_of(self.device.warp);
        self.launch(Kernel::Carry, carry.rows, threads, 0)
    }

    fn tensor(&self, piece: &Scoring) -> Block {
        // With few heads the work is soon done, and reading the queries of eight warps would be much of it.
        let (kernel, heads, most_warps) = match piece.heads {
            ..=4 => (Kernel::Score4, 4, if piece.queries > self.busy_rows() { 8 } else { 4 }),
            5..=32 => (Kernel::Score32, 32, 8),
            _ => (Kernel::Score64, 64, 8),
        };
        let block = |warps: u32, cells: u32| {
            let queries = warps * WARP_HEADS / heads;
            // As in `Feed`: two tiles of keys, and three of the mask.
            let shared_bytes = cells * (ROW_BYTES + piece.key_bytes) + 3 * queries * (2 * cells + 16);
            Block { kernel, threads: THREADS, shared_bytes, queries, cells }
        };
        let warps = piece.queries.div_ceil(WARP_HEADS / heads).next_power_of_two().min(most_warps);
        // Long tiles have fewer barriers, but are slow to start, so each multiprocessor must get a few.
        let groups = piece.queries.div_ceil(warps * WARP_HEADS / heads) * piece.streams;
        let long = heads > 4 && (piece.cols / 256).saturating_mul(groups) >= 4 * self.device.multiprocessors;
        let sizes = [256, 128, 64].into_iter().skip(usize::from(!long));
        let mut blocks = sizes.map(|cells| block(warps, cells));
        blocks
            .find(|block| block.shared_bytes <= self.device.shared_per_block)
            .unwrap_or_else(|| block(1, 64))
    }

    fn portable(&self) -> Block {
        let threads = self.device.max_threads.min(THREADS / 2);
        Block { kernel: Kernel::ScorePortable, threads, shared_bytes: 0, queries: 8, cells: threads }
    }

    fn launch(&self, kernel: Kernel, blocks: u32, threads: u32, shared_bytes: u32) -> Launch {
        let dependent = self.device.launches_early(self.flags).into();
        Launch { kernel, format: Format::F32, blocks, threads, shared_bytes, dependent }
    }
}
