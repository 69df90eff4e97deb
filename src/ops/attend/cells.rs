//! The lists that attention and gather both read: their limits, their spans, and the cell in a slot.

use super::abi::{CellsShape, LISTS, ListBuffers, ListShape, PickedCells};
use crate::error::{Result, count, ensure};
use crate::ops::cache::abi::{Batch, PageTable, RowFormat};
use crate::ops::cache::{MAX_COUNT, at};
use crate::ops::host_cache::SetBuffers;
use crate::span::{Span, advance};
use crate::{Backend, KeyType, f16};
use std::slice;

/// The most slots of one list, so that those of all lists fit 31 bits.
const MAX_SLOTS: u32 = 1 << 29;
/// A GPU reads quantised rows by words.
pub(super) const QUANTISED_LOAD_BYTES: u32 = 4;

/// The buffers of an op that reads the cells which its lists name.
#[derive(Clone, Copy)]
pub(crate) struct CellBuffers<T> {
    pub lists: [ListBuffers; LISTS],
    /// Unused unless a list is on the host.
    pub set: SetBuffers,
    /// The passes before this one.
    pub pass: u32,
    /// The op's other arrays.
    pub own: T,
}

impl ListShape {
    /// `table_blocks` is 0 without a table of the blocks' cells.
    pub fn new([k, cols, block_size, table_blocks]: [i64; 4], every_cell: bool) -> Result<Self> {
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
        [key_size, value_size, batch @ ..]: [i64; 6],
        lists: [ListShape; LISTS],
    ) -> Result<Self> {
        let keys = RowFormat::new("key_size", key_type, key_size)?;
        let values = RowFormat::new("value_size", value_type.unwrap_or(key_type), value_size)?;
        let fits = value_type.is_some() || value_size <= key_size;
        ensure!(fits, InvalidArgument, "values of {value_size} cannot be the start of keys of {key_size}");
        let batch = Batch::new(batch)?;
        let groups = i128::from(batch.rows()) * i128::from(batch.kv_heads);
        count("queries x streams x kv_heads", groups, MAX_COUNT)?;
        Ok(Self { lists, formats: [keys, values], sides: 1 + u32::from(value_type.is_some()), batch })
    }

    pub fn describe(&self) -> String {
        let ([keys, values], rows, cols, slots) =
            (self.formats, self.batch.rows(), self.lists[0].cols, self.slots());
        format!("{rows}x{cols} {} slots={slots} keys={} values={}", keys.kind, keys.size, values.size)
    }

    /// The KV heads of all queries. Each has its own slots.
    pub fn groups(&self) -> u32 {
        self.batch.rows() as u32 * self.batch.kv_heads
    }

    /// Those of all the lists of one group.
    pub fn slots(&self) -> u32 {
        self.lists.iter().map(|list| list.k * list.block_size).sum()
    }

    pub fn sides(&self) -> &[RowFormat] {
        &self.formats[..self.sides as usize]
    }

    /// A group's KV head, query and stream.
    pub fn place(&self, group: u32) -> [u32; 3] {
        let Batch { kv_heads, queries, .. } = self.batch;
        [group % kv_heads, group / kv_heads % queries, group / kv_heads / queries]
    }

