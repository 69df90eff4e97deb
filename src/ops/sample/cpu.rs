//! The sampler on ranks in no order: each stage is a selection, and only the caller's list is sorted.

use super::math::{Scale, share};
use super::reference::{self, Survivor, adjust};
use super::{SampleBuffers, SampleShape};
use crate::cell::with_cell;
use crate::error::{Error, Result};
use crate::exec::Exec;
use crate::ops::Plan;
use crate::span::advance;
use crate::workers::{Threads, Workers};
use crate::{Bias, Cell, Penalty, SampleParams, SamplePath};
use fearless_simd::Level;
use std::cmp::Reverse;
use std::{fmt, slice};

/// The longest shortlist. A row that needs more ranks all its tokens.
const SHORTLIST: u32 = 4096;

/// The items of a worker's arrays.
struct Sizes {
    ranks: usize,
    logits: usize,
    ids: usize,
}

impl Sizes {
    fn new(shape: &SampleShape) -> Self {
        let (cols, ids) = (shape.logits.cols as usize, SHORTLIST.min(shape.logits.cols) as usize);
        Self { ranks: cols + ids, logits: cols, ids }
    }

    fn bytes(&self) -> u64 {
        (8 * self.ranks as u64 + 4 * self.logits as u64 + 4 * self.ids as u64).next_multiple_of(16)
    }
}

pub(super) struct CpuPlan {
    shape: SampleShape,
    workers: Workers,
}

impl CpuPlan {
    pub fn new(shape: &SampleShape, threads: Threads) -> Result<Self> {
        let sizes = Sizes::new(shape);
        let bytes = sizes.bytes() + shape.logits.select_scratch_size(sizes.ids as u32)?;
        let bytes = if shape.path == SamplePath::Reference { 0 } else { bytes };
        Ok(Self { shape: *shape, workers: shape.logits.workers(threads, bytes)? })
    }
}

impl Plan<SampleBuffers> for CpuPlan {
    fn scratch_size(&self) -> usize {
        self.workers.scratch_size()
    }

    unsafe fn run(&self, buffers: &SampleBuffers, exec: &Exec) -> Result<()> {
        let Self { shape, workers } = self;
        // SAFETY: the caller's promise, and each row has one worker.
        unsafe {
            for row in 0..shape.logits.rows {
                let checked = (*advance(buffers.params, row, buffers.params_stride)).check();
                checked.map_err(|error| Error::new(error.status(), format!("row {row}: {error}")))?;
            }
            workers.run(exec.threads, &|worker| {
                let scratch = workers.scratch(exec.scratch, worker);
                for row in workers.deal(worker, shape.logits.rows, 1).flatten() {
                    with_cell!(Level::new(), shape.logits.format, _, T => Request::<T>::new(shape, buffers, row).serve(scratch));
                }
            });
        }
        Ok(())
    }
}

impl fmt::Display for CpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("sample")
    }
}

struct Request<'a, T> {
    shape: &'a SampleShape,
    buffers: &'a SampleBuffers,
    row: usize,
    cells: &'a [T],
    params: SampleParams,
    biases: &'a [Bias],
    penalties: &'a [Penalty],
    uniform: f64,
}

impl<'a, T: Cell> Request<'a, T> {
    /// Advances the row's generator.
    ///
    /// # Safety
    /// The buffers hold `shape` in cells of type `T` during `'a`, and no other thread has this row.
    #[inline(always)]
    unsafe fn new(shape: &'a SampleShape, buffers: &'a SampleBuffers, row: u64) -> Self {
        unsafe fn list<'a, I>(start: *const I, stride: i64, row: u64, count: u32) -> &'a [I] {
            let start = if count == 0 { std::ptr::dangling() } else { advance(start, row, stride) };
            // SAFETY: the caller's promise. Only an empty list may be null.
            unsafe { slice::from_raw_parts(start, count as usize) }
        }
        // SAFETY: the caller's promise.
        unsafe {
            let uniform = if buffers.generators.is_null() {
                f64::from(*buffers.uniforms.add(row as usize))
            } else {
                let generator = &mut *buffers.generators.add(row as usize);
                (generator.uniform(), generator.step = generator.step.wrapping_add(1)).0
            };
            Self {
                shape,
                buffers,
                row: row as usize,
                cells: list(buffers.input.cast(), buffers.input_stride, row, shape.logits.cols),
                params: *advance(buffers.params, row, buffers.params_stride),
                biases: list(buffers.biases, buffers.biases_stride, row, shape.biases),
                penalties: list(buffers.penalties, buffers.penalties_stride, row, shape.penalties),
                uniform,
            }
        }
    }

