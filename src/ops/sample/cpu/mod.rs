//! The sampler on the CPU. No stage sorts: each finds a divide in the ranking, and drops what lies below it.
//!
//!  1. With top-k on and few pairs, top-k's scan reads the caller's row, and the pairs' tokens join its winners.
//!     Otherwise the row is copied, and the pairs are applied to the copy.
//!  2. The tokens that top-k, min-p and a bound on top-p leave go into a pool, in the order of their ids.
//!  3. Top-p and the draw find where a running mass reaches its target, in `masses`.
//!
//! With top-k off, `quick` tries first. It seldom leaves these stages more than a draw from `min_keep` tokens.

mod estimate;
mod masses;
mod quick;
mod stages;

use super::math::Scale;
use super::reference::{self, Survivor};
use super::{SampleBuffers, SampleShape};
use crate::cell::with_cell;
use crate::error::{Error, Result};
use crate::ops::topk::Shape;
use crate::ops::topk::cpu::{Keyed, Pool, SLACK};
use crate::ops::{Plan, plan_of};
use crate::span::advance;
use crate::workers::Threads;
use crate::{Bias, Format, Order, Penalty, SampleParams, SamplePath};
use fearless_simd::{Level, prelude::*};
use stages::Stages;
use std::slice;

/// With a pair for more than one token in this many, copying the row costs less than sorting the pairs' ids.
const TOKENS_PER_PAIR: usize = 80;
/// With a winner in more than one token in this many, the copy costs little beside the selection.
const TOKENS_PER_WINNER: usize = 16;
/// In a shorter row, exact masses cost less than the bins of quick ones.
const QUICK_TOKENS: usize = 2048;

pub(super) fn plan(shape: &SampleShape, threads: Threads) -> Result<impl Plan<SampleBuffers>> {
    let logits = shape.logits;
    let bytes = 8 * Memory::slots(logits) as u64 + logits.select_scratch_size(logits.cols, Order::Index)?;
    let workers = logits.workers(threads, if shape.path == SamplePath::Reference { 0 } else { bytes })?;
    // SAFETY: the promise of `Plan::run`, and each row has one worker.
    Ok(plan_of("sample", workers.scratch_size(), move |buffers: &SampleBuffers, exec| unsafe {
        for row in 0..logits.rows {
            let checked = (*advance(buffers.params, row, buffers.params_stride)).check();
            checked.map_err(|error| Error::new(error.status(), format!("row {row}: {error}")))?;
        }
        workers.each(exec, logits.rows, |row, scratch| Request::new(shape, buffers, row).serve(scratch));
        Ok(())
    }))
}

/// A worker's scratch.
struct Memory<'a> {
    logits: Shape,
    /// The bits of an `f32` for each token, and later room for keys.
    row: &'a mut [i32],
    indices: &'a mut [i32],
    /// A selection's scratch, and the pool's keys once the selections are over.
    rest: *mut u8,
}

impl<'a> Memory<'a> {
    fn slots(logits: Shape) -> usize {
        (logits.cols as usize + SLACK).next_multiple_of(32)
    }

    /// # Safety
    /// `scratch` is a worker's during `'a`.
    unsafe fn new(logits: Shape, scratch: *mut u8) -> Self {
        let slots = Self::slots(logits);
        // SAFETY: the arrays follow each other within the worker's share, and any bits are valid in them.
        unsafe {
            let (row, indices) = slice::from_raw_parts_mut(scratch.cast(), 2 * slots).split_at_mut(slots);
            Self { logits, row, indices, rest: scratch.add(8 * slots) }
        }
    }

    /// Starts `indices` with those of the best `k` cells, in ascending order.
    fn select<T: Keyed>(&mut self, cells: *const T, k: usize) {
        let logits = Shape { format: T::FORMAT, ..self.logits };
        // SAFETY: callers pass a whole row, and `rest` was sized for any k.
        unsafe { logits.select(cells.cast(), &mut self.indices[..k], Order::Index, self.rest) };
    }

    /// Returns the row's room, and a pool of the first `len` indices, whose keys are yet to be written.
    fn into_pool(self, len: usize) -> (&'a mut [i32], Pool<'a>) {
        // SAFETY: a selection of every cell has a pool of this size, so `rest` is large enough.
        let keys = unsafe { slice::from_raw_parts_mut(self.rest.cast(), self.indices.len()) };
        (self.row, Pool { keys, indices: self.indices, len })
    }
}

fn as_logits(bits: &mut [i32]) -> &mut [f32] {
    // SAFETY: the two types have one layout, and any bits are valid in both.
    unsafe { slice::from_raw_parts_mut(bits.as_mut_ptr().cast(), bits.len()) }
}

struct Request<'a> {
    shape: &'a SampleShape,
    buffers: &'a SampleBuffers,
    row: usize,
    cells: *const u8,
    params: SampleParams,
    biases: &'a [Bias],
    penalties: &'a [Penalty],
    uniform: f64,
}

