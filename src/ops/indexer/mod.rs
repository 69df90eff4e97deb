//! The lightning indexer and its top-k in one call.

mod abi;
mod cpu;
mod pieces;
mod plan;
mod problem;
mod steps;

pub(crate) use abi::Operands;
pub use problem::HEAD_SIZE;
pub(crate) use problem::{DEFAULT_SCRATCH_CAP, IndexerBuffers, IndexerShape, Picks};

use super::{Op, Plan};
use crate::Backend;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::Gpu;
use crate::span::Span;
use crate::workers::Threads;
use steps::IndexerPlan;

impl Op for IndexerShape {
    type Buffers = IndexerBuffers;

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<IndexerBuffers>> {
        IndexerPlan::new(self, cpu::Cpu { threads })
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<IndexerBuffers>> {
        IndexerPlan::new(self, plan::Planner::new(gpu, self.portable)?)
    }

    fn spans(
        &self,
        all: &IndexerBuffers,
        backend: Backend,
    ) -> Result<(impl AsRef<[Span]>, impl AsRef<[Span]>)> {
        let (rows, k, out) = (self.top.rows, self.top.k, all.outputs);
        let indexed = if self.all_scores { 0 } else { rows };
        let valued = if out.values.is_null() && !self.all_scores { 0 } else { rows };
        let written = [
            Span::output("indices", out.indices, k, indexed, out.indices_stride)?,
            Span::output("values", out.values, k, valued, out.values_stride)?,
        ];
        Ok((written, all.operands.spans(self, backend)?))
    }
}

impl IndexerShape {
    /// Whether the call would use tensor cores, or why it cannot run.
    pub fn support(&self, operands: &Operands, exec: &Exec) -> Result<bool> {
        operands.check_strides(self, exec.backend)?;
        self.scratch_size(exec)?;
        Ok(exec.backend != Backend::Cpu && plan::Planner::new(Gpu::open(exec)?, self.portable)?.tensor_cores)
    }
}