    /// # Safety
    /// `scratch` is a worker's.
    #[inline(always)]
    unsafe fn serve(&self, scratch: *mut u8) {
        let Self { shape, cells, params, biases, penalties, uniform, .. } = *self;
        if shape.path == SamplePath::Reference {
            let (token, survivors) = reference::sample(cells, &params, biases, penalties, uniform);
            return self.write(token, survivors.len(), survivors.into_iter());
        }
        let limit = params.limit(shape.logits.cols);
        // SAFETY: the caller's promise.
        let ranks = best(unsafe { self.candidates(limit, scratch) }, limit as usize);
        let Some(top) = ranks.iter().max().map(|&rank| logit_in(rank)) else {
            return self.write(-1, 0, std::iter::empty());
        };

        let min_logit = params.min_logit(top);
        let mut count = partition(ranks, |rank| logit_in(rank) >= min_logit);
        if params.has_top_p() && count > 0 {
            let scale = Scale::new(top, 1.0, limit);
            let target = share(total(ranks, &scale), params.top_p.into());
            count = 1 + reach(&mut ranks[..count], &scale, target, |rank| rank);
        }
        let least = params.least_kept();
        let ranks = if count < least { best(ranks, least) } else { &mut ranks[..count] };

        let scale = Scale::new(top, params.divisor(), limit);
        let sum = total(ranks, &scale);
        let order = if params.draws_by_id() { u32::MAX.into() } else { u64::MAX };
        let drawn = reach(ranks, &scale, share(sum, uniform), |rank| rank & order);
        let (token, count) = (id_in(ranks[drawn]), ranks.len());

        let list = best(ranks, shape.listed as usize);
        list.sort_unstable_by_key(|&rank| Reverse(rank));
        let survivor = |&rank| Survivor::new(id_in(rank), logit_in(rank), &params, &scale, sum);
        self.write(token, count, list.iter().map(survivor));
    }

    /// Valid tokens, among them the best `limit`. Each pair can push one of the row's own best out, so a
    /// shortlist of that many more, with the pairs' tokens, will do.
    ///
    /// # Safety
    /// `scratch` is a worker's, and outlives the result.
    #[inline(always)]
    unsafe fn candidates<'s>(&self, limit: u32, scratch: *mut u8) -> &'s mut [u64] {
        let (sizes, cells) = (Sizes::new(self.shape), self.cells);
        // SAFETY: the arrays follow each other within `bytes`, and any bits are valid in them.
        let (ranks, logits, ids) = unsafe {
            let ranks = slice::from_raw_parts_mut(scratch.cast::<u64>(), sizes.ranks);
            let logits = slice::from_raw_parts_mut(scratch.add(8 * sizes.ranks).cast::<f32>(), sizes.logits);
            let ids = scratch.add(8 * sizes.ranks + 4 * sizes.logits).cast::<i32>();
            (ranks, logits, slice::from_raw_parts_mut(ids, sizes.ids))
        };
        let mut count = 0;
        let mut add = |id: usize, logit: f32| {
            ranks[count] = rank_of(logit, id);
            count += usize::from(logit > f32::NEG_INFINITY);
        };

        if let Some(ids) = ids.get_mut(..(limit + self.shape.pairs()) as usize) {
            // SAFETY: the selection's scratch follows the arrays.
            unsafe {
                self.shape.logits.select(cells.as_ptr().cast(), ids, scratch.add(sizes.bytes() as usize))
            };
            let touched = self.biases.iter().map(|bias| bias.id).chain(self.penalties.iter().map(|p| p.id));
            let ids = ids.iter().copied().chain(touched).map(|id| id as usize).filter(|&id| id < cells.len());
            ids.clone().for_each(|id| logits[id] = cells[id].into());
            adjust(logits, &self.params, self.biases, self.penalties);
            // A token that comes twice is NaN the second time.
            ids.for_each(|id| add(id, std::mem::replace(&mut logits[id], f32::NAN)));
        } else {
            logits.iter_mut().zip(cells).for_each(|(logit, &cell)| *logit = cell.into());
            adjust(logits, &self.params, self.biases, self.penalties);
            logits.iter().enumerate().for_each(|(id, &logit)| add(id, logit));
        }
        &mut ranks[..count]
    }

