//! A cache in host memory, and its working set.

use super::memory::{Host, Locate, Memory, Slices, wide};
use crate::error::Result;
use crate::ffi::{self, Descriptor, ggml_topk_fetch_desc, ggml_topk_store_desc, ggml_topk_working_set};
use crate::{Attention, Cell, Heads, List, Slots};

/// The most recently picked cells of the lists that are [`on_host`](List::on_host). Each takes one line.
///
/// Its arrays are aligned to 16 bytes. It is empty if `state` is all zeros. [`Attention::store`] keeps it up to date;
/// after any other change to the cache, empty it.
///
/// ```
/// use ggml_topk::{Attention, KeyType, List, WorkingSet};
///
/// #[repr(align(16))]
/// struct Aligned([u8; 256]);
///
/// // Three cells, and room for two.
/// let (cache, mut state, mut keys) = ([7u8; 3 * 128], Aligned([0; 256]), Aligned([0; 256]));
/// let mut list: List = List::new(&[2, -1][..], 2, &cache[..], 3);
/// list.on_host = true;
/// let (set, mut lines) = (WorkingSet::new(&mut state.0[..], &mut keys.0[..], 2, 3), [9; 2]);
/// Attention::new(1, KeyType::F32, 32, 32).fetch(set, &[list], &mut lines)?;
/// assert_eq!((keys.0[128 * lines[0] as usize], lines[1]), (7, -1));
/// # Ok::<(), ggml_topk::Error>(())
/// ```
#[non_exhaustive]
pub struct WorkingSet<'a, M: Memory = Host> {
    /// [`state_size`](WorkingSet::state_size) bytes. The first eight count the lines that were filled since it was empty.
    pub state: &'a mut M::Array<u8>,
    /// A key for each KV head of each line.
    pub keys: &'a mut M::Array<u8>,
    /// The same, after [`Attention::values`].
    pub values: Option<&'a mut M::Array<u8>>,
    /// Its lines: at least as many as one query can need.
    pub capacity: usize,
    /// The cells of each stream of the whole cache, of which a list may use fewer.
    pub cols: usize,
    /// The streams of the whole cache.
    pub streams: usize,
    /// The one of them that is the call's first.
    pub first_stream: usize,
    /// If each KV head has its own picks, this may be their number. A line then holds only one head's rows of a cell.
    pub heads: usize,
    /// Whether the call empties it first.
    pub forget: bool,
    /// With `forget`: the first lines are left holding this many cells of the call's first stream, which the caller copies.
    pub preloaded: usize,
}

impl WorkingSet<'_> {
    /// The bytes of `state`, for a cache with that many cells in all, times `heads`.
    pub fn state_size(capacity: usize, cells: usize) -> Result<usize> {
        let set = ggml_topk_working_set { capacity: wide(capacity), cols: wide(cells), ..Default::default() };
        Ok(set.shape()?.state_bytes() as usize)
    }
}

impl<'a, M: Memory> WorkingSet<'a, M> {
    /// For a cache of one stream, with no values yet.
    pub fn new(
        state: &'a mut M::Array<u8>,
        keys: &'a mut M::Array<u8>,
        capacity: usize,
        cols: usize,
    ) -> Self {
        Self {
            state,
            keys,
            values: None,
            capacity,
            cols,
            streams: 1,
            first_stream: 0,
            heads: 1,
            forget: false,
            preloaded: 0,
        }
    }

    /// The sizes and options, with no buffers yet.
    pub(super) fn describe(&self) -> ggml_topk_working_set {
        let options = if self.forget { ffi::GGML_TOPK_WORKING_SET_FORGET } else { 0 };
        let mut set = ggml_topk_working_set { options, ..Default::default() };
        [set.capacity, set.cols, set.streams, set.first_stream, set.heads, set.preloaded] =
            [self.capacity, self.cols, self.streams, self.first_stream, self.heads, self.preloaded].map(wide);
        set
    }

