//! The checks of a KV cache and of what its queries see, and the way from a cell to its rows on the CPU.
//! `kernels/primitives/cache.h` goes the same way on a GPU.

pub(crate) mod abi;

use super::topk::stated_cells;
use crate::error::{Result, count, ensure};
use crate::keys::BLOCK;
use crate::span::{Span, advance};
use crate::{KeyType, f16};
use abi::{Batch, Cache, CacheRows, PageTable, RowFormat, Visibility};
use std::ops::Range;

/// The most numbers in a key or a value.
pub(crate) const MAX_ROW_SIZE: usize = 1024;
pub(crate) const MAX_COUNT: u32 = i32::MAX as u32;

impl Batch {
    /// `mask_streams` of 0 means `streams`.
    pub fn new([kv_heads, queries, streams, mask_streams]: [i64; 4]) -> Result<Self> {
        ensure!(kv_heads >= 1, InvalidArgument, "kv_heads is {kv_heads}, and must be at least 1");
        let count = |name, size: i64| count(name, size, MAX_COUNT);
        let (kv_heads, queries) = (count("kv_heads", kv_heads)?, count("queries", queries)?);
        let (streams, masks) = (count("streams", streams)?, count("mask_streams", mask_streams)?);
        Ok(Self { kv_heads, queries, streams, mask_streams: if masks == 0 { streams.max(1) } else { masks } })
    }

    /// The queries of all streams.
    pub fn rows(&self) -> u64 {
        u64::from(self.queries) * u64::from(self.streams)
    }

    pub fn row(&self, query: u32, stream: u32) -> u64 {
        u64::from(stream) * u64::from(self.queries) + u64::from(query)
    }

    /// The first query and stream of each part like `step`, of which even an empty batch has one. A stream's last part
    /// overlaps the one before it, so that one plan serves all.
    pub fn parts(&self, step: &Self) -> impl Iterator<Item = (u32, u32)> + use<> {
        let starts = |all: u32, each: u32| (0..all.max(1)).step_by(each.max(1) as usize);
        let (queries, last) = (starts(self.queries, step.queries), self.queries - step.queries);
        starts(self.streams, step.streams)
            .flat_map(move |stream| queries.clone().map(move |query| (query.min(last), stream)))
    }

    /// The counts and strides of an array with `heads` rows for each query of each stream.
    pub fn axes(&self, heads: u32, [head, query, stream]: [i64; 3]) -> [(u64, i64); 3] {
        [(heads.into(), head), (self.queries.into(), query), (self.streams.into(), stream)]
    }
}

impl RowFormat {
    pub fn new(name: &str, kind: KeyType, size: i64) -> Result<Self> {
        ensure!(size >= 1, InvalidArgument, "{name} is {size}, and must be at least 1");
        let served = size <= MAX_ROW_SIZE as i64 && size % BLOCK as i64 == 0;
        ensure!(served, Unsupported, "{name} is {size}: use a multiple of {BLOCK}, up to {MAX_ROW_SIZE}");
        Ok(Self { kind, size: size as u32, bytes: kind.row_size(size as usize) as u32 })
    }

    /// The bytes of the loads with which a GPU reads a row, if those of quantised rows have at most `widest`.
    pub fn alignment(&self, widest: u32) -> u32 {
        match self.kind {
            KeyType::F32 | KeyType::F16 | KeyType::Bf16 => 16,
            KeyType::F8E4m3 => 8,
            _ => widest.min(1 << self.bytes.trailing_zeros()),
        }
    }
}

impl PageTable {
    /// A `page_count` of 0 means that there is no table, and a `page_size` of 0 means 1.
    pub fn new(entries: *const i32, stride: i64, page_size: i64, page_count: i64) -> Result<Self> {
        let size = count("page_size", page_size, MAX_COUNT)?.max(1);
        ensure!(size.is_power_of_two(), Unsupported, "page_size is {size}: use a power of two");
        let count = count("page_count", page_count, MAX_COUNT)?;
        Ok(Self { entries, stride, shift: if count == 0 { 31 } else { size.ilog2() }, count, heads: 1 })
    }
}

