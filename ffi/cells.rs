//! The cells that each query reads, for attention and gather.

use super::indexer::key_type;
use crate::KeyType;
use crate::error::{Result, ensure};
use crate::ops::attend::abi::{CacheRows, CellsShape, ListBuffers, ListShape};
use libc::c_void;

/// For `ggml_topk_cells`: each value is the first `value_size` numbers of its key, as in latent attention.
/// `value_type` is ignored, and `values` is null.
pub const GGML_TOPK_CELLS_VALUES_IN_KEYS: u64 = 1;
/// For `ggml_topk_list`: the picks are 0, 1, 2 and so on, and `picks` is null. The masks then decide alone, as
/// for a recent window.
pub const GGML_TOPK_LIST_EVERY_CELL: u64 = 1;

/// A list of picks for each query, and the cache that they point into. All strides are in bytes.
///
/// A pick or a cell that is out of range names nothing, so -1 may stand anywhere. A cell that is named twice counts
/// twice. Only the rows of cells that are named and visible are read, on a GPU from the multiple of 16 bytes at or
/// before their start.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_list {
    /// Any of `GGML_TOPK_LIST_*`.
    pub options: u64,
    /// The picks of each query. With 0, the list is unused.
    pub k: i64,
    /// The first pick.
    pub picks: *const i32,
    /// Between KV heads, queries and streams. With 0 first, a query's KV heads share one list.
    pub pick_strides: [i64; 3],
    /// Optional: for each query of each stream, the picks to use, read when the work runs and clamped to 0..k.
    pub lengths: *const i32,
    /// The cells that a pick stands for: those from pick x `block_size` on, unless there is a table. 0 means 1.
    pub block_size: i64,
    /// The rows of the table, or 0 without one.
    pub blocks: i64,
    /// The table: `block_size` cells for each block, packed. All streams share it.
    pub block_cells: *const i32,
    /// The cells of each stream's cache: at most 2^31 - 1.
    pub cols: i64,
    /// The first key. On a GPU, it and its strides are multiples of 16; of 8 for `f8_e4m3`; of 4 if it is quantised.
    pub keys: *const c_void,
    /// Between cells, KV heads and streams; ggml's `nb[1]`, `nb[2]` and `nb[3]` in `ggml_flash_attn_ext`.
    pub key_strides: [i64; 3],
    /// The first value, aligned as the keys are.
    pub values: *const c_void,
    /// As `key_strides`.
    pub value_strides: [i64; 3],
    /// Optional: a half-precision term for each cell, which is added to its logit. -inf hides the cell.
    pub mask: *const c_void,
    /// Between queries and streams.
    pub mask_strides: [i64; 2],
    /// Optional: a bit for each cell, from the lowest of each word. 0 hides the cell.
    pub visible: *const u32,
    /// Between queries and streams.
    pub visible_strides: [i64; 2],
}

/// The cells that each query reads: those of both its lists.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ggml_topk_cells {
    /// Any of `GGML_TOPK_CELLS_*`.
    pub options: u64,
    /// A `GGML_TOPK_KEY_*`: what the keys of both lists hold.
    pub key_type: u32,
    /// The same for the values.
    pub value_type: u32,
    /// The adjacent numbers of a key: a multiple of 32, up to 1,024.
    pub key_size: i64,
    /// The same for a value.
    pub value_size: i64,
    /// The keys and values of each cell.
    pub kv_heads: i64,
    /// The queries of each stream.
    pub queries: i64,
    /// Each has its own queries and caches.
    pub streams: i64,
    /// Stream s uses the `mask` and `visible` of stream s modulo this. 0 means `streams`.
    pub mask_streams: i64,
    /// The second may name cells of another cache, or more of the same.
    pub lists: [ggml_topk_list; 2],
}

