//! Draft: top-k, best first, with log-probabilities.

mod abi;
mod exp_sum;

use super::topk::abi::CONTROL_BYTES;
use super::topk::cpu::Keyed;
use super::topk::plan::{GpuPlan, Step};
use super::topk::{Buffers, Shape};
use super::{Op, Plan, for_log, plan_of};
use crate::cell::with_cell;
use crate::error::{Result, ensure};
use crate::gpu::abi::Kernel::{DraftFinish, DraftMerge, DraftRows, DraftSplit};
use crate::gpu::{self, Gpu};
use crate::span::{Spans, advance};
use crate::workers::Threads;
use crate::{Algo, Backend, Format, Normalize, Order};
use abi::{DraftCall, Partial};
use exp_sum::exp_sum;
use fearless_simd::{Level, Simd};
use std::slice::{from_raw_parts, from_raw_parts_mut};

/// Its buffers are those of top-k, with the log-probabilities as the values.
#[derive(Clone, Copy, Debug)]
pub(crate) struct DraftShape {
    top: Shape,
    temperature: f32,
    normalize: Normalize,
}

impl DraftShape {
    pub fn new(format: Format, sizes: [i128; 3], temperature: f32, normalize: Normalize) -> Result<Self> {
        let usable = temperature > 0.0 && temperature.is_normal();
        ensure!(usable, InvalidArgument, "the temperature is {temperature:?}, not a positive, normal number");
        Ok(Self { top: Shape::of_logits(format, sizes)?, temperature, normalize })
    }

    /// Top-k's scan, inside kernels that sum the row as they read it. Also returns where the sums lie in scratch.
    pub fn launches(&self, gpu: Gpu) -> (GpuPlan, usize) {
        let top = self.top;
        let Some(mut launches) = GpuPlan::scan(top, top.k, DraftRows, Some([DraftSplit, DraftMerge]), gpu)
        else {
            // Short rows or a huge k: any kernels of top-k, and then a launch that reads the row again.
            let mut launches = GpuPlan::new(&top, Algo::Radix, gpu);
            launches.steps.push(Step::new(DraftFinish, gpu.whole_warps(top.cols), CONTROL_BYTES));
            return (launches, 0);
        };
        let partials_offset = launches.scratch_size;
        launches.scratch_size +=
            top.rows as usize * launches.steps[0].layout.parts as usize * size_of::<Partial>();
        (launches, partials_offset)
    }
}

impl Op for DraftShape {
    type Buffers = Buffers;

    fn describe(&self) -> String {
        self.top.describe()
    }

    /// Top-k, then one more pass over the row, which is in the cache by then.
    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<Buffers>> {
        let top @ Shape { format, rows, cols, k, .. } = self.top;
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
                    normalize(simd, self, from_raw_parts(cells.cast::<T>(), cols as usize), ids, logprobs)
                });
            });
            Ok(())
        }))
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<Buffers>> {
        gpu.ensure_radix("draft")?;
        let (launches, partials_offset) = self.launches(gpu);
        let (two_over_temperature, whole_row) = (2.0 / self.temperature, self.normalize == Normalize::Row);
        // SAFETY: the promise of `Plan::run`, and each kernel gets its own op's argument.
        Ok(plan_of(for_log(|| launches.describe()), launches.scratch_size, move |buffers, exec| unsafe {
            let partials = exec.scratch.wrapping_add(partials_offset).cast();
            let call = |select| DraftCall { select, partials, two_over_temperature, whole_row };
            launches.each_launch(buffers, exec, |launch, select| match launch.kernel {
                DraftRows | DraftSplit | DraftMerge | DraftFinish => gpu::launch(launch, &call(select), exec),
                _ => gpu::launch(launch, &select, exec),
            })
        }))
    }

    fn spans(&self, buffers: &Buffers, backend: Backend) -> Result<(impl Spans, impl Spans)> {
        let outputs = buffers.outputs;
        for (name, absent) in [("ids", outputs.indices.is_null()), ("logprobs", outputs.values.is_null())] {
            ensure!(!absent || self.top.rows == 0, NullPointer, "{name} is null");
        }
        self.top.spans(buffers, backend)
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