    fn write(&self, token: i32, count: usize, list: impl Iterator<Item = Survivor>) {
        fn put<I>(output: *mut I, slot: usize, item: I) {
            if !output.is_null() {
                // SAFETY: the promise made to `new`, and the slots below are this row's.
                unsafe { output.add(slot).write(item) };
            }
        }
        let (buffers, listed) = (self.buffers, self.shape.listed as usize);
        put(buffers.tokens, self.row, token);
        put(buffers.counts, self.row, count as i32);
        let padded = list.chain(std::iter::repeat(Survivor::NONE));
        for (slot, survivor) in (self.row * listed..).zip(padded).take(listed) {
            put(buffers.ids, slot, survivor.id);
            put(buffers.logits, slot, survivor.logit);
            put(buffers.probs, slot, survivor.probability);
        }
    }
}

// Ranks, as in `kernels/primitives/rank.h`.
const SIGN: u32 = 1 << 31;

#[inline(always)]
fn rank_of(logit: f32, id: usize) -> u64 {
    let bits = logit.to_bits();
    u64::from(if bits & SIGN != 0 { bits.wrapping_neg() } else { bits | SIGN }) << 32
        | u64::from(!(id as u32))
}

#[inline(always)]
fn logit_in(rank: u64) -> f32 {
    let key = (rank >> 32) as u32;
    f32::from_bits(if key & SIGN != 0 { key ^ SIGN } else { key.wrapping_neg() })
}

fn id_in(rank: u64) -> i32 {
    !rank as i32
}

/// The best `count`, or all, in no order.
fn best(ranks: &mut [u64], count: usize) -> &mut [u64] {
    let count = count.min(ranks.len());
    if (1..ranks.len()).contains(&count) {
        ranks.select_nth_unstable_by_key(count - 1, |&rank| Reverse(rank));
    }
    &mut ranks[..count]
}

/// Moves those that pass to the front, and counts them.
fn partition(ranks: &mut [u64], passes: impl Fn(u64) -> bool) -> usize {
    (0..ranks.len()).fold(0, |count, i| {
        ranks.swap(count, i);
        count + usize::from(passes(ranks[count]))
    })
}

#[inline(always)]
fn total(ranks: &[u64], scale: &Scale) -> u64 {
    let mut sum = 0;
    for &rank in ranks {
        sum += scale.mass(logit_in(rank));
    }
    sum
}

/// Where the running mass reaches `target`, in falling order of `key`; the last place if it never does. Those
/// that come before it are moved before it.
#[inline(always)]
fn reach(ranks: &mut [u64], scale: &Scale, mut target: u64, key: impl Fn(u64) -> u64) -> usize {
    let (mut start, mut end) = (0, ranks.len());
    while end - start > 1 {
        let half = (end - start) / 2;
        let front = total(ranks[start..end].select_nth_unstable_by_key(half, |&r| Reverse(key(r))).0, scale);
        if front >= target {
            end = start + half;
        } else {
            (start, target) = (start + half, target - front);
        }
    }
    start
}
