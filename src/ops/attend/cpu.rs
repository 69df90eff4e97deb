//! Attention on the CPU. A worker takes up to sixteen heads of a query, and decodes its cells a tile at a time.

use super::abi::{HeadBuffers, PickedCells};
use super::lanes::{LANES, Lanes, Softmax, add_products, add_values};
use super::{AttendBuffers, AttendShape, SCRATCH_CAP};
use crate::error::Result;
use crate::ops::cache::{MAX_ROW_SIZE, at};
use crate::ops::{Plan, plan_of};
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

struct CpuPlan<'a> {
    shape: &'a AttendShape,
    /// The groups of sixteen heads that share a KV head. A task is one group of one query.
    groups: u32,
    /// The lanes of each head.
    width: usize,
    /// The workers that share each task's slots. There are several only if tasks are fewer than workers.
    splits: u32,
    workers: Workers,
}

pub(super) fn plan(shape: &AttendShape, threads: Threads) -> Result<impl Plan<AttendBuffers>> {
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
    let (plan, tasks) = (CpuPlan { shape, groups, width, splits, workers }, tasks as u32);
    // SAFETY: the promise of `Plan::run`. Each split of a task has one worker, and with several splits no worker has
    // another, so its scratch lasts until it is read between the two waits.
    Ok(plan_of("attend", workers.scratch_size(), move |buffers: &AttendBuffers, exec| unsafe {
        workers.each(exec, (tasks * splits).into(), |item, scratch| {
            let item @ [task, _] = [item as u32 / splits, item as u32 % splits];
            // Eight registers of sums keep a core's multipliers busy, and with AVX2 a sum takes two.
            dispatch!(Level::new(), simd => match (width, is_wide(simd)) {
                (1, true) => plan.accumulate::<_, 1, 8>(simd, buffers, item, scratch),
                (1, false) => plan.accumulate::<_, 1, 4>(simd, buffers, item, scratch),
                (_, true) => plan.accumulate::<_, 2, 8>(simd, buffers, item, scratch),
                (_, false) => plan.accumulate::<_, 2, 4>(simd, buffers, item, scratch),
            });
            if splits == 1 {
                plan.finish(&buffers.own, task, scratch);
            }
        });
        if splits > 1 {
            exec.threads.wait();
            let first = |task: u64| workers.scratch(exec.scratch, task as usize * splits as usize);
            share_rows(tasks, exec, |task| plan.finish(&buffers.own, task as u32, first(task)))?;
        }
        Ok(())
    }))
}

impl CpuPlan<'_> {
    /// A task's KV head, query and stream, and its heads.
    fn place(&self, task: u32) -> ([u32; 3], Range<u32>) {
        let (place @ [kv_head, ..], group_heads) =
            (self.shape.cells.place(task / self.groups), self.shape.group_heads());
        let first = kv_head * group_heads + task % self.groups * LANES as u32;
        (place, first..(first + LANES as u32).min((kv_head + 1) * group_heads))
    }

    /// What a worker has gathered of a task's result, at the start of its scratch: the softmax's base, its sum, and
    /// the accumulators.
    ///
    /// # Safety
    /// `scratch` is a worker's, and nothing else uses it while the result lives.
    unsafe fn partial<'a>(&self, scratch: *mut u8) -> &'a mut [Lanes] {
        let accumulators = self.shape.cells.formats[1].size as usize / self.width;
        // SAFETY: `plan` sized the scratch for these.
        unsafe { slice::from_raw_parts_mut(scratch.cast(), 2 + accumulators) }
    }

    /// Attends to one split of a task's slots, with `UNROLL` sums under way at once, and leaves a `partial` in `scratch`.
    ///
    /// # Safety
    /// As for `Plan::run`, with a worker's scratch.
    #[inline(always)]
    unsafe fn accumulate<S: Simd, const WIDTH: usize, const UNROLL: usize>(
        &self,
        simd: S,
        buffers: &AttendBuffers,
        [task, split]: [u32; 2],
        scratch: *mut u8,
    ) {
        let (shape, (place @ [_, query, stream], heads)) = (self.shape, self.place(task));
        let cells = PickedCells { shape: shape.cells, lists: buffers.lists };
        let [keys, values] = cells.shape.formats;
        let (key_size, value_size) = (keys.size as usize, values.size as usize);
        let size = key_size * LANES + (key_size + value_size) * TILE;
        // SAFETY: `plan` sized the scratch for these arrays, after the `partial`.
        let ((kept, accumulators), rest) = unsafe {
            let start = scratch.cast::<Lanes>().add(2 + value_size).cast::<f32>();
            (self.partial(scratch).split_at_mut(2), slice::from_raw_parts_mut(start, size))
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
        (kept[0], kept[1]) = (softmax.base.into(), softmax.sum.into());
    }

    /// Writes a task's result from the scratch of its splits' workers, which begins at `scratch`.
    ///
    /// # Safety
    /// As for `Plan::run`. Those workers have accumulated, and no other thread uses their scratch.
    unsafe fn finish(&self, buffers: &HeadBuffers, task: u32, scratch: *mut u8) {
        // SAFETY: the caller's promise.
        let partial = |split: u32| unsafe { self.partial(self.workers.scratch(scratch, split as usize)) };
        let whole = partial(0);
        (1..self.splits).for_each(|split| absorb(whole, partial(split)));

        let (([_, query, stream], heads), mut numbers) = (self.place(task), [0.0; MAX_ROW_SIZE]);
        let numbers = &mut numbers[..self.shape.cells.formats[1].size as usize];
        for (lane, head) in (0..).step_by(self.width).zip(heads) {
            let (base, sum) = (whole[0][lane], whole[1][lane]);
            // SAFETY: the caller's promise.
            unsafe {
                let sink = at(buffers.sinks, [head], [4]).as_ref().map_or(0.0, |sink| (sink - base).exp());
                let factor = if sum == 0.0 { 0.0 } else { 1.0 / (sum + sink) };
                let result = at(buffers.result.cast_const(), [head, query, stream], buffers.result_strides);
                let own = whole[2..].iter().flat_map(|accumulator| &accumulator[lane..][..self.width]);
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

/// Adds one `partial` to another, on the higher of their bases.
fn absorb(whole: &mut [Lanes], other: &[Lanes]) {
    let base: Lanes = from_fn(|lane| whole[0][lane].max(other[0][lane]));
    let [own, others]: [Lanes; 2] =
        [whole[0], other[0]].map(|old| from_fn(|lane| (old[lane] - base[lane]).exp()));
    whole[0] = base;
    for (sum, more) in whole[1..].iter_mut().zip(&other[1..]) {
        *sum = from_fn(|lane| sum[lane] * own[lane] + more[lane] * others[lane]);
    }
}
