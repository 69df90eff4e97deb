//! Calls the C API with damaged arguments. A call is refused and writes nothing, or it writes only its outputs
//! and the scratch that it asked for.

#[path = "support/random.rs"]
mod random;

use ggml_topk::ffi::*;
use ggml_topk::{Backend, Format, KeyType};
use random::{Random, seeds};
use std::mem::offset_of;
use std::ops::Range;

/// Every buffer of a call lies in one arena, so a stray write shows.
const ARENA: usize = if cfg!(miri) { 1 << 15 } else { 1 << 19 };
const MOST_COLS: usize = if cfg!(miri) { 200 } else { 12_000 };

/// What the header says of one buffer.
#[derive(Clone, Debug)]
struct Buffer {
    /// The offset of its pointer in the descriptor.
    field: usize,
    alignment: i64,
    row_bytes: i64,
    /// Counts, and strides in bytes.
    axes: Vec<(i64, i64)>,
    written: bool,
    optional: bool,
}

macro_rules! buffer {
    ($field:ident, $($rest:tt)+) => {
        buffer!(offset_of!(Self, $field), $($rest)+)
    };
    ($offset:expr, $count:expr, $size:expr, $axes:expr) => {
        Buffer {
            field: $offset,
            alignment: $size,
            row_bytes: $count * $size,
            axes: resolved($count * $size, &$axes),
            written: false,
            optional: false,
        }
    };
}

/// The header's rule for `GGML_TOPK_PACKED`. The innermost axis comes first.
fn resolved(row_bytes: i64, axes: &[(i64, i64)]) -> Vec<(i64, i64)> {
    let mut done: Vec<(i64, i64)> = Vec::new();
    for &(count, stride) in axes {
        let inner = done.iter().map(|axis| axis.0.saturating_mul(axis.1.saturating_abs()));
        done.push((count, if stride == GGML_TOPK_PACKED { inner.fold(row_bytes, i64::max) } else { stride }));
    }
    done
}

impl Buffer {
    fn written(self) -> Self {
        Self { written: true, ..self }
    }

    fn optional(self) -> Self {
        Self { optional: true, ..self }
    }

    /// From its first byte to its last.
    fn span(&self, start: usize) -> Range<i128> {
        let reaches = self.axes.iter().map(|&(count, stride)| i128::from(count - 1) * i128::from(stride));
        let (first, end) = (start as i128, start as i128 + i128::from(self.row_bytes));
        reaches.fold(first..end, |span, reach| span.start + reach.min(0)..span.end + reach.max(0))
    }

    fn is_malformed(&self, start: usize) -> bool {
        let mut strides = self.axes.iter().filter(|axis| axis.0 > 1).map(|axis| axis.1);
        let span = self.span(start);
        (span.start <= 0 || span.end > usize::MAX as i128 || start as i64 % self.alignment != 0)
            || strides.any(|stride| {
                stride % self.alignment != 0 || self.written && stride.unsigned_abs() < self.row_bytes as u64
            })
    }
}

type Query<D> = unsafe extern "C" fn(*const D, *const ggml_topk_exec, *mut usize) -> ggml_topk_status;
type Entry<D> = unsafe extern "C" fn(*const D, *const ggml_topk_exec) -> ggml_topk_status;

trait Op: Copy + std::fmt::Debug {
    const ENTRIES: (Query<Self>, Entry<Self>);
    const TAKES_SCRATCH: bool = true;
    /// The bytes of padding after `size`.
    const PADDING: usize = 0;

    /// A valid descriptor, with no buffers.
    fn valid(random: &mut Random, format: Format, rows: i64, cols: i64, k: i64) -> Self;
    /// Only for sizes that the query accepts.
    fn buffers(&self) -> Vec<Buffer>;

    /// False if it would work for long even on small buffers.
    fn is_quick(&self) -> bool {
        true
    }
}

