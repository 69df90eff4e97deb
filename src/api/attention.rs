//! Attention over the picks, and gather.

use super::memory::{Host, Locate, Memory, Slices, distinct_masks, wide};
use crate::error::{Result, ensure};
use crate::ffi::{self, Descriptor, ggml_topk_attend_desc, ggml_topk_cells, ggml_topk_gather_desc};
use crate::{Backend, Cell, Flags, Format, KeyType, TopK, WorkingSet, f16};

/// For each head of each query, a softmax over the cells that the query's lists name, and the weighted sum of
/// their values.
///
/// ```
/// use ggml_topk::{Attention, Heads, Host, KeyType, List};
///
/// // Three cells, whose keys are their values too.
/// let keys: Vec<u8> = [1.0f32, 5.0, 3.0].iter().flat_map(|key| key.to_le_bytes().repeat(32)).collect();
/// let picks = List::<Host>::new(&[0, -1, 2], 3, &keys, 3);
/// let mut result = [0.0f32; 32];
/// let heads = Heads::<f32>::new(&[0.0; 32], 1, 0.125);
/// Attention::new(1, KeyType::F32, 32, 32).attend(&[picks], &heads, &mut result)?;
/// assert_eq!(result, [2.0; 32]);
/// # Ok::<(), ggml_topk::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Attention {
    /// Only its rows, and where and how it runs.
    pub(super) top: TopK,
    key_type: KeyType,
    value_type: Option<KeyType>,
    sizes: [usize; 2],
    kv_heads: usize,
    streams: usize,
    mask_streams: usize,
}

/// Each query's picks, and the cache that they point into. Each array is packed, with streams outermost.
///
/// A pick or a cell that is out of range names nothing, so -1 may stand anywhere.
#[non_exhaustive]
pub struct List<'a, M: Memory = Host> {
    /// `k` for each row. `None` stands for 0, 1, 2 and so on, so that the masks decide alone.
    pub picks: Option<&'a M::Array<i32>>,
    /// The picks of each row.
    pub k: usize,
    /// Whether each KV head of a row has `k` picks of its own.
    pub picks_by_kv_head: bool,
    /// For each row, the picks to use.
    pub lengths: Option<&'a M::Array<i32>>,
    /// The cells that a pick stands for: those from pick x `block_size` on, unless there is a table.
    pub block_size: usize,
    /// A table of `block_size` cells for each block, and the number of its blocks.
    pub block_cells: Option<(&'a M::Array<i32>, usize)>,
    /// A row for each KV head of each cell of each stream. Except on the CPU, it is aligned to 16 bytes.
    pub keys: &'a M::Array<u8>,
    /// The same, after [`Attention::values`].
    pub values: Option<&'a M::Array<u8>>,
    /// The cells of each stream.
    pub cols: usize,
    /// A term for each cell of each row, which is added to its logit. -inf hides the cell.
    pub mask: Option<&'a M::Array<f16>>,
    /// A bit for each cell of each row, from the lowest of each word. 0 hides the cell.
    pub visible: Option<&'a M::Array<u32>>,
    /// For each stream, the pages of its cells. `keys` and `values` then hold pages that all streams share.
    pub pages: Option<&'a M::Array<i32>>,
    /// The cells of a page: a power of two.
    pub page_size: usize,
    /// The pages of `keys` and `values`, or 0 without `pages`.
    pub page_count: usize,
    /// Whether `keys` and `values` lie in mapped host memory, and are read through a [`WorkingSet`].
    pub on_host: bool,
}

impl<'a, M: Memory> List<'a, M> {
    /// Picks of single cells, with no masks and no lengths.
    pub fn new(picks: &'a M::Array<i32>, k: usize, keys: &'a M::Array<u8>, cols: usize) -> Self {
        Self { picks: Some(picks), k, ..Self::every_cell(keys, cols) }
    }

    /// All the cells, for a mask to choose from, as in a recent window.
    pub fn every_cell(keys: &'a M::Array<u8>, cols: usize) -> Self {
        Self {
            picks: None,
            k: cols,
            picks_by_kv_head: false,
            lengths: None,
            block_size: 1,
            block_cells: None,
            keys,
            values: None,
            cols,
            mask: None,
            visible: None,
            pages: None,
            page_size: 1,
            page_count: 0,
            on_host: false,
        }
    }
}

/// The heads of every query.
#[non_exhaustive]
pub struct Heads<'a, T, M: Memory = Host> {
    /// As many numbers as a key has, for each head of each row. Except on the CPU, it is aligned to 16 bytes.
    pub q: &'a M::Array<T>,
    /// The heads of each row. Neighbouring heads share a KV head.
    pub count: usize,
    /// Multiplies each product of a head and a key.
    pub scale: f32,
    /// A logit for each head, which joins the softmax and has no value.
    pub sinks: Option<&'a M::Array<f32>>,
}

