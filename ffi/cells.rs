//! The cells that each query reads, for attention and gather.

use super::cache::{cache, parse_key_type, visibility};
use super::strides::{resolve, somewhere};
use super::{GGML_TOPK_PACKED, ggml_topk_working_set};
use crate::KeyType;
use crate::error::{Result, ensure_known};
use crate::ops::attend::abi::{CellsShape, ListBuffers, ListShape};
use crate::ops::attend::cells::CellBuffers;
use crate::ops::cache::abi::{PageTable, Visibility};
use crate::ops::host_cache::fetch::FetchShape;
use libc::c_void;

/// For `ggml_topk_cells`: each value is the first `value_size` numbers of its key, as in latent attention.
/// `value_type` is ignored, and `values` is null.
pub const GGML_TOPK_CELLS_VALUES_IN_KEYS: u64 = 1;
/// For `ggml_topk_cells`, and what the inits set: the values are in the keys if `values` is null. Until `keys` is set,
/// the queries answer for either case. With neither option, `values` is required.
pub const GGML_TOPK_CELLS_VALUES_OPTIONAL: u64 = 2;
/// For `ggml_topk_list`: the picks are 0, 1, 2 and so on, and `picks` is null. The masks then decide alone, as
/// for a recent window.
pub const GGML_TOPK_LIST_EVERY_CELL: u64 = 1;
/// For `ggml_topk_list`: its keys and values lie in mapped host memory, and are read through the working set. If both
/// lists say so, they have the same cache.
pub const GGML_TOPK_LIST_ON_HOST: u64 = 2;

/// A list of picks for each query, and the cache that they point into.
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
    /// Between KV heads, queries and streams. With 0 first, which the inits leave, a query's KV heads share one list;
    /// with `GGML_TOPK_PACKED`, each has its own. Any other first stride leaves packed ones as for a single list.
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
    /// The first value, aligned as the keys are. It is null if the values are in the keys.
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
    /// Optional: a table for each stream. The rows of a cell are number `cell % page_size` of the page
    /// `pages[cell / page_size]`. With a stride of 0 between the streams' keys and values, they share their pages.
    pub pages: *const i32,
    /// From one stream's table to the next.
    pub pages_stride: i64,
    /// The cells of a page: a power of two. With 0 or 1 the table is a list of rows.
    pub page_size: i64,
    /// From one page of `keys` to the next, and of `values`. 0 means `page_size` times the stride between cells.
    pub page_strides: [i64; 2],
    /// The pages that the cache holds, to which the table's entries are clamped: at most 2^31 cells. 0 without `pages`.
    pub page_count: i64,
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
    /// Unused unless a list is on the host.
    pub working_set: ggml_topk_working_set,
}

impl ggml_topk_cells {
    /// One stream and one list of packed arrays, with no buffers yet. Sizes out of range are refused by the call.
    pub fn packed(
        key_type: KeyType,
        [key_size, value_size]: [i64; 2],
        kv_heads: i64,
        queries: i64,
        cols: i64,
        k: i64,
    ) -> Self {
        let unused = ggml_topk_list {
            pick_strides: [0, GGML_TOPK_PACKED, GGML_TOPK_PACKED],
            key_strides: [GGML_TOPK_PACKED; 3],
            value_strides: [GGML_TOPK_PACKED; 3],
            mask_strides: [GGML_TOPK_PACKED; 2],
            visible_strides: [GGML_TOPK_PACKED; 2],
            pages_stride: GGML_TOPK_PACKED,
            page_strides: [GGML_TOPK_PACKED; 2],
            ..ggml_topk_list::default()
        };
        Self {
            options: GGML_TOPK_CELLS_VALUES_OPTIONAL,
            key_type: key_type as u32,
            value_type: key_type as u32,
            key_size,
            value_size,
            kv_heads,
            queries,
            streams: 1,
            mask_streams: 0,
            lists: [ggml_topk_list { k, cols, ..unused }, unused],
            working_set: ggml_topk_working_set::default(),
        }
    }

    fn values_in_keys(&self) -> bool {
        let absent = self.value_size <= self.key_size && self.lists.iter().all(|list| list.values.is_null());
        self.options & GGML_TOPK_CELLS_VALUES_IN_KEYS != 0
            || self.options & GGML_TOPK_CELLS_VALUES_OPTIONAL != 0 && absent
    }