/// The KV heads, the cells of a page, the pages and the streams of one side of a cache.
fn cache_axes(row_bytes: i64, sizes: [i64; 5], [head, cell, page, stream]: [i64; 4]) -> Vec<(i64, i64)> {
    let [kv_heads, cols, page_size, page_count, streams] = sizes;
    let mut axes =
        resolved(row_bytes, &[(kv_heads, head), (if page_count > 0 { page_size } else { cols }, cell)]);
    let page = if page == 0 { axes[1].1.saturating_mul(page_size) } else { page };
    axes = resolved(row_bytes, &[axes[0], axes[1], (page_count, page), (streams, stream)]);
    (axes[1].0, axes[2].0) = (axes[1].0.min(cols), page_count.max(1));
    axes
}

fn cell_bytes(input_type: u32) -> i64 {
    if input_type == GGML_TOPK_TYPE_F32 { 4 } else { 2 }
}

impl Op for ggml_topk_desc {
    const ENTRIES: (Query<Self>, Entry<Self>) = (ggml_topk_scratch_size, ggml_backend_topk);

    fn valid(random: &mut Random, format: Format, rows: i64, cols: i64, k: i64) -> Self {
        Self { order: random.below(3) as u32, ..Self::packed(format, rows, cols, k) }
    }

    fn buffers(&self) -> Vec<Buffer> {
        let rows = self.rows.into_iter().fold(1, i64::wrapping_mul);
        let axes = [0, 1, 2].map(|axis| (self.rows[axis], self.input_strides[axis]));
        vec![
            buffer!(input, self.cols, cell_bytes(self.input_type), axes),
            buffer!(starts, 1, 4, [(rows, 4)]).optional(),
            buffer!(lengths, 1, 4, [(rows, 4)]).optional(),
            buffer!(indices, self.k, 4, [(rows, self.indices_stride)]).written(),
            buffer!(values, self.k, 4, [(rows, self.values_stride)]).written().optional(),
        ]
    }
}

impl Op for ggml_topk_draft_desc {
    const ENTRIES: (Query<Self>, Entry<Self>) = (ggml_topk_draft_scratch_size, ggml_topk_draft);

    fn valid(random: &mut Random, format: Format, rows: i64, cols: i64, k: i64) -> Self {
        Self { normalize: random.below(2) as u32, ..Self::packed(format, rows, cols, k) }
    }

    fn buffers(&self) -> Vec<Buffer> {
        vec![
            buffer!(input, self.cols, cell_bytes(self.input_type), [(self.rows, self.input_stride)]),
            buffer!(ids, self.k, 4, [(self.rows, self.ids_stride)]).written(),
            buffer!(logprobs, self.k, 4, [(self.rows, self.logprobs_stride)]).written(),
        ]
    }
}

impl Op for ggml_topk_sample_desc {
    const ENTRIES: (Query<Self>, Entry<Self>) = (ggml_topk_sample_scratch_size, ggml_topk_sample);

    fn valid(random: &mut Random, format: Format, rows: i64, cols: i64, k: i64) -> Self {
        let [bias_count, penalty_count] = [0; 2].map(|_| random.below(9) as i64);
        let (path, listed, packed) = (random.below(3) as u32, k as i32, Self::packed(format, rows, cols));
        Self { path, listed, bias_count, penalty_count, ..packed }
    }

    fn buffers(&self) -> Vec<Buffer> {
        let (rows, listed) = (self.rows, i64::from(self.listed));
        vec![
            buffer!(input, self.cols, cell_bytes(self.input_type), [(rows, self.input_stride)]),
            buffer!(params, 8, 4, [(rows, self.params_stride)]),
            buffer!(biases, 2 * self.bias_count, 4, [(rows, self.biases_stride)]),
            buffer!(penalties, 2 * self.penalty_count, 4, [(rows, self.penalties_stride)]),
            buffer!(uniforms, 1, 4, [(rows, 4)]).optional(),
            buffer!(generators, 2, 8, [(rows, 16)]).written().optional(),
            buffer!(tokens, 1, 4, [(rows, 4)]).written(),
            buffer!(counts, 1, 4, [(rows, 4)]).written().optional(),
            buffer!(ids, listed, 4, [(rows, 4 * listed)]).written().optional(),
            buffer!(logits, listed, 4, [(rows, 4 * listed)]).written().optional(),
            buffer!(probs, listed, 4, [(rows, 4 * listed)]).written().optional(),
        ]
    }
}