impl<'a, T, M: Memory> Heads<'a, T, M> {
    /// With no sinks.
    pub fn new(q: &'a M::Array<T>, count: usize, scale: f32) -> Self {
        Self { q, count, scale, sinks: None }
    }

    /// With none of its own buffers yet.
    pub(super) fn describe(&self, cells: ggml_topk_cells, result: Format) -> ggml_topk_attend_desc
    where
        T: Cell,
    {
        let packed = ggml_topk_attend_desc::packed(cells, wide(self.count), self.scale);
        ggml_topk_attend_desc { q_type: T::FORMAT as u32, result_type: result as u32, ..packed }
    }
}

/// Where [`Attention::gather`] writes: `slots` rows for each KV head of each row. The first list's come first.
pub struct Slots<'a, M: Memory = Host, T = f16> {
    /// At least the sum of `k` x `block_size` over the lists.
    pub slots: usize,
    /// Each slot's key, or zeros if it names no visible cell. Except on the CPU, it is aligned to 16 bytes.
    pub keys: &'a mut M::Array<T>,
    /// The same, after [`Attention::values`].
    pub values: Option<&'a mut M::Array<T>>,
    /// One number a slot: its cell's mask term, or -inf if it names no visible cell.
    pub mask: &'a mut M::Array<f16>,
}

impl Attention {
    /// `rows` queries of one stream, on the calling thread. A cell has one key, and its value is the key's start.
    pub fn new(rows: usize, key_type: KeyType, key_size: usize, value_size: usize) -> Self {
        let (top, sizes) = (TopK::new(rows, 0, 0), [key_size, value_size]);
        Self { top, key_type, value_type: None, sizes, kv_heads: 1, streams: 1, mask_streams: 0 }
    }

    /// The values are an array of their own, of this type.
    pub fn values(self, value_type: KeyType) -> Self {
        Self { value_type: Some(value_type), ..self }
    }

    setters! {
        /// The keys and values of each cell.
        kv_heads: usize,
        /// Divides the rows evenly among streams, each with caches of its own.
        streams: usize,
        /// Stream s uses the masks of stream s modulo this. By default each has its own.
        mask_streams: usize,
    }

    settings_of_top!(flags: Flags, backend: Backend, threads: usize);

    /// Attends to one or two lists in host memory. `result` receives a value's numbers for each head of each row.
    pub fn attend<Q: Cell, R: Cell>(&self, lists: &[List], heads: &Heads<Q>, result: &mut [R]) -> Result<()> {
        self.attending(None, lists, heads, result, &mut Slices)
    }

    /// Copies the rows that the lists name, so that other attention can finish on them.
    ///
    /// ```
    /// use ggml_topk::{Attention, KeyType, List, Slots, f16};
    ///
    /// // Four cells, each of 32 copies of its number.
    /// let cache: Vec<u8> = (0..4 * 32).flat_map(|at| ((at / 32) as f32).to_le_bytes()).collect();
    /// let (mut keys, mut mask) = ([f16::ZERO; 2 * 32], [f16::ZERO; 2]);
    /// let to = Slots { slots: 2, keys: &mut keys[..], values: None, mask: &mut mask[..] };
    /// Attention::new(1, KeyType::F32, 32, 32).gather(&[List::new(&[3, -1][..], 2, &cache[..], 4)], to)?;
    /// assert_eq!((keys[0].to_f32(), mask), (3.0, [f16::ZERO, f16::NEG_INFINITY]));
    /// # Ok::<(), ggml_topk::Error>(())
    /// ```
    pub fn gather<T: Cell>(&self, lists: &[List], to: Slots<Host, T>) -> Result<()> {
        self.gathering(None, lists, to, &mut Slices)
    }

    pub(super) fn attending<'a, Q: Cell, R: Cell, M: Memory>(
        &self,
        set: Option<WorkingSet<'a, M>>,
        lists: &[List<'a, M>],
        heads: &Heads<'a, Q, M>,
        result: &'a mut M::Array<R>,
        memory: &mut impl Locate<'a, M>,
    ) -> Result<()> {
        let mut desc = heads.describe(self.locate(set, lists, memory)?, R::FORMAT);
        desc.parse()?;
        let (all_heads, [key_size, value_size]) = (self.top.rows * heads.count, self.sizes);
        desc.q = memory.input("q", Some(heads.q), [all_heads, key_size])?.cast();
        desc.sinks = memory.input("sinks", heads.sinks, [1, heads.count])?;
        desc.result = memory.output("result", Some(result), [all_heads, value_size])?.cast();
        // SAFETY: `memory` found each array, and checked its size.
        unsafe { memory.run(&self.top, desc.parse()?) }
    }