    /// The same with the buffers, for cells whose keys and values have these bytes.
    pub(super) fn locate(
        self,
        cell_bytes: [usize; 2],
        memory: &mut impl Locate<'a, M>,
    ) -> Result<ggml_topk_working_set> {
        let (mut set, [key_bytes, value_bytes]) =
            (self.describe(), cell_bytes.map(|bytes| bytes / self.heads.max(1)));
        set.state =
            memory.output("state", Some(self.state), [1, set.shape()?.state_bytes() as usize])?.cast();
        set.keys =
            memory.output("the working set's keys", Some(self.keys), [self.capacity, key_bytes])?.cast();
        set.values =
            memory.output("the working set's values", self.values, [self.capacity, value_bytes])?.cast();
        Ok(set)
    }
}

/// New keys, or new values, for a cache in host memory.
pub struct NewRows<'a, M: Memory = Host> {
    /// One for each row of the call, with all its KV heads, in the cache's own type.
    pub rows: &'a M::Array<u8>,
    /// The bytes of each.
    pub row_bytes: usize,
    /// Each row's cell, as stream x `cols` + cell. One that is out of range is skipped.
    pub cells: &'a M::Array<i64>,
    /// Those rows of the whole cache.
    pub cache: &'a mut M::Array<u8>,
}

impl Attention {
    /// [`attend`](Self::attend), which reads the lists that are on the host through `set`.
    pub fn attend_through<Q: Cell, R: Cell>(
        &self,
        set: WorkingSet,
        lists: &[List],
        heads: &Heads<Q>,
        result: &mut [R],
    ) -> Result<()> {
        self.attending(Some(set), lists, heads, result, &mut Slices)
    }

    /// The same for [`gather`](Self::gather).
    pub fn gather_through<T: Cell>(&self, set: WorkingSet, lists: &[List], to: Slots<Host, T>) -> Result<()> {
        self.gathering(Some(set), lists, to, &mut Slices)
    }

    /// Brings every cell that the lists name into `set`, for a host's own kernels. `lines` receives the line of each slot
    /// of each row, or of each of its KV heads if those have their own picks, or -1.
    pub fn fetch(&self, set: WorkingSet, lists: &[List], lines: &mut [i32]) -> Result<()> {
        self.fetching(set, lists, lines, &mut Slices)
    }

    /// Writes rows to a cache in host memory, and drops their cells from `set`.
    pub fn store(&self, set: WorkingSet, new: NewRows) -> Result<()> {
        self.storing(set, new, &mut Slices)
    }

    pub(super) fn fetching<'a, M: Memory>(
        &self,
        set: WorkingSet<'a, M>,
        lists: &[List<'a, M>],
        lines: &'a mut M::Array<i32>,
        memory: &mut impl Locate<'a, M>,
    ) -> Result<()> {
        let desc =
            ggml_topk_fetch_desc { cells: self.locate(Some(set), lists, memory)?, ..Default::default() };
        let (shape, _) = desc.parse()?;
        let lines =
            memory.output("lines", Some(lines), [shape.lists() as usize, shape.cells.slots() as usize])?;
        // SAFETY: `memory` found each array, and checked its size.
        unsafe { memory.run(&self.top, ggml_topk_fetch_desc { lines, ..desc }.parse()?) }
    }

    pub(super) fn storing<'a, M: Memory>(
        &self,
        set: WorkingSet<'a, M>,
        new: NewRows<'a, M>,
        memory: &mut impl Locate<'a, M>,
    ) -> Result<()> {
        let (count, cells) = (self.top.rows, set.cols.saturating_mul(set.streams.max(1)));
        let desc = ggml_topk_store_desc {
            size: size_of::<ggml_topk_store_desc>() as u32,
            count: wide(count),
            row_bytes: wide(new.row_bytes),
            rows: memory.input("rows", Some(new.rows), [count, new.row_bytes])?.cast(),
            cells: memory.input("cells", Some(new.cells), [count, 1])?,
            cache: memory.output("cache", Some(new.cache), [cells, new.row_bytes])?.cast(),
            cache_stride: ffi::GGML_TOPK_PACKED,
            working_set: set.locate([0; 2], memory)?,
        };
        // SAFETY: `memory` found each array, and checked its size.
        unsafe { memory.run(&self.top, desc.parse()?) }
    }
}