impl Op for ggml_topk_indexer_desc {
    const ENTRIES: (Query<Self>, Entry<Self>) = (ggml_topk_indexer_scratch_size, ggml_topk_indexer);

    fn valid(random: &mut Random, _: Format, rows: i64, cols: i64, k: i64) -> Self {
        let (key_type, cols) = (random.pick(KeyType::ALL), cols.div_euclid(32) + 1);
        let packed = Self::packed(key_type, random.pick(&[1, 2, 3]), rows, cols, k.min(cols));
        let (page_size, page_count, sequence_count) =
            (random.pick(&[0, 4]), random.pick(&[0, 0, 5]), random.pick(&[0, 0, 2]));
        let options = random.below(8) as u32;
        let (candidate_count, candidate_size) = random.pick(&[(0, 0), (0, 0), (3, 5)]);
        Self {
            candidate_count,
            candidate_size,
            order: random.below(3) as u32,
            options,
            block_size: if options & GGML_TOPK_INDEXER_ALL_SCORES == 0 {
                0
            } else {
                random.pick(&[0, 4, 128])
            },
            page_size,
            page_count,
            sequence_count,
            ..packed
        }
    }

    fn buffers(&self) -> Vec<Buffer> {
        let Self { cols, heads, queries, q_strides: q, key_strides: key, mask_strides: mask, .. } = *self;
        let (streams, weight) = (if queries == 0 { 0 } else { self.streams }, self.weight_strides);
        let masks = if self.mask_streams == 0 { streams } else { self.mask_streams.min(streams) };
        let key_bytes = KeyType::try_from(self.key_type).unwrap().row_size(self.head_size as usize) as i64;
        let (page_size, paged) = (self.page_size.max(1), self.page_count > 0);
        let cache = |row_bytes, [cell, stream, page]: [i64; 3]| {
            cache_axes(row_bytes, [1, cols, page_size, self.page_count, streams], [0, cell, page, stream])
        };
        let (shared, bits) = (self.sequence_count > 0, self.visible_strides);
        let bit_axes = [(if shared { self.sequence_count } else { queries }, bits[0]), (masks, bits[1])];
        let (rows, picks) = (queries * streams, self.options & GGML_TOPK_INDEXER_ALL_SCORES == 0);
        let scores = (cols - 1) / self.block_size.max(1) + 1;
        let values = buffer!(values, if picks { self.k } else { scores }, 4, [(rows, self.values_stride)]);
        let candidates = buffer!(candidates, self.candidate_count, 4, [(rows, 4 * self.candidate_count)]);
        let mut all = vec![
            buffer!(q, self.head_size, 4, [(heads, q[0]), (queries, q[1]), (streams, q[2])]),
            buffer!(keys, key_bytes, 1, cache(key_bytes, [key[0], key[1], self.page_stride])),
            buffer!(key_scales, 1, 4, cache(4, self.key_scale_strides)).optional(),
            Buffer {
                optional: !paged,
                ..buffer!(pages, (cols - 1) / page_size + 1, 4, [(streams, self.pages_stride)])
            },
            Buffer { optional: !shared, ..buffer!(visible, (cols + 31) / 32, 4, bit_axes) },
            Buffer { optional: !shared, ..buffer!(sequences, 1, 4, [(rows, 4)]) },
            buffer!(starts, 1, 4, [(rows, 4)]).optional(),
            buffer!(weights, heads, 4, [(queries, weight[0]), (streams, weight[1])]),
            buffer!(mask, cols, 2, [(queries, mask[0]), (masks, mask[1])]).optional(),
            buffer!(lengths, 1, 4, [(rows, 4)]).optional(),
            buffer!(indices, if picks { self.k } else { 0 }, 4, [(rows, self.indices_stride)]).written(),
            Buffer { optional: picks, ..values.written() },
        ];
        all.extend((self.candidate_size > 0).then_some(candidates));
        all
    }
}

