//! Draft: top-k, best first, with log-probabilities.

mod abi;
mod cpu;
mod exp_sum;
pub(crate) mod plan;

use super::topk::{Buffers, Shape};
use super::{Op, Plan};
use crate::error::{Result, ensure};
use crate::gpu::Gpu;
use crate::span::Spans;
use crate::workers::Threads;
use crate::{Backend, Format, Normalize};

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
}

impl Op for DraftShape {
    type Buffers = Buffers;

    fn describe(&self) -> String {
        self.top.describe()
    }

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<Buffers>> {
        cpu::plan(self, threads)
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<Buffers>> {
        gpu.ensure_radix("draft")?;
        Ok(plan::DraftPlan::new(self, gpu))
    }

    fn spans(&self, buffers: &Buffers, backend: Backend) -> Result<(impl Spans, impl Spans)> {
        let outputs = buffers.outputs;
        for (name, absent) in [("ids", outputs.indices.is_null()), ("logprobs", outputs.values.is_null())] {
            ensure!(!absent || self.top.rows == 0, NullPointer, "{name} is null");
        }
        self.top.spans(buffers, backend)
    }
}
