//! Divides the matrix of scores into pieces that fit the scratch cap: slices of its rows, in chunks of its columns.

use super::abi::RowSlice;
use super::steps::Steps;
use super::{IndexerShape, Yields};
use crate::Order;
use crate::error::{Error, Result, Status, ensure};
use crate::ops::{Plan, topk::Shape};
use std::ops::Range;

/// Chunks start at multiples of this, so that tiles are whole and vectors stay aligned.
const GRAIN: u32 = 256;
/// The cells of a line of cache.
const LINE: u64 = 32;

/// The rows of a backend's pieces.
pub(super) struct RowLimits {
    /// The rows that keep it busy, and share each read of a key.
    pub busy: u32,
    pub most: u32,
}

/// The largest piece, and its scratch: the rows of scores, two lists of picks, the rows' lengths and starts,
/// and then the selection's own.
#[derive(Clone, Copy, Debug)]
pub(super) struct Pieces {
    pub slice: RowSlice,
    pub chunk: u32,
    /// The cells in front of a row's chunk, which end with the scores that are carried.
    pub front: u64,
    /// The cells from one row of scores to the next.
    pub pitch: u64,
    pub selection_offset: u64,
    pub scratch_size: u64,
}

impl Pieces {
    pub fn new(shape: &IndexerShape, steps: &impl Steps) -> Result<Self> {
        let limits = &steps.row_limits();
        let IndexerShape { top: Shape { rows, cols, k, .. }, scratch_cap: cap, .. } = *shape;
        if matches!(shape.yields, Yields::Maxima(_)) && rows > 0 {
            return Self::for_maxima(shape, limits);
        }
        if !shape.yields.picks() || rows == 0 {
            let whole = Self::of(shape, shape.slice_of(limits.most), cols);
            return Ok(Self { scratch_size: 0, ..whole });
        }
        // The selection's need is known only once the pieces are.
        let mut room = cap.min(isize::MAX as u64);
        while let Some(mut pieces) = Self::within(room, shape, limits) {
            for top in pieces.selections(shape) {
                let end = pieces.selection_offset + steps.selection(&top)?.scratch_size() as u64;
                pieces.scratch_size = pieces.scratch_size.max(end);
            }
            if pieces.scratch_size <= cap {
                return Ok(pieces);
            }
            room = pieces.selection_offset.saturating_sub((pieces.scratch_size - cap).min(room / 8).max(1));
        }
        Err(Error::new(Status::Unsupported, format!("a scratch cap of {cap} bytes is too small for k = {k}")))
    }

    /// Nothing is carried or selected, so the scratch holds only scores. The kernel counts them in 32 bits.
    fn for_maxima(shape: &IndexerShape, limits: &RowLimits) -> Result<Self> {
        let (cap, all) = (shape.scratch_cap, shape.top.cols.div_ceil(GRAIN));
        let grains = ((cap / 4).min(1 << 28) as u32) / GRAIN;
        ensure!(grains > 0, Unsupported, "a scratch cap of {cap} bytes is too small for {GRAIN} scores");
        let slice = shape.slice_of((grains / all).max(limits.busy.min(grains)).min(limits.most));
        let chunk = all.div_ceil(all.div_ceil(grains / slice.rows())) * GRAIN;
        let bytes = 4 * u64::from(slice.rows() * chunk);
        Ok(Self { slice, chunk, front: 0, pitch: chunk.into(), selection_offset: bytes, scratch_size: bytes })
    }

    /// Whole rows if enough of them fit. Otherwise chunks, which are long beside what they carry if possible.
    fn within(room: u64, shape: &IndexerShape, limits: &RowLimits) -> Option<Self> {
        let Shape { rows, cols, k, .. } = shape.top;
        let bytes = |slice, chunk| Self::of(shape, slice, chunk).scratch_size;
        let wanted = rows.min(limits.busy.into()) as u32;
        let whole_rows = (room / bytes(shape.slice_of(1), cols)).min(limits.most.into()) as u32;
        (0..=wanted.ilog2()).map(|halvings| wanted >> halvings).find_map(|rows| {
            if whole_rows >= rows {
                // A multiple of the rows that keep the backend busy has no ragged last wave.
                let all = u64::from(whole_rows) >= shape.top.rows;
                let rows = if all { whole_rows } else { whole_rows / rows * rows };
                return Some(Self::of(shape, shape.slice_of(rows), cols));
            }
            let slice = shape.slice_of(rows);
            let longest = room.checked_sub(bytes(slice, 0))? / 4 / u64::from(slice.rows());
            let longest = longest.min((cols - 1).into()) as u32 / GRAIN * GRAIN;
            let least = if rows == 1 { k } else { k.saturating_mul(8) };
            let even = |longest| cols.div_ceil(cols.div_ceil(longest)).max(k).next_multiple_of(GRAIN);
            (longest >= least).then(|| Self::of(shape, slice, even(longest)))
        })
    }

    fn of(shape: &IndexerShape, slice: RowSlice, chunk: u32) -> Self {
        let (rows, k) = (u64::from(slice.rows()), u64::from(shape.top.k));
        let chunked = chunk < shape.top.cols;
        let front = if chunked { k.next_multiple_of(LINE) } else { 0 };
        let pitch = front + u64::from(chunk).next_multiple_of(LINE);
        let lists = if chunked { (2 * k + 2).next_multiple_of(4) } else { 0 };
        let selection_offset = 4 * rows * (pitch + lists);
        Self { slice, chunk, front, pitch, selection_offset, scratch_size: selection_offset }
    }

    /// Where the chunk that follows `end_col` starts. Those outside `live` are skipped, but for the last, which puts
    /// the picks in order.
    pub fn next_chunk(&self, cols: u32, end_col: u32, live: &Range<u32>) -> u32 {
        let wanted = if end_col < live.end { live.start } else { cols - 1 };
        end_col.max(wanted / self.chunk * self.chunk)
    }

    /// The selection from a chunk and what was carried to it. Picks that are carried on stay in index order, so
    /// that a tie still goes to the lower index.
    pub fn selection(&self, shape: &IndexerShape, rows: u32, first_col: u32) -> Shape {
        let Shape { cols, k, order, .. } = shape.top;
        let left = cols - first_col;
        let cols = left.min(self.chunk) + if first_col > 0 { k } else { 0 };
        let order = if left > self.chunk { Order::Index } else { order };
        Shape { cols, order, ..shape.top.with_rows(rows) }
    }

    /// Every selection that a call makes is one of these.
    fn selections(&self, shape: &IndexerShape) -> [Shape; 6] {
        let (rows, last_col) = (shape.slice_rows(self.slice), (shape.top.cols - 1) / self.chunk * self.chunk);
        let first_cols = [0, self.chunk.min(last_col), last_col];
        std::array::from_fn(|i| self.selection(shape, rows[i / 3], first_cols[i % 3]))
    }
}
