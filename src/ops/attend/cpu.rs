//! Attention on the CPU. A worker takes up to sixteen heads of a query, and decodes its cells a tile at a time.

use super::abi::{HeadBuffers, PickedCells};
use super::lanes::{LANES, Lanes, Softmax, add_products, add_values};
use super::{AttendBuffers, AttendShape, SCRATCH_CAP};
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::ops::cache::{MAX_ROW_SIZE, at};
use crate::span::prefetch;
use crate::workers::{ALIGNMENT, Threads, Workers, share_rows};
use fearless_simd::{Level, dispatch, f32x16, prelude::*};
use std::array::from_fn;
use std::mem::replace;
use std::ops::Range;
use std::slice;

/// The cells that are decoded at once.
const TILE: usize = 16;
/// The fewest slots that pay for a split, whose accumulators must be joined with the others.
const MIN_SPLIT_SLOTS: u32 = 64;
/// The products of a vector and a number that pay for starting a thread.
const PRODUCTS_PER_THREAD: u64 = 1 << 19;

pub(super) struct CpuPlan {
    shape: AttendShape,
    /// The groups of sixteen heads that share a KV head. A task is one group of one query.
    groups: u32,
    /// The lanes of each head.
    width: usize,
    /// The workers that share each task's slots. There are several only if tasks are fewer than workers.
    splits: u32,
    workers: Workers,
}

/// What a worker has gathered of a task's result. It lies at the start of the worker's scratch.
struct Partial<'a> {
    /// The softmax's base and its sum.
    softmax: &'a mut [Lanes; 2],
    accumulators: &'a mut [Lanes],
}

impl CpuPlan {
    pub fn new(shape: &AttendShape, threads: Threads) -> Result<Self> {
        let (cells, groups) = (shape.cells, shape.group_heads().div_ceil(LANES as u32));
        let numbers = u64::from(cells.formats[0].size + cells.formats[1].size);
        let tasks = u64::from(cells.groups() * groups);
        let bytes = 4 * (numbers + 2) * (LANES + TILE) as u64;
        let worthwhile = tasks.saturating_mul(numbers * u64::from(cells.slots())) / PRODUCTS_PER_THREAD;
        let offered = threads.available(worthwhile).min((SCRATCH_CAP - ALIGNMENT as u64) / bytes);
        let splits = (offered / tasks.max(1)).min((cells.slots() / MIN_SPLIT_SLOTS).into()).max(1);
        let workers = Workers::new(offered.min(tasks * splits), bytes)?;
        let splits = if threads.can_wait() { splits as u32 } else { 1 };
        let width = if 2 * shape.group_heads() as usize <= LANES { 2 } else { 1 };
        Ok(Self { shape: *shape, groups, width, splits, workers })
    }

    /// A task's KV head, query and stream, and its heads.
    fn place(&self, task: u32) -> ([u32; 3], Range<u32>) {
        let (place @ [kv_head, ..], group_heads) =
            (self.shape.cells.place(task / self.groups), self.shape.group_heads());
        let first = kv_head * group_heads + task % self.groups * LANES as u32;
        (place, first..(first + LANES as u32).min((kv_head + 1) * group_heads))
    }

    /// # Safety
    /// `scratch` is a worker's, and nothing else uses it while the result lives.
    unsafe fn partial<'a>(&self, scratch: *mut u8) -> Partial<'a> {
        let (softmax, size) = (scratch.cast::<[Lanes; 2]>(), self.shape.cells.formats[1].size as usize);
        // SAFETY: `new` sized the scratch for these arrays.
        unsafe {
            let accumulators = slice::from_raw_parts_mut(softmax.add(1).cast(), size / self.width);
            Partial { softmax: &mut *softmax, accumulators }
        }
    }

