//! Scores tiles of one stream's cells on the CPU. Products are `f32`, and their weighted sum is `f64`.

use super::MAX_HEAD_SIZE;
use super::abi::{Columns, Form, Scoring};
use super::range::{is_extreme, narrow, normalise};
use crate::KeyType;
use crate::ops::cache::{RowMask, at};
use crate::ops::topk::cpu::set_bits;
use crate::span::{advance, prefetch};
use fearless_simd::prelude::*;
use fearless_simd::{Level, dispatch, f32x4, f64x4};
use std::ops::Range;
use std::slice;

/// The keys that are decoded at once, and stay in the first cache while every query meets them. Each has a bit in
/// a `u32`.
pub(super) const TILE: usize = 32;
pub(super) const MOST_QUERIES: usize = 32;
/// The heads that share each load of a key.
const HEADS_AT_ONCE: usize = 4;

impl Scoring {
    /// What a row of the slice sees of the piece.
    ///
    /// # Safety
    /// The operands are host memory.
    #[inline(always)]
    pub(super) unsafe fn row_mask(&self, row: u32) -> RowMask {
        let Self { operands, form, slice, .. } = self;
        let (query, stream) =
            (slice.first_query + row % slice.queries, slice.first_stream + row / slice.queries);
        // SAFETY: the caller's promise.
        let mut mask = unsafe { operands.visibility.row_mask(&form.batch, form.cols, query, stream) };
        mask.cells = mask.cells.start.max(self.first_col)..mask.cells.end.min(self.end_col);
        mask
    }

    /// # Safety
    /// As for `row_mask`. The stream is one of the call's, and the query one of the slice's.
    #[inline(always)]
    unsafe fn head(&self, stream: u32, query: u32, head: u32) -> &[f32] {
        let head =
            at(self.operands.q, [head, self.slice.first_query + query, stream], self.operands.q_strides);
        // SAFETY: the caller's promise.
        unsafe { slice::from_raw_parts(head, self.form.keys.size as usize) }
    }

    /// The columns in which any of these rows of the slice needs a score.
    ///
    /// # Safety
    /// As for `row_mask`.
    pub(super) unsafe fn cols_to_score(&self, rows: Range<u32>) -> Range<u32> {
        if self.columns == Columns::All {
            return self.first_col..self.end_col;
        }
        // SAFETY: the caller's promise.
        let seen = rows.map(|row| unsafe { self.row_mask(row).cells }).filter(|cells| !cells.is_empty());
        seen.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end)).unwrap_or_default()
    }
}

#[repr(align(64))]
struct Aligned<const VALUES: usize>([f32; VALUES]);

pub(super) struct Scorer<'a> {
    call: &'a Scoring,
    /// In the call, and not in the slice.
    stream: u32,
    /// In the slice.
    first_row: u32,
    /// For each query, a bit for each head that must be normalised.
    extreme_heads: [u64; MOST_QUERIES],
    /// Copies, since a load that straddles two cache lines takes twice as long.
    heads: [Aligned<MAX_HEAD_SIZE>; HEADS_AT_ONCE],
    keys: Aligned<{ TILE * MAX_HEAD_SIZE }>,
    /// What each key's weighted sum is multiplied by.
    factors: [f64; TILE],
}

impl<'a> Scorer<'a> {
    /// # Safety
    /// As for `Steps::score`. No other thread has these tiles of the slice's `stream`. The same holds for each method.
    #[inline(never)]
    pub unsafe fn score(call: &'a Scoring, stream: u32, tiles: &mut dyn Iterator<Item = Range<u32>>) {
        let Some(first) = tiles.next() else { return };
        let scorer = &mut Self {
            call,
            stream: call.slice.first_stream + stream,
            first_row: stream * call.slice.queries,
            extreme_heads: [0; _],
            heads: [const { Aligned([0.0; _]) }; _],
            keys: Aligned([0.0; _]),
            factors: [0.0; _],
        };
        // SAFETY: the caller's promise.
        dispatch!(Level::new(), simd => unsafe { scorer.score_tiles(simd, std::iter::once(first).chain(tiles)) });
    }

    #[inline(always)]
    unsafe fn score_tiles<S: Simd>(&mut self, simd: S, tiles: impl Iterator<Item = Range<u32>>) {
        let Scoring { form, slice, .. } = *self.call;
        // SAFETY: the caller's promise.
        unsafe {
            for query in 0..slice.queries {
                for head in 0..form.heads {
                    self.extreme_heads[query as usize] |=
                        u64::from(is_extreme(self.call.head(self.stream, query, head))) << head;
                }
            }
            for tile in tiles {
                // A key is decoded when a query first sees it.
                let mut decoded = 0;
                for query in 0..slice.queries {
                    let row =
                        advance(self.call.scores, self.first_row + query, self.call.scores_stride).cast_mut();
                    let scores = slice::from_raw_parts_mut(
                        row.add((tile.start - self.call.first_col) as usize),
                        tile.len(),
                    );
                    let open = self.write_biases(query, &tile, scores);
                    for cell in set_bits((open & !decoded).into()) {
                        self.decode(cell, tile.start + cell as u32);
                    }
                    decoded |= open;
                    if open != 0 {
                        self.add_products(simd, query, open, scores);
                    }
                }
            }
        }
    }

    /// Writes each cell's bias, or what a hidden cell scores. Returns a bit for each cell whose key matters.
    #[inline(always)]
    unsafe fn write_biases(&self, query: u32, tile: &Range<u32>, scores: &mut [f32]) -> u32 {
        scores.fill(if self.call.columns == Columns::All { f32::NEG_INFINITY } else { f32::NAN });
        // SAFETY: the caller's promise.
        let (mask, mut open) = (unsafe { self.call.row_mask(self.first_row + query) }, 0);
        for cell in set_bits(mask.seen(tile).into()) {
            // SAFETY: the query sees it.
            let bias = unsafe { mask.bias_of_seen(tile.start + cell as u32) };
            scores[cell] = if bias.to_bits() == 0 { 0.0 } else { bias.to_f32() };
            open |= u32::from(scores[cell] != f32::NEG_INFINITY) << cell;
        }
        open
    }

