//! The rows that a device keeps of a cache in host memory.

use super::boundary::write;
use super::ggml_topk_status;
use super::status::guard;
use crate::error::{Result, count, ensure_known};
use crate::ops::cache::MAX_COUNT;
use crate::ops::host_cache::{SetBuffers, SetShape};
use libc::{c_void, size_t};

/// For `ggml_topk_working_set`: the call empties it first, whatever its state holds.
pub const GGML_TOPK_WORKING_SET_FORGET: u64 = 1;

/// The most recently picked cells of a cache that lies in host memory, in the device's own memory. Each takes one line.
///
/// It is empty if its state is all zeros. `ggml_topk_store` keeps it up to date; after any other change to the cache or
/// its pages, empty it. Calls that share one must be on one stream.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_working_set {
    /// Any of `GGML_TOPK_WORKING_SET_*`.
    pub options: u64,
    /// Its lines: at least as many as one query can need.
    pub capacity: i64,
    /// The cells of each stream of the whole cache, of which a list may use fewer.
    pub cols: i64,
    /// The streams of the whole cache. 0 means 1.
    pub streams: i64,
    /// The one of them that is this call's first.
    pub first_stream: i64,
    /// If each KV head has its own picks, this may be their number. A cell then takes a line for each head that picks it,
    /// which holds only that head's rows. 0 means 1.
    pub heads: i64,
    /// With `GGML_TOPK_WORKING_SET_FORGET`: the first lines are left holding this many cells of that stream, in order. The
    /// caller copies their rows, which may overlap other work, and `ggml_topk_store` drops those that change.
    pub preloaded: i64,
    /// `ggml_topk_working_set_state_size` bytes. The first eight count the lines that were filled since it was empty.
    pub state: *mut c_void,
    /// A packed key for each KV head of each line. It, `values` and `state` are multiples of 16.
    pub keys: *mut c_void,
    /// The same for values, unless they are in the keys.
    pub values: *mut c_void,
}

impl ggml_topk_working_set {
    pub(crate) fn shape(&self) -> Result<SetShape> {
        ensure_known("options", self.options, GGML_TOPK_WORKING_SET_FORGET)?;
        let capacity = count("capacity", self.capacity, MAX_COUNT)?;
        let first_stream = count("first_stream", self.first_stream, MAX_COUNT)?;
        let cols = count("the working set's cols", self.cols, MAX_COUNT)?;
        let streams = count("its streams", self.streams, MAX_COUNT)?.max(1);
        let heads = count("its heads", self.heads, MAX_COUNT)?.max(1);
        let lines: i128 = [cols, streams, heads].map(i128::from).iter().product();
        count("its cols x streams x heads", lines, MAX_COUNT)?;
        let forget = self.options != 0;
        let most = if forget && first_stream < streams { cols.min(capacity / heads) } else { 0 };
        let preloaded = heads * count("preloaded", self.preloaded, most)?;
        Ok(SetShape { capacity, cols, streams, first_stream, heads, forget: forget.then_some(preloaded) })
    }

    pub(super) fn buffers(&self) -> SetBuffers {
        SetBuffers { state: self.state.cast(), rows: [self.keys.cast(), self.values.cast()] }
    }
}

/// Stores in `bytes` the size of the state of a working set: about 12 bytes a line, and 4 for each of its `cells`, which
/// are `cols` x `streams` x `heads`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_working_set_state_size(
    capacity: i64,
    cells: i64,
    bytes: *mut size_t,
) -> ggml_topk_status {
    let set = ggml_topk_working_set { capacity, cols: cells, ..Default::default() };
    // SAFETY: the caller's promise.
    guard(|| unsafe { write("bytes", bytes, set.shape()?.state_bytes() as size_t) })
}
