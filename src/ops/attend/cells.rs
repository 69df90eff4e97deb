//! The lists and caches that attention and gather both read: their limits, their spans, and the cell in a slot.

use super::abi::{CacheRows, CellsShape, LISTS, ListBuffers, ListShape, PickedCells, RowFormat};
use crate::error::{Result, count, ensure};
use crate::keys::BLOCK;
use crate::span::{Span, advance};
use crate::{Backend, KeyType, f16};
use std::{fmt, slice};

/// The most numbers in a key or a value.
pub(crate) const MAX_ROW_SIZE: u32 = 1024;
/// The most slots of one list, so that those of all lists fit 31 bits.
const MAX_SLOTS: u32 = 1 << 29;
const MAX_COUNT: u32 = i32::MAX as u32;

impl RowFormat {
    pub fn new(name: &str, kind: KeyType, size: i128) -> Result<Self> {
        ensure!(size >= 1, InvalidArgument, "{name} is {size}, and must be at least 1");
        let served = size <= MAX_ROW_SIZE.into() && size % BLOCK as i128 == 0;
        ensure!(served, Unsupported, "{name} is {size}: use a multiple of {BLOCK}, up to {MAX_ROW_SIZE}");
        Ok(Self { kind, size: size as u32, bytes: kind.row_size(size as usize) as u32 })
    }

    /// The pieces in which a GPU reads a row.
    pub(super) fn alignment(&self) -> usize {
        match self.kind {
            KeyType::F32 | KeyType::F16 | KeyType::Bf16 => 16,
            KeyType::F8E4m3 => 8,
            _ if self.bytes.is_multiple_of(4) => 4,
            _ => 2,
        }
    }
}

impl ListShape {
    /// `table_blocks` is 0 without a table of the blocks' cells.
    pub fn new([k, cols, block_size, table_blocks]: [i128; 4], every_cell: bool) -> Result<Self> {
        let (cols, block_size) =
            (count("cols", cols, MAX_COUNT)?, count("block_size", block_size, MAX_SLOTS)?.max(1));
        let (k, table_blocks) =
            (count("k", k, MAX_SLOTS / block_size)?, count("blocks", table_blocks, MAX_COUNT)?);
        let has_table = table_blocks > 0;
        let blocks = if has_table { table_blocks } else { cols.div_ceil(block_size) };
        Ok(Self { k, block_size, blocks, cols, every_cell, has_table })
    }
}

impl CellsShape {
    /// Without a `value_type`, the values are the start of the keys.
    pub fn new(
        (key_type, value_type): (KeyType, Option<KeyType>),
        [key_size, value_size, kv_heads, queries, streams, mask_streams]: [i128; 6],
        lists: [ListShape; LISTS],
    ) -> Result<Self> {
        let keys = RowFormat::new("key_size", key_type, key_size)?;
        let values = RowFormat::new("value_size", value_type.unwrap_or(key_type), value_size)?;
        let fits = value_type.is_some() || value_size <= key_size;
        ensure!(fits, InvalidArgument, "values of {value_size} cannot be the start of keys of {key_size}");
        ensure!(kv_heads >= 1, InvalidArgument, "kv_heads is {kv_heads}, and must be at least 1");
        let (streams, mask_streams) =
            (count("streams", streams, MAX_COUNT)?, count("mask_streams", mask_streams, MAX_COUNT)?);
        let shape = Self {
            lists,
            formats: [keys, values],
            sides: 1 + u32::from(value_type.is_some()),
            kv_heads: count("kv_heads", kv_heads, MAX_COUNT)?,
            queries: count("queries", queries, MAX_COUNT)?,
            streams,
            mask_streams: if mask_streams == 0 { streams.max(1) } else { mask_streams },
        };
        count("queries x streams x kv_heads", queries * i128::from(streams) * kv_heads, MAX_COUNT)?;
        Ok(shape)
    }

    pub fn rows(&self) -> u32 {
        self.queries * self.streams
    }

    /// Those of all the lists of one query.
    pub fn slots(&self) -> u32 {
        self.lists.iter().map(|list| list.k * list.block_size).sum()
    }

    pub fn sides(&self) -> &[RowFormat] {
        &self.formats[..self.sides as usize]
    }