    pub(super) fn gathering<'a, M: Memory, T: Cell>(
        &self,
        set: Option<WorkingSet<'a, M>>,
        lists: &[List<'a, M>],
        to: Slots<'a, M, T>,
        memory: &mut impl Locate<'a, M>,
    ) -> Result<()> {
        let mut desc = ggml_topk_gather_desc::packed(self.locate(set, lists, memory)?, wide(to.slots))
            .of_type(T::FORMAT);
        let slots = (self.top.rows * self.kv_heads).saturating_mul(to.slots);
        desc.gathered_keys = memory.output("keys", Some(to.keys), [slots, self.sizes[0]])?.cast();
        desc.gathered_values = memory.output("values", to.values, [slots, self.sizes[1]])?.cast();
        desc.gathered_mask = memory.output("mask", Some(to.mask), [slots, 1])?.cast();
        // SAFETY: `memory` found each array, and checked its size.
        unsafe { memory.run(&self.top, desc.parse()?) }
    }

    /// The sizes and options, with no buffers yet.
    pub(super) fn cells<M: Memory>(&self, lists: &[List<M>]) -> Result<ggml_topk_cells> {
        ensure!(lists.len() <= 2, InvalidArgument, "there are {} lists, and at most 2", lists.len());
        let (sizes, queries) = (self.sizes.map(wide), wide(self.top.rows_per_stream(self.streams)?));
        let mut cells = ggml_topk_cells {
            options: if self.value_type.is_none() { ffi::GGML_TOPK_CELLS_VALUES_IN_KEYS } else { 0 },
            value_type: self.value_type.unwrap_or(self.key_type) as u32,
            streams: wide(self.streams),
            mask_streams: wide(self.mask_streams),
            ..ggml_topk_cells::packed(self.key_type, sizes, wide(self.kv_heads), queries, 0, 0)
        };
        for (own, list) in cells.lists.iter_mut().zip(lists) {
            own.options = if list.picks.is_none() { ffi::GGML_TOPK_LIST_EVERY_CELL } else { 0 };
            own.options |= if list.on_host { ffi::GGML_TOPK_LIST_ON_HOST } else { 0 };
            own.pick_strides[0] = if list.picks_by_kv_head { ffi::GGML_TOPK_PACKED } else { 0 };
            [own.k, own.cols, own.block_size] = [list.k, list.cols, list.block_size].map(wide);
            [own.page_size, own.page_count] = [list.page_size, list.page_count].map(wide);
            if list.pages.is_some() {
                (own.key_strides[2], own.value_strides[2]) = (0, 0);
            }
            own.blocks = list.block_cells.map_or(0, |table| wide(table.1));
        }
        Ok(cells)
    }

    /// The same with the buffers. Refuses arrays that are too short for their sizes.
    pub(super) fn locate<'a, M: Memory>(
        &self,
        set: Option<WorkingSet<'a, M>>,
        lists: &[List<'a, M>],
        memory: &mut impl Locate<'a, M>,
    ) -> Result<ggml_topk_cells> {
        let (mut cells, rows) = (self.cells(lists)?, self.top.rows);
        cells.working_set = set.as_ref().map(WorkingSet::describe).unwrap_or_default();
        cells.parse()?;
        let mask_rows = cells.queries as usize * distinct_masks(self.streams, self.mask_streams);
        let key_bytes = self.key_type.row_size(self.sizes[0]);
        let value_bytes = self.value_type.unwrap_or(self.key_type).row_size(self.sizes[1]);
        for (own, list) in cells.lists.iter_mut().zip(lists) {
            let page_size = list.page_size.max(1);
            let stored = list.pages.map_or(list.cols * self.streams, |_| list.page_count * page_size);
            let cache_rows = stored.saturating_mul(self.kv_heads);
            let picked = if list.picks_by_kv_head { rows * self.kv_heads } else { rows };
            let (table, blocks) = (list.block_cells.map(|table| table.0), own.blocks as usize);
            own.picks = memory.input("picks", list.picks, [picked, list.k])?;
            own.lengths = memory.input("lengths", list.lengths, [rows, 1])?;
            own.block_cells = memory.input("block_cells", table, [blocks, list.block_size.max(1)])?;
            own.pages = memory.input("pages", list.pages, [self.streams, list.cols.div_ceil(page_size)])?;
            own.keys = memory.input("keys", Some(list.keys), [cache_rows, key_bytes])?.cast();
            own.values = memory.input("values", list.values, [cache_rows, value_bytes])?.cast();
            own.mask = memory.input("mask", list.mask, [mask_rows, list.cols])?.cast();
            own.visible = memory.input("visible", list.visible, [mask_rows, list.cols.div_ceil(32)])?;
        }
        if let Some(set) = set {
            cells.working_set =
                set.locate([key_bytes, value_bytes].map(|bytes| bytes * self.kv_heads), memory)?;
        }
        Ok(cells)
    }
}
