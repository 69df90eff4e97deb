//! Scoring and selection in one call, for sparse attention.

use super::boundary::{Descriptor, Growable};
use super::{ggml_topk_exec, ggml_topk_status};
use crate::KeyType;
use crate::error::{Error, Result, Status, ensure};
use crate::ops::indexer::{
    DEFAULT_SCRATCH_CAP, HEAD_SIZE, IndexerBuffers, IndexerShape, Operands, Picks, Sizes,
};
use crate::ops::topk::Outputs;
use libc::{c_void, size_t};

/// The key types have ggml's numbers, so a tensor's `type` can be passed as it is.
pub const GGML_TOPK_KEY_F32: u32 = 0;
/// IEEE half precision.
pub const GGML_TOPK_KEY_F16: u32 = 1;
/// ggml's `block_q4_0`.
pub const GGML_TOPK_KEY_Q4_0: u32 = 2;
/// ggml's `block_q4_1`.
pub const GGML_TOPK_KEY_Q4_1: u32 = 3;
/// ggml's `block_q5_0`.
pub const GGML_TOPK_KEY_Q5_0: u32 = 6;
/// ggml's `block_q5_1`.
pub const GGML_TOPK_KEY_Q5_1: u32 = 7;
/// ggml's `block_q8_0`.
pub const GGML_TOPK_KEY_Q8_0: u32 = 8;
/// ggml's `block_iq4_nl`.
pub const GGML_TOPK_KEY_IQ4_NL: u32 = 20;
/// The upper half of a float.
pub const GGML_TOPK_KEY_BF16: u32 = 30;
/// Eight-bit floats, with four bits of exponent and no infinity.
pub const GGML_TOPK_KEY_F8_E4M3: u32 = 43;

/// A pick whose score is -inf gets the index -1, in the slot where it stands.
pub const GGML_TOPK_INDEXER_DROP_MASKED: u32 = 1;
/// Selects nothing: `values` receives all `cols` scores of each row, with -inf where it sees no cell. It needs no
/// scratch, and ignores `k`, `order` and `indices`.
pub const GGML_TOPK_INDEXER_ALL_SCORES: u32 = 2;
/// Uses no tensor cores, so nothing is rounded to half precision.
pub const GGML_TOPK_INDEXER_PORTABLE: u32 = 4;

