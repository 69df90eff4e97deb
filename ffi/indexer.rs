//! The indexer: scoring and selection in one call, for sparse attention.

use super::boundary::write;
use super::cache::{cache, parse_key_type, visibility};
use super::descriptor::{self, Descriptor};
use super::strides::{resolve, somewhere};
use super::topk::outputs;
use super::{GGML_TOPK_PACKED, ggml_topk_exec, ggml_topk_status};
use crate::error::{Result, count, ensure, ensure_known};
use crate::ops::cache::MAX_COUNT;
use crate::ops::cache::abi::{Batch, PageTable, RowFormat, Visibility};
use crate::ops::indexer::*;
use crate::ops::topk::Shape;
use crate::{Algo, Format, KeyType, Order};
use libc::{c_void, size_t};

/// A pick whose score is -inf gets the index -1, in the slot where it stands.
pub const GGML_TOPK_INDEXER_DROP_MASKED: u32 = 1;
/// Selects nothing: `values` receives all `cols` scores of each row, with -inf where it sees no cell. It ignores
/// `k`, `order` and `indices`, and needs scratch only with a `block_size` or `candidates`.
pub const GGML_TOPK_INDEXER_ALL_SCORES: u32 = 2;
/// Rounds nothing to half precision, and is far slower on a GPU.
pub const GGML_TOPK_INDEXER_PORTABLE: u32 = 4;

/// What to score and select. There is a row for each query of each stream, queries innermost.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_indexer_desc {
    /// `sizeof(ggml_topk_indexer_desc)`.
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
    /// The adjacent values of a head and of a key: 64, 128 or 256. The init sets 128.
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
    /// With `GGML_TOPK_INDEXER_ALL_SCORES`, `values` receives only the best score of each block of this many cells: a
    /// power of two from 4 to 128. The last block may be shorter, and NaN counts as -inf. 0 means no blocks.
    pub block_size: i64,
    /// Optional: `candidate_count` blocks for each row, packed, outside which it sees no cell. Block b has the
    /// `candidate_size` cells from b x `candidate_size` on, and one that is out of range has none. They count as `visible` does.
    pub candidates: *const i32,
    /// The blocks of each row.
    pub candidate_count: i64,
    /// 0 without `candidates`.
    pub candidate_size: i64,
}

impl ggml_topk_indexer_desc {
    /// One stream of packed arrays in any order, with no buffers yet. Sizes out of range are refused by the
    /// call.
    pub fn packed(key_type: KeyType, heads: i64, queries: i64, cols: i64, k: i64) -> Self {
        Self {
            size: size_of::<Self>() as u32,
            key_type: key_type as u32,
            k,
            cols,
            queries,
            streams: 1,
            heads,
            head_size: HEAD_SIZE as i64,
            q_strides: [GGML_TOPK_PACKED; 3],
            key_strides: [GGML_TOPK_PACKED; 2],
            weight_strides: [GGML_TOPK_PACKED; 2],
            mask_strides: [GGML_TOPK_PACKED; 2],
            visible_strides: [GGML_TOPK_PACKED; 2],
            pages_stride: GGML_TOPK_PACKED,
            key_scale_strides: [GGML_TOPK_PACKED; 3],
            indices_stride: GGML_TOPK_PACKED,
            values_stride: GGML_TOPK_PACKED,
            ..Self::default()
        }
    }

    /// What is multiplied, and the matrix of its scores.
    fn form(&self, batch: Batch) -> Result<(Form, Shape)> {
        let (key_type, Self { heads, head_size, .. }) = (parse_key_type(self.key_type)?, *self);
        ensure!(heads >= 1, InvalidArgument, "heads is {heads}, and must be at least 1");
        ensure!(heads <= MAX_HEADS, Unsupported, "heads is {heads}, over the limit of {MAX_HEADS}");
        let served = matches!(head_size, 64 | 128 | 256);
        ensure!(served, Unsupported, "head_size is {head_size}: use 64, 128 or 256");
        let (extents, cols) = ([batch.queries.into(), batch.streams.into(), 1], self.cols.into());
        let scores = Shape::new(Format::F32, extents, cols, cols, Order::Index, Algo::Auto)?;
        let keys = RowFormat::new("head_size", key_type, head_size)?;
        Ok((Form { batch, keys, heads: heads as u32, cols: scores.cols }, scores))
    }

    /// What the call gives of that matrix.
    fn selection(&self, scores: Shape) -> Result<(Shape, Yields)> {
        let (size, picks) = (self.block_size, self.options & GGML_TOPK_INDEXER_ALL_SCORES == 0);
        if size != 0 {
            let (least, most) = (LEAST_BLOCK_CELLS, MOST_BLOCK_CELLS);
            let served = (least.into()..=most.into()).contains(&size) && size.count_ones() == 1;
            ensure!(served, Unsupported, "block_size is {size}: use a power of two from {least} to {most}");
            ensure!(!picks, InvalidArgument, "block_size is set, but the call picks");
            Ok((Shape { k: scores.cols.div_ceil(size as u32), ..scores }, Yields::Maxima(size.ilog2())))
        } else if picks {
            let (extents, order) = (scores.extents.map(i128::from), self.order.try_into()?);
            let top = Shape::new(Format::F32, extents, self.cols.into(), self.k.into(), order, Algo::Auto)?;
            Ok((top, Yields::Picks { drop_masked: self.options & GGML_TOPK_INDEXER_DROP_MASKED != 0 }))
        } else {
            Ok((scores, Yields::Scores))
        }
    }

