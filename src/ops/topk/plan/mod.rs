//! Decides which of top-k's kernels run: a pure function from a shape and a device to launches.

mod block;
mod radix;
mod sorting;
mod split;
mod wide;

use super::Shape;
use super::abi::{Buffers, Call, EDGES, Layout};
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::abi::{Kernel, Launch};
use crate::gpu::{self, Gpu};
use crate::ops::Plan;
use crate::{Algo, Flags};

/// One kernel of a plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub kernel: Kernel,
    /// The grid has `blocks` for every `rows`.
    pub blocks: u32,
    pub rows: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub layout: Layout,
}

impl Step {
    /// A block a row, with no layout.
    pub fn new(kernel: Kernel, threads: u32, shared_bytes: u32) -> Self {
        Self { kernel, blocks: 1, rows: 1, threads, shared_bytes, layout: Layout::default() }
    }

    /// The same, with `parts` blocks sharing each row.
    pub fn in_parts(self, parts: u32) -> Self {
        Self { blocks: parts, layout: Layout { parts, ..self.layout }, ..self }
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

    /// For an op whose own kernels scan rows of logits for their best cells: `whole` has a block a row, and `split`
    /// names a split and its merge, if it wants one. Buffers are sized for `usual_k` winners. More cost repairs, but
    /// are still exact. `None` if the rows are too short to scan, or the winners too many.
    pub fn scan(
        shape: Shape,
        usual_k: u32,
        whole: Kernel,
        split: Option<[Kernel; 2]>,
        gpu: Gpu,
    ) -> Option<Self> {
        if shape.cols < 2 * EDGES {
            return None;
        }
        // The rest of shared memory is the op's.
        let shared_bytes = gpu.device.shared_per_block / 8 * 5;
        let planner =
            Planner { shape: Shape { k: usual_k, ..shape }, gpu, shared_bytes, holds_short_rows: false };
        let long = shape.cols > gpu.tuning.logits_unsplit_cells * gpu.device.max_threads;
        let plan = split.filter(|_| long).and_then(|kernels| planner.split(kernels));
        Some(Self { shape, ..plan.or_else(|| Some(planner.plan([planner.rows(whole)?])))? })
    }

    /// For an op's own kernels, which read rows of logits in batches of at most `batch`.
    pub fn reading(shape: Shape, steps: &[Step], batch: u64, scratch_each: u64, gpu: Gpu) -> Self {
        Planner::new(shape, gpu).batched(steps, batch, shape.rows.min(batch) * scratch_each)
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
        let blocks = rows.min(self.batch).div_ceil(step.rows.into()) * u64::from(step.blocks);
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
            unsafe { gpu::target(exec.backend).discard(exec.scratch, self.scratch_size) };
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
    fn describe(&self) -> String {
        let steps = self.steps.iter().map(|Step { kernel, threads, shared_bytes, layout, .. }| {
            let name = format!("{kernel:?}").to_lowercase();
            let parts = if layout.parts > 0 { format!("parts={},", layout.parts) } else { String::new() };
            format!("{name}({parts}threads={threads},shared={shared_bytes}) ")
        });
        format!("{}scratch={}", steps.collect::<String>(), self.scratch_size)
    }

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
        run(&planner.plan([Step::new(Kernel::Shift, self.gpu.whole_warps(self.shape.k), 0)]))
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
