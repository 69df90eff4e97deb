//! Gather: the rows that each query's lists name, packed in half precision, for a host's own attention.

pub(crate) mod abi;

use super::attend::abi::{CellsShape, LISTS, ListBuffers, PickedCells};
use super::attend::cells::MAX_ROW_SIZE;
use super::{Op, Plan};
use crate::error::{Result, count, ensure};
use crate::exec::Exec;
use crate::gpu::abi::Kernel;
use crate::gpu::{self, Gpu};
use crate::span::Span;
use crate::workers::{Threads, Workers};
use crate::{Backend, KeyType, f16};
use abi::{GATHER_LANES, GatherCall, Gathered};
use fearless_simd::{Level, dispatch};
use half::slice::HalfFloatSliceExt;
use std::{fmt, slice};

/// The slots that pay for starting a thread.
const SLOTS_PER_THREAD: u64 = 4096;
/// The slots that a worker takes at a time.
const RUN: u32 = 64;
const THREADS: u32 = 128;

#[derive(Clone, Copy, Debug)]
pub(crate) struct GatherShape {
    cells: CellsShape,
    slots: u32,
}

pub(crate) struct GatherBuffers {
    pub lists: [ListBuffers; LISTS],
    pub to: Gathered,
}

impl GatherShape {
    pub fn new(cells: CellsShape, slots: i128) -> Result<Self> {
        let (slots, needed) = (count("slots", slots, i32::MAX as u32)?, cells.slots());
        ensure!(slots >= needed, InvalidArgument, "slots is {slots}, but the lists have {needed}");
        Ok(Self { cells, slots })
    }

    /// Each KV head of each query has its own slots.
    fn groups(&self) -> u64 {
        u64::from(self.cells.rows() * self.cells.kv_heads)
    }
}

impl Op for GatherShape {
    type Buffers = GatherBuffers;

    fn plan_cpu(&self, _: Threads) -> Result<impl Plan<GatherBuffers>> {
        Ok(GatherPlan { shape: *self, gpu: None })
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<GatherBuffers>> {
        gpu.ensure_radix("gather")?;
        Ok(GatherPlan { shape: *self, gpu: Some(gpu) })
    }

    fn spans(
        &self,
        all: &GatherBuffers,
        backend: Backend,
    ) -> Result<(impl AsRef<[Span]>, impl AsRef<[Span]>)> {
        let Gathered { rows: [keys, values], mask } = all.to;
        let separate = self.cells.sides == 2;
        ensure!(
            separate || values.is_null(),
            InvalidArgument,
            "gathered_values is set, but the values are in the keys"
        );
        let row_alignment = if backend == Backend::Cpu { 2 } else { 16 };
        let span = |name, start: *mut u16, alignment, numbers: u32| {
            let bytes = 2 * i128::from(numbers) * i128::from(self.slots) * i128::from(self.groups());
            Span::new(name, start.cast(), alignment, bytes, &[])
        };
        let written = [
            span("gathered_keys", keys, row_alignment, self.cells.formats[0].size)?,
            span(
                "gathered_values",
                values,
                row_alignment,
                if separate { self.cells.formats[1].size } else { 0 },
            )?,
            span("gathered_mask", mask, 2, 1)?,
        ];
        Ok((written, self.cells.spans(&all.lists, backend)?))
    }
}

impl fmt::Display for GatherShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.cells.fmt(f)
    }
}

struct GatherPlan {
    shape: GatherShape,
    gpu: Option<Gpu>,
}

impl Plan<GatherBuffers> for GatherPlan {
    fn scratch_size(&self) -> usize {
        0
    }

    unsafe fn run(&self, buffers: &GatherBuffers, exec: &Exec) -> Result<()> {
        let (slots, groups, to) = (self.shape.slots, self.shape.groups(), buffers.to);
        let cells = PickedCells { shape: self.shape.cells, lists: buffers.lists };
        if let Some(gpu) = self.gpu {
            let threads = THREADS.min(gpu.device.max_threads);
            let slot_blocks = slots.div_ceil(threads / GATHER_LANES);
            let launch = gpu.launch_of(Kernel::Gather, 0, threads, 0);
            return gpu.grids(launch, groups * u64::from(slot_blocks)).try_for_each(
                |(launch, first_block)| {
                    // SAFETY: the caller's promise.
                    unsafe {
                        gpu::launch(&launch, &GatherCall { cells, to, slots, slot_blocks, first_block }, exec)
                    }
                },
            );
        }

        let runs = u64::from(slots.div_ceil(RUN));
        let workers = Workers::new(exec.threads.available(groups * u64::from(slots) / SLOTS_PER_THREAD), 0)?;
        // SAFETY: the caller's promise, and each run of slots has one worker.
        unsafe {
            workers.run(exec.threads, &|worker| {
                for run in workers.deal(worker, groups * runs, 1).flatten() {
                    let (group, first) = ((run / runs) as u32, (run % runs) as u32 * RUN);
                    dispatch!(Level::new(), _ => copy_run(&cells, to, group, slots, first));
                }
            });
        }
        Ok(())
    }
}

/// Writes a run of the slots of one KV head of one query.
///
/// # Safety
/// As for `Plan::run`. No other thread has this run.
#[inline(always)]
unsafe fn copy_run(cells: &PickedCells, to: Gathered, group: u32, slots: u32, first: u32) {
    let (kv_heads, mut numbers) = (cells.shape.kv_heads, [0.0; MAX_ROW_SIZE as usize]);
    for slot in first..slots.min(first + RUN) {
        let place = group as usize * slots as usize + slot as usize;
        // SAFETY: the caller's promise.
        unsafe {
            let cell = cells.cell_in(group / kv_heads, group % kv_heads, slot);
            *to.mask.add(place) = cell.as_ref().map_or(f16::NEG_INFINITY, |cell| cell.term).to_bits();
            for (side, format) in cells.shape.sides().iter().enumerate() {
                let size = format.size as usize;
                let row = slice::from_raw_parts_mut(to.rows[side].add(place * size).cast::<f16>(), size);
                match &cell {
                    None => row.fill(f16::ZERO),
                    Some(cell) if format.kind == KeyType::F16 => row
                        .as_mut_ptr()
                        .cast::<u8>()
                        .copy_from_nonoverlapping(cell.rows[side].as_ptr(), 2 * size),
                    Some(cell) => {
                        format.kind.decode_row(cell.rows[side], &mut numbers[..size]);
                        row.convert_from_f32_slice(&numbers[..size]);
                    }
                }
            }
        }
    }
}

impl fmt::Display for GatherPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("gather")
    }
}