/// What to score and select. `ggml_topk_indexer_desc_init` fills it for packed arrays; all strides are in
/// bytes. There is a row for each query of each stream, queries innermost.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ggml_topk_indexer_desc {
    /// `sizeof(ggml_topk_indexer_desc)`. Later versions add fields at the end, with zero as their default.
    pub size: u32,
    /// A `GGML_TOPK_KEY_*`: what `keys` holds.
    pub key_type: u32,
    /// A `GGML_TOPK_ORDER_*`.
    pub order: u32,
    /// Any of `GGML_TOPK_INDEXER_*`.
    pub options: u32,
    /// The picks of each row: from 1 to `cols`.
    pub k: i64,
    /// The cells of each stream: at most 2^31 - 1.
    pub cols: i64,
    /// The queries of each stream.
    pub queries: i64,
    /// Each has its own queries, keys and weights.
    pub streams: i64,
    /// The heads of each query: from 1 to 64.
    pub heads: i64,
    /// The adjacent values of a head and of a key: 64, 128 or 256. The init's strides are for 128.
    pub head_size: i64,
    /// The most scratch that the call may ask for. 0 means 32 MB.
    pub scratch_cap: u64,
    /// The first head. On a GPU, it and its strides are multiples of 16.
    pub q: *const f32,
    /// Between heads, queries and streams; ggml's `nb[1]`, `nb[2]` and `nb[3]`.
    pub q_strides: [i64; 3],
    /// The first key. On a GPU, it and its strides are multiples of 16, or of 8 if it is quantised or
    /// `f8_e4m3`, or of 4 if a key's own size is no multiple of 8.
    pub keys: *const c_void,
    /// Between cells and streams; ggml's `nb[2]` and `nb[3]`.
    pub key_strides: [i64; 2],
    /// One for each head.
    pub weights: *const f32,
    /// Between queries and streams; ggml's `nb[1]` and `nb[3]`.
    pub weight_strides: [i64; 2],
    /// Optional: a half-precision term for each cell. Where it is -inf, so is the score.
    pub mask: *const c_void,
    /// Between queries and streams; ggml's `nb[1]` and `nb[3]`.
    pub mask_strides: [i64; 2],
    /// Stream s uses the mask of stream s modulo this; ggml's `ne[3]`. 0 means `streams`.
    pub mask_streams: i64,
    /// Optional: the length of each row, from its start. It is read when the work runs, and clamped to end within
    /// `cols`. A row's mask is not read past its end, nor a stream's keys past the last end of its rows.
    pub lengths: *const i32,
    /// Receives k indices a row. A row that sees fewer than k cells is padded with -1.
    pub indices: *mut i32,
    /// From one row of `indices` to the next, through all streams.
    pub indices_stride: i64,
    /// Optional: receives the picks' scores, padded with -inf.
    pub values: *mut f32,
    /// From one row of `values` to the next.
    pub values_stride: i64,
    /// Optional: the first cell that each row sees, read when the work runs and clamped to 0..cols. Indices still
    /// count from the stream's cell 0.
    pub starts: *const i32,
    /// Optional: a row sees a cell only if bit `cell % 32` of word `cell / 32` is set. It may be combined with
    /// `mask`, `starts` and `lengths`. With it, a score that would be NaN is -inf.
    pub visible: *const u32,
    /// Between queries, or sequences, and between streams. `mask_streams` applies.
    pub visible_strides: [i64; 2],
    /// Optional: for each row, the row of its stream's `visible` that it uses in place of its own. The queries of a
    /// sequence can so share their bits, and differ by their lengths.
    pub sequences: *const i32,
    /// The rows of `visible` in a stream, to which `sequences` is clamped. 0 without `sequences`.
    pub sequence_count: i64,
    /// Optional: a table for each stream. The key of a cell is number `cell % page_size` of the page
    /// `pages[cell / page_size]`. With a stride of 0 between the streams' keys, they share their pages.
    pub pages: *const i32,
    /// From one stream's table to the next.
    pub pages_stride: i64,
    /// The keys of a page: a power of two. With 0 or 1 the table is a list of rows, as for `ggml_get_rows`.
    pub page_size: i64,
    /// From one page of `keys` to the next. 0 means `page_size` times the stride between cells.
    pub page_stride: i64,
    /// The pages that `keys` holds, to which the table's entries are clamped. 0 without `pages`.
    pub page_count: i64,
    /// Optional: a scale for each key, which is not negative. It is found through `pages` as the key is.
    pub key_scales: *const f32,
    /// Between cells, streams and pages. The last may be 0, as `page_stride` may.
    pub key_scale_strides: [i64; 3],
}

// SAFETY: it starts with its size, and every field may be zero.
unsafe impl Growable for ggml_topk_indexer_desc {
    const NAME: &str = "ggml_topk_indexer_desc";
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, values_stride) + size_of::<i64>();
}

impl ggml_topk_indexer_desc {
    /// One stream of packed arrays in any order, with no buffers yet. Sizes out of range are refused by the
    /// call.
    pub fn packed(key_type: KeyType, heads: i64, queries: i64, cols: i64, k: i64) -> Self {
        let packed = Operands::packed(key_type, [heads, HEAD_SIZE as i64, queries, cols]);
        Self {
            size: size_of::<Self>() as u32,
            key_type: key_type as u32,
            k,
            cols,
            queries,
            streams: 1,
            heads,
            head_size: HEAD_SIZE as i64,
            q_strides: packed.q_strides,
            key_strides: [packed.key_strides[0], packed.key_strides[1]],
            weight_strides: packed.weight_strides,
            mask_strides: packed.mask_strides,
            visible_strides: packed.visible_strides,
            key_scale_strides: packed.key_scale_strides,
            indices_stride: k.saturating_mul(4),
            values_stride: k.saturating_mul(4),
            // SAFETY: every field may be zero.
            ..unsafe { std::mem::zeroed() }
        }
    }
}

impl Descriptor for ggml_topk_indexer_desc {
    type Op = IndexerShape;

