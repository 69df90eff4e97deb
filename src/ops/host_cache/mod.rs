//! A KV cache in host memory, and the working set of its rows that a device keeps.

pub(crate) mod abi;
mod cpu;
pub(crate) mod fetch;
pub(crate) mod store;
pub(crate) mod through;

use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::abi::{Kernel, Launch};
use crate::gpu::{self, Gpu};
use crate::span::Span;
use abi::{ForgetCall, Tag, WorkingSet, WorkingSetHeader};

/// The sizes of a working set. `ggml_topk_working_set` explains them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SetShape {
    pub capacity: u32,
    pub cols: u32,
    pub streams: u32,
    pub first_stream: u32,
    /// The lines of a cell.
    pub heads: u32,
    /// If the call empties it first, the lines that it then holds.
    pub forget: Option<u32>,
}

#[derive(Clone, Copy)]
pub(crate) struct SetBuffers {
    pub state: *mut u8,
    pub rows: [*mut u8; 2],
}

impl SetShape {
    /// The cells that it has room for with all their heads.
    fn whole_cells(&self) -> u32 {
        self.capacity / self.heads
    }

    /// Where the tags, the misses and the table begin in the state, and where it ends.
    fn offsets(&self) -> [u64; 4] {
        let tags = size_of::<WorkingSetHeader>() as u64;
        let misses = tags + size_of::<Tag>() as u64 * u64::from(self.capacity);
        let table = misses + 4 * u64::from(self.capacity);
        [tags, misses, table, table + 4 * u64::from(self.cols * self.streams * self.heads)]
    }

    pub fn state_bytes(&self) -> u64 {
        self.offsets()[3].next_multiple_of(16)
    }

    fn state_span(&self, state: *const u8) -> Result<Span> {
        Span::new("state", state, 16, self.state_bytes().into(), &[])
    }

    pub fn locate(&self, &SetBuffers { state, rows }: &SetBuffers) -> WorkingSet {
        let [tags, misses, table, _] = self.offsets().map(|offset| state.wrapping_add(offset as usize));
        let Self { capacity, streams, first_stream, heads, .. } = *self;
        let (cols, cells) = (self.cols * heads, self.cols * heads * streams);
        let (header, tags, misses, table) = (state.cast(), tags.cast(), misses.cast(), table.cast());
        WorkingSet { header, tags, misses, table, rows, capacity, cols, cells, heads, first_stream }
    }

    /// Empties it on a GPU, if the call asks for that.
    ///
    /// # Safety
    /// As for `Plan::run`.
    unsafe fn forget(&self, gpu: Gpu, set: WorkingSet, exec: &Exec) -> Result<()> {
        let Some(preloaded) = self.forget else { return Ok(()) };
        let launch = strided(&gpu, Kernel::Forget, set.cells.max(set.capacity).into(), 0);
        // SAFETY: the caller's promise.
        unsafe { gpu::launch(&launch, &ForgetCall { set, preloaded, blocks: launch.blocks }, exec) }
    }
}

/// A launch whose threads stride over at most `threads` of work. It fills the card once, which keeps the link full.
fn strided(gpu: &Gpu, kernel: Kernel, threads: u64, shared_bytes: u32) -> Launch {
    let size = gpu.device.max_threads;
    let blocks = threads.div_ceil(size.into()).clamp(1, gpu.device.sms.into());
    gpu.launch_of(kernel, blocks as u32, size, shared_bytes)
}
