//! Attention on a GPU: which kernel holds a query's heads, how many blocks share its lists, and how a block lays
//! out its shared memory.

use super::abi::*;
use super::cells::QUANTISED_LOAD_BYTES;
use super::{AttendBuffers, AttendShape, SCRATCH_CAP};
use crate::KeyType;
use crate::error::{Error, Result, Status};
use crate::exec::Exec;
use crate::gpu::abi::Kernel;
use crate::gpu::{self, Gpu, SharedMemory};
use crate::ops::Plan;
use crate::ops::cache::abi::RowFormat;
use std::fmt;
use std::iter::successors;

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug)]
struct Variant {
    kernel: Kernel,
    /// A key has this many numbers, or as many as a value.
    key_size: u32,
    value_size: u32,
    /// The heads of a block.
    heads: u32,
    /// The warps that share the values of one head.
    slices: u32,
}

const VARIANTS: [Variant; 6] = [
    Variant { kernel: Kernel::AttendHopper, key_size: 576, value_size: 512, heads: 64, slices: 2 },
    Variant { kernel: Kernel::AttendWide, key_size: 576, value_size: 512, heads: 64, slices: 2 },
    Variant { kernel: Kernel::Attend512, key_size: 576, value_size: 512, heads: 32, slices: 4 },
    Variant { kernel: Kernel::Attend512, key_size: 576, value_size: 512, heads: 16, slices: 4 },
    Variant { kernel: Kernel::Attend256, key_size: 256, value_size: 256, heads: 16, slices: 4 },
    Variant { kernel: Kernel::Attend128, key_size: 128, value_size: 128, heads: 16, slices: 2 },
];

impl Variant {
    fn is_hopper(&self) -> bool {
        self.kernel == Kernel::AttendHopper
    }

    fn threads(&self) -> u32 {
        if self.is_hopper() { HOPPER_THREADS } else { LOADER_THREADS }
    }

    fn tile_cells(&self) -> u32 {
        if self.is_hopper() { HOPPER_TILE_CELLS } else { WARP_TILE_CELLS }
    }
}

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

#[derive(Clone, Copy)]
pub(crate) struct AttendPlan {
    shape: AttendShape,
    gpu: Gpu,
    variant: Variant,
    pub splits: u32,
}

impl AttendPlan {
    /// The quickest of all variants and splits, by the costs in `Tuning`.
    pub fn new(shape: &AttendShape, gpu: Gpu) -> Result<Self> {
        let (device, [keys, values]) = (gpu.device, shape.cells.formats);
        let variants = VARIANTS.into_iter().filter(|variant| {
            ([variant.key_size, values.size].contains(&keys.size) && values.size == variant.value_size)
                // Long rows fill shared memory, so their values must be in their keys.
                && (shape.cells.sides == 1 || variant.key_size == variant.value_size)
                && (gpu.has_wgmma() || !variant.is_hopper())
                && (device.mma.has_cp_async() || variant.kernel != Kernel::AttendWide)
                && variant.threads() <= device.max_threads
        });
        // A warp multiplies a head for every two of its lanes.
        let plans = variants
            .map(|variant| Variant { heads: variant.heads.max(device.warp / 2), ..variant })
            .map(|variant| Self { shape: *shape, gpu, variant, splits: 1 });
        let fastest_split = |plan: Self| {
            // More splits help only while they get shorter, and while SMs are left over.
            let tiles = shape.cells.slots().div_ceil(plan.variant.tile_cells());
            let most =
                u64::from(4 * device.sms).div_ceil(plan.blocks().max(1)).min(MAX_KV_SPLITS.into()) as u32;
            let shorter =
                |splits: &u32| (*splits < tiles).then(|| tiles.div_ceil(tiles.div_ceil(*splits) - 1));
            let splits = successors(Some(1), shorter).take_while(|&splits| splits <= most);
            let splits = splits
                .map(|splits| Self { splits, ..plan })
                .filter(|plan| plan.scratch_bytes() <= SCRATCH_CAP);
            splits.min_by_key(Self::nanoseconds).filter(|plan| plan.pipeline(true).is_some())
        };
        let quickest = plans.filter_map(fastest_split).min_by_key(Self::nanoseconds);
        quickest.ok_or_else(|| {
            let sizes = format!("{} keys of {} with values of {}", keys.kind, keys.size, values.size);
            Error::new(
                Status::Unsupported,
                format!("no kernel attends to {sizes} on this GPU: gather instead"),
            )
        })
    }