fn picked_cells(random: &mut Random, [rows, cols, k]: [i64; 3], on_host: bool) -> ggml_topk_cells {
    let (key_type, cols) = (random.pick(KeyType::ALL), cols.div_euclid(128) + 1);
    let mut cells =
        ggml_topk_cells::packed(key_type, [if cfg!(miri) { 32 } else { 128 }; 2], 1, rows, cols, k.min(cols));
    (cells.options, cells.lists[0].pick_strides[0]) = (0, random.pick(&[0, GGML_TOPK_PACKED]));
    (cells.lists[0].page_size, cells.lists[0].page_count) = (random.pick(&[0, 4]), random.pick(&[0, 0, 5]));
    cells.lists[1] = ggml_topk_list { k: random.below(3) as i64, block_size: 2, blocks: 5, ..cells.lists[0] };
    if on_host || random.below(3) == 0 {
        cells.lists[0].options = GGML_TOPK_LIST_ON_HOST;
        let (options, capacity) = (random.below(2) as u64, k.min(cols) * if on_host { rows } else { 1 });
        cells.working_set = ggml_topk_working_set { options, capacity, cols, ..Default::default() };
    }
    cells
}

fn has_values(cells: &ggml_topk_cells) -> bool {
    let given = cells.value_size > cells.key_size || cells.lists.iter().any(|list| !list.values.is_null());
    cells.options == 0 || cells.options == GGML_TOPK_CELLS_VALUES_OPTIONAL && given
}

/// What the lists read, for `cells` at offset `at` of a descriptor.
fn list_buffers(cells: &ggml_topk_cells, at: usize) -> Vec<Buffer> {
    let ggml_topk_cells { kv_heads, queries, .. } = *cells;
    let streams = if queries == 0 { 0 } else { cells.streams };
    let masks = if cells.mask_streams == 0 { streams } else { cells.mask_streams.min(streams) };
    let row_bytes = |kind: u32, size: i64| KeyType::try_from(kind).unwrap().row_size(size as usize) as i64;
    let value_bytes = if has_values(cells) { row_bytes(cells.value_type, cells.value_size) } else { 0 };
    let of_list = |(number, list): (usize, &ggml_topk_list)| {
        macro_rules! at {
            ($field:ident) => {
                at + offset_of!(ggml_topk_cells, lists)
                    + number * size_of_val(list)
                    + offset_of!(ggml_topk_list, $field)
            };
        }
        let (page_size, key_bytes) = (list.page_size.max(1), row_bytes(cells.key_type, cells.key_size));
        let cache = |row_bytes, [cell, head, stream]: [i64; 3], page| {
            cache_axes(
                row_bytes,
                [kv_heads, list.cols, page_size, list.page_count, streams],
                [head, cell, page, stream],
            )
        };
        let table = if list.page_count > 0 { (list.cols + page_size - 1) / page_size } else { 0 };
        let mask = |[query, stream]: [i64; 2]| [(queries, query), (masks, stream)];
        let ([head, query, stream], block) = (list.pick_strides, list.block_size.max(1));
        let picks = if list.options & GGML_TOPK_LIST_EVERY_CELL == 0 { list.k } else { 0 };
        let mut pick_axes = [(kv_heads, head), (queries, query), (streams, stream)];
        if head != GGML_TOPK_PACKED {
            pick_axes[1..].copy_from_slice(&resolved(4 * picks, &[(queries, query), (streams, stream)]));
        }
        [
            buffer!(at!(picks), picks, 4, pick_axes),
            buffer!(at!(lengths), 1, 4, [(queries * streams, 4)]).optional(),
            buffer!(at!(block_cells), block, 4, [(list.blocks * streams.min(1), 4 * block)]),
            buffer!(at!(keys), key_bytes, 1, cache(key_bytes, list.key_strides, list.page_strides[0])),
            buffer!(
                at!(values),
                value_bytes,
                1,
                cache(value_bytes, list.value_strides, list.page_strides[1])
            ),
            buffer!(at!(pages), table, 4, [(streams, list.pages_stride)]),
            buffer!(at!(mask), list.cols, 2, mask(list.mask_strides)).optional(),
            buffer!(at!(visible), (list.cols + 31) / 32, 4, mask(list.visible_strides)).optional(),
        ]
    };
    let buffers = cells.lists.iter().enumerate().filter(|(_, list)| list.k > 0).flat_map(of_list);
    let mut buffers: Vec<_> = buffers.filter(|buffer| buffer.row_bytes > 0 && buffer.axes[0].0 > 0).collect();
    if cells.lists.iter().any(|list| list.k > 0 && list.options & GGML_TOPK_LIST_ON_HOST != 0) {
        let bytes = [row_bytes(cells.key_type, cells.key_size), value_bytes]
            .map(|bytes| bytes * kv_heads / cells.working_set.heads.max(1));
        buffers.extend(set_buffers(&cells.working_set, bytes, at + offset_of!(ggml_topk_cells, working_set)));
    }
    buffers
}

