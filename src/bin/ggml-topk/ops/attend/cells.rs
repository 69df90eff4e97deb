//! Seeded lists and caches, on the host and on a device.

use super::recency::Recency;
use crate::call::Buffers;
use crate::input;
use crate::input::cache::{self, Pages};
use anyhow::Result;
use ggml_topk::ffi::{
    GGML_TOPK_CELLS_VALUES_IN_KEYS, GGML_TOPK_LIST_EVERY_CELL, GGML_TOPK_LIST_ON_HOST, ggml_topk_cells,
    ggml_topk_working_set,
};
use ggml_topk::{KeyType, WorkingSet, f16};
use itertools::{Itertools, iproduct, izip};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::index::sample;

#[derive(Clone, Copy, Debug, Default)]
pub struct ListSpec {
    pub k: usize,
    pub cols: usize,
    /// The cells of a pick, if it stands for more than one.
    pub block: Option<usize>,
    /// If not 0, the streams share shuffled pages of this many cells.
    pub page_size: usize,
    pub table: bool,
    pub every_cell: bool,
    /// Whether each KV head has its own picks.
    pub by_head: bool,
    pub lengths: bool,
    pub mask: bool,
    pub visible: bool,
    /// Whether some picks are out of range, and the masks hide cells.
    pub holes: bool,
    /// Whether each row's picks follow the last row's, as a real model's do.
    pub local: bool,
}

#[derive(Clone, Copy, Debug)]
pub struct CellsSpec {
    pub key_type: KeyType,
    /// `None` if the values are the start of the keys.
    pub value_type: Option<KeyType>,
    pub sizes: [usize; 2],
    pub kv_heads: usize,
    pub queries: usize,
    pub streams: usize,
    pub mask_streams: usize,
    pub lists: [ListSpec; 2],
    /// Whether the cache has gaps between its rows, and NaNs wherever no query should read.
    pub guarded: bool,
    /// If not 0, the first list's cache is in host memory, with a working set for the lists of this many queries.
    pub working_set: usize,
}

impl ListSpec {
    fn block_size(&self) -> usize {
        self.block.unwrap_or(1)
    }

    fn blocks(&self) -> usize {
        self.cols.div_ceil(self.block_size())
    }
}

impl CellsSpec {
    pub fn rows(&self) -> usize {
        self.queries * self.streams
    }

    pub fn slots(&self) -> usize {
        self.lists.iter().map(|list| list.k * list.block_size()).sum()
    }

    /// The type and the size of the keys, and of the values if they are apart.
    pub fn sides(&self) -> impl Iterator<Item = (KeyType, usize)> + use<> {
        [Some(self.key_type), self.value_type].into_iter().flatten().zip(self.sizes)
    }

    /// Whether the second list is a tail in the first one's cache.
    fn has_one_cache(&self) -> bool {
        let [first, second] = self.lists;
        !self.guarded && first.cols == second.cols && first.page_size + second.page_size == 0
    }

    /// Of its keys and values, for all KV heads.
    pub fn cell_bytes(&self) -> usize {
        self.kv_heads * self.sides().map(|(kind, size)| kind.row_size(size)).sum::<usize>()
    }

    /// Whether each list is on the host.
    fn on_host(&self) -> [bool; 2] {
        [true, self.has_one_cache()].map(|is_first| is_first && self.working_set > 0)
    }

    /// The lines of a cell. Only the first list's picks decide, so that some cases have whole cells for each head's picks.
    pub fn set_heads(&self) -> usize {
        if self.lists[0].by_head { self.kv_heads } else { 1 }
    }

    /// The slots of a query that may name a cell on the host.
    pub fn host_slots(&self) -> usize {
        let slots = izip!(self.lists, self.on_host())
            .map(|(list, on_host)| usize::from(on_host) * list.k * list.block_size());
        slots.sum::<usize>() * if self.lists.iter().any(|list| list.by_head) { self.kv_heads } else { 1 }
    }