    pub fn cells(&self) -> CellsShape {
        self.shape.cells
    }

    fn converts(&self) -> bool {
        self.shape.cells.sides().iter().any(|format| format.kind != KeyType::F16)
    }

    fn head_blocks(&self) -> u32 {
        self.shape.group_heads().div_ceil(self.variant.heads)
    }

    fn blocks(&self) -> u64 {
        u64::from(self.shape.cells.groups() * self.head_blocks()) * u64::from(self.splits)
    }

    /// The blocks that should share an SM. Those with short keys have the registers, and hide each other's waits.
    fn blocks_per_sm(&self) -> u32 {
        let most: u32 = if self.variant.key_size <= 256 { 2 } else { 1 };
        self.blocks().div_ceil(self.gpu.device.sms.into()).min(most.into()).max(1) as u32
    }

    /// The heads of all queries, if their splits must be combined, and else 0.
    fn combined_heads(&self) -> u64 {
        if self.splits == 1 { 0 } else { self.shape.cells.batch.rows() * u64::from(self.shape.heads) }
    }

    fn split_values_bytes(&self) -> u64 {
        self.combined_heads() * u64::from(self.splits * 4 * self.variant.value_size)
    }

    fn scratch_bytes(&self) -> u64 {
        self.split_values_bytes()
            + self.combined_heads() * u64::from(self.splits) * size_of::<SoftmaxState>() as u64
    }

    fn nanoseconds(&self) -> u64 {
        let (tuning, cells, variant) = (self.gpu.tuning, &self.shape.cells, &self.variant);
        let (per_cell, per_block) = match variant.kernel {
            Kernel::AttendHopper => (tuning.attend_hopper_cell_ns, tuning.attend_hopper_block_ns),
            Kernel::AttendWide => (tuning.attend_wide_cell_ns, tuning.attend_wide_block_ns),
            _ if variant.heads == 32 => (tuning.attend_medium_cell_ns, tuning.attend_medium_block_ns),
            _ => (tuning.attend_narrow_cell_ns, tuning.attend_narrow_block_ns),
        };
        let per_cell = per_cell * if self.converts() { tuning.attend_conversion_factor } else { 1.0 };
        let split_cells = cells.slots().div_ceil(self.splits).next_multiple_of(variant.tile_cells());
        let block =
            per_block + per_cell * f64::from(split_cells) * f64::from(variant.key_size * cells.sides) / 576.0;
        let split = tuning.attend_combine_ns + self.scratch_bytes() as f64 / tuning.attend_split_bytes_per_ns;
        let waves = self.blocks().div_ceil(self.gpu.device.sms.into());
        (waves as f64 * block + if self.splits > 1 { split } else { 0.0 }) as u64
    }

    /// The deepest pipeline that fits beside the SM's other blocks, or alone, with its bytes. `None` if none does.
    pub fn pipeline(&self, has_bias: bool) -> Option<(Pipeline, u32)> {
        // Each block costs a kilobyte on top of its own shared memory.
        let room = |blocks: u32| (self.gpu.device.shared_per_block + 1024) / blocks - 1024;
        let depths = match (self.variant.is_hopper(), self.converts()) {
            (true, true) => 1..=1,
            (true, false) => 2..=2,
            _ if !self.gpu.device.mma.has_cp_async() => 1..=1,
            _ => 1..=self.gpu.tuning.attend_tiles_ahead.min(MOST_AHEAD),
        };
        (1..=self.blocks_per_sm()).rev().find_map(|blocks| {
            depths.clone().rev().find_map(|ahead| self.lay_out(ahead, has_bias, room(blocks)))
        })
    }

