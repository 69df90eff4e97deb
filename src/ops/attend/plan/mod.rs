//! Attention on a GPU: which kernel holds a query's heads, and how many blocks share its lists.

mod pipeline;

use super::abi::*;
use super::{AttendBuffers, AttendShape, SCRATCH_CAP};
use crate::KeyType;
use crate::error::{Error, Result, Status};
use crate::exec::Exec;
use crate::gpu::abi::{Kernel, MmaKind};
use crate::gpu::{self, Gpu};
use crate::ops::Plan;
use std::iter::successors;
use std::ptr::null_mut;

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

struct Block {
    threads: u32,
    tile_cells: u32,
    /// As many as have the registers.
    most_per_sm: u32,
}

const VARIANTS: [Variant; 8] = [
    Variant { kernel: Kernel::AttendHopper, key_size: 576, value_size: 512, heads: 64, slices: 2 },
    Variant { kernel: Kernel::AttendWide, key_size: 576, value_size: 512, heads: 64, slices: 2 },
    Variant { kernel: Kernel::Attend512, key_size: 576, value_size: 512, heads: 32, slices: 4 },
    Variant { kernel: Kernel::Attend512, key_size: 576, value_size: 512, heads: 16, slices: 4 },
    Variant { kernel: Kernel::Attend256, key_size: 256, value_size: 256, heads: 16, slices: 4 },
    Variant { kernel: Kernel::Attend128, key_size: 128, value_size: 128, heads: 16, slices: 2 },
    Variant { kernel: Kernel::OneWarp256, key_size: 256, value_size: 256, heads: 16, slices: 1 },
    Variant { kernel: Kernel::OneWarp128, key_size: 128, value_size: 128, heads: 16, slices: 1 },
];

impl Variant {
    fn is_hopper(&self) -> bool {
        self.kernel == Kernel::AttendHopper
    }

    /// Long rows fill shared memory, so their values must be in their keys. Short ones are always loaded apart.
    fn sides(&self) -> u32 {
        if self.key_size == self.value_size { 2 } else { 1 }
    }

    fn is_one_warp(&self) -> bool {
        self.slices == 1
    }

    fn block(&self) -> Block {
        let (threads, tile_cells, most_per_sm) = match self.key_size {
            _ if self.is_hopper() => (HOPPER_THREADS, HOPPER_TILE_CELLS, 1),
            size if self.is_one_warp() => (32, ONE_WARP_TILE_HALVES / size, ONE_WARP_BLOCKS),
            size => (LOADER_THREADS, WARP_TILE_CELLS, if size <= 256 { 2 } else { 1 }),
        };
        Block { threads, tile_cells, most_per_sm }
    }
}

#[derive(Clone, Copy)]
pub(crate) struct AttendPlan {
    pub(super) shape: AttendShape,
    pub(super) gpu: Gpu,
    variant: Variant,
    pub splits: u32,
}

