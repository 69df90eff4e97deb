//! A KV cache in host memory, and the working set of its rows that a device keeps.

pub(crate) mod abi;
mod cpu;
pub(crate) mod fetch;
pub(crate) mod store;
pub(crate) mod through;

use super::cache::MAX_COUNT;
use crate::error::{Result, count};
use crate::exec::Exec;
use crate::gpu::abi::{Kernel, Launch};
use crate::gpu::{self, Gpu};
use crate::span::Span;
use abi::{ForgetCall, Tag, WorkingSet, WorkingSetHeader};

/// The sizes of a working set. `ggml_topk_working_set` explains them.
#[derive(Clone, Copy, Debug)]
pub(crate) struct SetShape {
    capacity: u32,
    cols: u32,
    streams: u32,
    first_stream: u32,
    /// The lines of a cell.
    heads: u32,
    /// If the call empties it first, the lines that it then holds.
    forget: Option<u32>,
}

#[derive(Clone, Copy)]
pub(crate) struct SetBuffers {
    pub state: *mut u8,
    pub rows: [*mut u8; 2],
}

impl SetShape {
    pub fn new(sizes: [i128; 6], forget: bool) -> Result<Self> {
        let [capacity, cols, streams, first_stream, heads, preloaded] = sizes;
        let count = |name, size| count(name, size, MAX_COUNT);
        let (capacity, first_stream) = (count("capacity", capacity)?, count("first_stream", first_stream)?);
        let (cols, streams) = (count("the working set's cols", cols)?, count("its streams", streams)?.max(1));
        let heads = count("its heads", heads)?.max(1);
        count("its cols x streams x heads", [cols, streams, heads].map(i128::from).iter().product())?;
        let most = if forget && first_stream < streams { cols.min(capacity / heads) } else { 0 };
        let preloaded = heads * crate::error::count("preloaded", preloaded, most)?;
        Ok(Self { capacity, cols, streams, first_stream, heads, forget: forget.then_some(preloaded) })
    }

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

    /// Empties it, if the call asks for that.
    ///
    /// # Safety
    /// As for `Plan::run`. On the CPU, no other thread uses the working set.
    unsafe fn forget(&self, gpu: Option<Gpu>, set: WorkingSet, exec: &Exec) -> Result<()> {
        let Some(preloaded) = self.forget else { return Ok(()) };
        let Some(gpu) = gpu else {
            // SAFETY: the caller's promise.
            unsafe { cpu::forget(&set, preloaded) };
            return Ok(());
        };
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
