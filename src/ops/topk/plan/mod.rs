//! Decides which of top-k's kernels run: a pure function from a shape and a device to launches.

mod block;
mod radix;
mod sorting;
mod split;
mod wide;

use super::abi::{Buffers, Call, EDGES, Layout};
use super::{Logits, Shape};
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::abi::{Kernel, Launch};
use crate::gpu::{self, Gpu};
use crate::ops::Plan;
use crate::{Algo, Flags};
use std::fmt;

/// One kernel of a plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub kernel: Kernel,
    pub grid: Grid,
    pub threads: u32,
    pub shared_bytes: u32,
    pub layout: Layout,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Grid {
    BlocksPerRow(u32),
    RowsPerBlock(u32),
}

impl Step {
    /// A block a row, with no layout.
    pub fn new(kernel: Kernel, threads: u32, shared_bytes: u32) -> Self {
        Self { kernel, grid: Grid::BlocksPerRow(1), threads, shared_bytes, layout: Layout::default() }
    }

    /// The same, with `parts` blocks sharing each row.
    pub fn in_parts(self, parts: u32) -> Self {
        Self { grid: Grid::BlocksPerRow(parts), layout: Layout { parts, ..self.layout }, ..self }
    }
}

#[derive(Clone, Debug)]
pub(crate) struct GpuPlan {
    shape: Shape,
    gpu: Gpu,
    pub steps: Vec<Step>,
    /// The steps are repeated for each batch of this many rows.
    pub batch: u64,
    pub scratch_size: usize,
}

/// What an op asks for when its own kernels scan rows of logits for their best cells.
pub(crate) struct ScanRequest {
    pub logits: Logits,
    /// The winners to size the buffers for. More cost repairs, but are still exact.
    pub usual_k: u32,
    pub most_k: u32,
    /// The shared memory that the scan may take.
    pub shared_bytes: u32,
    /// The op's kernel for a block a row.
    pub whole: Kernel,
    /// Its kernels for a split and its merge, if it wants one.
    pub split: Option<[Kernel; 2]>,
}

impl GpuPlan {
    /// `algo` is one that was built.
    pub fn new(shape: &Shape, algo: Algo, gpu: Gpu) -> Self {
        let planner = Planner::new(*shape, gpu);
        match algo {
            Algo::Auto | Algo::Radix => planner.radix(),
            Algo::Argsort => planner.argsort(),
            Algo::Cub => planner.cub(),
        }
    }

    /// `None` if the rows are too short to scan, or the winners too many.
    pub fn scan(request: &ScanRequest, gpu: Gpu) -> Option<Self> {
        let ScanRequest { logits, usual_k, most_k, shared_bytes, whole, split } = *request;
        if logits.cols < 2 * EDGES {
            return None;
        }
        let planner =
            Planner { shared_bytes, holds_short_rows: false, ..Planner::new(logits.best(usual_k), gpu) };
        let long = logits.cols > gpu.tuning.logits_unsplit_cells * gpu.device.max_threads;
        let plan = split.filter(|_| long).and_then(|kernels| planner.split(kernels));
        let plan = plan.or_else(|| Some(planner.plan([planner.rows(whole)?])))?;
        Some(Self { shape: logits.best(most_k), ..plan })
    }

    /// For an op's own kernels, which read rows of logits in batches of at most `batch`.
    pub fn reading(
        logits: Logits,
        steps: impl Into<Vec<Step>>,
        batch: u64,
        scratch_each: u64,
        gpu: Gpu,
    ) -> Self {
        let scratch_size = logits.rows.min(batch) * scratch_each;
        Planner::new(logits.best(logits.cols), gpu).batched(steps, batch, scratch_size)
    }

    /// For an op whose one kernel selects among at most `capacity` ranks of each row. `None` if no block holds them.
    pub fn listed(shape: &Shape, kernel: Kernel, capacity: u32, gpu: Gpu) -> Option<Self> {
        let planner = Planner::new(*shape, gpu);
        let threads =
            planner.holding(capacity.max(planner.least_capacity(shape.k)), gpu.device.max_threads / 4);
        let step = planner.selecting(kernel, threads, Layout { mergers: 1, ..Layout::default() })?;
        (capacity <= planner.most_candidates()).then(|| planner.plan([step]))
    }