/// For a working set at offset `at` of a descriptor, whose lines have these bytes.
fn set_buffers(set: &ggml_topk_working_set, [key_bytes, value_bytes]: [i64; 2], at: usize) -> [Buffer; 3] {
    let mut state = 0;
    let cells = set.cols.saturating_mul(set.streams.max(1)).saturating_mul(set.heads.max(1));
    // SAFETY: a reference.
    unsafe { ggml_topk_working_set_state_size(set.capacity, cells, &mut state) };
    let arrays = [
        (offset_of!(ggml_topk_working_set, state), state as i64),
        (offset_of!(ggml_topk_working_set, keys), set.capacity.saturating_mul(key_bytes)),
        (offset_of!(ggml_topk_working_set, values), set.capacity.saturating_mul(value_bytes)),
    ];
    arrays.map(|(field, bytes)| Buffer { alignment: 16, ..buffer!(at + field, bytes, 1, []).written() })
}

impl Op for ggml_topk_fetch_desc {
    const PADDING: usize = 4;
    const ENTRIES: (Query<Self>, Entry<Self>) = (ggml_topk_fetch_scratch_size, ggml_topk_fetch);
    const TAKES_SCRATCH: bool = false;

    fn valid(random: &mut Random, _: Format, rows: i64, cols: i64, k: i64) -> Self {
        Self {
            size: size_of::<Self>() as u32,
            cells: picked_cells(random, [rows, cols, k], true),
            ..Self::default()
        }
    }

    fn buffers(&self) -> Vec<Buffer> {
        let cells = self.cells;
        let slots: i64 = cells.lists.iter().map(|list| list.k * list.block_size.max(1)).sum();
        let by_head = cells.lists.iter().any(|list| list.k > 0 && list.pick_strides[0] != 0);
        let lists = cells.queries * cells.streams * if by_head { cells.kv_heads } else { 1 };
        let lines = buffer!(lines, slots, 4, [(lists, 4 * slots)]).written().optional();
        [list_buffers(&cells, offset_of!(Self, cells)), vec![lines]].concat()
    }

    fn is_quick(&self) -> bool {
        self.cells.lists.iter().all(|list| list.k * list.block_size.max(1) < 10_000)
    }
}

impl Op for ggml_topk_store_desc {
    const PADDING: usize = 4;
    const ENTRIES: (Query<Self>, Entry<Self>) = (ggml_topk_store_scratch_size, ggml_topk_store);
    const TAKES_SCRATCH: bool = false;

    fn valid(random: &mut Random, _: Format, count: i64, cols: i64, capacity: i64) -> Self {
        let (cols, heads) = (cols / 32 + 1, random.pick(&[0, 3]));
        let working_set = ggml_topk_working_set { capacity, cols, heads, ..Default::default() };
        let (size, row_bytes) = (size_of::<Self>() as u32, random.pick(&[18, 36, 64]));
        Self { size, count, row_bytes, cache_stride: GGML_TOPK_PACKED, working_set, ..Self::default() }
    }

    fn buffers(&self) -> Vec<Buffer> {
        let (set, halves) = (self.working_set, self.row_bytes / 2);
        let own = [
            buffer!(rows, halves, 2, [(self.count, self.row_bytes)]),
            buffer!(cells, self.count, 8, []),
            buffer!(cache, halves, 2, [(set.cols * set.streams.max(1), self.cache_stride)]).written(),
        ];
        [own, set_buffers(&set, [0; 2], offset_of!(Self, working_set))].concat()
    }
}

