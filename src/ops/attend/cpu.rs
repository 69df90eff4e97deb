//! Attention on the CPU. A worker takes up to sixteen heads of a query, and decodes its cells a tile at a time.

use super::abi::{HeadBuffers, PickedCells};
use super::cells::at;
use super::lanes::{LANES, Lanes, Softmax, add_products, add_values};
use super::{AttendBuffers, AttendShape, SCRATCH_CAP};
use crate::cell::with_cell;
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::span::prefetch;
use crate::workers::{ALIGNMENT, Threads, Workers};
use crate::{Cell, Format, bf16, f16};
use fearless_simd::{Level, dispatch, f32x16, prelude::*};
use std::array::from_fn;
use std::mem::replace;
use std::ops::Range;
use std::{fmt, slice};

/// The cells that are decoded at once.
const TILE: usize = 16;
/// The fewest slots that pay for a part, whose totals must be joined with the others.
const MIN_PART_SLOTS: u32 = 64;
/// The products of a vector and a number that pay for starting a thread.
const PRODUCTS_PER_THREAD: u64 = 1 << 19;

pub(super) struct CpuPlan {
    shape: AttendShape,
    /// The groups of sixteen heads that share a KV head. A task is one group of one query.
    groups: u32,
    /// The lanes of each head.
    width: usize,
    /// The workers that share each task's slots. There are several only if tasks are fewer than workers.
    parts: u32,
    workers: Workers,
}

/// What a worker has gathered of a task's result. It lies at the start of the worker's scratch.
struct Partial<'a> {
    /// The softmax's base and its sum.
    softmax: &'a mut [Lanes; 2],
    totals: &'a mut [Lanes],
}

impl CpuPlan {
    pub fn new(shape: &AttendShape, threads: Threads) -> Result<Self> {
        let (cells, groups) = (shape.cells, shape.group_heads().div_ceil(LANES as u32));
        let numbers = u64::from(cells.formats[0].size + cells.formats[1].size);
        let tasks = u64::from(cells.rows() * cells.kv_heads * groups);
        let bytes = 4 * (numbers + 2) * (LANES + TILE) as u64;
        let worthwhile = tasks.saturating_mul(numbers * u64::from(cells.slots())) / PRODUCTS_PER_THREAD;
        let offered = threads.available(worthwhile).min((SCRATCH_CAP - ALIGNMENT as u64) / bytes);
        let parts = (offered / tasks.max(1)).min((cells.slots() / MIN_PART_SLOTS).into()).max(1);
        let workers = Workers::new(offered.min(tasks * parts), bytes)?;
        let parts = if threads.can_wait() { parts as u32 } else { 1 };
        let width = if 2 * shape.group_heads() as usize <= LANES { 2 } else { 1 };
        Ok(Self { shape: *shape, groups, width, parts, workers })
    }

    /// A task's row, its KV head, and its heads.
    fn place(&self, task: u32) -> (u32, u32, Range<u32>) {
        let (kv_heads, group_heads) = (self.shape.cells.kv_heads, self.shape.group_heads());
        let (row, kv_head) = (task / self.groups / kv_heads, task / self.groups % kv_heads);
        let first = kv_head * group_heads + task % self.groups * LANES as u32;
        (row, kv_head, first..(first + LANES as u32).min((kv_head + 1) * group_heads))
    }

    /// # Safety
    /// `scratch` is a worker's, and nothing else uses it while the result lives.
    unsafe fn partial<'a>(&self, scratch: *mut u8) -> Partial<'a> {
        let (softmax, size) = (scratch.cast::<[Lanes; 2]>(), self.shape.cells.formats[1].size as usize);
        // SAFETY: `new` sized the scratch for these arrays.
        unsafe {
            let totals = slice::from_raw_parts_mut(softmax.add(1).cast(), size / self.width);
            Partial { softmax: &mut *softmax, totals }
        }
    }

