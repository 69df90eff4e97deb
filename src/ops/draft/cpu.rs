//! Top-k, then one more pass over the row, which is in the cache by then.

use super::DraftShape;
use super::exp_sum::exp_sum;
use crate::cell::with_cell;
use crate::error::Result;
use crate::ops::topk::cpu::Keyed;
use crate::ops::topk::{Buffers, Shape};
use crate::ops::{Plan, plan_of};
use crate::span::advance;
use crate::workers::Threads;
use crate::{Normalize, Order};
use fearless_simd::{Level, Simd};
use std::slice::{from_raw_parts, from_raw_parts_mut};

pub(super) fn plan(shape: &DraftShape, threads: Threads) -> Result<impl Plan<Buffers>> {
    let top @ Shape { format, rows, cols, k, .. } = shape.top;
    let workers = top.workers(threads, top.select_scratch_size(k, Order::Value)?)?;
    // SAFETY: the promise of `Plan::run`, and each row has one worker.
    Ok(plan_of("draft", workers.scratch_size(), move |buffers: &Buffers, exec| unsafe {
        workers.each(exec, rows, |row, scratch| {
            let (cells, to) =
                (advance(buffers.input, row, buffers.input_strides[0]), buffers.outputs.after(row));
            let (ids, logprobs) =
                (from_raw_parts_mut(to.indices, k as usize), from_raw_parts_mut(to.values, k as usize));
            top.select(cells, ids, Order::Value, scratch);
            with_cell!(Level::new(), format, simd, T => {
                normalize(simd, shape, from_raw_parts(cells.cast::<T>(), cols as usize), ids, logprobs)
            });
        });
        Ok(())
    }))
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