    fn pitch(&self, (kind, size): (KeyType, usize)) -> usize {
        kind.row_size(size) + if self.guarded { 16 } else { 0 }
    }
}

/// One list's arrays. Those that it lacks are empty.
struct List {
    pages: Pages,
    picks: Vec<i32>,
    lengths: Vec<i32>,
    table: Vec<i32>,
    mask: Vec<u16>,
    visible: Vec<u32>,
    rows: Vec<Vec<u8>>,
}

pub struct Cells {
    pub spec: CellsSpec,
    lists: [List; 2],
}

/// What a slot names: its list, its row among those of that list's cache, and its mask term.
#[derive(Clone, Copy)]
pub struct Live {
    list: usize,
    row: usize,
    pub term: f16,
}

impl Cells {
    pub fn new(spec: CellsSpec, seed: u64) -> Self {
        let rng = &mut input::rng(seed);
        let mut cells = Self { spec, lists: spec.lists.map(|list| List::new(&spec, list, rng)) };
        if spec.has_one_cache() {
            cells.lists[1].rows = cells.lists[0].rows.clone();
        }
        if spec.guarded {
            let groups = iproduct!(0..spec.rows(), 0..spec.kv_heads);
            let live = groups.flat_map(|(row, kv_head)| cells.slots(row, kv_head)).flatten();
            let read: std::collections::HashSet<_> = live.map(|cell| (cell.list, cell.row)).collect();
            for (number, list) in cells.lists.iter_mut().enumerate() {
                for (rows, side) in list.rows.iter_mut().zip(spec.sides()) {
                    let rows = rows.chunks_mut(spec.pitch(side)).enumerate();
                    rows.filter(|row| !read.contains(&(number, row.0))).for_each(|row| row.1.fill(0xff));
                }
            }
        }
        cells
    }

    /// What each slot of a row's lists names.
    pub fn slots(&self, row: usize, kv_head: usize) -> Vec<Option<Live>> {
        let CellsSpec { queries, kv_heads, mask_streams, .. } = self.spec;
        let (stream, mask_row) = (row / queries, row / queries % mask_streams * queries + row % queries);
        let named = |(number, place, within): (usize, usize, usize)| {
            let (spec, list) = (&self.spec.lists[number], &self.lists[number]);
            let picks = if spec.by_head { row * kv_heads + kv_head } else { row };
            let pick = if spec.every_cell { place as i32 } else { list.picks[picks * spec.k + place] };
            let member = usize::try_from(pick).ok()? * spec.block_size() + within;
            let cell = if spec.table { usize::try_from(*list.table.get(member)?).ok()? } else { member };
            (cell < spec.cols && list.lengths.get(row).is_none_or(|&length| (place as i32) < length))
                .then_some(())?;
            let seen = !spec.visible
                || list.visible[mask_row * spec.cols.div_ceil(32) + cell / 32] >> (cell % 32) & 1 == 1;
            let term =
                if spec.mask { f16::from_bits(list.mask[mask_row * spec.cols + cell]) } else { f16::ZERO };
            let row = list.pages.place(stream, cell) * kv_heads + kv_head;
            (seen && term != f16::NEG_INFINITY).then_some(Live { list: number, row, term })
        };
        let lists = self.spec.lists.iter().enumerate();
        let slots = lists.flat_map(|(number, list)| iproduct!([number], 0..list.k, 0..list.block_size()));
        slots.map(named).collect()
    }

    /// The numbers of a cell's key, and of its value if that is apart.
    pub fn decode(&self, cell: Live) -> Vec<Vec<f32>> {
        let decode = |(rows, side): (&Vec<u8>, (KeyType, usize))| {
            cache::decode(side.0, &rows[cell.row * self.spec.pitch(side)..], side.1)
        };
        self.lists[cell.list].rows.iter().zip(self.spec.sides()).map(decode).collect()
    }