impl Cache {
    /// What a stream's `cols` cells take of the table, and of each side. A side has a name, an alignment, and the
    /// bytes of a row, which are 0 if it is absent.
    pub fn spans(&self, batch: &Batch, cols: u32, sides: [(&'static str, u32, u32); 2]) -> Result<[Span; 3]> {
        let PageTable { entries, stride, shift, count, .. } = self.pages;
        ensure!(entries.is_null() || count > 0, InvalidArgument, "there are pages, but page_count is 0");
        ensure!(!entries.is_null() || count == 0, NullPointer, "pages is null, but page_count is {count}");
        let streams = if batch.queries == 0 { 0 } else { batch.streams };
        let counts = [cols.min(1 << shift), batch.kv_heads, streams, count.max(1)];
        let side = |side: usize| {
            let ((name, alignment, bytes), CacheRows { start, strides }) = (sides[side], self.sides[side]);
            let axes = [0, 1, 2, 3].map(|axis| (counts[axis].into(), strides[axis]));
            Span::new(name, start, alignment as usize, bytes.into(), &axes)
        };
        let pages = if count == 0 { 0 } else { cols.div_ceil(1 << shift) };
        Ok([side(0)?, side(1)?, Span::of("pages", entries, pages, &[(streams.into(), stride)])?])
    }

    /// That of the streams from this one on.
    pub fn after(&self, stream: u32) -> Self {
        let sides =
            self.sides.map(|rows| CacheRows { start: advance(rows.start, stream, rows.strides[2]), ..rows });
        let entries = advance(self.pages.entries, stream, self.pages.stride);
        Self { sides, pages: PageTable { entries, ..self.pages } }
    }

    /// Where each side of a cell starts. An absent one is null.
    ///
    /// # Safety
    /// The table is host memory that has this cell of this stream.
    #[inline(always)]
    pub unsafe fn rows_of(&self, cell: u32, kv_head: u32, stream: u32) -> [*const u8; 2] {
        let PageTable { entries, stride, shift, count, heads } = self.pages;
        let own = (cell >> shift) * heads + kv_head.min(heads - 1);
        // SAFETY: the caller's promise.
        let entry = unsafe { at(entries, [own, stream], [4, stride]).as_ref() };
        let page = entry.map_or(0, |&page| clamped(page, count));
        self.sides
            .map(|rows| at(rows.start, [cell & ((1 << shift) - 1), kv_head, stream, page], rows.strides))
    }
}

impl Visibility {
    pub fn spans(&self, batch: &Batch, cols: u32) -> Result<[Span; 5]> {
        let (shared, count, rows) = (!self.sequences.is_null(), self.sequence_count, batch.rows());
        ensure!(!shared || count > 0, InvalidArgument, "there are sequences, but sequence_count is 0");
        ensure!(shared || count == 0, NullPointer, "sequences is null, but sequence_count is {count}");
        ensure!(!shared || !self.visible.is_null(), NullPointer, "visible is null, but there are sequences");
        let axes = |absent: bool, queries: u32, [query, stream]: [i64; 2]| {
            let streams = if absent || rows == 0 { 0 } else { batch.streams.min(batch.mask_streams) };
            [(queries.into(), query), (streams.into(), stream)]
        };
        let bits =
            axes(self.visible.is_null(), if shared { count } else { batch.queries }, self.visible_strides);
        Ok([
            Span::of("mask", self.mask, cols, &axes(self.mask.is_null(), batch.queries, self.mask_strides))?,
            Span::of("visible", self.visible, cols.div_ceil(32), &bits)?,
            Span::optional("sequences", self.sequences, 1, rows)?,
            Span::optional("starts", self.starts, 1, rows)?,
            Span::optional("lengths", self.lengths, 1, rows)?,
        ])
    }

    /// That of the rows from this query of this stream on.
    pub fn after(&self, batch: &Batch, query: u32, stream: u32) -> Self {
        let (masks, bit_row) =
            (stream % batch.mask_streams, if self.sequences.is_null() { query } else { 0 });
        let [sequences, starts, lengths] =
            [self.sequences, self.starts, self.lengths].map(|all| advance(all, batch.row(query, stream), 4));
        let mask = at(self.mask, [query, masks], self.mask_strides);
        let visible = at(self.visible, [bit_row, masks], self.visible_strides);
        Self { mask, visible, sequences, starts, lengths, ..*self }
    }

    /// # Safety
    /// The arrays are host memory that has this query of this stream, and outlive the result.
    #[inline(always)]
    pub unsafe fn row_mask(&self, batch: &Batch, cols: u32, query: u32, stream: u32) -> RowMask {
        let (row, masks) = (batch.row(query, stream), stream % batch.mask_streams);
        // SAFETY: the caller's promise.
        let (cells, sequence) = unsafe {
            (stated_cells(self.starts, self.lengths, row, cols), advance(self.sequences, row, 4).as_ref())
        };
        let bit_row = sequence.map_or(query, |&sequence| clamped(sequence, self.sequence_count));
        let bits = at(self.visible, [bit_row, masks], self.visible_strides);
        RowMask { cells, bits, biases: at(self.mask, [query, masks], self.mask_strides) }
    }
}

/// What one query sees: those of `cells` whose bits are set. Either array may be null, and is read only there.
pub(crate) struct RowMask {
    pub cells: Range<u32>,
    bits: *const u32,
    biases: *const u16,
}

impl RowMask {
    /// A bit for each of at most 32 cells, set if the query sees it.
    #[inline(always)]
    pub fn seen(&self, cells: &Range<u32>) -> u32 {
        let (start, end) = (self.cells.start.max(cells.start), self.cells.end.min(cells.end));
        if start >= end {
            return 0;
        }
        // SAFETY: `row_mask` was promised the bits of these cells.
        let word = |cell: u32| unsafe { advance(self.bits, cell / 32, 4).as_ref() }.map_or(!0, |&word| word);
        let bits = (u64::from(word(end - 1)) << 32 | u64::from(word(start))) >> (start % 32);
        (bits as u32 & u32::MAX >> (32 - (end - start))) << (start - cells.start)
    }

    /// What the mask adds to a cell's score, or `None` if the query does not see it.
    #[inline(always)]
    pub fn bias(&self, cell: u32) -> Option<f16> {
        // SAFETY: the query sees the cell.
        (self.seen(&(cell..cell.saturating_add(1))) != 0).then(|| unsafe { self.bias_of_seen(cell) })
    }

    /// # Safety
    /// The query sees the cell.
    #[inline(always)]
    pub unsafe fn bias_of_seen(&self, cell: u32) -> f16 {
        // SAFETY: the caller's promise, and `row_mask` was promised the mask of such cells.
        unsafe { advance(self.biases, cell, 2).as_ref() }.map_or(f16::ZERO, |&bits| f16::from_bits(bits))
    }
}

/// An index that a caller's array holds, within `count` items.
#[inline(always)]
fn clamped(index: i32, count: u32) -> u32 {
    (index.max(0) as u32).min(count - 1)
}

/// The item at these coordinates of a strided array. An absent array stays null.
#[inline(always)]
pub(crate) fn at<T, const AXES: usize>(
    start: *const T,
    place: [u32; AXES],
    strides: [i64; AXES],
) -> *const T {
    place.into_iter().zip(strides).fold(start, |at, (count, stride)| advance(at, count, stride))
}