impl ggml_topk_cells {
    /// One stream and one list of packed arrays, with no buffers yet. Values that are shorter than their keys are
    /// the start of them. Sizes out of range are refused by the call.
    pub fn packed(
        key_type: KeyType,
        [key_size, value_size]: [i64; 2],
        kv_heads: i64,
        queries: i64,
        cols: i64,
        k: i64,
    ) -> Self {
        let row = |size: i64| key_type.row_size(size.clamp(0, i32::MAX.into()) as usize) as i64;
        let cache = |size| {
            let [head, cell, stream] = strides(row(size), [kv_heads, cols]);
            [cell, head, stream]
        };
        let by_query = |bytes| [bytes, queries.saturating_mul(bytes)];
        let list = ggml_topk_list {
            k,
            pick_strides: [0, k.saturating_mul(4), k.saturating_mul(4).saturating_mul(queries)],
            cols,
            key_strides: cache(key_size),
            value_strides: cache(value_size),
            mask_strides: by_query(cols.saturating_mul(2)),
            visible_strides: by_query(cols.saturating_add(31) / 32 * 4),
            ..ggml_topk_list::default()
        };
        Self {
            options: if value_size < key_size { GGML_TOPK_CELLS_VALUES_IN_KEYS } else { 0 },
            key_type: key_type as u32,
            value_type: key_type as u32,
            key_size,
            value_size,
            kv_heads,
            queries,
            streams: 1,
            mask_streams: 0,
            lists: [list, ggml_topk_list::default()],
        }
    }

    pub(crate) fn shape(&self) -> Result<CellsShape> {
        let known = |options: u64, known: u64| {
            ensure!(options & !known == 0, InvalidArgument, "unknown options {:#x}", options & !known);
            Ok(options != 0)
        };
        let [first, second] = self.lists.map(|list| {
            let sizes = [list.k, list.cols, list.block_size, list.blocks].map(i128::from);
            ListShape::new(sizes, known(list.options, GGML_TOPK_LIST_EVERY_CELL)?)
        });
        let in_keys = known(self.options, GGML_TOPK_CELLS_VALUES_IN_KEYS)?;
        let types = (key_type(self.key_type)?, (!in_keys).then(|| key_type(self.value_type)).transpose()?);
        let sizes =
            [self.key_size, self.value_size, self.kv_heads, self.queries, self.streams, self.mask_streams];
        CellsShape::new(types, sizes.map(i128::from), [first?, second?])
    }

    pub(crate) fn buffers(&self) -> [ListBuffers; 2] {
        self.lists.map(|list| {
            let ggml_topk_list {
                picks,
                pick_strides,
                lengths,
                block_cells,
                mask_strides,
                visible,
                visible_strides,
                ..
            } = list;
            let rows = [(list.keys, list.key_strides), (list.values, list.value_strides)];
            let (rows, mask) =
                (rows.map(|(start, strides)| CacheRows { start: start.cast(), strides }), list.mask.cast());
            ListBuffers {
                picks,
                pick_strides,
                lengths,
                block_cells,
                rows,
                mask,
                mask_strides,
                visible,
                visible_strides,
            }
        })
    }

    /// The same cells with every buffer that must be there at an aligned address, for checking strides alone.
    pub(super) fn anywhere(mut self) -> Self {
        let somewhere =
            |wanted: bool| std::ptr::without_provenance::<c_void>(usize::from(wanted) << (usize::BITS - 2));
        for list in &mut self.lists {
            list.picks = somewhere(list.options & GGML_TOPK_LIST_EVERY_CELL == 0).cast();
            (list.block_cells, list.lengths) = (somewhere(list.blocks > 0).cast(), std::ptr::null());
            (list.keys, list.values) =
                (somewhere(true), somewhere(self.options & GGML_TOPK_CELLS_VALUES_IN_KEYS == 0));
            (list.mask, list.visible) = (somewhere(true), somewhere(true).cast());
        }
        self
    }
}

/// The strides of a packed array with rows of `bytes`, and these counts along its next two axes.
pub(super) fn strides(bytes: i64, [inner, outer]: [i64; 2]) -> [i64; 3] {
    [bytes, bytes.saturating_mul(inner), bytes.saturating_mul(inner).saturating_mul(outer)]
}