    /// The sizes and strides, with no buffers yet. Those between queries are stated, for `share_of`.
    pub fn describe(&self) -> ggml_topk_cells {
        let spec = self.spec;
        let [kv_heads, queries, streams] =
            [spec.kv_heads, spec.queries, spec.streams].map(|size| size as i64);
        let sizes = spec.sizes.map(|size| size as i64);
        let mut cells = ggml_topk_cells::packed(spec.key_type, sizes, kv_heads, queries, 0, 0);
        cells.options = if spec.value_type.is_none() { GGML_TOPK_CELLS_VALUES_IN_KEYS } else { 0 };
        cells.value_type = spec.value_type.unwrap_or(spec.key_type) as u32;
        (cells.streams, cells.mask_streams) = (streams, spec.mask_streams as i64);
        for (to, list, sizes, on_host) in izip!(&mut cells.lists, &self.lists, spec.lists, spec.on_host()) {
            to.options = if sizes.every_cell { GGML_TOPK_LIST_EVERY_CELL } else { 0 };
            to.options |= if on_host { GGML_TOPK_LIST_ON_HOST } else { 0 };
            [to.k, to.cols, to.block_size] =
                [sizes.k, sizes.cols, sizes.block.unwrap_or(0)].map(|size| size as i64);
            to.blocks = (list.table.len() / sizes.block_size()) as i64;
            (to.pick_strides[0], to.pick_strides[1]) =
                if sizes.by_head { (4 * to.k, 4 * to.k * kv_heads) } else { (0, 4 * to.k) };
            (to.mask_strides[0], to.visible_strides[0]) = (2 * to.cols, (to.cols + 31) / 32 * 4);
            for (strides, side) in izip!([&mut to.key_strides, &mut to.value_strides], spec.sides()) {
                strides[1] = spec.pitch(side) as i64;
                [to.page_size, to.page_count, strides[2]] = list.pages.describe();
            }
        }
        let set = &mut cells.working_set;
        (set.capacity, set.heads) = ((spec.working_set * spec.host_slots()) as i64, spec.set_heads() as i64);
        // The call has neither the first stream of the cache, nor all its cells.
        (set.first_stream, set.streams, set.cols) = (1, streams + 1, cells.lists[0].cols + 3);
        cells
    }

    /// The same with the buffers.
    pub fn upload(&self, buffers: &mut Buffers) -> Result<ggml_topk_cells> {
        let mut cells = self.describe();
        for (to, list, on_host) in izip!(&mut cells.lists, &self.lists, self.spec.on_host()) {
            let [keys, values] = if on_host { ["host keys", "host values"] } else { ["keys", "values"] };
            to.picks = buffers.input("picks", &list.picks)?;
            to.lengths = buffers.input("lengths", &list.lengths)?;
            to.block_cells = buffers.input("block_cells", &list.table)?;
            to.pages = buffers.input("pages", &list.pages.table)?;
            to.keys = buffers.input(keys, &list.rows[0])?;
            to.values = buffers.input(values, list.rows.get(1).unwrap_or(&Vec::new()))?;
            to.mask = buffers.input("mask", &list.mask)?;
            to.visible = buffers.input("visible", &list.visible)?;
        }
        if self.spec.has_one_cache() {
            (cells.lists[1].keys, cells.lists[1].values) = (cells.lists[0].keys, cells.lists[0].values);
        }
        if let set @ ggml_topk_working_set { capacity: 1.., .. } = &mut cells.working_set {
            let (lines, all) = (set.capacity as usize, (set.cols * set.streams * set.heads) as usize);
            set.state = buffers.input("state", &vec![0u8; WorkingSet::state_size(lines, all)?])?;
            for (rows, (kind, size)) in izip!([&mut set.keys, &mut set.values], self.spec.sides()) {
                let bytes = self.spec.kv_heads / self.spec.set_heads() * kind.row_size(size);
                *rows = buffers.input("lines", &vec![0xffu8; lines * bytes])?;
            }
        }
        Ok(cells)
    }
}