impl Op for ggml_topk_attend_desc {
    const ENTRIES: (Query<Self>, Entry<Self>) = (ggml_topk_attend_scratch_size, ggml_topk_attend);

    fn valid(random: &mut Random, _: Format, rows: i64, cols: i64, k: i64) -> Self {
        Self::packed(picked_cells(random, [rows, cols, k], false), random.pick(&[1, 3]), 0.5)
    }

    fn buffers(&self) -> Vec<Buffer> {
        let Self { cells, heads, .. } = *self;
        let axes = |strides: [i64; 3]| {
            [(heads, strides[0]), (cells.queries, strides[1]), (cells.streams, strides[2])]
        };
        let own = [
            buffer!(q, cells.key_size, cell_bytes(self.q_type), axes(self.q_strides)),
            buffer!(sinks, heads, 4, [((cells.queries * cells.streams).min(1), 0)]).optional(),
            buffer!(result, cells.value_size, cell_bytes(self.result_type), axes(self.result_strides))
                .written(),
        ];
        [list_buffers(&cells, offset_of!(Self, cells)), own.to_vec()].concat()
    }

    fn is_quick(&self) -> bool {
        self.cells.lists.iter().all(|list| list.k * list.block_size.max(1) < 10_000)
    }
}

impl Op for ggml_topk_gather_desc {
    const ENTRIES: (Query<Self>, Entry<Self>) = (ggml_topk_gather_scratch_size, ggml_topk_gather);
    const TAKES_SCRATCH: bool = false;

    fn valid(random: &mut Random, _: Format, rows: i64, cols: i64, k: i64) -> Self {
        let cells = picked_cells(random, [rows, cols, k], false);
        Self::packed(cells, random.pick(&[cells.lists[0].k + 5, GGML_TOPK_PACKED]))
            .of_type(random.pick(Format::ALL))
    }

    fn buffers(&self) -> Vec<Buffer> {
        let cells = self.cells;
        let bytes = if self.gathered_type == GGML_TOPK_GATHERED_F32 { 4 } else { 2 };
        let named = cells.lists.iter().map(|list| list.k * list.block_size.max(1)).sum();
        let slots = if self.slots == GGML_TOPK_PACKED { named } else { self.slots };
        let slots = (cells.queries * cells.streams * cells.kv_heads * slots).min(1 << 40);
        let own = [
            buffer!(gathered_keys, slots * cells.key_size, bytes, []),
            buffer!(
                gathered_values,
                if has_values(&cells) { slots * cells.value_size } else { 0 },
                bytes,
                []
            ),
            buffer!(gathered_mask, slots, 2, []),
        ];
        [list_buffers(&cells, offset_of!(Self, cells)), own.map(Buffer::written).to_vec()].concat()
    }
}

/// A struct as words. The words are pointers so that Miri can follow
/// those that are.
struct Words([*mut u8; 128]);

impl Words {
    fn holding<T>(value: T, padding: usize) -> Self {
        let mut words = Self([std::ptr::null_mut(); 128]);
        let start = words.0.as_mut_ptr().cast::<u8>();
        // SAFETY: the API's structs are smaller than this, need no more alignment, and have padding only after `size`.
        unsafe {
            start.cast::<T>().write(value);
            start.add(size_of::<u32>()).write_bytes(0, padding);
        }
        words
    }

    /// Only for the struct that it holds.
    fn get<T>(&self) -> &T {
        // SAFETY: any bits are valid in the fields that are damaged.
        unsafe { &*self.0.as_ptr().cast() }
    }

    fn pointer<T>(&self) -> *const T {
        self.0.as_ptr().cast()
    }

    /// Changes a word, or half of one, to a value near a limit or near one that is in use.
    fn damage(&mut self, random: &mut Random, word: usize, arena: *mut u8) {
        let (old, other) = (self.0[word].addr(), self.0[random.below(24)].addr());
        let edge = 1usize << random.pick(&[0, 2, 8, 15, 16, 24, 30, 31, 32, 33, 61, 62, 63]);
        let bases = [0, 0, old, old, old.wrapping_neg(), old.wrapping_mul(2), other, edge, old ^ edge];
        let new = random.pick(&bases).wrapping_add(random.below(9)).wrapping_sub(4);
        let new = [new, new, new & !3, old >> 32 << 32 | new << 32 >> 32, new << 32 | old << 32 >> 32];
        self.0[word] = arena.with_addr(random.pick(&new));
    }
}

