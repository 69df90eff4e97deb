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
use crate::span::Spans;
use crate::workers::Threads;
use candidates::IndexerPlan;

impl Op for IndexerShape {
    type Buffers = IndexerBuffers;

    fn describe(&self) -> String {
        self.top.describe()
    }

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<IndexerBuffers>> {
        IndexerPlan::new(self, cpu::Cpu { threads }, |_| None)
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<IndexerBuffers>> {
        let planner = plan::Planner::new(gpu, self.portable)?;
        IndexerPlan::new(self, planner, |part| sift::SiftingPlan::new(part, planner))
    }

    fn spans(&self, all: &IndexerBuffers, backend: Backend) -> Result<(impl Spans, impl Spans)> {
        let (rows, out, picks) = (self.top.rows, all.outputs, self.yields.picks());
        let written = [picks, !picks || !out.values.is_null()].map(|written| if written { rows } else { 0 });
        Ok((out.spans(self.top.k, written)?, all.operands.spans(&self.form, backend)?))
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