    /// Attends to one split of a task's slots, with `UNROLL` sums under way at once, and leaves a `Partial` in `scratch`.
    ///
    /// # Safety
    /// As for `run`, with a worker's scratch.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const WIDTH: usize, const UNROLL: usize>(
        &self,
        simd: S,
        buffers: &AttendBuffers,
        [task, split]: [u32; 2],
        scratch: *mut u8,
    ) {
        let (shape, (place @ [_, query, stream], heads)) = (&self.shape, self.place(task));
        let cells = PickedCells { shape: shape.cells, lists: buffers.lists };
        let [keys, values] = cells.shape.formats;
        let (key_size, value_size) = (keys.size as usize, values.size as usize);
        // SAFETY: `new` sized the scratch for these arrays, after the `Partial`.
        let (Partial { softmax: kept, accumulators }, rest) = unsafe {
            let (start, size) = (
                scratch.cast::<Lanes>().add(2 + value_size),
                key_size * LANES + (key_size + value_size) * TILE,
            );
            (self.partial(scratch), slice::from_raw_parts_mut(start.cast::<f32>(), size))
        };
        let (q, tile) = rest.split_at_mut(key_size * LANES);
        let (q, (tile_keys, tile_values)) =
            (&mut q.as_chunks_mut::<LANES>().0[..key_size / WIDTH], tile.split_at_mut(key_size * TILE));
        q.fill([0.0; LANES]);
        accumulators.fill([0.0; LANES]);
        for (lane, head) in (0..).step_by(WIDTH).zip(heads) {
            let (head, kind) =
                (at(buffers.own.q, [head, query, stream], buffers.own.q_strides), shape.q_format.key_type());
            // SAFETY: the caller's promise.
            kind.decode_row(
                unsafe { slice::from_raw_parts(head, kind.row_size(key_size)) },
                &mut tile_keys[..key_size],
            );
            q.iter_mut()
                .zip(tile_keys.chunks_exact(WIDTH))
                .for_each(|(all, own)| all[lane..][..WIDTH].copy_from_slice(own));
        }

        // Dealing the slots round keeps the splits even when only the first are live.
        let slots = (split..cells.shape.slots()).step_by(self.splits as usize);
        // SAFETY: the caller's promise.
        let live = slots.filter_map(|slot| unsafe { cells.cell_in(place, slot) });
        // Picks lie far apart, so their rows are fetched while the cells before them are multiplied.
        let mut live = live.inspect(|cell| {
            cell.rows[..cells.shape.sides as usize].iter().for_each(|row| prefetch(row.as_ptr(), row.len()))
        });
        let mut coming: [_; UNROLL] = from_fn(|_| live.next());
        let mut softmax = Softmax { base: f32x16::splat(simd, f32::MIN), sum: f32x16::splat(simd, 0.0) };
        while coming[0].is_some() {
            let (mut logits, mut count) = ([f32x16::splat(simd, 0.0); TILE], 0);
            while count < TILE && coming[0].is_some() {
                let (first, unrolled) = (count, &mut tile_keys[count * key_size..][..UNROLL * key_size]);
                for (cell, key) in coming.iter_mut().zip(unrolled.chunks_exact_mut(key_size)) {
                    let Some(cell) = replace(cell, live.next()) else {
                        key.fill(0.0);
                        continue;
                    };
                    keys.kind.decode_row(cell.rows[0], key);
                    if cells.shape.sides == 2 {
                        values
                            .kind
                            .decode_row(cell.rows[1], &mut tile_values[count * value_size..][..value_size]);
                    }
                    (logits[count], count) = (f32x16::splat(simd, cell.bias.to_f32()), count + 1);
                }
                add_products::<S, WIDTH, UNROLL>(simd, &mut logits[first..], q, unrolled, shape.scale);
            }
            let shrink = softmax.weigh(&mut logits[..count]);
            let (rows, pitch) =
                if cells.shape.sides == 2 { (&*tile_values, value_size) } else { (&*tile_keys, key_size) };
            add_values::<S, WIDTH, UNROLL>(simd, accumulators, shrink, &logits[..count], rows, pitch);
        }
        *kept = [softmax.base.into(), softmax.sum.into()];
    }

    /// Writes a task's result from the scratch of its splits' workers, which begins at `scratch`.
    ///
    /// # Safety
    /// As for `run`. Those workers have accumulated, and no other thread uses their scratch.
    unsafe fn finish(&self, buffers: &HeadBuffers, task: u32, scratch: *mut u8) {
        // SAFETY: the caller's promise.
        let partial = |split: u32| unsafe { self.partial(self.workers.scratch(scratch, split as usize)) };
        let mut whole = partial(0);
        (1..self.splits).for_each(|split| whole.absorb(&partial(split)));

        let (([_, query, stream], heads), mut numbers) = (self.place(task), [0.0; MAX_ROW_SIZE]);
        let numbers = &mut numbers[..self.shape.cells.formats[1].size as usize];
        for (lane, head) in (0..).step_by(self.width).zip(heads) {
            let [base, sum] = whole.softmax.map(|lanes| lanes[lane]);
            // SAFETY: the caller's promise.
            unsafe {
                let sink = at(buffers.sinks, [head], [4]).as_ref().map_or(0.0, |sink| (sink - base).exp());
                let factor = if sum == 0.0 { 0.0 } else { 1.0 / (sum + sink) };
                let result = at(buffers.result.cast_const(), [head, query, stream], buffers.result_strides);
                let own =
                    whole.accumulators.iter().flat_map(|accumulator| &accumulator[lane..][..self.width]);
                numbers.iter_mut().zip(own).for_each(|(number, accumulator)| *number = accumulator * factor);
                self.shape.result_format.encode_row(numbers, result.cast_mut());
            }
        }
    }
}

