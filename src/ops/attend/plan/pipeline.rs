//! How a block of attention lays out its shared memory.

use super::AttendPlan;
use crate::KeyType;
use crate::gpu::SharedMemory;
use crate::gpu::abi::{Kernel, MmaKind};
use crate::ops::attend::abi::*;
use crate::ops::attend::cells::QUANTISED_LOAD_BYTES;
use crate::ops::cache::abi::RowFormat;

impl Ring {
    /// Each buffer has two arrays of these sizes. An empty second one stands for the first.
    fn new(memory: &mut SharedMemory, count: u32, [first, second]: [u32; 2]) -> Self {
        let start = memory.add(count * (first + second));
        let (pitch, offsets) = (first + second, [start, start + if second > 0 { first } else { 0 }]);
        Self {
            count,
            reciprocal: (u32::MAX / count).wrapping_add(1),
            pitch: if count > 1 { pitch } else { 0 },
            offsets,
        }
    }
}

impl AttendPlan {
    /// The shared memory of each of so many blocks on an SM. Each costs a kilobyte on top.
    pub(super) fn room(&self, blocks: u32) -> u32 {
        (self.gpu.device.shared_per_block + 1024) / blocks - 1024
    }

    /// The deepest pipeline that fits beside the SM's other blocks, with its bytes. `None` if none does.
    pub fn pipeline(&self, has_bias: bool) -> Option<(Pipeline, u32)> {
        let blocks = self.blocks_per_sm();
        let depths = match (self.variant.is_hopper(), self.converts()) {
            (true, true) => 1..=1,
            (true, false) => 2..=2,
            // Blocks that share an SM hide each other's loads, and gain more from a long roster.
            _ if blocks > 1 || self.variant.is_one_warp() || !self.gpu.device.mma.has_cp_async() => 1..=1,
            _ => 1..=MOST_AHEAD,
        };
        depths.rev().find_map(|ahead| self.lay_out(ahead, has_bias, self.room(blocks)))
    }

    pub(super) fn lay_out(&self, ahead: u32, has_bias: bool, room: u32) -> Option<(Pipeline, u32)> {
        let (cells, variant, tile_cells) =
            (&self.shape.cells, &self.variant, self.variant.block().tile_cells);
        let (converts, is_async) = (self.converts(), self.gpu.device.mma.has_cp_async());
        // Single precision is too large to stage, and is converted straight from the cache. Any other row keeps
        // its place within 16 bytes. An odd number of vectors spreads a warp's rows over the banks.
        let staged = [0, 1].map(|side| {
            cells.formats[..variant.sides() as usize]
                .get(side)
                .filter(|format| converts && is_async && format.kind != KeyType::F32)
        });
        let pitch = |format: &RowFormat| {
            (format.bytes + 16 - format.alignment(QUANTISED_LOAD_BYTES)).next_multiple_of(16) | 16
        };
        let staged_pitches = staged.map(|format| format.map_or(0, pitch));
        // Hopper's two stages each hold a tile. Those that are being loaded, or the one being converted, come on top.
        let (in_use, tile_bytes) =
            (if variant.is_hopper() { 2 } else { 1 }, tile_cells * 2 * variant.key_size);
        let mut memory = SharedMemory::default();
        // A lone warp takes the sides in turn: it loads one while it uses the other, or converts each to the same tile.
        let (tiles, sides) = match variant.is_one_warp() {
            true => (1, if converts { 1 } else { 2 }),
            false => (if converts || !is_async { 2 * in_use - 1 } else { in_use + ahead }, variant.sides()),
        };
        let tiles = Ring::new(&mut memory, tiles, [tile_bytes, tile_bytes * (sides - 1)]);
        let staging = Ring::new(&mut memory, ahead, staged_pitches.map(|pitch| pitch * tile_cells));
        // At the start, the heads pass through: on Turing, half of 64 at a time.
        let is_tight = variant.kernel == Kernel::AttendWide && !is_async;
        memory.bytes = memory.bytes.max(variant.heads * if is_tight { 1 } else { 2 } * variant.key_size);
        let head_slices = variant.heads * variant.slices;
        let (rope, exchange) = match variant.is_hopper() {
            true => (variant.heads * 2 * (variant.key_size - variant.value_size), 2 * 4 * variant.heads),
            false if variant.is_one_warp() => (0, 0),
            false if self.gpu.device.mma == MmaKind::None => (0, head_slices * 4 * tile_cells / 2),
            false => (0, head_slices * 4 * tile_cells),
        };
        let [rope_offset, exchange_offset, state_offset] =
            [rope, exchange, LIST_STATE_BYTES].map(|bytes| memory.add(bytes));

        let listed_bytes = [4 * tile_cells, if has_bias { 2 * tile_cells } else { 0 }];
        let fitting = room.checked_sub(memory.bytes)? / (listed_bytes[0] + listed_bytes[1]);
        // The roster must hold every tile from the oldest in use to the last that is asked for.
        let least = 2 * in_use + ahead;
        let wanted =
            cells.slots().div_ceil(self.splits).min(self.gpu.tuning.attend_roster_cells).div_ceil(tile_cells);
        let roster = Ring::new(&mut memory, wanted.min(fitting).max(least), listed_bytes);
        let pipeline = Pipeline {
            tiles,
            staging,
            staged_bytes: staged.map(|format| format.map_or(0, |format| format.bytes)),
            staged_pitches,
            converts,
            skewed: false,
            ahead,
            roster,
            has_bias,
            has_pages: false,
            exchange_offset,
            state_offset,
            rope_offset,
        };
        // At the end, the accumulators pass through, half of the heads at a time.
        let padding = if is_tight { 0 } else { OUTPUT_PADDING };
        let bytes = memory.bytes.max(head_slices / 2 * 4 * (variant.value_size / variant.slices + padding));
        (bytes <= room).then_some((pipeline, bytes))
    }
}

/// Whether any row of the lists may start elsewhere than on sixteen bytes.
pub(super) fn is_skewed(cells: &CellsShape, lists: &[ListBuffers]) -> bool {
    let used = lists.iter().zip(cells.lists).filter(|(_, shape)| shape.k > 0);
    used.flat_map(|(list, _)| list.cache.sides.iter().zip(cells.sides())).any(|(rows, format)| {
        let starts = rows.strides.iter().fold(rows.start.addr() as i64, |bits, stride| bits | stride);
        (starts | i64::from(format.bytes)) % 16 != 0
    })
}