/// A valid call in the arena, if it fits, with a few words damaged.
fn arguments<D: Op>(random: &mut Random, arena: *mut u8) -> (Words, Words) {
    let (format, cols) = (random.pick(Format::ALL), random.size(MOST_COLS));
    let (rows, k) = (random.size(5), random.size(cols));
    let valid = D::valid(random, format, rows as i64, cols as i64, k as i64);
    let (mut desc, mut used) = (Words::holding(valid, D::PADDING), 0);
    for buffer in valid.buffers() {
        if !buffer.optional || random.below(2) == 0 {
            desc.0[buffer.field / 8] = arena.wrapping_add(used);
            used += (buffer.span(0).end as usize + random.below(40)).next_multiple_of(16);
        }
    }
    let emulated = cfg!(feature = "emu") && random.below(4) == 0;
    let exec = ggml_topk_exec {
        backend: if emulated { random.pick(&[GGML_TOPK_BACKEND_EMU32, GGML_TOPK_BACKEND_EMU64]) } else { 0 },
        scratch: arena.wrapping_add(used).cast(),
        scratch_size: ARENA.saturating_sub(used),
        ..ggml_topk_exec::default()
    };
    let mut exec = Words::holding(exec, 0);
    for _ in 0..random.below(4) {
        // A barrier must be a function.
        let (own, other) = (random.below(size_of::<D>() / 8), random.pick(&[0, 1, 2, 6, 7]));
        if random.below(5) > 0 { desc.damage(random, own, arena) } else { exec.damage(random, other, arena) }
    }
    (desc, exec)
}

/// The status, or `None` for a call that the header forbids and no library could see through.
fn attempt<D: Op>(seed: u64, arena: &mut [u8], garbage: &[u8]) -> Option<ggml_topk_status> {
    let (random, base) = (&mut Random::new(seed), arena.as_mut_ptr());
    let (desc, exec) = arguments::<D>(random, base);
    let ggml_topk_exec { backend, scratch, scratch_size, .. } = *exec.get();
    if matches!(backend.try_into(), Ok(Backend::Cuda | Backend::Hip | Backend::Musa)) {
        return None;
    }
    let ((query, entry), mut needed) = (D::ENTRIES, 0);
    // SAFETY: both structs are whole, and a query follows none of their pointers.
    let asked = unsafe { query(desc.pointer(), exec.pointer(), &mut needed) };

    let (mut buffers, mut malformed) = (Vec::new(), asked != GGML_TOPK_OK || scratch_size < needed);
    if asked == GGML_TOPK_OK {
        let (row_bytes, axes) = (needed as i64, Vec::new());
        let working = Buffer { field: 0, alignment: 16, row_bytes, axes, written: true, optional: false };
        let placed = |buffer: Buffer| (desc.0[buffer.field / 8].addr(), buffer);
        buffers.extend(desc.get::<D>().buffers().into_iter().map(placed).chain([(scratch.addr(), working)]));
        buffers.retain(|(start, each)| {
            each.row_bytes > 0 && each.axes.iter().all(|axis| axis.0 > 0) && !(each.optional && *start == 0)
        });
    }
    let spans: Vec<_> = buffers.iter().map(|(start, buffer)| buffer.span(*start)).collect();
    for (n, (start, buffer)) in buffers.iter().enumerate() {
        let meets = |other: &Range<i128>| other.start < spans[n].end && spans[n].start < other.end;
        malformed |= buffer.is_malformed(*start)
            || buffer.written && spans.iter().filter(|other| meets(other)).count() > 1;
    }
    let inside =
        |span: &Range<i128>| span.start >= base.addr() as i128 && span.end <= (base.addr() + ARENA) as i128;
    let bytes =
        |buffer: &Buffer| buffer.axes.iter().fold(buffer.row_bytes, |all, axis| all.saturating_mul(axis.0));
    let harmless = spans.iter().all(inside) && buffers.iter().all(|each| bytes(&each.1) <= ARENA as i64);
    if !(malformed || harmless && desc.get::<D>().is_quick()) {
        return None;
    }

    // SAFETY: every buffer is in the arena, or else the library has promised to refuse the call.
    let status = unsafe { entry(desc.pointer(), exec.pointer()) };
    // SAFETY: the library's strings are terminated.
    let cause = unsafe { std::ffi::CStr::from_ptr(ggml_topk_last_error()) };
    let call = || {
        format!(
            "seed {seed}: status {status}, {cause:?}, {:?} {:?}",
            desc.get::<D>(),
            exec.get::<ggml_topk_exec>()
        )
    };
    // The emulator answers a launch past its limits with the first of these.
    let faults = [GGML_TOPK_ERROR_DEVICE, GGML_TOPK_ERROR_INTERNAL];
    assert!(!faults.contains(&asked) && !faults.contains(&status), "{}", call());
    assert!(if status == GGML_TOPK_OK { !malformed } else { !cause.is_empty() }, "{}", call());
    for (start, buffer) in buffers.iter().filter(|each| each.1.written && status == GGML_TOPK_OK) {
        let rows = buffer.axes.iter().fold(vec![start - base.addr()], |firsts, &(count, stride)| {
            let along = |first: usize| (0..count).map(move |row| first.wrapping_add((row * stride) as usize));
            firsts.into_iter().flat_map(along).collect()
        });
        for first in rows {
            let row = first..first + buffer.row_bytes as usize;
            arena[row.clone()].copy_from_slice(&garbage[row]);
        }
    }
    assert!(arena == garbage, "a stray write: {}", call());
    Some(status)
}