    fn lay_out(&self, ahead: u32, has_bias: bool, room: u32) -> Option<(Pipeline, u32)> {
        let (cells, variant, tile_cells) = (&self.shape.cells, &self.variant, self.variant.tile_cells());
        let (converts, is_async) = (self.converts(), self.gpu.device.mma.has_cp_async());
        // Single precision is too large to stage, and is converted straight from the cache. Any other row keeps
        // its place within 16 bytes. An odd number of vectors spreads a warp's rows over the banks.
        let staged = [0, 1].map(|side| {
            cells.sides().get(side).filter(|format| converts && is_async && format.kind != KeyType::F32)
        });
        let pitch = |format: &RowFormat| {
            (format.bytes + 16 - format.alignment(QUANTISED_LOAD_BYTES)).next_multiple_of(16) | 16
        };
        let staged_pitches = staged.map(|format| format.map_or(0, pitch));
        // Hopper's two stages each hold a tile. Those that are being loaded, or the one being converted, come on top.
        let (in_use, tile_bytes) =
            (if variant.is_hopper() { 2 } else { 1 }, tile_cells * 2 * variant.key_size);
        let mut memory = SharedMemory::default();
        let tiles = if converts || !is_async { 2 * in_use - 1 } else { in_use + ahead };
        let tiles = Ring::new(&mut memory, tiles, [tile_bytes, tile_bytes * (cells.sides - 1)]);
        let staging = Ring::new(&mut memory, ahead, staged_pitches.map(|pitch| pitch * tile_cells));
        // At the start, the heads pass through.
        memory.bytes = memory.bytes.max(variant.heads * 2 * variant.key_size);
        let head_slices = variant.heads * variant.slices;
        let (rope, exchange) = match variant.is_hopper() {
            true => (variant.heads * 2 * (variant.key_size - variant.value_size), 2 * 4 * variant.heads),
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
            ahead,
            roster,
            has_bias,
            has_pages: false,
            exchange_offset,
            state_offset,
            rope_offset,
        };
        // At the end, the accumulators pass through, half of the heads at a time.
        let bytes =
            memory.bytes.max(head_slices / 2 * 4 * (variant.value_size / variant.slices + OUTPUT_PADDING));
        (bytes <= room).then_some((pipeline, bytes))
    }
}

impl Plan<AttendBuffers> for AttendPlan {
    fn scratch_size(&self) -> usize {
        self.scratch_bytes() as usize
    }

    unsafe fn run(&self, buffers: &AttendBuffers, exec: &Exec) -> Result<()> {
        let AttendShape { cells, q_format, result_format, scale, .. } = self.shape;
        let has_bias = buffers.lists.iter().any(|list| !list.visibility.mask.is_null());
        let has_pages = buffers.lists.iter().any(|list| !list.cache.pages.entries.is_null());
        let (pipeline, shared_bytes) =
            self.pipeline(has_bias).expect("it fits with a mask, which takes more");
        let resident_blocks = self.gpu.device.sms * self.blocks_per_sm();
        let call = AttendCall {
            cells: PickedCells { shape: cells, lists: buffers.lists },
            buffers: buffers.heads,
            q_format,
            result_format,
            group_heads: self.shape.group_heads(),
            block_heads: self.variant.heads,
            head_blocks: self.head_blocks(),
            scale: scale * std::f32::consts::LOG2_E,
            splits: self.splits,
            split_values: exec.scratch.cast(),
            split_softmax: exec.scratch.wrapping_add(self.split_values_bytes() as usize).cast(),
            first_block: 0,
            resident_blocks: if self.blocks() > resident_blocks.into() { resident_blocks } else { 0 },
            pipeline: Pipeline { has_pages, ..pipeline },
        };
        let attend = self.gpu.launch_of(self.variant.kernel, 0, self.variant.threads(), shared_bytes);
        let combine = self.gpu.launch_of(Kernel::Combine, 0, self.gpu.device.warp, 0);
        let combined = self.combined_heads() * u64::from(self.variant.value_size / 128);
        // SAFETY: the caller's promise, and both kernels take this argument.
        unsafe {
            gpu::discard_scratch(exec, self.scratch_size());
            for (launch, blocks) in [(attend, self.blocks()), (combine, combined)] {
                for (launch, first_block) in self.gpu.grids(launch, blocks) {
                    gpu::launch(&launch, &AttendCall { first_block: first_block as u32, ..call }, exec)?;
                }
            }
        }
        Ok(())
    }
}

impl fmt::Display for AttendPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (pipeline, shared) = self.pipeline(false).unwrap_or_default();
        let (name, heads) = (format!("{:?}", self.variant.kernel).to_lowercase(), self.variant.heads);
        let (splits, ahead) = (self.splits, pipeline.ahead);
        write!(f, "{name}(heads={heads},splits={splits},shared={shared},ahead={ahead})")
    }
}
