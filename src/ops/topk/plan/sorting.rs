//! Plans for `argsort` and `cub`. Both take a row in chunks of ranks, and carry the best k between chunks.

use super::{GpuPlan, Planner, Step};
use crate::gpu::abi::Kernel;
use crate::ops::topk::abi::Layout;

const RANK_BYTES: u64 = 8;
/// Only a k whose own ranks are larger than this takes more scratch.
const SCRATCH_CAP: u64 = 32 << 20;

impl Planner {
    /// A block for chunks of about `preferred` ranks, at least half of which are new cells.
    fn sorting(&self, kernel: Kernel, preferred: u32) -> Step {
        let capacity = preferred.max(2 * self.shape.k).min(self.shape.cols);
        let layout = Layout { capacity, ..Layout::default() };
        Step { layout, ..Step::new(kernel, self.gpu.whole_warps(capacity / 2), 0) }
    }

    pub(super) fn argsort(&self) -> GpuPlan {
        let step = self.sorting(Kernel::Argsort, 2 * self.gpu.device.max_threads);
        let row_bytes = u64::from(step.layout.capacity) * RANK_BYTES;
        if row_bytes <= self.shared_bytes.into() {
            return self.plan([Step { shared_bytes: row_bytes as u32, ..step }]);
        }
        let batch =
            (SCRATCH_CAP / row_bytes).min(self.shape.rows).clamp(1, self.gpu.device.max_blocks.into());
        self.batched([step], batch, batch * row_bytes)
    }

    pub(super) fn cub(&self) -> GpuPlan {
        let step = self.sorting(Kernel::Cub, 1 << 24);
        // DeviceTopK takes a histogram, and two buffers of one item in 128. It refuses storage that is too small.
        let storage = (64 << 10) + 2 * RANK_BYTES * u64::from(step.layout.capacity.div_ceil(128));
        let scratch_size = 2 * RANK_BYTES * u64::from(self.shape.k) + storage;
        self.batched([step], self.gpu.device.max_blocks.into(), scratch_size)
    }
}
