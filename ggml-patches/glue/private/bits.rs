//! Masks of one bit a cell, with a row for each token.

use super::{Span, completes};
use half::f16;
use std::ops::Range;

#[repr(C)]
pub struct Bits {
    pub words: Span<u32>,
    pub row_words: usize,
}

impl Bits {
    pub(super) fn rows(&mut self) -> std::slice::ChunksExactMut<'_, u32> {
        self.words.chunks_exact_mut(self.row_words)
    }
}

/// Sets the bits of `cells`, and clears all others.
pub(super) fn fill_range(row: &mut [u32], cells: Range<usize>) {
    let below = |cell: usize| (1u32 << (cell % 32)) - 1;
    row.fill(0);
    row[cells.start / 32..cells.end / 32].fill(!0);
    if !cells.end.is_multiple_of(32) {
        row[cells.end / 32] = below(cells.end);
    }
    if !cells.start.is_multiple_of(32) {
        row[cells.start / 32] &= !below(cells.start);
    }
}

/// Token i sees the first `visible[i]` of `cells` cells.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_fill_prefixes(mut bits: Bits, visible: Span<i32>, cells: usize) -> bool {
    completes(|| {
        assert_eq!(bits.rows().len(), visible.len());
        bits.rows()
            .zip(&*visible)
            .for_each(|(row, &count)| fill_range(row, 0..cells.min(count.max(0) as usize)));
    })
}

/// A token of a causal batch.
#[repr(C)]
pub struct CausalToken {
    pub row: usize,
    /// How many of its sequence's recent cells it sees.
    pub seen: usize,
}

/// Fills the rows of one sequence's `tokens`. `cells` has a bit for each cell of that sequence. `recent` lists
/// those that a token may not see, earliest first.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_fill_causal(
    mut bits: Bits,
    cells: Span<u64>,
    recent: Span<u32>,
    tokens: Span<CausalToken>,
) -> bool {
    completes(|| {
        let mut row = vec![0u32; bits.row_words];
        for (pair, &both) in row.chunks_exact_mut(2).zip(&*cells) {
            pair.copy_from_slice(&[both as u32, (both >> 32) as u32]);
        }
        // A row differs from the last only in the cells between their tokens.
        let mut seen = recent.len();
        for token in &*tokens {
            for &cell in &recent[seen.min(token.seen)..seen.max(token.seen)] {
                row[cell as usize / 32] ^= 1 << (cell % 32);
            }
            seen = token.seen;
            bits.words[token.row * row.len()..][..row.len()].copy_from_slice(&row);
        }
    })
}

/// False if a number is neither `shown` nor `hidden`.
fn pack<T: Copy + Eq>(rows: std::slice::ChunksExactMut<u32>, mask: &[T], shown: T, hidden: T) -> bool {
    let cells = mask.len() / rows.len();
    let mut others = false;
    for (row, numbers) in rows.zip(mask.chunks_exact(cells)) {
        row.fill(0);
        for (word, numbers) in row.iter_mut().zip(numbers.chunks(32)) {
            // Most words are all one or all the other, which vectors tell at once.
            let count = |value| numbers.iter().map(|&number| u8::from(number == value)).sum::<u8>();
            let ones = count(shown);
            others |= usize::from(ones + count(hidden)) != numbers.len();
            *word = match ones {
                0 => 0,
                32 => !0,
                _ => numbers.iter().rfold(0, |word, &number| word << 1 | u32::from(number == shown)),
            };
        }
    }
    !others
}

/// Packs a mask that llama.cpp has filled, which is in one of the two spans. False if it holds a bias.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_pack(mut bits: Bits, halves: Span<u16>, floats: Span<u32>) -> bool {
    completes(|| {
        let packed = if floats.is_empty() {
            pack(bits.rows(), &halves, 0, f16::NEG_INFINITY.to_bits())
        } else {
            pack(bits.rows(), &floats, 0, f32::NEG_INFINITY.to_bits())
        };
        assert!(packed, "a mask holds a bias");
    })
}

/// Lists the place and the bits of each row's one number that is not 0, or of its first. False if a row has several.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_glue_find_terms(
    dense: Span<u32>,
    mut places: Span<i32>,
    mut terms: Span<u32>,
) -> bool {
    completes(|| {
        let rows = dense.chunks_exact(dense.len() / places.len());
        for ((row, place), term) in rows.zip(&mut *places).zip(&mut *terms) {
            // Vectors skip the runs of zeros.
            let runs = row.chunks(64).zip((0..).step_by(64));
            let runs = runs.filter(|(run, _)| run.iter().fold(0, |any, bits| any | bits) != 0);
            let mut found = runs.flat_map(|(run, first)| (first..).zip(run)).filter(|(_, bits)| **bits != 0);
            (*place, *term) = found.next().map_or((0, 0), |(place, &bits)| (place, bits));
            assert!(found.next().is_none(), "a row has several terms");
        }
    })
}
