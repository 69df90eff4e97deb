//! Draft on a GPU: top-k's scan, inside kernels that sum the row as they read it.

use super::DraftShape;
use super::abi::{DraftCall, Partial};
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::abi::Kernel::{DraftFinish, DraftMerge, DraftRows, DraftSplit};
use crate::gpu::{self, Gpu};
use crate::ops::Plan;
use crate::ops::topk::abi::{Buffers, CONTROL_BYTES};
use crate::ops::topk::plan::{GpuPlan, Step};
use crate::{Algo, Normalize};

pub(crate) struct DraftPlan {
    shape: DraftShape,
    pub launches: GpuPlan,
    partials_offset: usize,
}

impl DraftPlan {
    pub fn new(shape: &DraftShape, gpu: Gpu) -> Self {
        let top = shape.top;
        let Some(mut launches) = GpuPlan::scan(top, top.k, DraftRows, Some([DraftSplit, DraftMerge]), gpu)
        else {
            // Short rows or a huge k: any kernels of top-k, and then a launch that reads the row again.
            let mut launches = GpuPlan::new(&top, Algo::Radix, gpu);
            launches.steps.push(Step::new(DraftFinish, gpu.whole_warps(top.cols), CONTROL_BYTES));
            return Self { shape: *shape, launches, partials_offset: 0 };
        };
        let partials_offset = launches.scratch_size;
        launches.scratch_size +=
            top.rows as usize * launches.steps[0].layout.parts as usize * size_of::<Partial>();
        Self { shape: *shape, launches, partials_offset }
    }
}

impl Plan<Buffers> for DraftPlan {
    fn describe(&self) -> String {
        self.launches.describe()
    }

    fn scratch_size(&self) -> usize {
        self.launches.scratch_size
    }

    unsafe fn run(&self, buffers: &Buffers, exec: &Exec) -> Result<()> {
        let partials = exec.scratch.wrapping_add(self.partials_offset).cast();
        let two_over_temperature = 2.0 / self.shape.temperature;
        let whole_row = self.shape.normalize == Normalize::Row;
        let call = |select| DraftCall { select, partials, two_over_temperature, whole_row };
        // SAFETY: the caller's promise, and each kernel gets its own op's argument.
        unsafe {
            self.launches.each_launch(buffers, exec, |launch, select| match launch.kernel {
                DraftRows | DraftSplit | DraftMerge | DraftFinish => gpu::launch(launch, &call(select), exec),
                _ => gpu::launch(launch, &select, exec),
            })
        }
    }
}
