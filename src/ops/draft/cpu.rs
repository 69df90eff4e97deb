//! Top-k, then one more pass over the row, which is in the cache by then.

use super::DraftShape;
use super::exp_sum::exp_sum;
use crate::cell::with_cell;
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::ops::topk::Buffers;
use crate::ops::topk::cpu::Keyed;
use crate::span::advance;
use crate::workers::{Threads, Workers};
use crate::{Normalize, Order};
use fearless_simd::Level;
use fearless_simd::Simd;
use std::{fmt, slice};

pub(super) struct CpuPlan {
    shape: DraftShape,
    workers: Workers,
}

impl CpuPlan {
    pub fn new(shape: &DraftShape, threads: Threads) -> Result<Self> {
        let workers =
            shape.logits.workers(threads, shape.logits.select_scratch_size(shape.top.k, Order::Value)?)?;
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
                    logits.select(cells, ids, Order::Value, workers.scratch(exec.scratch, worker));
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
fn normalize<S: Simd, T: Keyed>(simd: S, shape: &DraftShape, cells: &[T], ids: &[i32], logprobs: &mut [f32]) {
    logprobs.iter_mut().zip(ids).for_each(|(slot, &id)| *slot = cells[id as usize].into());
    let (top, temperature) = (logprobs[0].max(f32::MIN), shape.temperature);
    let sum = match shape.normalize {
        Normalize::Row => exp_sum(simd, cells, top, temperature),
        Normalize::Winners => exp_sum(simd, logprobs, top, temperature),
    };
    let (log_sum, inverse_temperature) = (sum.max(1.0).ln(), 1.0 / f64::from(temperature));
    for slot in logprobs {
        let gap = if *slot == top { 0.0 } else { (f64::from(*slot) - f64::from(top)) * inverse_temperature };
        *slot = ((gap - log_sum) as f32).max(f32::NEG_INFINITY);
    }
}
