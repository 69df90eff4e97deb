//! Gather: the picked rows as small dense arrays.

use super::cache::parse_key_type;
use super::descriptor::{self, Descriptor};
use super::{GGML_TOPK_PACKED, ggml_topk_cells, ggml_topk_exec, ggml_topk_status};
use crate::Format;
use crate::error::{Result, ensure};
use crate::ops::gather::abi::Gathered;
use crate::ops::gather::{GatherBuffers, GatherShape};
use crate::ops::host_cache::through::Through;
use libc::{c_void, size_t};

/// Keys and values are gathered in half precision.
pub const GGML_TOPK_GATHERED_F16: u32 = 0;
/// As the upper half of a float, which keeps the range of any cache.
pub const GGML_TOPK_GATHERED_BF16: u32 = 1;
/// In single precision.
pub const GGML_TOPK_GATHERED_F32: u32 = 2;

const GATHERED_FORMATS: [Format; 3] = [Format::F16, Format::Bf16, Format::F32];

/// What to gather. The outputs are packed: for each stream, for each query, for each KV head,
/// `slots` rows. The first list's slots come first, in its order, then the second's, and then empty ones.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_gather_desc {
    /// `sizeof(ggml_topk_gather_desc)`.
    pub size: u32,
    /// A `GGML_TOPK_GATHERED_*`: what `gathered_keys` and `gathered_values` receive.
    pub gathered_type: u32,
    /// At least the sum of k x `block_size` over the lists. `GGML_TOPK_PACKED`, which the init sets, means that sum.
    pub slots: i64,
    /// Receives each slot's key, or zeros if it names no visible cell. On a GPU, it is a multiple of 16.
    pub gathered_keys: *mut c_void,
    /// The same for values. It is null if they are in the keys.
    pub gathered_values: *mut c_void,
    /// Receives a half-precision number a slot: its cell's mask term, 0 without a mask, or -inf if it names no visible cell.
    pub gathered_mask: *mut c_void,
    /// The lists and their caches.
    pub cells: ggml_topk_cells,
}

impl ggml_topk_gather_desc {
    /// With no outputs yet.
    pub fn packed(cells: ggml_topk_cells, slots: i64) -> Self {
        Self { size: size_of::<Self>() as u32, slots, cells, ..Self::default() }
    }

    /// The same, gathering in `format`.
    pub fn of_type(self, format: Format) -> Self {
        let code = GATHERED_FORMATS.iter().take_while(|&&other| other != format).count();
        Self { gathered_type: code as u32, ..self }
    }
}

// SAFETY: it starts with its size.
unsafe impl Descriptor for ggml_topk_gather_desc {
    type Op = Through<GatherShape>;

    fn parse(&self) -> Result<(Self::Op, GatherBuffers)> {
        let (cells, fetch, lists) = self.cells.parse()?;
        let slots = if self.slots == GGML_TOPK_PACKED { cells.slots().into() } else { self.slots };
        let code = self.gathered_type;
        ensure!(code <= GGML_TOPK_GATHERED_F32, InvalidArgument, "unknown gathered_type {code}");
        let format = GATHERED_FORMATS[code as usize];
        let rows = [self.gathered_keys.cast(), self.gathered_values.cast()];
        let to = Gathered { rows, mask: self.gathered_mask.cast() };
        let shape = Through::new(GatherShape::new(cells, slots, format)?, fetch);
        Ok((shape, self.cells.buffers(lists, to)))
    }
}

/// Describes cells as `ggml_topk_attend_desc_init` does.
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
    let cells = |kind| ggml_topk_cells::packed(kind, [key_size, value_size], kv_heads, queries, cols, k);
    let packed = || Ok(ggml_topk_gather_desc::packed(cells(parse_key_type(key_type)?), GGML_TOPK_PACKED));
    // SAFETY: the caller's promise.
    unsafe { descriptor::init(desc, size, packed) }
}

/// The scratch of `ggml_topk_gather`, which today is none. It fails if the call cannot run.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_gather_scratch_size(
    desc: *const ggml_topk_gather_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::scratch_size(desc, exec, bytes) }
}

/// Copies the rows that each query's lists name, with a mask, so that a host's own attention can finish on them.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_gather(
    desc: *const ggml_topk_gather_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::call(desc, exec) }
}
