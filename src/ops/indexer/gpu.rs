//! The indexer's steps on a GPU: launches, which the stream keeps in order.

use super::abi::{CandidateCall, Carry, Grid, MaximaCall, Scoring, SeenCall};
use super::pieces::RowLimits;
use super::plan::{Epilogue, Planner};
use super::steps::Steps;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu;
use crate::gpu::abi::{Device, Kernel, Launch};
use crate::ops::topk::abi::CONTROL_BYTES;
use crate::ops::topk::{Buffers, Shape};
use crate::ops::{Op, Plan};
use std::ops::Range;

impl Steps for Planner {
    fn rounding(&self) -> Option<Planner> {
        self.rounds.then_some(*self)
    }

    fn row_limits(&self) -> RowLimits {
        // Top-k gives each row an SM.
        RowLimits { busy: 1 << self.gpu.device.sms.ilog2(), most: self.gpu.device.max_blocks.min(1 << 20) }
    }

    fn selection(&self, shape: &Shape) -> Result<impl Plan<Buffers>> {
        shape.plan_gpu(self.gpu)
    }

    unsafe fn live_cols(&self, scoring: &Scoring) -> Range<u32> {
        scoring.first_col..scoring.end_col
    }

    unsafe fn mark(&self, &(mut call): &CandidateCall, exec: &Exec) -> Result<()> {
        let launch = self.by_row(Kernel::MarkCandidates, &mut call.scoring);
        // SAFETY: the caller's promise.
        unsafe { gpu::launch(&launch, &call, exec) }
    }

    unsafe fn score(&self, scoring: &Scoring, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            if !self.rounds {
                self.portable(scoring).run(exec)
            } else if let Some(decode) = self.decode(scoring) {
                decode.run(exec)
            } else {
                self.many(scoring, Epilogue::Store, Default::default()).run(exec)
            }
        }
    }

    unsafe fn carry(&self, carry: &Carry, exec: &Exec) -> Result<()> {
        let launch =
            self.gpu.launch_of(Kernel::Carry, carry.rows, self.gpu.whole_warps(carry.k), CONTROL_BYTES);
        // SAFETY: the caller's promise.
        unsafe { gpu::launch(&launch, carry, exec) }
    }

    unsafe fn pick_seen(&self, &(mut call): &SeenCall, exec: &Exec) -> Result<()> {
        let launch = self.by_row(Kernel::PickSeen, &mut call.scoring);
        // SAFETY: the caller's promise.
        unsafe { gpu::launch(&launch, &call, exec) }
    }

    unsafe fn block_maxima(&self, call: &MaximaCall, exec: &Exec) -> Result<()> {
        let Device { sms, max_threads: threads, .. } = self.gpu.device;
        let blocks = (call.rows * call.row_vectors).div_ceil(threads).min(4 * sms);
        let launch = self.gpu.launch_of(Kernel::BlockMaxima, blocks, threads, 0);
        // SAFETY: the caller's promise.
        unsafe { gpu::launch(&launch, &MaximaCall { threads: blocks * threads, ..*call }, exec) }
    }
}

impl Planner {
    /// Gives each row of `scoring` a block, with a thread for each cell if it can have that many.
    fn by_row(&self, kernel: Kernel, scoring: &mut Scoring) -> Launch {
        scoring.grid = Grid { queries: 1, groups: scoring.slice.queries, span: 0, parts: 1 };
        self.gpu.launch_of(
            kernel,
            scoring.slice.rows(),
            self.gpu.whole_warps(scoring.form.cols),
            CONTROL_BYTES,
        )
    }
}
