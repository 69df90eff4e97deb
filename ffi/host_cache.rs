//! Writing a cache in host memory, and fetching from it for a host's own kernels.

use super::descriptor::{self, Descriptor};
use super::strides::resolve_row;
use super::{ggml_topk_cells, ggml_topk_exec, ggml_topk_status, ggml_topk_working_set};
use crate::error::{Error, Result, Status, count, ensure};
use crate::ops::cache::MAX_COUNT;
use crate::ops::host_cache::fetch::{FetchBuffers, FetchShape};
use crate::ops::host_cache::{abi::StoreCall, store::StoreShape};
use libc::{c_void, size_t};

/// New keys, or new values, for a cache in host memory.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_store_desc {
    /// `sizeof(ggml_topk_store_desc)`.
    pub size: u32,
    /// The rows to write.
    pub count: i64,
    /// The bytes of each, with all its KV heads: an even number. With 0, their cells are only dropped.
    pub row_bytes: i64,
    /// The rows, packed, in the cache's own type.
    pub rows: *const c_void,
    /// Each row's cell, as stream x `working_set.cols` + cell. One that is out of range is skipped, and one that is named
    /// twice may get parts of both rows.
    pub cells: *const i64,
    /// The first row of the whole cache, at the address by which the device knows it.
    pub cache: *mut c_void,
    /// From one of its cells to the next, or `GGML_TOPK_PACKED`.
    pub cache_stride: i64,
    /// Its rows are not used.
    pub working_set: ggml_topk_working_set,
}

// SAFETY: it starts with its size.
unsafe impl Descriptor for ggml_topk_store_desc {
    type Op = StoreShape;

    fn parse(&self) -> Result<(StoreShape, StoreCall)> {
        let set = self.working_set.shape()?;
        let (count, row_bytes) =
            (count("count", self.count, MAX_COUNT)?, count("row_bytes", self.row_bytes, MAX_COUNT)?);
        ensure!(row_bytes % 2 == 0, InvalidArgument, "row_bytes is {row_bytes}, and must be even");
        let (shape, set) = (StoreShape { count, row_bytes, set }, set.locate(&self.working_set.buffers()));
        let (cells, rows, cache) = (self.cells, self.rows.cast(), self.cache.cast());
        let cache_stride = resolve_row(self.row_bytes, self.cache_stride);
        Ok((shape, StoreCall { count, row_bytes, cells, rows, cache, cache_stride, set, blocks: 0 }))
    }
}

/// What to fetch. All of it must fit the working set at once.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_fetch_desc {
    /// `sizeof(ggml_topk_fetch_desc)`.
    pub size: u32,
    /// Optional: receives the line of each slot of both lists, or -1 if it names no visible cell on the host. It is packed:
    /// for each stream, for each query, and for each KV head if those have their own picks.
    pub lines: *mut i32,
    /// The lists, their caches and the working set.
    pub cells: ggml_topk_cells,
}

// SAFETY: it starts with its size.
unsafe impl Descriptor for ggml_topk_fetch_desc {
    type Op = FetchShape;

    fn parse(&self) -> Result<(FetchShape, FetchBuffers)> {
        let (_, fetch, lists) = self.cells.parse()?;
        let shape = fetch.ok_or_else(|| Error::new(Status::InvalidArgument, "no list is on the host"))?;
        Ok((shape, self.cells.buffers(lists, self.lines)))
    }
}

/// The scratch of `ggml_topk_store`, which today is none. It fails if the call cannot run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_store_scratch_size(
    desc: *const ggml_topk_store_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::scratch_size(desc, exec, bytes) }
}

/// Writes rows to their cells, in whole packets of the link, and drops those cells from the working set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_store(
    desc: *const ggml_topk_store_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::call(desc, exec) }
}

/// The scratch of `ggml_topk_fetch`, which today is none. It fails if the call cannot run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_fetch_scratch_size(
    desc: *const ggml_topk_fetch_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::scratch_size(desc, exec, bytes) }
}

/// Brings every cell that the lists name into the working set. Attention and gather do this by themselves. A cell's line
/// can differ from run to run, and holds until the next call on that working set.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_fetch(
    desc: *const ggml_topk_fetch_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::call(desc, exec) }
}
