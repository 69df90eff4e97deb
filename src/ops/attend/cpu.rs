//! Attention on the CPU. A worker takes sixteen heads of a query, one in each lane of a vector, so the softmax
//! needs no sum across lanes, and each number of a key or a value is used sixteen times.

use super::abi::{HeadBuffers, PickedCells};
use super::cells::at;
use super::{AttendBuffers, AttendShape, SCRATCH_CAP};
use crate::cell::with_cell;
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::workers::{ALIGNMENT, Threads, Workers};
use crate::{Cell, Format, bf16, f16};
use fearless_simd::{Level, dispatch, f32x16, prelude::*, u32x16};
use std::f32::consts::{LN_2, LOG2_E};
use std::{fmt, slice};

const LANES: usize = 16;
/// The cells that are decoded at once.
const TILE: usize = 16;
/// The sums that are under way at once.
const UNROLL: usize = 4;
/// The products that are summed before they join a logit. Short sums round less.
const RUN: usize = 64;
/// The products of a vector and a number that pay for starting a thread.
const PRODUCTS_PER_THREAD: u64 = 1 << 19;

/// A number for each of the sixteen heads.
type Lanes = [f32; LANES];

pub(super) struct CpuPlan {
    shape: AttendShape,
    /// The groups of sixteen heads that share a KV head.
    groups: u32,
    workers: Workers,
}

impl CpuPlan {
    pub fn new(shape: &AttendShape, threads: Threads) -> Result<Self> {
        let (cells, groups) = (shape.cells, shape.group_heads().div_ceil(LANES as u32));
        let numbers = u64::from(cells.formats[0].size + cells.formats[1].size);
        let (tasks, bytes) =
            (u64::from(cells.rows() * cells.kv_heads * groups), 4 * numbers * (LANES + TILE) as u64);
        let worthwhile = tasks.saturating_mul(numbers * u64::from(cells.slots())) / PRODUCTS_PER_THREAD;
        let count = threads.available(worthwhile).min(tasks).min((SCRATCH_CAP - ALIGNMENT as u64) / bytes);
        Ok(Self { shape: *shape, groups, workers: Workers::new(count, bytes)? })
    }

    /// # Safety
    /// As for `run`, with a worker's scratch. No other thread has this task.
    #[inline(always)]
    unsafe fn serve<S: Simd>(
        &self,
        simd: S,
        cells: &PickedCells,
        buffers: &HeadBuffers,
        task: u32,
        scratch: *mut u8,
    ) {
        let (shape, [keys, values]) = (&self.shape, cells.shape.formats);
        let (row, kv_head) =
            (task / self.groups / cells.shape.kv_heads, task / self.groups % cells.shape.kv_heads);
        let (query, stream) = (row % cells.shape.queries, row / cells.shape.queries);
        let heads = (kv_head * shape.group_heads()..(kv_head + 1) * shape.group_heads())
            .skip((task % self.groups) as usize * LANES)
            .take(LANES);
        let (key_size, value_size) = (keys.size as usize, values.size as usize);
        // SAFETY: `new` sized the scratch for these arrays.
        let all = unsafe {
            slice::from_raw_parts_mut(scratch.cast::<f32>(), (key_size + value_size) * (LANES + TILE))
        };
        let (by_head, tile) = all.split_at_mut((key_size + value_size) * LANES);
        by_head.fill(0.0);
        let (q, totals) = by_head.as_chunks_mut::<LANES>().0.split_at_mut(key_size);
        let (tile_keys, tile_values) = tile.split_at_mut(key_size * TILE);
        for (lane, head) in heads.clone().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                read_head(shape.q_format, at(buffers.q, [head, query, stream], buffers.q_strides), q, lane)
            };
        }

        let mut softmax = Softmax { base: f32x16::splat(simd, f32::MIN), sum: f32x16::splat(simd, 0.0) };
        // SAFETY: the caller's promise.
        let mut live =
            (0..cells.shape.slots()).filter_map(|slot| unsafe { cells.cell_in(row, kv_head, slot) });
        loop {
            let (mut logits, mut count) = ([f32x16::splat(simd, 0.0); TILE], 0);
            for (n, cell) in live.by_ref().take(TILE).enumerate() {
                keys.kind.decode_row(cell.rows[0], &mut tile_keys[n * key_size..][..key_size]);
                if cells.shape.sides == 2 {
                    values.kind.decode_row(cell.rows[1], &mut tile_values[n * value_size..][..value_size]);
                }
                (logits[n], count) = (f32x16::splat(simd, cell.term.to_f32()), n + 1);
            }
            if count == 0 {
                break;
            }
            tile_keys[count * key_size..count.next_multiple_of(UNROLL) * key_size].fill(0.0);
            add_products(simd, &mut logits[..count.next_multiple_of(UNROLL)], q, tile_keys, shape.scale);
            let shrink = softmax.weigh(&mut logits[..count]);
            let (rows, pitch) =
                if cells.shape.sides == 2 { (&*tile_values, value_size) } else { (&*tile_keys, key_size) };
            add_values(simd, totals, shrink, &logits[..count], rows, pitch);
        }

        for (lane, head) in heads.enumerate() {
            let (base, sum) = (softmax.base[lane], softmax.sum[lane]);
            // SAFETY: the caller's promise.
            unsafe {
                let sink = at(buffers.sinks, [head], [4]).as_ref().map_or(0.0, |sink| (sink - base).exp());
                let factor = if sum == 0.0 { 0.0 } else { 1.0 / (sum + sink) };
                let result = at(buffers.result.cast_const(), [head, query, stream], buffers.result_strides);
                write_head(
                    shape.result_format,
                    result.cast_mut(),
                    totals.iter().map(|total| total[lane] * factor),
                );
            }
        }
    }
}