    /// The same with every array that may be there at an aligned address, for checking strides alone.
    fn anywhere(mut self) -> Self {
        [self.q, self.weights, self.key_scales] = [somewhere(true); 3];
        (self.keys, self.mask, self.visible) = (somewhere(true), somewhere(true), somewhere(true));
        (self.pages, self.sequences) = (somewhere(self.page_count > 0), somewhere(self.sequence_count > 0));
        [self.starts, self.lengths] = [somewhere(false); 2];
        self.candidates = somewhere(self.candidate_size > 0 || !self.candidates.is_null());
        self
    }
}

// SAFETY: it starts with its size.
unsafe impl Descriptor for ggml_topk_indexer_desc {
    type Op = IndexerShape;

    fn parse(&self) -> Result<(IndexerShape, IndexerBuffers)> {
        let known = GGML_TOPK_INDEXER_DROP_MASKED | GGML_TOPK_INDEXER_ALL_SCORES | GGML_TOPK_INDEXER_PORTABLE;
        ensure_known("options", self.options.into(), known.into())?;
        let batch = Batch::new([1, self.queries, self.streams, self.mask_streams])?;
        let pages = PageTable::new(self.pages, self.pages_stride, self.page_size, self.page_count)?;
        let sequence_count = count("sequence_count", self.sequence_count, MAX_COUNT)?;
        let (form, scores) = self.form(batch)?;
        let size = count("candidate_size", self.candidate_size, MAX_COUNT)?;
        let (blocks, count) = (self.candidates, count("candidate_count", self.candidate_count, MAX_COUNT)?);
        let absent = blocks.is_null() && count == 0;
        ensure!(size > 0 || absent, InvalidArgument, "there are candidates, but candidate_size is 0");
        let (top, yields) = self.selection(scores)?;
        let scratch_cap = if self.scratch_cap == 0 { DEFAULT_SCRATCH_CAP } else { self.scratch_cap };
        let portable = self.options & GGML_TOPK_INDEXER_PORTABLE != 0;
        let shape = IndexerShape { top, form, portable, yields, has_candidates: size > 0, scratch_cap };

        let Self { cols, queries, streams, heads, mask_strides, visible, visible_strides, .. } = *self;
        let ([cell, stream], [scale, scale_stream, scale_page]) = (self.key_strides, self.key_scale_strides);
        let keys = (self.keys, form.keys.bytes, [cell, 0, stream, self.page_stride]);
        let scales = (self.key_scales.cast(), 4, [scale, 0, scale_stream, scale_page]);
        let (mask, Self { sequences, starts, lengths, .. }) = (self.mask.cast(), *self);
        let masks = Visibility { mask, mask_strides, visible, visible_strides, ..Visibility::default() };
        let seen = Visibility { sequences, sequence_count, starts, lengths, ..masks };
        let operands = Operands {
            q: self.q,
            q_strides: resolve(4 * self.head_size, [heads, queries, streams], self.q_strides),
            weights: self.weights,
            weight_strides: resolve(4 * heads, [queries, streams], self.weight_strides),
            cache: cache(batch, cols, pages, [keys, scales]),
            visibility: visibility(batch, cols, seen),
            candidates: Candidates { blocks, count, size },
        };
        let (indices, values) = ((self.indices, self.indices_stride), (self.values, self.values_stride));
        let outputs = outputs(top.k.into(), indices, values);
        Ok((shape, IndexerBuffers { operands, outputs }))
    }
}

/// Describes one stream with heads of 128, whose picks may come in any order.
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
    let packed = || Ok(ggml_topk_indexer_desc::packed(parse_key_type(key_type)?, heads, queries, cols, k));
    // SAFETY: the caller's promise.
    unsafe { descriptor::init(desc, size, packed) }
}

/// Succeeds if `ggml_topk_indexer` serves these types, sizes and input strides on this device, and stores in
/// `in_halves` whether it would multiply in half precision, as a GPU's quick kernels do. It needs no buffers, stream or
/// scratch yet.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_indexer_support(
    desc: *const ggml_topk_indexer_desc,
    exec: *const ggml_topk_exec,
    in_halves: *mut bool,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe {
        descriptor::enter(desc, exec, |desc, exec| {
            let (shape, buffers) = desc.anywhere().parse()?;
            write("in_halves", in_halves, shape.support(&buffers.operands, exec)?)
        })
    }
}

/// The scratch of `ggml_topk_indexer`: at most the cap.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_indexer_scratch_size(
    desc: *const ggml_topk_indexer_desc,
    exec: *const ggml_topk_exec,
    bytes: *mut size_t,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::scratch_size(desc, exec, bytes) }
}

/// Scores each cell as `ggml_lightning_indexer` does, by the sum over heads of weight x max(q . key, 0), plus
/// the mask, and selects each row's top k. The matrix of scores never exists.
///
/// CPU workers need their barrier to share the work.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_indexer(
    desc: *const ggml_topk_indexer_desc,
    exec: *const ggml_topk_exec,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { descriptor::call(desc, exec) }
}
