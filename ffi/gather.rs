//! The picked rows as small dense arrays.

use super::boundary::{Descriptor, Growable};
use super::indexer::key_type as parse_key_type;
use super::{ggml_topk_cells, ggml_topk_exec, ggml_topk_status};
use crate::error::Result;
use crate::ops::gather::abi::Gathered;
use crate::ops::gather::{GatherBuffers, GatherShape};
use libc::{c_void, size_t};

/// What to gather. The outputs are packed in half precision: for each stream, for each query, for each KV head,
/// `slots` rows. The first list's slots come first, in its order, then the second's, and then empty ones.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_gather_desc {
    /// `sizeof(ggml_topk_gather_desc)`. Later versions add fields at the end, with zero as their default.
    pub size: u32,
    /// At least the sum of k x `block_size` over the lists.
    pub slots: i32,
    /// Receives each slot's key, or zeros if it names no visible cell. On a GPU, it is a multiple of 16.
    pub gathered_keys: *mut c_void,
    /// The same for values. It is null if they are in the keys.
    pub gathered_values: *mut c_void,
    /// Receives one number a slot: its cell's mask term, 0 without a mask, or -inf if it names no visible cell.
    pub gathered_mask: *mut c_void,
    /// The lists and their caches.
    pub cells: ggml_topk_cells,
}

// SAFETY: it starts with its size, and every field may be zero.
unsafe impl Growable for ggml_topk_gather_desc {
    const NAME: &str = "ggml_topk_gather_desc";
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, cells) + size_of::<ggml_topk_cells>();
}

impl ggml_topk_gather_desc {
    /// With no outputs yet.
    pub fn packed(cells: ggml_topk_cells, slots: i32) -> Self {
        Self { size: size_of::<Self>() as u32, slots, cells, ..Self::default() }
    }
}

impl Descriptor for ggml_topk_gather_desc {
    type Op = GatherShape;

    fn shape(&self) -> Result<GatherShape> {
        GatherShape::new(self.cells.shape()?, self.slots.into())
    }

    fn buffers(&self) -> GatherBuffers {
        let to = Gathered {
            rows: [self.gathered_keys.cast(), self.gathered_values.cast()],
            mask: self.gathered_mask.cast(),
        };
        GatherBuffers { lists: self.cells.buffers(), to }
    }
}

/// Fills `desc`, of `size` bytes, with k slots, and with cells as `ggml_topk_attend_desc_init` does.
///
/// If it fails, it sets `desc->size` to 0, and every call refuses the descriptor.
///
/// # Safety
/// `desc` is null or writable for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_gather_desc_init(
    desc: *mut ggml_topk_gather_desc,
    size: size_t,
    key_type: u32,
    key_size: i64,
    value_size: i64,
    kv_heads: i64,
    queries: i64,
    cols: i64,
    k: i64,
) -> ggml_topk_status {
    let packed = || {
        let cells = ggml_topk_cells::packed(
            parse_key_type(key_type)?,
            [key_size, value_size],
            kv_heads,
            queries,
            cols,
            k,
        );
        Ok(ggml_topk_gather_desc::packed(cells, k as i32))
    };
    // SAFETY: the caller's promise.
    unsafe { Descriptor::init(desc, size, packed) }
}

/// Stores in `bytes` the scratch that `ggml_topk_gather` needs, which today is none, or says why it cannot run. It
/// ignores the buffers and strides of `desc`, and the stream and scratch of `exec`.
///
/// # Safety
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_gather_scratch_size(
    desc: *const ggml_topk_gather_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::scratch_size(desc, exec, bytes) }
}

/// Copies the rows that each query's lists name, with a mask, so that a host's own attention can finish on them.
///
/// It runs and fails as `ggml_backend_topk` does.
///
/// # Safety
/// The buffers have the stated extents, in the backend's memory, until the work is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_gather(
    desc: *const ggml_topk_gather_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::call(desc, exec) }
}
