//! Attention on a GPU: which kernel holds a query's heads, how many blocks share its lists, and how a block lays
//! out its shared memory.

use super::abi::*;
use super::{AttendBuffers, AttendShape, SCRATCH_CAP};
use crate::error::{Error, Result, Status, ensure};
use crate::exec::Exec;
use crate::gpu::abi::{Kernel, Launch};
use crate::gpu::{self, Gpu, SharedMemory};
use crate::ops::Plan;
use crate::{Flags, KeyType};
use std::fmt;

/// What a kernel is compiled for.
#[derive(Clone, Copy, Debug)]
struct Variant {
    kernel: Kernel,
    /// The longest key. Each row of a tile has room for it.
    key_size: u32,
    value_size: u32,
    /// The heads of a block.
    heads: u32,
    /// The warps that multiply.
    warps: u32,
}

const VARIANTS: [Variant; 5] = [
    Variant {
        kernel: Kernel::AttendHopper,
        key_size: 576,
        value_size: 512,
        heads: 64,
        warps: HOPPER_THREADS / 32,
    },
    Variant { kernel: Kernel::AttendWide, key_size: 576, value_size: 512, heads: 64, warps: 8 },
    Variant { kernel: Kernel::Attend512, key_size: 576, value_size: 512, heads: 16, warps: 4 },
    Variant { kernel: Kernel::Attend256, key_size: 256, value_size: 256, heads: 16, warps: 4 },
    Variant { kernel: Kernel::Attend128, key_size: 128, value_size: 128, heads: 16, warps: 2 },
];

impl Variant {
    fn is_hopper(&self) -> bool {
        self.kernel == Kernel::AttendHopper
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
    pub parts: u32,
}

impl AttendPlan {
    /// The quickest of all variants and splits, by the costs in `Tuning`.
    pub fn new(shape: &AttendShape, gpu: Gpu) -> Result<Self> {
        let (device, [keys, values]) = (gpu.device, shape.cells.formats);
        ensure!(
            device.tensor_cores,
            Unsupported,
            "attention needs the tensor cores of sm_80 or later: gather instead"
        );
        let hopper = device.warpgroups && !gpu.flags.contains(Flags::NO_WARPGROUPS) && shape.cells.sides == 1;
        let variants = VARIANTS.into_iter().filter(|variant| {
            (keys.size <= variant.key_size && keys.size % 64 == 0 && values.size == variant.value_size)
                && (hopper || !variant.is_hopper())
                && 32 * variant.warps <= device.max_threads
        });
        let plans = variants.map(|variant| Self { shape: *shape, gpu, variant, parts: 1 });
        let plans = plans.filter(|plan| plan.staging(true).is_some());
        let plans = plans.flat_map(|plan| (1..=ATTEND_PARTS).map(move |parts| Self { parts, ..plan }));
        let quickest =
            plans.filter(|plan| plan.scratch_bytes() <= SCRATCH_CAP).min_by_key(|plan| plan.nanoseconds());
        quickest.ok_or_else(|| {
            let sizes = format!("{} keys of {} with values of {}", keys.kind, keys.size, values.size);
            Error::new(
                Status::Unsupported,
                format!("no kernel attends to {sizes} on this GPU: gather instead"),
            )
        })
    }

    fn head_blocks(&self) -> u32 {
        self.shape.group_heads().div_ceil(self.variant.heads)
    }

    fn blocks(&self) -> u64 {
        let cells = &self.shape.cells;
        u64::from(cells.rows() * cells.kv_heads * self.head_blocks()) * u64::from(self.parts)
    }

    /// The blocks that should share an SM. Those with few heads wait on memory, and hide each other's waits.
    fn blocks_per_sm(&self) -> u32 {
        let most =
            if self.variant.heads == 16 { self.gpu.tuning.attend_sharing / self.variant.key_size } else { 1 };
        self.blocks().div_ceil(self.gpu.device.sms.into()).min(most.into()).max(1) as u32
    }

    /// The heads of all queries, times the parts.
    fn part_count(&self) -> u64 {
        if self.parts == 1 {
            0
        } else {
            u64::from(self.shape.cells.rows() * self.shape.heads) * u64::from(self.parts)
        }
    }

    fn part_values_bytes(&self) -> u64 {
        self.part_count() * 4 * u64::from(self.variant.value_size)
    }

    fn scratch_bytes(&self) -> u64 {
        self.part_values_bytes() + self.part_count() * size_of::<PartSum>() as u64
    }

    fn nanoseconds(&self) -> u64 {
        let (tuning, cells, variant) = (self.gpu.tuning, &self.shape.cells, &self.variant);
        let (per_cell, per_block) = match variant.kernel {
            Kernel::AttendHopper => (tuning.attend_hopper_cell_ns, tuning.attend_wide_block_ns),
            Kernel::AttendWide => (tuning.attend_wide_cell_ns, tuning.attend_wide_block_ns),
            _ => (tuning.attend_narrow_cell_ns, tuning.attend_narrow_block_ns),
        };
        let part_cells = cells.slots().div_ceil(self.parts).next_multiple_of(variant.tile_cells());
        let block =
            per_block + per_cell * f64::from(part_cells) * f64::from(variant.key_size * cells.sides) / 576.0;
        let split = tuning.attend_combine_ns + self.scratch_bytes() as f64 / tuning.attend_part_bytes_per_ns;
        let waves = self.blocks().div_ceil(self.gpu.device.sms.into());
        (waves as f64 * block + if self.parts > 1 { split } else { 0.0 }) as u64
    }