    /// Attends to one part of a task's slots, and leaves a `Partial` in `scratch`.
    ///
    /// # Safety
    /// As for `run`, with a worker's scratch.
    #[inline(always)]
    unsafe fn accumulate<S: Simd>(
        &self,
        simd: S,
        buffers: &AttendBuffers,
        task: u32,
        part: u32,
        scratch: *mut u8,
    ) {
        // Eight registers of sums keep a core's multipliers busy, and with AVX2 a sum takes two.
        // SAFETY: the caller's promise.
        unsafe {
            match (self.width, S::f32s::LEN == LANES) {
                (1, true) => self.accumulate_as::<S, 1, 8>(simd, buffers, task, part, scratch),
                (1, false) => self.accumulate_as::<S, 1, 4>(simd, buffers, task, part, scratch),
                (_, true) => self.accumulate_as::<S, 2, 8>(simd, buffers, task, part, scratch),
                (_, false) => self.accumulate_as::<S, 2, 4>(simd, buffers, task, part, scratch),
            }
        }
    }

    /// `accumulate`, with `UNROLL` sums under way at once.
    ///
    /// # Safety
    /// The same.
    #[inline(always)]
    unsafe fn accumulate_as<S: Simd, const WIDTH: usize, const UNROLL: usize>(
        &self,
        simd: S,
        buffers: &AttendBuffers,
        task: u32,
        part: u32,
        scratch: *mut u8,
    ) {
        let (shape, (row, kv_head, heads)) = (&self.shape, self.place(task));
        let cells = PickedCells { shape: shape.cells, lists: buffers.lists };
        let (query, stream) = (row % cells.shape.queries, row / cells.shape.queries);
        let [keys, values] = cells.shape.formats;
        let (key_size, value_size) = (keys.size as usize, values.size as usize);
        // SAFETY: `new` sized the scratch for these arrays, after the `Partial`.
        let (Partial { softmax: kept, totals }, rest) = unsafe {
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
        totals.fill([0.0; LANES]);
        for (lane, head) in (0..).step_by(WIDTH).zip(heads) {
            let head = at(buffers.heads.q, [head, query, stream], buffers.heads.q_strides);
            // SAFETY: the caller's promise.
            unsafe { read_head(shape.q_format, head, q, lane..lane + WIDTH) };
        }

        // Dealing the slots round keeps the parts even when only the first are live.
        let slots = (part..cells.shape.slots()).step_by(self.parts as usize);
        // SAFETY: the caller's promise.
        let live = slots.filter_map(|slot| unsafe { cells.cell_in(row, kv_head, slot) });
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
                    (logits[count], count) = (f32x16::splat(simd, cell.term.to_f32()), count + 1);
                }
                add_products::<S, WIDTH, UNROLL>(simd, &mut logits[first..], q, unrolled, shape.scale);
            }
            let shrink = softmax.weigh(&mut logits[..count]);
            let (rows, pitch) =
                if cells.shape.sides == 2 { (&*tile_values, value_size) } else { (&*tile_keys, key_size) };
            add_values::<S, WIDTH, UNROLL>(simd, totals, shrink, &logits[..count], rows, pitch);
        }
        *kept = [softmax.base.into(), softmax.sum.into()];
    }

    /// Writes a task's result from the scratch of its parts, which begins with that of `first_worker`.
    ///
    /// # Safety
    /// As for `run`. Those workers have accumulated, and no other thread uses their scratch.
    unsafe fn finish(&self, buffers: &HeadBuffers, task: u32, scratch: *mut u8, first_worker: usize) {
        // SAFETY: the caller's promise.
        let partial =
            |part: u32| unsafe { self.partial(self.workers.scratch(scratch, first_worker + part as usize)) };
        let mut whole = partial(0);
        (1..self.parts).for_each(|part| whole.absorb(&partial(part)));

        let (row, _, heads) = self.place(task);
        let (query, stream) = (row % self.shape.cells.queries, row / self.shape.cells.queries);
        for (lane, head) in (0..).step_by(self.width).zip(heads) {
            let [base, sum] = whole.softmax.map(|lanes| lanes[lane]);
            // SAFETY: the caller's promise.
            unsafe {
                let sink = at(buffers.sinks, [head], [4]).as_ref().map_or(0.0, |sink| (sink - base).exp());
                let factor = if sum == 0.0 { 0.0 } else { 1.0 / (sum + sink) };
                let result = at(buffers.result.cast_const(), [head, query, stream], buffers.result_strides);
                let numbers =
                    whole.totals.iter().flat_map(|total| &total[lane..][..self.width]).map(|n| n * factor);
                write_head(self.shape.result_format, result.cast_mut(), numbers);
            }
        }
    }
}