impl<'a> Request<'a> {
    /// Advances the row's generator.
    ///
    /// # Safety
    /// The buffers hold `shape` during `'a`, and no other thread has this row.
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
                cells: advance(buffers.input, row, buffers.input_stride),
                params: *advance(buffers.params, row, buffers.params_stride),
                biases: list(buffers.biases, buffers.biases_stride, row, shape.biases),
                penalties: list(buffers.penalties, buffers.penalties_stride, row, shape.penalties),
                uniform,
            }
        }
    }

    /// # Safety
    /// `scratch` is a worker's.
    unsafe fn serve(&self, scratch: *mut u8) {
        let (level, logits) = (Level::new(), self.shape.logits);
        with_cell!(level, logits.format, simd, T => {
            // SAFETY: the promise made to `new`.
            let cells = unsafe { slice::from_raw_parts(self.cells.cast::<T>(), logits.cols as usize) };
            if self.shape.path == SamplePath::Reference {
                let (token, survivors) = reference::sample(cells, &self.params, self.biases, self.penalties, self.uniform);
                return self.write(token, survivors.len(), survivors.into_iter());
            }
            // SAFETY: the caller's promise, and each use ends before the next.
            let memory = || unsafe { Memory::new(logits, scratch) };
            let survivors = self.draw_quickly(simd, cells, memory());
            if survivors.is_some_and(|survivors| survivors >= self.params.least_kept()) {
                return;
            }
            let mut memory = memory();
            let shortlisted = self.load(simd, cells, &mut memory);
            Stages { simd, request: self, kept_alone: survivors.is_some() }.run(simd, memory, shortlisted);
        })
    }

    /// Returns the tokens that top-p and min-p leave, and writes the outputs unless `min_keep` wants more.
    #[inline(always)]
    fn draw_quickly<S: Simd, T: Keyed>(&self, simd: S, cells: &[T], mut memory: Memory) -> Option<usize> {
        let cols = cells.len();
        if cols < QUICK_TOKENS || (self.params.limit(cols as u32) as usize) < cols {
            return None;
        }
        let in_place = T::FORMAT == Format::F32 && self.touched().next().is_none();
        if !in_place {
            self.load(simd, cells, &mut memory);
        }
        let rest = memory.rest;
        let (row, Pool { keys, indices, .. }) = memory.into_pool(0);
        let logits = if in_place {
            // SAFETY: in place, the cells are `f32`.
            unsafe { slice::from_raw_parts(cells.as_ptr().cast(), cols) }
        } else {
            &*as_logits(&mut row[..cols])
        };
        let drawn = quick::draw(simd, logits, &self.params, self.uniform, Pool { keys, indices, len: 0 })?;
        let listed = drawn.survivors.min(self.shape.listed as usize);
        if drawn.survivors < self.params.least_kept() {
            return Some(drawn.survivors);
        } else if listed == 0 {
            self.write(drawn.token as i32, drawn.survivors, std::iter::empty());
            return Some(drawn.survivors);
        }

        let (ids, row) = (&mut indices[..listed], Shape { format: Format::F32, ..self.shape.logits });
        // SAFETY: `logits` is a whole row, and `rest` was sized for any k.
        unsafe { row.select(logits.as_ptr().cast(), ids, Order::Index, rest) };
        quick::sort_best_first(ids, logits);

        // A probability needs the exact total.
        let scale = Scale::new(logits[ids[0] as usize], self.params.divisor(), cols as u32);
        let floor = drawn.floor.max(f32::MIN);
        let (all, count) = masses::total_within(simd, logits, [floor, f32::INFINITY], &scale);
        let total = all - (count - drawn.survivors) as u64 * scale.mass(floor);
        let list = ids.iter().map(|&id| Survivor::new(id, logits[id as usize], &self.params, &scale, total));
        self.write(drawn.token as i32, drawn.survivors, list);
        Some(drawn.survivors)
    }

    /// Puts the logits, after their pairs, in `memory.row`: all of them, or those of a shortlist that holds the
    /// winners of top-k. Returns the length of the shortlist, which starts `memory.indices`.
    #[inline(always)]
    fn load<S: Simd, T: Keyed>(&self, simd: S, cells: &[T], memory: &mut Memory) -> Option<usize> {
        let (cols, pairs) = (cells.len(), self.touched().count());
        // Each pair can push one of the row's own best out of top-k.
        let wanted = self.params.limit(cols as u32) as usize + pairs;
        let shortlisted =
            (wanted <= cols / TOKENS_PER_WINNER && pairs <= cols / TOKENS_PER_PAIR).then(|| {
                memory.select(cells.as_ptr(), wanted);
                let len = self.add_touched(memory.indices, wanted);
                for &id in &memory.indices[..len] {
                    memory.row[id as usize] = Into::<f32>::into(cells[id as usize]).to_bits() as i32;
                }
                len
            });
        if shortlisted.is_none() {
            for (cells, copy) in cells.chunks(S::i32s::LEN).zip(memory.row.chunks_exact_mut(S::i32s::LEN)) {
                T::load_f32(simd, cells).store_slice(copy);
            }
        }
        if pairs > 0 {
            reference::adjust(as_logits(&mut memory.row[..cols]), &self.params, self.biases, self.penalties);
        }
        shortlisted
    }

    /// The ids of the pairs that name a token.
    #[inline(always)]
    fn touched(&self) -> impl Iterator<Item = i32> {
        let ids =
            self.biases.iter().map(|bias| bias.id).chain(self.penalties.iter().map(|penalty| penalty.id));
        ids.filter(|&id| (id as u32) < self.shape.logits.cols)
    }

    /// Merges the touched ids into the first `len` of `ids`, which ascend. Returns their new number.
    fn add_touched(&self, ids: &mut [i32], len: usize) -> usize {
        let (ids, spare) = ids.split_at_mut((ids.len() + len) / 2);
        let mut count = 0;
        self.touched().for_each(|id| (spare[count], count) = (id, count + 1));
        if count == 0 {
            return len;
        }
        spare[..count].sort_unstable();
        let (mut unread, mut free) = (len, len + count);
        for same in spare[..count].chunk_by(|a, b| a == b).rev() {
            while unread > 0 && ids[unread - 1] >= same[0] {
                unread -= 1;
                ids[free - 1] = ids[unread];
                free -= usize::from(ids[unread] != same[0]);
            }
            free -= 1;
            ids[free] = same[0];
        }
        ids.copy_within(free..len + count, unread);
        unread + len + count - free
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