    /// The launch of a step, for a batch of `rows`.
    pub fn launch(&self, step: &Step, rows: u64) -> Launch {
        let blocks = match step.grid {
            Grid::BlocksPerRow(blocks) => rows.min(self.batch) * u64::from(blocks),
            Grid::RowsPerBlock(each) => rows.min(self.batch).div_ceil(each.into()),
        };
        let launch = self.gpu.launch_of(step.kernel, blocks as u32, step.threads, step.shared_bytes);
        Launch { format: self.shape.format, ..launch }
    }

    /// Calls `start` for each step of each batch.
    ///
    /// # Safety
    /// The scratch has `scratch_size` bytes.
    pub unsafe fn each_launch(
        &self,
        buffers: &Buffers,
        exec: &Exec,
        start: impl Fn(&Launch, Call) -> Result<()>,
    ) -> Result<()> {
        let Shape { order, extents: [inner, middle, _], cols, k, .. } = self.shape;
        let (buffers, extents) = (*buffers, [inner, middle]);
        let (scratch, scratch_size) = (exec.scratch, self.scratch_size as u64);
        for first_row in (0..self.shape.rows).step_by(self.batch as usize) {
            let rows = self.batch.min(self.shape.rows - first_row);
            // SAFETY: the caller's promise.
            unsafe { gpu::discard_scratch(exec, self.scratch_size) };
            for step @ &Step { layout, .. } in &self.steps {
                let call =
                    Call { buffers, extents, first_row, rows, scratch, scratch_size, cols, k, order, layout };
                #[cfg(feature = "emu")]
                gpu::emu::note(exec, || format!("deal {} {}", layout.parts, 1 << layout.piece_shift));
                start(&self.launch(step, rows), call)?;
            }
        }
        Ok(())
    }
}

impl Plan<Buffers> for GpuPlan {
    fn scratch_size(&self) -> usize {
        self.scratch_size
    }

    unsafe fn run(&self, buffers: &Buffers, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise, and each of top-k's kernels takes a `Call`.
        let run = |plan: &Self| unsafe {
            plan.each_launch(buffers, exec, |launch, call| gpu::launch(launch, &call, exec))
        };
        run(self)?;
        if buffers.starts.is_null() {
            return Ok(());
        }
        let planner = Planner::new(self.shape, self.gpu);
        run(&planner.plan([Step::new(Kernel::Shift, planner.whole_warps(self.shape.k), 0)]))
    }
}

impl fmt::Display for GpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Step { kernel, threads, shared_bytes, layout, .. } in &self.steps {
            let name = format!("{kernel:?}").to_lowercase();
            let parts = if layout.parts > 0 { format!("parts={},", layout.parts) } else { String::new() };
            write!(f, "{name}({parts}threads={threads},shared={shared_bytes}) ")?;
        }
        write!(f, "scratch={}", self.scratch_size)
    }
}

struct Planner {
    shape: Shape,
    gpu: Gpu,
    /// The shared memory that a block may take.
    shared_bytes: u32,
    /// Whether a block that was planned for a long row holds a short one in registers instead.
    holds_short_rows: bool,
}

impl Planner {
    fn new(shape: Shape, gpu: Gpu) -> Self {
        let holds_short_rows = !gpu.flags.contains(Flags::PLAIN_ROUTE);
        Self { shape, gpu, shared_bytes: gpu.device.shared_per_block, holds_short_rows }
    }

    /// With no scratch.
    fn plan(&self, steps: impl Into<Vec<Step>>) -> GpuPlan {
        self.batched(steps, self.gpu.device.max_blocks.into(), 0)
    }

    fn batched(&self, steps: impl Into<Vec<Step>>, batch: u64, scratch_size: u64) -> GpuPlan {
        let scratch_size = if self.shape.rows == 0 { 0 } else { scratch_size as usize };
        GpuPlan { shape: self.shape, gpu: self.gpu, steps: steps.into(), batch, scratch_size }
    }
}
