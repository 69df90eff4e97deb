//! Sizes a block of the radix kernels: its threads and its shared memory.

use super::{Planner, Step};
use crate::Order;
use crate::gpu::SharedMemory;
use crate::gpu::abi::Kernel;
use crate::ops::topk::Shape;
use crate::ops::topk::abi::{CANDIDATES_PER_THREAD, CONTROL_BYTES, DEPTH, EDGES, FEW, Layout, WindowLayout};

impl Step {
    /// A block a row, with top-k's histogram and a buffer for `capacity` ranks.
    pub fn with_buffer(kernel: Kernel, threads: u32, capacity: u32) -> Self {
        let (bins, buffer_offset) = (bins(threads), buffer_offset(threads));
        let layout = Layout { bins, capacity, buffer_offset, ..Layout::default() };
        Self { layout, ..Self::new(kernel, threads, buffer_offset + 8 * capacity) }
    }
}

impl Planner {
    /// Adds the histogram and the buffer to a layout. `None` if the block or the device is too small for them.
    pub(super) fn step(
        &self,
        kernel: Kernel,
        threads: u32,
        layout: Layout,
        buffer_bytes: u32,
    ) -> Option<Step> {
        let buffer_offset = buffer_offset(threads);
        let shared_bytes = buffer_offset + buffer_bytes.next_multiple_of(16);
        let fits = shared_bytes <= self.shared_bytes && layout.capacity <= CANDIDATES_PER_THREAD * threads;
        let layout = Layout { bins: bins(threads), buffer_offset, ..layout };
        fits.then_some(Step { layout, ..Step::new(kernel, threads, shared_bytes) })
    }

    /// A kernel that ends by selecting among candidates. It gets the layout's capacity if there is room.
    pub(super) fn selecting(&self, kernel: Kernel, threads: u32, layout: Layout) -> Option<Step> {
        let Shape { cols, k, .. } = self.shape;
        if k > self.most_candidates() {
            return None;
        }
        let room = self.shared_bytes.saturating_sub(buffer_offset(threads)) / 16 * 16;
        let capacity = layout.capacity.min(CANDIDATES_PER_THREAD * threads).min(room / 8) / 2 * 2;
        let capacity = capacity.max(self.least_capacity(k));
        if !self.has_windows() {
            return self.step(kernel, threads, Layout { capacity, ..layout }, 8 * capacity);
        }

        // Each word of a window's bitmap has a 16-bit count, and each lane a spare word after the last.
        let window = |words: u32| {
            let (mut memory, all) =
                (SharedMemory { bytes: buffer_offset(threads) }, words + self.gpu.device.warp);
            let start = memory.add(4 * all);
            let window =
                WindowLayout { words, counts_offset: memory.add(2 * all), staged_offset: memory.add(4 * k) };
            (window, memory.bytes - start)
        };
        let most_words = (room.saturating_sub(window(0).1) / 6).clamp(64, 8 * threads) / 8 * 8;
        let windows = cols.div_ceil(32 * most_words).next_multiple_of(layout.mergers);
        let (window, bytes) = window(cols.div_ceil(32 * windows).next_multiple_of(8));
        self.step(kernel, threads, Layout { capacity, window, ..layout }, bytes.max(8 * capacity))
    }

    /// Whether the winners are put in order by a bitmap, and not by comparing them.
    pub(super) fn has_windows(&self) -> bool {
        self.shape.order == Order::Index && self.shape.k > FEW
    }

    /// A refill keeps `wanted` candidates, some slack and the edges, and a chunk must still fit after them.
    pub(super) fn least_capacity(&self, wanted: u32) -> u32 {
        (wanted + wanted / 8 + 3 * EDGES + self.chunk_cells()).next_multiple_of(2)
    }

    pub(super) fn most_candidates(&self) -> u32 {
        CANDIDATES_PER_THREAD * self.gpu.device.max_threads
    }

    /// The cells that a warp reads in one pass.
    pub(super) fn chunk_cells(&self) -> u32 {
        DEPTH * self.gpu.device.warp * self.vector_cells()
    }

    pub(super) fn vector_cells(&self) -> u32 {
        16 / self.shape.format.size() as u32
    }

    /// A block size that is a power of two, as scans need, and holds `candidates` if any can.
    pub(super) fn holding(&self, candidates: u32, wanted: u32) -> u32 {
        self.gpu.whole_warps(wanted.max(candidates.div_ceil(CANDIDATES_PER_THREAD))).next_power_of_two()
    }
}

fn bins(threads: u32) -> u32 {
    (4 << threads.ilog2()).min(2048)
}

fn buffer_offset(threads: u32) -> u32 {
    CONTROL_BYTES + 4 * bins(threads)
}