    /// The same cells, as they will be if `values` is set later.
    pub(super) fn with_values(self) -> Self {
        Self { options: self.options & !GGML_TOPK_CELLS_VALUES_OPTIONAL, ..self }
    }

    /// There is a `FetchShape` if a list is on the host.
    pub(crate) fn parse(&self) -> Result<(CellsShape, Option<FetchShape>, [ListBuffers; 2])> {
        let check = |options, known| ensure_known("options", options, known);
        check(self.options, GGML_TOPK_CELLS_VALUES_IN_KEYS | GGML_TOPK_CELLS_VALUES_OPTIONAL)?;
        let [first, second] = self.lists.map(|list| {
            let sizes = [list.k, list.cols, list.block_size, list.blocks];
            check(list.options, GGML_TOPK_LIST_EVERY_CELL | GGML_TOPK_LIST_ON_HOST)?;
            ListShape::new(sizes, list.options & GGML_TOPK_LIST_EVERY_CELL != 0)
        });
        let Self { key_size, value_size, kv_heads, queries, streams, mask_streams, .. } = *self;
        let value_type = (!self.values_in_keys()).then(|| parse_key_type(self.value_type)).transpose()?;
        let sizes = [key_size, value_size, kv_heads, queries, streams, mask_streams];
        let shape = CellsShape::new((parse_key_type(self.key_type)?, value_type), sizes, [first?, second?])?;

        let [first, second] = self.lists.map(|list| -> Result<_> {
            let ggml_topk_list { cols, mask_strides, visible, visible_strides, .. } = list;
            let pages = PageTable::new(list.pages, list.pages_stride, list.page_size, list.page_count)?;
            let side = |side: usize, start, [cell, head, stream]: [i64; 3]| {
                (start, shape.formats[side].bytes, [cell, head, stream, list.page_strides[side]])
            };
            let sides = [side(0, list.keys, list.key_strides), side(1, list.values, list.value_strides)];
            let mask = list.mask.cast();
            // No sequences, starts or lengths: a kernel finds the masks before it may read memory, and picks say it all.
            let seen = Visibility { mask, mask_strides, visible, visible_strides, ..Visibility::default() };
            // A stated stride between KV heads may be the outermost, so no packed one steps over it.
            let inner_heads = if list.pick_strides[0] == GGML_TOPK_PACKED { kv_heads } else { 0 };
            Ok(ListBuffers {
                picks: list.picks,
                pick_strides: resolve(4 * list.k, [inner_heads, queries, streams], list.pick_strides),
                lengths: list.lengths,
                block_cells: list.block_cells,
                cache: cache(shape.batch, cols, pages, sides),
                visibility: visibility(shape.batch, cols, seen),
                range: [0, list.cols as u32],
            })
        });
        let on_host = self.lists.map(|list| list.k > 0 && list.options & GGML_TOPK_LIST_ON_HOST != 0);
        let by_head = self.lists.iter().any(|list| list.k > 0 && list.pick_strides[0] != 0);
        let fetch = || FetchShape::new(shape, on_host, by_head, self.working_set.shape()?);
        Ok((shape, on_host.contains(&true).then(fetch).transpose()?, [first?, second?]))
    }

    pub(super) fn buffers<T>(&self, lists: [ListBuffers; 2], own: T) -> CellBuffers<T> {
        CellBuffers { lists, set: self.working_set.buffers(), pass: 0, own }
    }

    /// The same cells with every buffer that must be there at an aligned address, for checking strides alone.
    pub(super) fn anywhere(mut self) -> Self {
        let values = somewhere(!self.values_in_keys());
        for list in &mut self.lists {
            list.picks = somewhere(list.options & GGML_TOPK_LIST_EVERY_CELL == 0);
            (list.block_cells, list.pages) = (somewhere(list.blocks > 0), somewhere(list.page_count > 0));
            (list.keys, list.values) = (somewhere(true), values);
            (list.mask, list.visible, list.lengths) = (somewhere(true), somewhere(true), somewhere(false));
        }
        let set = &mut self.working_set;
        [set.state, set.keys, set.values] = [somewhere::<c_void>(true).cast_mut(); 3];
        self
    }
}