    /// The deepest pipeline that fits beside the SM's other blocks, or alone, with its bytes. `None` if none does.
    pub fn staging(&self, masked: bool) -> Option<(Staging, u32)> {
        // Each block costs a kilobyte on top of its own shared memory.
        let room = |blocks: u32| (self.gpu.device.shared_per_block + 1024) / blocks - 1024;
        let deepest = self.gpu.tuning.attend_tiles_ahead.min(MOST_AHEAD);
        (1..=self.blocks_per_sm()).rev().find_map(|blocks| {
            (1..=deepest).rev().find_map(|ahead| self.lay_out(ahead, masked, room(blocks)))
        })
    }

    fn lay_out(&self, ahead: u32, masked: bool, room: u32) -> Option<(Staging, u32)> {
        let (cells, variant, tile_cells) = (&self.shape.cells, &self.variant, self.variant.tile_cells());
        let converts = cells.sides().iter().any(|format| format.kind != KeyType::F16);
        // Single precision is too large to land, and is converted straight from the cache. Any other row keeps
        // its place within 16 bytes.
        let landed_pitches = [0, 1].map(|side| match cells.sides().get(side) {
            Some(format) if converts && format.kind != KeyType::F32 => {
                (format.bytes + 16 - format.alignment() as u32).next_multiple_of(16)
            }
            _ => 0,
        });
        // Hopper's two stages each hold a tile. Those that are being loaded, or the one being converted, come on top.
        let (in_use, tile_bytes) =
            (if variant.is_hopper() { 2 } else { 1 }, tile_cells * 2 * variant.key_size);
        let mut memory = SharedMemory::default();
        let tiles = if converts { 2 * in_use - 1 } else { in_use + ahead };
        let tiles = Ring::new(&mut memory, tiles, [tile_bytes, tile_bytes * (cells.sides - 1)]);
        let landings = Ring::new(&mut memory, ahead, landed_pitches.map(|pitch| pitch * tile_cells));
        let (tails, exchange) = match variant.is_hopper() {
            true => (variant.heads * 2 * (variant.key_size - variant.value_size), 2 * 4 * variant.heads),
            false => (0, variant.warps * 16 * 4 * tile_cells),
        };
        let [tails_offset, exchange_offset, census_offset] =
            [tails, exchange, CENSUS_BYTES].map(|bytes| memory.add(bytes));

        let prefetch = self.gpu.tuning.attend_prefetch_tiles.saturating_sub(ahead);
        let listed_bytes = [4 * tile_cells, if masked { 2 * tile_cells } else { 0 }];
        let fitting = room.checked_sub(memory.bytes)? / (listed_bytes[0] + listed_bytes[1]);
        // The roster must hold every tile from the oldest in use to the one that is prefetched.
        let least = 2 * in_use + ahead + prefetch;
        let wanted =
            cells.slots().div_ceil(self.parts).min(self.gpu.tuning.attend_roster_cells).div_ceil(tile_cells);
        let roster = Ring::new(&mut memory, wanted.min(fitting).max(least), listed_bytes);
        let staging = Staging {
            tiles,
            landings,
            landed_pitches,
            converts,
            ahead,
            prefetch,
            roster,
            masked,
            exchange_offset,
            census_offset,
            tails_offset,
        };
        (memory.bytes <= room).then_some((staging, memory.bytes))
    }

    /// With no blocks yet.
    pub fn launch(&self, shared_bytes: u32) -> Launch {
        // A block with an SM to itself gets further warps, which only load and convert.
        let alone = self.blocks_per_sm() == 1;
        let threads = (32 * self.variant.warps).max(if alone {
            ATTEND_THREADS.min(self.gpu.device.max_threads)
        } else {
            0
        });
        self.gpu.launch_of(self.variant.kernel, 0, threads, shared_bytes)
    }
}

impl Plan<AttendBuffers> for AttendPlan {
    fn scratch_size(&self) -> usize {
        self.scratch_bytes() as usize
    }

    unsafe fn run(&self, buffers: &AttendBuffers, exec: &Exec) -> Result<()> {
        let AttendShape { cells, heads, q_format, result_format, scale } = self.shape;
        let masked = buffers.lists.iter().any(|list| !list.mask.is_null());
        let (staging, shared_bytes) = self.staging(masked).expect("it fits with a mask, which takes more");
        let call = AttendCall {
            cells: PickedCells { shape: cells, lists: buffers.lists },
            buffers: buffers.heads,
            q_format,
            result_format,
            group_heads: self.shape.group_heads(),
            head_blocks: self.head_blocks(),
            scale: scale * std::f32::consts::LOG2_E,
            parts: self.parts,
            part_values: exec.scratch.cast(),
            part_sums: exec.scratch.wrapping_add(self.part_values_bytes() as usize).cast(),
            first_block: 0,
            staging,
        };
        let combine = self.gpu.launch_of(Kernel::Combine, 0, 32, 0);
        let combined = if self.parts > 1 {
            u64::from(cells.rows() * heads) * u64::from(self.variant.value_size / 128)
        } else {
            0
        };
        // SAFETY: the caller's promise, and both kernels take this argument.
        unsafe {
            gpu::discard_scratch(exec, self.scratch_size());
            for (launch, blocks) in [(self.launch(shared_bytes), self.blocks()), (combine, combined)] {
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
        let (staging, shared) = self.staging(false).unwrap_or_default();
        let (name, Launch { threads, .. }) =
            (format!("{:?}", self.variant.kernel).to_lowercase(), self.launch(shared));
        let (parts, ahead, scratch) = (self.parts, staging.ahead, self.scratch_size());
        write!(f, "{name}(parts={parts},threads={threads},shared={shared},ahead={ahead}) scratch={scratch}")
    }
}