impl AttendPlan {
    /// The quickest of all variants and splits, by the costs in `Tuning`.
    pub fn new(shape: &AttendShape, gpu: Gpu) -> Result<Self> {
        let (device, [keys, values]) = (gpu.device, shape.cells.formats);
        let variants = VARIANTS.into_iter().filter(|variant| {
            ([variant.key_size, values.size].contains(&keys.size) && values.size == variant.value_size)
                && shape.cells.sides <= variant.sides()
                && (gpu.has_wgmma() || !variant.is_hopper())
                && (device.mma.has_cp_async()
                    || device.mma == MmaKind::Turing
                    || variant.kernel != Kernel::AttendWide)
                && (device.mma.has_cp_async() || !variant.is_one_warp())
                && variant.block().threads <= device.max_threads
        });
        // A warp multiplies a head for every two of its lanes.
        let plans = variants
            .map(|variant| Variant { heads: variant.heads.max(device.warp / 2), ..variant })
            .map(|variant| Self { shape: *shape, gpu, variant, splits: 1 });
        let fastest_split = |plan: Self| {
            // More splits help only while they get shorter, and while SMs are left over.
            let Block { tile_cells, most_per_sm, .. } = plan.variant.block();
            let tiles = shape.cells.slots().div_ceil(tile_cells);
            let most_splits = MAX_KV_SPLITS - u32::from(shape.in_passes);
            let most = u64::from(most_per_sm.max(4) * device.sms)
                .div_ceil(plan.blocks().max(1))
                .min(most_splits.into()) as u32;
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

    fn converts(&self) -> bool {
        self.shape.cells.sides().iter().any(|format| format.kind != KeyType::F16)
    }

    fn head_blocks(&self) -> u32 {
        self.shape.group_heads().div_ceil(self.variant.heads)
    }

    fn blocks(&self) -> u64 {
        u64::from(self.shape.cells.groups() * self.head_blocks()) * u64::from(self.splits)
    }

    /// The blocks that should share an SM. They hide each other's waits.
    fn blocks_per_sm(&self) -> u32 {
        let wanted = self.blocks().div_ceil(self.gpu.device.sms.into());
        let most = wanted.min(self.variant.block().most_per_sm.into()) as u32;
        (2..=most).rev().find(|&blocks| self.lay_out(1, true, self.room(blocks)).is_some()).unwrap_or(1)
    }

    fn combines(&self) -> bool {
        self.splits > 1 || self.shape.in_passes
    }

    /// The rows that are attended to and combined at a time. Only passes have more than the scratch holds.
    fn step(&self) -> u64 {
        let rows = self.shape.cells.batch.rows();
        if !self.shape.in_passes {
            return rows;
        }
        let [values, softmax, passes, _] = self.scratch_sizes(1);
        let fitting = (SCRATCH_CAP.saturating_sub(2 * passes) / (values + softmax)).max(1);
        rows.div_ceil(rows.div_ceil(fitting).max(1))
    }

    /// The splits' values and softmax for that many rows, and then twice the softmax of all rows between passes.
    fn scratch_sizes(&self, rows: u64) -> [u64; 4] {
        let (heads, state) = (u64::from(self.shape.heads), size_of::<SoftmaxState>() as u64);
        let splits = if self.combines() { rows * heads * u64::from(self.splits) } else { 0 };
        let passes = if self.shape.in_passes { self.shape.cells.batch.rows() * heads * state } else { 0 };
        [splits * u64::from(4 * self.variant.value_size), splits * state, passes, passes]
    }

    fn scratch_bytes(&self) -> u64 {
        self.scratch_sizes(self.step()).iter().sum()
    }

    fn nanoseconds(&self) -> u64 {
        let (tuning, cells, variant) = (self.gpu.tuning, &self.shape.cells, &self.variant);
        let (per_cell, per_block) = match variant.kernel {
            Kernel::AttendHopper => (tuning.attend_hopper_cell_ns, tuning.attend_hopper_block_ns),
            Kernel::AttendWide => (tuning.attend_wide_cell_ns, tuning.attend_wide_block_ns),
            _ if variant.is_one_warp() => (tuning.attend_one_warp_cell_ns, tuning.attend_one_warp_block_ns),
            _ if variant.heads == 32 => (tuning.attend_medium_cell_ns, tuning.attend_medium_block_ns),
            _ => (tuning.attend_narrow_cell_ns, tuning.attend_narrow_block_ns),
        };
        let per_cell = per_cell * if self.converts() { tuning.attend_conversion_factor } else { 1.0 };
        let per_cell =
            per_cell * if self.gpu.device.mma == MmaKind::None { tuning.attend_fma_factor } else { 1.0 };
        let split_cells = cells.slots().div_ceil(self.splits).next_multiple_of(variant.block().tile_cells);
        let least_size = if variant.is_one_warp() { 0 } else { tuning.attend_least_row_size };
        let row_size = least_size.max(variant.key_size * variant.sides());
        let block = per_block + per_cell * f64::from(split_cells) * f64::from(row_size) / 576.0;
        let split = tuning.attend_combine_ns + self.scratch_bytes() as f64 / tuning.attend_split_bytes_per_ns;
        let blocks = self.blocks().div_ceil(self.gpu.device.sms.into());
        let waves = blocks.div_ceil(self.blocks_per_sm().into());
        let sharing =
            if variant.is_one_warp() { tuning.attend_one_warp_sharing } else { tuning.attend_sharing };
        ((waves as f64 + (blocks - waves) as f64 * sharing) * block
            + if self.splits > 1 { split } else { 0.0 }) as u64
    }
}

impl Plan<AttendBuffers> for AttendPlan {
    fn describe(&self) -> String {
        let (pipeline, shared) = self.pipeline(false).unwrap_or_default();
        let (name, heads) = (format!("{:?}", self.variant.kernel).to_lowercase(), self.variant.heads);
        format!("{name}(heads={heads},splits={},shared={shared},ahead={})", self.splits, pipeline.ahead)
    }

    fn scratch_size(&self) -> usize {
        self.scratch_bytes() as usize
    }

    unsafe fn run(&self, buffers: &AttendBuffers, exec: &Exec) -> Result<()> {
        let AttendShape { cells, q_format, result_format, scale, .. } = self.shape;
        let has_bias = buffers.lists.iter().any(|list| !list.visibility.mask.is_null());
        let has_pages = buffers.lists.iter().any(|list| !list.cache.pages.entries.is_null());
        // The kernels read values from the second side, even where they lie in the keys.
        let mut lists = buffers.lists;
        lists.iter_mut().for_each(|list| list.cache.sides[1] = list.cache.sides[cells.sides as usize - 1]);
        let skewed = pipeline::is_skewed(&cells, &buffers.lists);
        let (pipeline, shared_bytes) =
            self.pipeline(has_bias).expect("it fits with a mask, which takes more");
        let (rows, step) = (cells.batch.rows(), self.step());
        let sizes = self.scratch_sizes(step);
        let array = |n: usize| match sizes[n] {
            0 => null_mut(),
            _ => exec.scratch.wrapping_add(sizes[..n].iter().sum::<u64>() as usize),
        };
        // Passes take turns at the last two, since several blocks read a head's softmax.
        let turn = buffers.pass as usize % 2;
        let call = AttendCall {
            cells: PickedCells { shape: cells, lists },
            buffers: buffers.own,
            q_format,
            result_format,
            group_heads: self.shape.group_heads(),
            block_heads: self.variant.heads,
            head_blocks: self.head_blocks(),
            scale: scale * std::f32::consts::LOG2_E,
            splits: self.splits,
            split_values: array(0).cast(),
            split_softmax: array(1).cast(),
            first_row: 0,
            earlier_softmax: if buffers.pass > 0 { array(3 - turn).cast() } else { null_mut() },
            later_softmax: array(2 + turn).cast(),
            first_block: 0,
            pipeline: Pipeline { has_pages, skewed, ..pipeline },
        };
        let attend = self.gpu.launch_of(self.variant.kernel, 0, self.variant.block().threads, shared_bytes);
        let combine = self.gpu.launch_of(Kernel::Combine, 0, self.gpu.device.warp, 0);
        let combined = u64::from(self.combines())
            * u64::from(self.shape.heads)
            * u64::from(self.variant.value_size / 128);
        for first_row in (0..rows).step_by(step.max(1) as usize) {
            // SAFETY: the caller's promise.
            unsafe { gpu::target(exec.backend).discard(exec.scratch, (sizes[0] + sizes[1]) as usize) };
            for (launch, row_blocks) in [(attend, self.blocks() / rows), (combine, combined)] {
                for (launch, later) in self.gpu.grids(launch, step.min(rows - first_row) * row_blocks) {
                    let (first_row, first_block) =
                        (first_row as u32, (first_row * row_blocks + later) as u32);
                    // SAFETY: the caller's promise, and both kernels take this argument.
                    unsafe { gpu::launch(&launch, &AttendCall { first_row, first_block, ..call }, exec)? };
                }
            }
        }
        Ok(())
    }
}
