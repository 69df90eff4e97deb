//! Sparse attention over the picks.

use super::cache::parse_key_type;
use super::descriptor::{self, Descriptor};
use super::strides::resolve;
use super::{GGML_TOPK_PACKED, ggml_topk_cells, ggml_topk_exec, ggml_topk_status};
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Op;
use crate::ops::attend::abi::HeadBuffers;
use crate::ops::attend::{AttendBuffers, AttendShape};
use crate::ops::host_cache::through::Through;
use libc::{c_void, size_t};

/// What to attend to.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_attend_desc {
    /// `sizeof(ggml_topk_attend_desc)`.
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

impl ggml_topk_attend_desc {
    /// Packed `f32` heads, with no buffers yet. Sizes out of range are refused by the call.
    pub fn packed(cells: ggml_topk_cells, heads: i64, scale: f32) -> Self {
        let (size, [q_strides, result_strides]) = (size_of::<Self>() as u32, [[GGML_TOPK_PACKED; 3]; 2]);
        Self { size, scale, heads, q_strides, result_strides, cells, ..Self::default() }
    }

    fn support(&self, exec: &Exec) -> Result<()> {
        let cells = self.cells.anywhere();
        let (q, sinks) = (cells.lists[0].keys, std::ptr::null());
        let (shape, buffers) = Self { q, sinks, result: q.cast_mut(), cells, ..*self }.parse()?;
        shape.scratch_size(exec)?;
        shape.spans(&buffers, exec.backend).map(drop)
    }

    /// What `question` says with the values as they are, or else once they are set, if the buffers are yet to come.
    fn in_either_case<T: Ord>(&self, question: impl Fn(&Self) -> Result<T>) -> Result<T> {
        if self.cells.lists.iter().any(|list| !list.keys.is_null()) {
            return question(self);
        }
        match (question(self), question(&Self { cells: self.cells.with_values(), ..*self })) {
            (Ok(now), Ok(later)) => Ok(now.max(later)),
            (now, later) => now.or(later),
        }
    }
}

// SAFETY: it starts with its size.
unsafe impl Descriptor for ggml_topk_attend_desc {
    type Op = Through<AttendShape>;

    fn parse(&self) -> Result<(Self::Op, AttendBuffers)> {
        let (cells, fetch, lists) = self.cells.parse()?;
        let formats = [self.q_type.try_into()?, self.result_type.try_into()?];
        let shape = AttendShape::new(cells, self.heads, formats, self.scale)?;
        let counts = [self.heads, self.cells.queries, self.cells.streams];
        let q_strides = resolve(self.cells.key_size * formats[0].size() as i64, counts, self.q_strides);
        let result_bytes = self.cells.value_size * formats[1].size() as i64;
        let result_strides = resolve(result_bytes, counts, self.result_strides);
        let (q, result) = (self.q.cast(), self.result.cast());
        let heads = HeadBuffers { q, q_strides, sinks: self.sinks, result, result_strides };
        Ok((Through::new(shape, fetch), self.cells.buffers(lists, heads)))
    }

    fn scratch_size(&self, exec: &Exec) -> Result<usize> {
        self.in_either_case(|desc| desc.parse()?.0.scratch_size(exec))
    }
}

/// Describes one stream and one list, with `f32` heads and results. `key_type` is that of the values too. Set the
/// list's `values`, or leave it null for latent attention, where each value is the start of its key.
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
    let cells = |kind| ggml_topk_cells::packed(kind, [key_size, value_size], kv_heads, queries, cols, k);
    let packed = || Ok(ggml_topk_attend_desc::packed(cells(parse_key_type(key_type)?), heads, scale));
    // SAFETY: the caller's promise.
    unsafe { descriptor::init(desc, size, packed) }
}

/// Succeeds if `ggml_topk_attend` serves these types, sizes and strides on this device. Where it does not,
/// `ggml_topk_gather` may. It needs no buffers, stream or scratch yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_attend_support(
    desc: *const ggml_topk_attend_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::enter(desc, exec, |desc, exec| desc.in_either_case(|desc| desc.support(exec))) }
}

/// The scratch of `ggml_topk_attend`: at most 32 MB.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_attend_scratch_size(
    desc: *const ggml_topk_attend_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::scratch_size(desc, exec, bytes) }
}

/// For each head of each query: the softmax of scale x (q . key) + mask over the cells that its lists name, and
/// the sum of their values with those weights. A query with no cell gets zeros. Every run gives the same bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_attend(
    desc: *const ggml_topk_attend_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::call(desc, exec) }
}
