//! Top-k, then one more pass over the row, which is in the cache by then.

use super::DraftShape;
use crate::cell::with_cell;
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::ops::topk::Buffers;
use crate::span::advance;
use crate::workers::{Threads, Workers};
use crate::{Cell, Normalize};
use fearless_simd::{Level, f32x16, prelude::*, u32x16};
use std::f32::consts::LOG2_E;
use std::{fmt, slice};

const LANES: usize = 16;
/// The terms that a lane sums in single precision.
const RUN: usize = 32;

pub(super) struct CpuPlan {
    shape: DraftShape,
    workers: Workers,
}

impl CpuPlan {
    pub fn new(shape: &DraftShape, threads: Threads) -> Result<Self> {
        let workers = shape.logits.workers(threads, shape.logits.select_scratch_size(shape.top.k)?)?;
        Ok(Self { shape: *shape, workers })
    }
}

impl Plan<Buffers> for CpuPlan {
    fn scratch_size(&self) -> usize {
        self.workers.scratch_size()
    }

    unsafe fn run(&self, buffers: &Buffers, exec: &Exec) -> Result<()> {
        let (Self { shape, workers }, to) = (self, buffers.outputs);
        let (logits, k) = (shape.logits, shape.top.k as usize);
        // SAFETY: the caller's promise, and each row has one worker.
        unsafe {
            workers.run(exec.threads, &|worker| {
                for row in workers.deal(worker, logits.rows, 1).flatten() {
                    let cells = advance(buffers.input, row, buffers.input_strides[0]);
                    let ids = slice::from_raw_parts_mut(advance(to.indices, row, to.indices_stride).cast_mut(), k);
                    let logprobs = slice::from_raw_parts_mut(advance(to.values, row, to.values_stride).cast_mut(), k);
                    logits.select(cells, ids, workers.scratch(exec.scratch, worker));
                    with_cell!(Level::new(), logits.format, simd, T => {
                        normalize(simd, shape, slice::from_raw_parts(cells.cast::<T>(), logits.cols as usize), ids, logprobs)
                    });
                }
            });
        }
        Ok(())
    }
}

impl fmt::Display for CpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("draft")
    }
}

#[inline(always)]
fn normalize<S: Simd, T: Cell>(simd: S, shape: &DraftShape, cells: &[T], ids: &[i32], logprobs: &mut [f32]) {
    logprobs.iter_mut().zip(ids).for_each(|(slot, &id)| *slot = cells[id as usize].into());
    let softmax = Softmax { top: logprobs[0].max(f32::MIN), two_over_temperature: 2.0 / shape.temperature };
    let sum = if shape.normalize == Normalize::Row {
        softmax.sum(simd, cells)
    } else {
        softmax.sum(simd, logprobs)
    };
    let log_sum = sum.max(1.0).ln() as f32;
    logprobs.iter_mut().for_each(|slot| *slot = softmax.gap(*slot) - log_sum);
}

struct Softmax {
    top: f32,
    two_over_temperature: f32,
}

impl Softmax {
    /// (logit - top) / T, or -inf for NaN. A difference of halves cannot overflow.
    #[inline(always)]
    fn gap(&self, logit: f32) -> f32 {
        let gap = (0.5 * logit - 0.5 * self.top) * self.two_over_temperature;
        let gap = if gap > f32::NEG_INFINITY { gap } else { f32::NEG_INFINITY };
        if logit == self.top { 0.0 } else { gap }
    }

    #[inline(always)]
    fn sum<S: Simd, T: Cell>(&self, simd: S, cells: &[T]) -> f64 {
        if self.top == f32::INFINITY {
            return cells.iter().filter(|&&cell| cell.into() == self.top).count() as f64;
        }
        let (groups, rest) = cells.as_chunks::<LANES>();
        let rest = f32x16::from_fn(simd, |lane| rest.get(lane).map_or(f32::NAN, |&cell| cell.into()));
        let mut sum = f64::from(self.weights(rest).reduce_sum());
        for run in groups.chunks(RUN) {
            let mut partial = f32x16::splat(simd, 0.0);
            for group in run {
                partial += self.weights(f32x16::from_fn(
                    simd,
                    #[inline(always)]
                    |lane| group[lane].into(),
                ));
            }
            sum += f64::from(partial.reduce_sum());
        }
        sum
    }

    /// e to the `gap`, under a finite `top`.
    #[inline(always)]
    fn weights<S: Simd>(&self, logits: f32x16<S>) -> f32x16<S> {
        exp2(logits.mul_add(0.5, -0.5 * self.top) * (self.two_over_temperature * LOG2_E))
    }
}

/// For x up to 0, to three parts in a million, and exact at 0. NaN and whatever is lower count as -120.
#[inline(always)]
pub(crate) fn exp2<S: Simd>(x: f32x16<S>) -> f32x16<S> {
    // Adding this leaves the nearest integer in the low bits.
    const ROUNDER: f32 = (3 << 22) as f32;
    // The quartic with the least relative error from -1/2 to 1/2.
    const TERMS: [f32; 5] = [1.0, 0.693_124_2, 0.240_240_99, 0.055_906_456, 0.009_582_863];
    let x = x.simd_gt(-120.0).select(x, f32x16::splat(x.simd, -120.0));
    let octaves = x + ROUNDER;
    let rest = x - (octaves - ROUNDER);
    let mut series = f32x16::splat(x.simd, TERMS[4]);
    for &term in TERMS[..4].iter().rev() {
        series = series.mul_add(rest, term);
    }
    (series.bitcast::<u32x16<S>>() + (octaves.bitcast::<u32x16<S>>() << 23)).bitcast()
}