fn fuzz<D: Op>() {
    let calls = seeds(5000).end;
    let mut garbage = vec![0; ARENA];
    rand::Rng::fill(&mut Random::new(0).generator, &mut garbage[..]);
    let mut memory = vec![0; ARENA + 16];
    let skip = memory.as_ptr().addr().wrapping_neg() % 16;
    let arena = &mut memory[skip..][..ARENA];
    arena.copy_from_slice(&garbage);

    let mut counts = [0; GGML_TOPK_ERROR_INTERNAL as usize];
    for seed in 0..calls {
        let mut call = || attempt::<D>(seed, arena, &garbage).inspect(|&status| counts[status as usize] += 1);
        #[cfg(feature = "emu")]
        small_machine(seed).run(|| _ = call());
        #[cfg(not(feature = "emu"))]
        call();
    }
    println!("calls by status: {counts:?}");
    assert!(counts[0] > calls / 10, "few calls were accepted: {counts:?}");
    let last = if D::TAKES_SCRATCH { GGML_TOPK_ERROR_SCRATCH_TOO_SMALL } else { GGML_TOPK_ERROR_OVERLAP };
    let checks = &counts[..=last as usize];
    assert!(calls < 5000 || !checks.contains(&0), "a kind of refusal was never reached: {counts:?}");
}

#[cfg(feature = "emu")]
fn small_machine(seed: u64) -> ggml_topk::emu::Machine {
    let (mut machine, turn) = (ggml_topk::emu::Machine::default(), seed as u32);
    (machine.seed, machine.multiprocessors, machine.max_threads) = (seed, 1 + turn % 7, 64 << (turn % 3));
    (machine.max_blocks, machine.shared_bytes) = (4 * machine.multiprocessors, (16 + 12 * (turn % 5)) << 10);
    machine
}

#[test]
fn top_k() {
    fuzz::<ggml_topk_desc>();
}

#[test]
fn draft() {
    fuzz::<ggml_topk_draft_desc>();
}

#[test]
fn sample() {
    fuzz::<ggml_topk_sample_desc>();
}

#[test]
fn indexer() {
    fuzz::<ggml_topk_indexer_desc>();
}

#[test]
fn attend() {
    fuzz::<ggml_topk_attend_desc>();
}

#[test]
fn gather() {
    fuzz::<ggml_topk_gather_desc>();
}

#[test]
fn fetch() {
    fuzz::<ggml_topk_fetch_desc>();
}

#[test]
fn store() {
    fuzz::<ggml_topk_store_desc>();
}