impl Partial<'_> {
    fn absorb(&mut self, other: &Self) {
        let base: Lanes = from_fn(|lane| self.softmax[0][lane].max(other.softmax[0][lane]));
        let [own, others]: [Lanes; 2] =
            [self.softmax[0], other.softmax[0]].map(|old| from_fn(|lane| (old[lane] - base[lane]).exp()));
        let add = |a: &Lanes, b: &Lanes| from_fn(|lane| a[lane] * own[lane] + b[lane] * others[lane]);
        *self.softmax = [base, add(&self.softmax[1], &other.softmax[1])];
        self.totals.iter_mut().zip(&*other.totals).for_each(|(total, more)| *total = add(total, more));
    }
}

/// # Safety
/// `head` has a number of that format for these lanes of each item of `q`.
unsafe fn read_head(format: Format, head: *const u8, q: &mut [Lanes], lanes: Range<usize>) {
    fn copy<T: Cell>(head: &[T], q: &mut [Lanes], lanes: Range<usize>) {
        q.iter_mut()
            .flat_map(|all| &mut all[lanes.clone()])
            .zip(head)
            .for_each(|(to, &number)| *to = number.into());
    }
    let size = q.len() * lanes.len();
    // SAFETY: the caller's promise.
    with_cell!(Level::new(), format, _, T => copy(unsafe { slice::from_raw_parts(head.cast::<T>(), size) }, q, lanes));
}

/// # Safety
/// `head` has room for the numbers in that format.
unsafe fn write_head(format: Format, head: *mut u8, numbers: impl Iterator<Item = f32>) {
    for (at, number) in numbers.enumerate() {
        // SAFETY: the caller's promise.
        unsafe {
            match format {
                Format::F32 => head.cast::<f32>().add(at).write(number),
                Format::F16 => head.cast::<f16>().add(at).write(f16::from_f32(number)),
                Format::Bf16 => head.cast::<bf16>().add(at).write(bf16::from_f32(number)),
            }
        }
    }
}

impl Plan<AttendBuffers> for CpuPlan {
    fn scratch_size(&self) -> usize {
        self.workers.scratch_size()
    }

    unsafe fn run(&self, buffers: &AttendBuffers, exec: &Exec) -> Result<()> {
        let (tasks, parts) = (self.shape.cells.rows() * self.shape.cells.kv_heads * self.groups, self.parts);
        // SAFETY: the caller's promise. Each part of a task has one worker, and with several parts no worker has
        // another, so its scratch lasts until it is read between the two waits.
        unsafe {
            self.workers.run(exec.threads, &|worker| {
                let scratch = self.workers.scratch(exec.scratch, worker);
                for item in self.workers.deal(worker, (tasks * parts).into(), 1).flatten() {
                    let (task, part) = (item as u32 / parts, item as u32 % parts);
                    dispatch!(Level::new(), simd => self.accumulate(simd, buffers, task, part, scratch));
                    if parts == 1 {
                        self.finish(&buffers.heads, task, exec.scratch, worker);
                    }
                }
            });
            if parts > 1 {
                exec.threads.wait();
                // Joining is too little work to start threads for.
                let joiners = Workers::new(exec.threads.available(1), 0)?;
                joiners.run(exec.threads, &|joiner| {
                    for task in joiners.deal(joiner, tasks.into(), 1).flatten() {
                        self.finish(
                            &buffers.heads,
                            task as u32,
                            exec.scratch,
                            task as usize * parts as usize,
                        );
                    }
                });
                exec.threads.wait();
            }
        }
        Ok(())
    }
}

impl fmt::Display for CpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("attend")
    }
}
