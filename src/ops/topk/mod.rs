//! Top-k: the best k cells of each row.

pub(crate) mod abi;
pub(crate) mod cpu;
pub(crate) mod plan;
mod problem;
pub(crate) mod reference;

pub(crate) use abi::{Buffers, Outputs};
pub use problem::MAX_COLS;
pub(crate) use problem::{Logits, Shape, stated_cells};

use super::{Op, Plan};
use crate::error::Result;
use crate::gpu::Gpu;
use crate::span::Span;
use crate::workers::Threads;
use crate::{Backend, built};

impl Op for Shape {
    type Buffers = Buffers;

    #[inline(always)]
    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<Buffers>> {
        built::resolve(Backend::Cpu, self.algo)?;
        cpu::CpuPlan::new(self, threads)
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<Buffers>> {
        Ok(plan::GpuPlan::new(self, built::resolve(gpu.backend, self.algo)?, gpu))
    }

    #[inline(always)]
    fn spans(&self, buffers: &Buffers, _: Backend) -> Result<(impl AsRef<[Span]>, impl AsRef<[Span]>)> {
        let Buffers { input, input_strides, starts, lengths, outputs: out } = *buffers;
        let (rows, cell) = (self.rows, self.format.size());
        let axes = [0, 1, 2].map(|axis| (self.extents[axis], input_strides[axis]));
        let read = [
            Span::new("input", input, cell, i128::from(self.cols) * cell as i128, &axes)?,
            Span::optional("starts", starts, 1, rows)?,
            Span::optional("lengths", lengths, 1, rows)?,
        ];
        let valued = if out.values.is_null() { 0 } else { rows };
        let written = [
            Span::output("indices", out.indices, self.k, rows, out.indices_stride)?,
            Span::output("values", out.values, self.k, valued, out.values_stride)?,
        ];
        Ok((written, read))
    }
}