/// A softmax whose logits come a tile at a time.
struct Softmax<S: Simd> {
    /// The highest logit so far, whose weight is 1.
    base: f32x16<S>,
    sum: f32x16<S>,
}

impl<S: Simd> Softmax<S> {
    /// Turns logits into weights, and returns the factor for all earlier weights.
    #[inline(always)]
    fn weigh(&mut self, logits: &mut [f32x16<S>]) -> f32x16<S> {
        let mut base = self.base;
        for &logit in &*logits {
            base = logit.simd_gt(base).select(logit, base);
        }
        let shrink = weight(self.base, base);
        (self.base, self.sum) = (base, self.sum * shrink);
        for logit in logits {
            *logit = weight(*logit, base);
            self.sum += *logit;
        }
        shrink
    }
}

/// e^(logit - base). A weight too small to matter is 0, since its products would be subnormal, and slow.
#[inline(always)]
fn weight<S: Simd>(logit: f32x16<S>, base: f32x16<S>) -> f32x16<S> {
    let (power, zero) = ((logit - base) * LOG2_E, f32x16::splat(base.simd, 0.0));
    power.simd_gt(-60.0).select(exp2(power), power.simd_eq(power).select(zero, power))
}

/// Adds `scale` times the product of the heads and each key to that key's logits.
#[inline(always)]
fn add_products<S: Simd>(simd: S, logits: &mut [f32x16<S>], q: &[Lanes], keys: &[f32], scale: f32) {
    for (logits, keys) in logits.chunks_exact_mut(UNROLL).zip(keys.chunks_exact(UNROLL * q.len())) {
        for (run, first) in q.chunks(RUN).zip((0..).step_by(RUN)) {
            let keys: [&[f32]; UNROLL] = std::array::from_fn(|n| &keys[n * q.len() + first..][..run.len()]);
            let mut dots = [f32x16::splat(simd, 0.0); UNROLL];
            for (at, q) in run.iter().enumerate() {
                let q = f32x16::from_slice(simd, q);
                for n in 0..UNROLL {
                    dots[n] = q.mul_add(keys[n][at], dots[n]);
                }
            }
            for n in 0..UNROLL {
                logits[n] = dots[n].mul_add(scale, logits[n]);
            }
        }
    }
}

/// Shrinks the totals, and adds each row of values times its weights.
#[inline(always)]
fn add_values<S: Simd>(
    simd: S,
    totals: &mut [Lanes],
    shrink: f32x16<S>,
    weights: &[f32x16<S>],
    rows: &[f32],
    pitch: usize,
) {
    for (totals, first) in totals.as_chunks_mut::<UNROLL>().0.iter_mut().zip((0..).step_by(UNROLL)) {
        let mut sums = [f32x16::splat(simd, 0.0); UNROLL];
        for (cell, weight) in weights.iter().enumerate() {
            let values = &rows[cell * pitch + first..][..UNROLL];
            for n in 0..UNROLL {
                sums[n] = weight.mul_add(values[n], sums[n]);
            }
        }
        for n in 0..UNROLL {
            f32x16::from_slice(simd, &totals[n]).mul_add(shrink, sums[n]).store_slice(&mut totals[n]);
        }
    }
}

/// # Safety
/// `head` has a number of that format for each item of `q`.
unsafe fn read_head(format: Format, head: *const u8, q: &mut [Lanes], lane: usize) {
    fn copy<T: Cell>(head: &[T], q: &mut [Lanes], lane: usize) {
        q.iter_mut().zip(head).for_each(|(lanes, &number)| lanes[lane] = number.into());
    }
    // SAFETY: the caller's promise.
    with_cell!(Level::new(), format, _, T => copy(unsafe { slice::from_raw_parts(head.cast::<T>(), q.len()) }, q, lane));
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
        let cells = PickedCells { shape: self.shape.cells, lists: buffers.lists };
        let tasks = cells.shape.rows() * cells.shape.kv_heads * self.groups;
        // SAFETY: the caller's promise, and each task has one worker.
        unsafe {
            self.workers.run(exec.threads, &|worker| {
                let scratch = self.workers.scratch(exec.scratch, worker);
                for task in self.workers.deal(worker, tasks.into(), 1).flatten() {
                    dispatch!(Level::new(), simd => self.serve(simd, &cells, &buffers.heads, task as u32, scratch));
                }
            });
        }
        Ok(())
    }
}

impl fmt::Display for CpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("attend")
    }
}

/// For x up to 0, to single precision, and exact at 0. NaN and whatever is lower count as -120.
#[inline(always)]
fn exp2<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // Taylor's series, for -1/2 to 1/2.
    const TERMS: [f32; 8] =
        [1.0, LN_2, 0.240_226_5, 0.055_504_11, 0.009_618_129, 0.001_333_355_8, 1.540_353e-4, 1.525_273e-5];
    let x = x.simd_gt(-120.0).select(x, f32x16::splat(x.simd, -120.0));
    let octaves = x + ROUNDER;
    let rest = x - (octaves - ROUNDER);
    let mut series = f32x16::splat(x.simd, TERMS[7]);
    for &term in TERMS[..7].iter().rev() {
        series = series.mul_add(rest, term);
    }
    (series.bitcast::<u32x16<S>>() + (octaves.bitcast::<u32x16<S>>() << 23)).bitcast()
}