/// One of `turns` equal shares of the queries of a single stream.
pub fn share_of(mut cells: ggml_topk_cells, turn: usize, turns: usize) -> ggml_topk_cells {
    fn skip<T>(start: &mut *const T, bytes: i64) {
        *start = if start.is_null() { *start } else { start.wrapping_byte_offset(bytes as isize) };
    }
    cells.queries /= turns as i64;
    let first = cells.queries * (turn % turns) as i64;
    for list in &mut cells.lists {
        skip(&mut list.picks, first * list.pick_strides[1]);
        skip(&mut list.lengths, first * 4);
        skip(&mut list.mask, first * list.mask_strides[0]);
        skip(&mut list.visible, first * list.visible_strides[0]);
    }
    cells
}

impl List {
    fn new(all: &CellsSpec, spec: ListSpec, rng: &mut SmallRng) -> Self {
        let ListSpec { k, cols, holes, .. } = spec;
        let count_if = |present: bool, count: usize| 0..if present { count } else { 0 };
        let strays = [-1, -1, -1, -9, cols as i32, spec.blocks() as i32, i32::MAX, i32::MIN];
        let spoil = |index: usize, odds: u32, rng: &mut SmallRng| match holes && rng.random_ratio(1, odds) {
            true => strays[rng.random_range(0..strays.len())],
            false => index as i32,
        };
        let (mut picks, lists) = (Vec::new(), if spec.by_head { all.kv_heads } else { 1 });
        let mut recency = count_if(spec.local, lists).map(|_| Recency::new(spec.blocks(), rng)).collect_vec();
        for list in count_if(!spec.every_cell, all.rows() * lists) {
            // Distinct and ascending, as top-k gives them, and repeated if the cache is too small.
            let count = k.min(spec.blocks());
            let chosen = match recency.get_mut(list % lists) {
                Some(recency) => recency.pick(count, rng),
                None => sample(rng, spec.blocks(), count).into_vec(),
            };
            let chosen = chosen.into_iter().sorted();
            let odds = [1, 2, 9, 9, 9, 999][rng.random_range(0..6)];
            picks.extend(chosen.cycle().take(k).map(|pick| spoil(pick, odds, rng)));
        }
        let length = |rng: &mut SmallRng| {
            [k as i32, rng.random_range(-2..=k as i32 + 2), i32::MAX][rng.random_range(0..3)]
        };
        let term = |rng: &mut SmallRng| match holes && rng.random_ratio(1, 5) {
            true => f16::NEG_INFINITY.to_bits(),
            false => f16::from_f32(if holes { cache::number(false, rng) } else { 0.0 }).to_bits(),
        };
        // A list of every cell with no holes is a window: the last cells up to the query's own.
        let masks = all.queries * all.mask_streams;
        let word = |at: usize, rng: &mut SmallRng| match (holes, spec.every_cell) {
            (true, _) => rng.random::<u32>() | rng.random::<u32>(),
            (_, true) if (at + at / cols.div_ceil(32)) % cols.div_ceil(32) >= 4 => 0,
            _ => u32::MAX,
        };
        let members = spec.blocks() * spec.block_size();
        let pages = Pages::new(spec.page_size, all.streams, cols, rng);
        let rows = all.sides().map(|side| {
            let (count, bytes) = (pages.stored * all.kv_heads, side.0.row_size(side.1));
            let fill =
                |_, row: &mut [u8], rng: &mut _| cache::fill(side.0, &mut row[..bytes], false, 1.0, rng);
            input::rows(count, all.pitch(side), 0xff, rng.random(), fill)
        });
        Self {
            rows: rows.collect(),
            pages,
            picks,
            lengths: count_if(spec.lengths, all.rows()).map(|_| length(rng)).collect(),
            table: count_if(spec.table, members).map(|member| spoil(members - 1 - member, 20, rng)).collect(),
            mask: count_if(spec.mask, masks * cols).map(|_| term(rng)).collect(),
            visible: count_if(spec.visible, masks * cols.div_ceil(32)).map(|at| word(at, rng)).collect(),
        }
    }
}