    /// What the lists read.
    pub fn spans(&self, lists: &[ListBuffers; LISTS], backend: Backend) -> Result<Vec<Span>> {
        let (batch, mut spans) = (&self.batch, Vec::new());
        let side = |name, side: usize| match self.sides().get(side) {
            Some(format) if backend != Backend::Cpu => {
                (name, format.alignment(QUANTISED_LOAD_BYTES), format.bytes)
            }
            format => (name, 1, format.map_or(0, |format| format.bytes)),
        };
        for (shape, list) in self.lists.iter().zip(lists).filter(|(shape, _)| shape.k > 0 && batch.rows() > 0)
        {
            let (picks, blocks) =
                (if shape.every_cell { 0 } else { shape.k }, if shape.has_table { shape.blocks } else { 0 });
            ensure!(
                blocks > 0 || list.block_cells.is_null(),
                InvalidArgument,
                "block_cells is set, but blocks is 0"
            );
            ensure!(picks > 0 || list.picks.is_null(), InvalidArgument, "a list of every cell has picks too");
            let unused = self.sides == 2 || list.cache.sides[1].start.is_null();
            ensure!(unused, InvalidArgument, "values is set, but the values are said to be in the keys");
            // A kernel lists a cell as its page and its place there, in 31 bits.
            let PageTable { count, shift, .. } = list.cache.pages;
            let cells = u64::from(count) << shift;
            ensure!(
                cells <= 1 << 31,
                Unsupported,
                "page_size x page_count is {cells}, over the limit of 2^31"
            );
            let table = [(blocks.into(), 4 * i64::from(shape.block_size))];
            spans.extend([
                Span::of("picks", list.picks, picks, &batch.axes(batch.kv_heads, list.pick_strides))?,
                Span::optional("lengths", list.lengths, 1, batch.rows())?,
                Span::of("block_cells", list.block_cells, shape.block_size, &table)?,
            ]);
            spans.extend(list.visibility.spans(batch, shape.cols)?);
            spans.extend(list.cache.spans(batch, shape.cols, [side("keys", 0), side("values", 1)])?);
        }
        Ok(spans)
    }
}

/// A cell that a slot names and its query sees.
pub(crate) struct LiveCell<'a> {
    /// The bytes of its key, and of its value.
    pub rows: [&'a [u8]; 2],
    pub bias: f16,
}

impl ListBuffers {
    /// Moves every array on to this query of this stream of `batch`.
    pub fn skip(&mut self, batch: &Batch, query: u32, stream: u32) {
        self.picks = at(self.picks, [0, query, stream], self.pick_strides);
        self.lengths = advance(self.lengths, batch.row(query, stream), 4);
        (self.cache, self.visibility) =
            (self.cache.after(stream), self.visibility.after(batch, query, stream));
    }
}

impl PickedCells {
    /// The list, the cell and the bias that a slot of a group names. `kernels/attend/slots.h` does the same.
    ///
    /// # Safety
    /// The buffers are host memory with the extents that the shape states, and `place` is that of a group.
    #[inline(always)]
    pub unsafe fn name_in(
        &self,
        place @ [_, query, stream]: [u32; 3],
        slot: u32,
    ) -> Option<(usize, u32, f16)> {
        let CellsShape { lists: [first, _], batch, .. } = &self.shape;
        let (which, slot) =
            slot.checked_sub(first.k * first.block_size).map_or((0, slot), |later| (1, later));
        let (shape, list) = (&self.shape.lists[which], &self.lists[which]);
        let (index, within) = (slot / shape.block_size, slot % shape.block_size);
        // SAFETY: the caller's promise, and each index is compared with its array's size before it is used.
        unsafe {
            let length = advance(list.lengths, batch.row(query, stream), 4);
            if index >= shape.k || length.as_ref().is_some_and(|&length| index as i32 >= length) {
                return None;
            }
            let picks = at(list.picks, place, list.pick_strides);
            let pick = if shape.every_cell { index } else { *picks.add(index as usize) as u32 };
            let member =
                (pick < shape.blocks).then(|| pick as usize * shape.block_size as usize + within as usize)?;
            let cell = if shape.has_table { *list.block_cells.add(member) as u32 } else { member as u32 };
            let mut mask = list.visibility.row_mask(batch, shape.cols, query, stream);
            mask.cells = list.range[0]..list.range[1];
            Some((which, cell, mask.bias(cell).filter(|&bias| bias != f16::NEG_INFINITY)?))
        }
    }

    /// The same with the cell's rows.
    ///
    /// # Safety
    /// As for `name_in`.
    #[inline(always)]
    pub unsafe fn cell_in(&self, place @ [kv_head, _, stream]: [u32; 3], slot: u32) -> Option<LiveCell<'_>> {
        let CellsShape { formats, sides, .. } = &self.shape;
        // SAFETY: the caller's promise, and the cell is one of its list's.
        unsafe {
            let (which, cell, bias) = self.name_in(place, slot)?;
            let starts = self.lists[which].cache.rows_of(cell, kv_head, stream);
            let row = |side: usize| {
                slice::from_raw_parts(starts[side % *sides as usize], formats[side].bytes as usize)
            };
            Some(LiveCell { rows: [row(0), row(1)], bias })
        }
    }
}