    fn shape(&self) -> Result<IndexerShape> {
        let options = self.options;
        let has = |option| options & option != 0;
        let known = GGML_TOPK_INDEXER_DROP_MASKED | GGML_TOPK_INDEXER_ALL_SCORES | GGML_TOPK_INDEXER_PORTABLE;
        ensure!(!has(!known), InvalidArgument, "unknown options {:#x}", options & !known);
        let sizes = Sizes {
            heads: self.heads.into(),
            head_size: self.head_size.into(),
            queries: self.queries.into(),
            streams: self.streams.into(),
            mask_streams: self.mask_streams.into(),
            cols: self.cols.into(),
            sequence_count: self.sequence_count.into(),
            page_size: self.page_size.into(),
            page_count: self.page_count.into(),
        };
        let shape = IndexerShape::new(key_type(self.key_type)?, sizes, has(GGML_TOPK_INDEXER_PORTABLE))?;
        if has(GGML_TOPK_INDEXER_ALL_SCORES) {
            return Ok(shape);
        }
        shape.picking(Picks {
            k: self.k.into(),
            order: self.order.try_into()?,
            drop_masked: has(GGML_TOPK_INDEXER_DROP_MASKED),
            scratch_cap: if self.scratch_cap == 0 { DEFAULT_SCRATCH_CAP } else { self.scratch_cap },
        })
    }

    fn buffers(&self) -> IndexerBuffers {
        let paged = |[cell, stream, page]: [i64; 3]| {
            [cell, stream, if page == 0 { cell.saturating_mul(self.page_size.max(1)) } else { page }]
        };
        let operands = Operands {
            keys: self.keys.cast(),
            key_strides: paged([self.key_strides[0], self.key_strides[1], self.page_stride]),
            key_scale_strides: paged(self.key_scale_strides),
            mask: self.mask.cast(),
            q: self.q,
            q_strides: self.q_strides,
            key_scales: self.key_scales,
            pages: self.pages,
            pages_stride: self.pages_stride,
            weights: self.weights,
            weight_strides: self.weight_strides,
            mask_strides: self.mask_strides,
            visible: self.visible,
            visible_strides: self.visible_strides,
            sequences: self.sequences,
            starts: self.starts,
            lengths: self.lengths,
        };
        let Self { indices, indices_stride, values, values_stride, .. } = *self;
        IndexerBuffers { operands, outputs: Outputs { indices, indices_stride, values, values_stride } }
    }
}

/// ggml has more types, so an unknown one is declined and not called invalid.
pub(super) fn key_type(code: u32) -> Result<KeyType> {
    KeyType::try_from(code).map_err(|error| Error::new(Status::Unsupported, error.to_string()))
}

/// Fills `desc`, of `size` bytes, for one stream of packed arrays in any order. The strides between streams
/// are filled too, and the buffers are left null.
/// If it fails, it sets `desc->size` to 0, and every call refuses the descriptor.
///
/// # Safety
/// `desc` is null or writable for `size` bytes.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_indexer_desc_init(
    desc: *mut ggml_topk_indexer_desc,
    size: size_t,
    key_type: u32,
    heads: i64,
    queries: i64,
    cols: i64,
    k: i64,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe {
        Descriptor::init(desc, size, || {
            Ok(ggml_topk_indexer_desc::packed(self::key_type(key_type)?, heads, queries, cols, k))
        })
    }
}

/// Succeeds if `ggml_topk_indexer` serves these types, sizes and input strides on this device, and stores in
/// `tensor_cores` whether it would use them. It ignores the buffers of `desc`, and the stream and scratch of
/// `exec`.
///
/// # Safety
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_indexer_support(
    desc: *const ggml_topk_indexer_desc,
    exec: *const ggml_topk_exec,
    tensor_cores: *mut bool,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe {
        Descriptor::query(desc, exec, ("tensor_cores", tensor_cores), |desc, exec| {
            desc.shape()?.support(&desc.buffers().operands, exec)
        })
    }
}

/// Stores in `bytes` the scratch that `ggml_topk_indexer` needs for the same arguments on the same device: at
/// most the cap. It ignores the buffers and strides of `desc`, and the stream and scratch of `exec`.
///
/// # Safety
/// Each pointer is null or valid.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_indexer_scratch_size(
    desc: *const ggml_topk_indexer_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::scratch_size(desc, exec, bytes) }
}

/// Scores each cell as `ggml_lightning_indexer` does, by the sum over heads of weight x max(q . key, 0), plus
/// the mask, and selects each row's top k. The matrix of scores never exists.
///
/// It runs and fails as `ggml_backend_topk` does. CPU workers need their barrier to share the work.
///
/// # Safety
/// The buffers and the scratch have the stated extents, in the backend's memory, until the work is done.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_indexer(
    desc: *const ggml_topk_indexer_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { Descriptor::call(desc, exec) }
}