    /// Makes the key of `col` the tile's key number `cell`.
    #[inline(always)]
    unsafe fn decode(&mut self, cell: usize, col: u32) {
        let (cache, Form { keys: format, .. }) = (&self.call.operands.cache, self.call.form);
        let key = &mut self.keys.0[cell * format.size as usize..][..format.size as usize];
        // SAFETY: the caller's promise, and a row sees this cell.
        unsafe {
            let [stored, scale] = cache.rows_of(col, 0, self.stream);
            // The next tile usually follows this one.
            prefetch(advance(stored, TILE as u32, cache.sides[0].strides[0]), format.bytes as usize);
            format.kind.decode_row(slice::from_raw_parts(stored, format.bytes as usize), key);
            self.factors[cell] = scale.cast::<f32>().as_ref().map_or(1.0, |&scale| scale.into());
        }
        // The other types have no more range than a half.
        if matches!(format.kind, KeyType::F32 | KeyType::Bf16) && is_extreme(key) {
            self.factors[cell] *= normalise(key);
        }
    }

    /// Adds the sum over heads of weight x max(q . key, 0) to the biases of the `open` cells.
    #[inline(always)]
    unsafe fn add_products<S: Simd>(&mut self, simd: S, query: u32, open: u32, scores: &mut [f32]) {
        let Scoring { operands: from, form, slice, .. } = self.call;
        let size = form.keys.size as usize;
        let weights = at(from.weights, [slice.first_query + query, self.stream], from.weight_strides);
        let mut sums = [f64x4::splat(simd, 0.0); TILE];
        for first in (0..form.heads).step_by(HEADS_AT_ONCE) {
            let mut factors = [0.0; HEADS_AT_ONCE];
            for ((head, copy), factor) in (first..).zip(&mut self.heads).zip(&mut factors) {
                let copy = &mut copy.0[..size];
                // A head of zeros adds nothing, even with an infinite key, since NaN is rectified to 0.
                if head >= form.heads {
                    copy.fill(0.0);
                    continue;
                }
                // SAFETY: the caller's promise.
                unsafe {
                    copy.copy_from_slice(self.call.head(self.stream, query, head));
                    *factor = f64::from(*weights.add(head as usize));
                }
                if self.extreme_heads[query as usize] >> head & 1 == 1 {
                    *factor *= normalise(copy);
                }
            }
            let (factors, mut cells) = (f64x4::from_slice(simd, &factors), set_bits(open.into()));
            while let Some(one) = cells.next() {
                // The last of an odd number is paired with itself.
                let pair = [one, cells.next().unwrap_or(one)];
                let keys = [&self.keys.0[pair[0] * size..][..size], &self.keys.0[pair[1] * size..][..size]];
                let (dots, earlier) = (dots(simd, keys, &self.heads), [sums[pair[0]], sums[pair[1]]]);
                for n in 0..2 {
                    let rectified = dots[n].simd_gt(0.0).select(dots[n], f32x4::splat(simd, 0.0));
                    let wide = f64x4::from_fn(simd, |head| rectified[head].into());
                    sums[pair[n]] = factors.mul_add(wide, earlier[n]);
                }
            }
        }
        for cell in set_bits(open.into()) {
            let score = narrow(sums[cell].reduce_sum() * self.factors[cell] + f64::from(scores[cell]));
            scores[cell] = if score.is_nan() { self.call.floor } else { score };
        }
    }
}

/// The products of two keys with four heads. Eight sums at once keep a core's multipliers busy.
#[inline(always)]
fn dots<S: Simd>(
    simd: S,
    keys: [&[f32]; 2],
    heads: &[Aligned<MAX_HEAD_SIZE>; HEADS_AT_ONCE],
) -> [f32x4<S>; 2] {
    let mut sums = [[S::f32s::splat(simd, 0.0); HEADS_AT_ONCE]; 2];
    let runs = keys[0].as_chunks::<64>().0.iter().zip(keys[1].as_chunks::<64>().0);
    for ((one, other), first) in runs.zip((0..MAX_HEAD_SIZE).step_by(64)) {
        for at in (0..64).step_by(S::f32s::LEN) {
            let one = S::f32s::from_slice(simd, &one[at..][..S::f32s::LEN]);
            let other = S::f32s::from_slice(simd, &other[at..][..S::f32s::LEN]);
            for i in 0..HEADS_AT_ONCE {
                let head = S::f32s::from_slice(simd, &heads[i].0[first + at..][..S::f32s::LEN]);
                (sums[0][i], sums[1][i]) = (head.mul_add(one, sums[0][i]), head.mul_add(other, sums[1][i]));
            }
        }
    }
    [sum_each(simd, sums[0]), sum_each(simd, sums[1])]
}

/// The sum of each vector's lanes.
#[inline(always)]
fn sum_each<S: Simd>(simd: S, [a, b, c, d]: [S::f32s; 4]) -> f32x4<S> {
    let (ac, bd) = (a.zip_low(c) + a.zip_high(c), b.zip_low(d) + b.zip_high(d));
    let all = ac.zip_low(bd) + ac.zip_high(bd);
    let mut sums = f32x4::from_slice(simd, &all.as_slice()[..4]);
    for first in (4..S::f32s::LEN).step_by(4) {
        sums += f32x4::from_slice(simd, &all.as_slice()[first..][..4]);
    }
    sums
}