    /// What the lists read.
    pub fn spans(&self, lists: &[ListBuffers; LISTS], backend: Backend) -> Result<Vec<Span>> {
        let (queries, kv_heads, mut spans) = (u64::from(self.queries), u64::from(self.kv_heads), Vec::new());
        for (shape, list) in self.lists.iter().zip(lists).filter(|(shape, _)| shape.k > 0 && self.rows() > 0)
        {
            let streams = u64::from(self.streams);
            let masks = |absent: bool, [query, stream]: [i64; 2]| {
                [(queries, query), (if absent { 0 } else { streams.min(self.mask_streams.into()) }, stream)]
            };
            let [head, query, stream] = list.pick_strides;
            let picks = if shape.every_cell { 0 } else { shape.k };
            let table =
                [(if shape.has_table { shape.blocks.into() } else { 0 }, 4 * i64::from(shape.block_size))];
            ensure!(
                shape.has_table || list.block_cells.is_null(),
                InvalidArgument,
                "block_cells is set, but blocks is 0"
            );
            ensure!(picks > 0 || list.picks.is_null(), InvalidArgument, "a list of every cell has picks too");
            spans.extend([
                Span::of(
                    "picks",
                    list.picks,
                    picks,
                    &[(kv_heads, head), (queries, query), (streams, stream)],
                )?,
                Span::optional("lengths", list.lengths, 1, self.rows().into())?,
                Span::of("block_cells", list.block_cells, shape.block_size, &table)?,
                Span::of("mask", list.mask, shape.cols, &masks(list.mask.is_null(), list.mask_strides))?,
                Span::of(
                    "visible",
                    list.visible,
                    shape.cols.div_ceil(32),
                    &masks(list.visible.is_null(), list.visible_strides),
                )?,
            ]);
            let unused = self.sides == 2 || list.rows[1].start.is_null();
            ensure!(unused, InvalidArgument, "values is set, but the values are said to be in the keys");
            for ((name, format), CacheRows { start, strides }) in
                ["keys", "values"].into_iter().zip(self.sides()).zip(list.rows)
            {
                let alignment = if backend == Backend::Cpu { 1 } else { format.alignment() };
                let axes = [(shape.cols.into(), strides[0]), (kv_heads, strides[1]), (streams, strides[2])];
                spans.push(Span::new(name, start, alignment, format.bytes.into(), &axes)?);
            }
        }
        Ok(spans)
    }
}

impl fmt::Display for CellsShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ([keys, values], cols) = (self.formats, self.lists[0].cols);
        write!(
            f,
            "{}x{cols} {} slots={} keys={} values={}",
            self.rows(),
            keys.kind,
            self.slots(),
            keys.size,
            values.size
        )
    }
}

/// A cell that a slot names and its query sees.
pub(crate) struct LiveCell<'a> {
    /// The bytes of its key, and of its value.
    pub rows: [&'a [u8]; 2],
    pub term: f16,
}

impl PickedCells {
    /// What a slot of a row's lists names, for one KV head. `kernels/attend/slots.h` does the same.
    ///
    /// # Safety
    /// The buffers are host memory with the extents that the shape states, and have that row and KV head.
    pub unsafe fn cell_in(&self, row: u32, kv_head: u32, slot: u32) -> Option<LiveCell<'_>> {
        let (query, stream) = (row % self.shape.queries, row / self.shape.queries);
        let first_slots = self.shape.lists[0].k * self.shape.lists[0].block_size;
        let (which, slot) = slot.checked_sub(first_slots).map_or((0, slot), |later| (1, later));
        let (shape, list, masks) =
            (&self.shape.lists[which], &self.lists[which], [query, stream % self.shape.mask_streams]);
        let (place, within) = (slot / shape.block_size, slot % shape.block_size);
        // SAFETY: the caller's promise, and each index is compared with its array's size before it is used.
        unsafe {
            if place >= shape.k
                || advance(list.lengths, row, 4).as_ref().is_some_and(|&length| place as i32 >= length)
            {
                return None;
            }
            let picks = at(list.picks, [kv_head, query, stream], list.pick_strides);
            let pick = if shape.every_cell { place } else { *picks.add(place as usize) as u32 };
            let member =
                (pick < shape.blocks).then(|| pick as usize * shape.block_size as usize + within as usize)?;
            let cell = if shape.has_table { *list.block_cells.add(member) as u32 } else { member as u32 };
            let word = advance(at(list.visible, masks, list.visible_strides), cell / 32, 4);
            if cell >= shape.cols || word.as_ref().is_some_and(|word| word >> (cell % 32) & 1 == 0) {
                return None;
            }
            let term = advance(at(list.mask, masks, list.mask_strides), cell, 2);
            let term = term.as_ref().map_or(f16::ZERO, |&bits| f16::from_bits(bits));
            let bytes = |side: usize| {
                let CacheRows { start, strides } = list.rows[side.min(self.shape.sides as usize - 1)];
                slice::from_raw_parts(
                    at(start, [cell, kv_head, stream], strides),
                    self.shape.formats[side].bytes as usize,
                )
            };
            (term != f16::NEG_INFINITY).then(|| LiveCell { rows: [0, 1].map(bytes), term })
        }
    }
}

/// The item at these coordinates of a strided array. An absent array stays null.
pub(crate) fn at<T, const AXES: usize>(
    start: *const T,
    place: [u32; AXES],
    strides: [i64; AXES],
) -> *const T {
    place.into_iter().zip(strides).fold(start, |at, (count, stride)| advance(at, count, stride))
}
