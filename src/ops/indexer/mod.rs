//! The lightning indexer and its top-k in one call.

mod abi;
mod candidates;
mod cpu;
mod gpu;
mod grid;
mod pieces;
mod plan;
mod problem;
mod range;
mod scorer;
mod sift;
mod steps;

pub(crate) use abi::{Candidates, Operands};
pub use problem::HEAD_SIZE;
pub(crate) use problem::{DEFAULT_SCRATCH_CAP, IndexerBuffers, IndexerShape};

use super::{Op, Plan};
use crate::Backend;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::Gpu;
use crate::span::Span;
use crate::workers::Threads;
use candidates::CandidatesPlan;
use sift::SiftingPlan;
use std::fmt;
use steps::PiecewisePlan;

impl Op for IndexerShape {
    type Buffers = IndexerBuffers;

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<IndexerBuffers>> {
        let cpu = cpu::Cpu { threads };
        CandidatesPlan::new(self, cpu, |part| PiecewisePlan::new(part, cpu))
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<IndexerBuffers>> {
        let planner = plan::Planner::new(gpu, self.portable)?;
        CandidatesPlan::new(self, planner, |part| {
            Ok(GpuPlan {
                piecewise: PiecewisePlan::new(part, planner)?,
                sifting: SiftingPlan::new(part, planner),
            })
        })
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
        Ok((written, all.operands.spans(&self.form, backend)?))
    }
}

impl IndexerShape {
    /// Whether the call would round to halves, or why it cannot run.
    pub fn support(&self, operands: &Operands, exec: &Exec) -> Result<bool> {
        operands.anywhere().spans(&self.form, exec.backend)?;
        self.scratch_size(exec)?;
        Ok(exec.backend != Backend::Cpu && plan::Planner::new(Gpu::open(exec)?, self.portable)?.rounds)
    }
}

/// It sifts if it can.
struct GpuPlan {
    piecewise: PiecewisePlan<plan::Planner>,
    sifting: Option<SiftingPlan>,
}

impl Plan<IndexerBuffers> for GpuPlan {
    fn scratch_size(&self) -> usize {
        self.sifting.as_ref().map_or(self.piecewise.scratch_size(), Plan::scratch_size)
    }

    unsafe fn run(&self, buffers: &IndexerBuffers, exec: &Exec) -> Result<()> {
        let sifting = self.sifting.as_ref();
        // SAFETY: the caller's promise.
        unsafe { sifting.map_or_else(|| self.piecewise.run(buffers, exec), |plan| plan.run(buffers, exec)) }
    }
}

impl fmt::Display for GpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.sifting.as_ref().map_or(&self.piecewise as &dyn fmt::Display, |plan| plan).fmt(f)
    }
}
