//! Sparse attention over the picks.

use super::boundary::{Descriptor, Growable, guard};
use super::cells::strides;
use super::indexer::key_type as parse_key_type;
use super::{ggml_topk_cells, ggml_topk_exec, ggml_topk_status};
use crate::error::Result;
use crate::ops::Op;
use crate::ops::attend::abi::HeadBuffers;
use crate::ops::attend::{AttendBuffers, AttendShape};
use libc::{c_void, size_t};

/// What to attend to. `ggml_topk_attend_desc_init` fills it for packed arrays; all strides are in bytes.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_attend_desc {
    /// `sizeof(ggml_topk_attend_desc)`. Later versions add fields at the end, with zero as their default.
    pub size: u32,
    /// A `GGML_TOPK_TYPE_*`: what `q` holds.
    pub q_type: u32,
    /// The same for `result`.
    pub result_type: u32,
    /// Multiplies each product of a head and a key: a normal number, so not 0.
    pub scale: f32,
    /// The heads of each query: a multiple of `cells.kv_heads`. Neighbouring heads share a KV head.
    pub heads: i64,
    /// The first head, of `cells.key_size` numbers. On a GPU, it and its strides are multiples of 16.
    pub q: *const c_void,
    /// Between heads, queries and streams.
    pub q_strides: [i64; 3],
    /// Optional: a logit for each head, which joins the softmax and has no value.
    pub sinks: *const f32,
    /// Receives `cells.value_size` numbers for each head, aligned as `q` is.
    pub result: *mut c_void,
    /// Between heads, queries and streams.
    pub result_strides: [i64; 3],
    /// The lists and their caches.
    pub cells: ggml_topk_cells,
}

// SAFETY: it starts with its size, and every field may be zero.
unsafe impl Growable for ggml_topk_attend_desc {
    const NAME: &str = "ggml_topk_attend_desc";
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, cells) + size_of::<ggml_topk_cells>();
}

impl ggml_topk_attend_desc {
    /// Packed `f32` heads, with no buffers yet. Sizes out of range are refused by the call.
    pub fn packed(cells: ggml_topk_cells, heads: i64, scale: f32) -> Self {
        let [q_strides, result_strides] = [cells.key_size, cells.value_size]
            .map(|size| strides(size.saturating_mul(4), [heads, cells.queries]));
        Self {
            size: size_of::<Self>() as u32,
            scale,
            heads,
            q_strides,
            result_strides,
            cells,
            ..Self::default()
        }
    }
}

impl Descriptor for ggml_topk_attend_desc {
    type Op = AttendShape;

    fn shape(&self) -> Result<AttendShape> {
        let formats = [self.q_type.try_into()?, self.result_type.try_into()?];
        AttendShape::new(self.cells.shape()?, self.heads.into(), formats, self.scale)
    }

    fn buffers(&self) -> AttendBuffers {
        let Self { q_strides, sinks, result_strides, .. } = *self;
        let heads =
            HeadBuffers { q: self.q.cast(), q_strides, sinks, result: self.result.cast(), result_strides };
        AttendBuffers { lists: self.cells.buffers(), heads }
    }
}

/// Fills `desc`, of `size` bytes, for one stream and one list of packed arrays, with `f32` heads and results. Values
/// that are shorter than their keys are taken to be the start of them. The strides between streams are filled too,
/// and the buffers are left null.
///
/// If it fails, it sets `desc->size` to 0, and every call refuses the descriptor.
///
/// # Safety
/// `desc` is null or writable for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_attend_desc_init(
    desc: *mut ggml_topk_attend_desc,
    size: size_t,
    key_type: u32,
    key_size: i64,
    value_size: i64,
    heads: i64,
    kv_heads: i64,
    queries: i64,
    cols: i64,
    k: i64,
    scale: f32,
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
        Ok(ggml_topk_attend_desc::packed(cells, heads, scale))
    };
    // SAFETY: the caller's promise.
    unsafe { Descriptor::init(desc, size, packed) }
}

/// Succeeds if `ggml_topk_attend` serves these types, sizes and strides on this device. Where it does not,
/// `ggml_topk_gather` may. It ignores the buffers of `desc`, and the stream and scratch of `exec`.
///
/// # Safety
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_attend_support(
    desc: *const ggml_topk_attend_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    guard(|| {
        // SAFETY: the caller's promise.
        let (desc, exec) =
            unsafe { (ggml_topk_attend_desc::read(desc)?, ggml_topk_exec::read(exec)?.parse()?) };
        let (shape, cells) = (desc.shape()?, desc.cells.anywhere());
        let (q, sinks) = (cells.lists[0].keys, std::ptr::null());
        shape.scratch_size(&exec)?;
        let placed = ggml_topk_attend_desc { q, sinks, result: q.cast_mut(), cells, ..desc };
        shape.spans(&placed.buffers(), exec.backend).map(drop)
    })
}

/// Stores in `bytes` the scratch that `ggml_topk_attend` needs for the same arguments on the same device: at most
/// 32 MB. It ignores the buffers and strides of `desc`, and the stream and scratch of `exec`.
///
/// # Safety
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_attend_scratch_size(
    desc: *const ggml_topk_attend_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::scratch_size(desc, exec, bytes) }
}

/// For each head of each query: the softmax of scale x (q . key) + mask over the cells that its lists name, and
/// the sum of their values with those weights. A query with no cell gets zeros.
///
/// It runs and fails as `ggml_backend_topk` does, and gives the same bytes on every run.
///
/// # Safety
/// The buffers and the scratch have the stated extents, in the backend's memory, until the work is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_attend(
    desc: *const ggml_topk_attend_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::call(desc, exec) }
}
