//! Gather: the rows that each query's lists name, packed, for a host's own attention.

pub(crate) mod abi;

use super::attend::abi::{CellsShape, PickedCells};
use super::attend::cells::CellBuffers;
use super::cache::MAX_ROW_SIZE;
use super::host_cache::through::ReadsCells;
use super::{Op, Plan, plan_of};
use crate::error::{Result, count, ensure};
use crate::gpu::abi::Kernel;
use crate::gpu::{self, Gpu};
use crate::span::{Span, Spans, advance};
use crate::workers::{Threads, Workers};
use crate::{Backend, Format, f16};
use abi::{GATHER_LANES, GatherCall, Gathered};
use fearless_simd::{Level, dispatch};

/// The slots that pay for starting a thread.
const SLOTS_PER_THREAD: u64 = 4096;
/// The slots that a worker takes at a time.
const RUN: u32 = 64;
const THREADS: u32 = 128;

#[derive(Clone, Copy, Debug)]
pub(crate) struct GatherShape {
    cells: CellsShape,
    slots: u32,
    format: Format,
}

pub(crate) type GatherBuffers = CellBuffers<Gathered>;

impl GatherShape {
    pub fn new(cells: CellsShape, slots: i64, format: Format) -> Result<Self> {
        let (slots, needed) = (count("slots", slots, i32::MAX as u32)?, cells.slots());
        ensure!(slots >= needed, InvalidArgument, "slots is {slots}, but the lists have {needed}");
        Ok(Self { cells, slots, format })
    }

    fn argument(&self, &GatherBuffers { lists, own: to, .. }: &GatherBuffers) -> GatherCall {
        let Self { cells: shape, slots, format } = *self;
        GatherCall { cells: PickedCells { shape, lists }, to, format, slots, slot_blocks: 0, first_block: 0 }
    }
}

impl Op for GatherShape {
    type Buffers = GatherBuffers;

    fn describe(&self) -> String {
        self.cells.describe()
    }

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<GatherBuffers>> {
        let (groups, runs) = (u64::from(self.cells.groups()), u64::from(self.slots.div_ceil(RUN)));
        let workers = Workers::new(threads.available(groups * u64::from(self.slots) / SLOTS_PER_THREAD), 0)?;
        // SAFETY: the promise of `Plan::run`, and each run of slots has one worker.
        Ok(plan_of("gather", 0, move |buffers, exec| unsafe {
            let call = self.argument(buffers);
            workers.each(exec, groups * runs, |run, _| {
                dispatch!(Level::new(), _ => copy_run(&call, (run / runs) as u32, (run % runs) as u32 * RUN))
            });
            Ok(())
        }))
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<GatherBuffers>> {
        gpu.ensure_radix("gather")?;
        let launch = gpu.launch_of(Kernel::Gather, 0, THREADS.min(gpu.device.max_threads), 0);
        let slot_blocks = self.slots.div_ceil(launch.threads / GATHER_LANES);
        let blocks = u64::from(self.cells.groups()) * u64::from(slot_blocks);
        Ok(plan_of("gather", 0, move |buffers, exec| {
            // SAFETY: the promise of `Plan::run`.
            gpu.grids(launch, blocks).try_for_each(|(launch, first_block)| unsafe {
                gpu::launch(&launch, &GatherCall { slot_blocks, first_block, ..self.argument(buffers) }, exec)
            })
        }))
    }

    fn spans(&self, all: &GatherBuffers, backend: Backend) -> Result<(impl Spans, impl Spans)> {
        let Gathered { rows: [keys, values], mask } = all.own;
        let unused = self.cells.sides == 2 || values.is_null();
        ensure!(unused, InvalidArgument, "gathered_values is set, but the values are in the keys");
        let slots = i128::from(self.slots) * i128::from(self.cells.groups());
        let alignment = if backend == Backend::Cpu { self.format.size() } else { 16 };
        let rows = |name, start: *mut u8, side: usize| {
            let bytes = self.cells.sides().get(side).map_or(0, |row| row.size) as usize * self.format.size();
            Span::new(name, start, alignment, bytes as i128 * slots, &[])
        };
        let mask = Span::new("gathered_mask", mask.cast(), 2, 2 * slots, &[]);
        let written = [rows("gathered_keys", keys, 0)?, rows("gathered_values", values, 1)?, mask?];
        Ok((written, self.cells.spans(&all.lists, backend)?))
    }
}

impl ReadsCells for GatherShape {
    type Own = Gathered;

    fn cells(&mut self) -> &mut CellsShape {
        &mut self.cells
    }

    fn skip(&self, to: &mut Gathered, query: u32, stream: u32) {
        let batch = self.cells.batch;
        let slots = batch.row(query, stream) * u64::from(batch.kv_heads) * u64::from(self.slots);
        to.mask = advance(to.mask, slots, 2).cast_mut();
        for (rows, format) in to.rows.iter_mut().zip(self.cells.formats) {
            *rows = advance(*rows, slots, i64::from(format.size) * self.format.size() as i64).cast_mut();
        }
    }
}

/// Writes a run of the slots of one KV head of one query.
///
/// # Safety
/// As for `Plan::run`. No other thread has this run.
#[inline(always)]
unsafe fn copy_run(&GatherCall { ref cells, to, format, slots, .. }: &GatherCall, group: u32, first: u32) {
    let (place, mut numbers) = (cells.shape.place(group), [0.0; MAX_ROW_SIZE]);
    for slot in first..slots.min(first + RUN) {
        let index = group as usize * slots as usize + slot as usize;
        // SAFETY: the caller's promise.
        unsafe {
            let cell = cells.cell_in(place, slot);
            *to.mask.add(index) = cell.as_ref().map_or(f16::NEG_INFINITY, |cell| cell.bias).to_bits();
            for (side, stored) in cells.shape.sides().iter().enumerate() {
                let (numbers, bytes) =
                    (&mut numbers[..stored.size as usize], stored.size as usize * format.size());
                let row = to.rows[side].add(index * bytes);
                match &cell {
                    None => row.write_bytes(0, bytes),
                    Some(cell) if stored.kind == format.key_type() => {
                        row.copy_from(cell.rows[side].as_ptr(), bytes)
                    }
                    Some(cell) => {
                        stored.kind.decode_row(cell.rows[side], numbers);
                        format.encode_row(numbers, row);
                    }
                }
            }
        }
    }
}