/// Whether one register holds a lane for each head.
#[inline(always)]
fn is_wide<S: Simd>(_: S) -> bool {
    S::f32s::LEN == LANES
}

impl Partial<'_> {
    fn absorb(&mut self, other: &Self) {
        let base: Lanes = from_fn(|lane| self.softmax[0][lane].max(other.softmax[0][lane]));
        let [own, others]: [Lanes; 2] =
            [self.softmax[0], other.softmax[0]].map(|old| from_fn(|lane| (old[lane] - base[lane]).exp()));
        let add = |a: &Lanes, b: &Lanes| from_fn(|lane| a[lane] * own[lane] + b[lane] * others[lane]);
        *self.softmax = [base, add(&self.softmax[1], &other.softmax[1])];
        self.accumulators
            .iter_mut()
            .zip(&*other.accumulators)
            .for_each(|(accumulator, more)| *accumulator = add(accumulator, more));
    }
}

impl Plan<AttendBuffers> for CpuPlan {
    fn describe(&self) -> String {
        "attend".into()
    }

    fn scratch_size(&self) -> usize {
        self.workers.scratch_size()
    }

    unsafe fn run(&self, buffers: &AttendBuffers, exec: &Exec) -> Result<()> {
        let (tasks, splits) = (self.shape.cells.groups() * self.groups, self.splits);
        // SAFETY: the caller's promise. Each split of a task has one worker, and with several splits no worker has
        // another, so its scratch lasts until it is read between the two waits.
        unsafe {
            self.workers.each(exec, (tasks * splits).into(), |item, scratch| {
                let item @ [task, _] = [item as u32 / splits, item as u32 % splits];
                // Eight registers of sums keep a core's multipliers busy, and with AVX2 a sum takes two.
                dispatch!(Level::new(), simd => match (self.width, is_wide(simd)) {
                    (1, true) => self.accumulate::<_, 1, 8>(simd, buffers, item, scratch),
                    (1, false) => self.accumulate::<_, 1, 4>(simd, buffers, item, scratch),
                    (_, true) => self.accumulate::<_, 2, 8>(simd, buffers, item, scratch),
                    (_, false) => self.accumulate::<_, 2, 4>(simd, buffers, item, scratch),
                });
                if splits == 1 {
                    self.finish(&buffers.own, task, scratch);
                }
            });
            if splits > 1 {
                exec.threads.wait();
                let first = |task: u64| self.workers.scratch(exec.scratch, task as usize * splits as usize);
                share_rows(tasks, exec, |task| self.finish(&buffers.own, task as u32, first(task)))?;
            }
        }
        Ok(())
    }
}
