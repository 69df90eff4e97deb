//! One read of a row, under a rising threshold.
//!
//! 1. `guess` finds a threshold that a little over k cells pass.
//! 2. Vector compares of the raw bits find the passing cells, without a branch.
//! 3. Those join the pool: a vector at a time if they are many, else by a tile's masks. A full pool keeps its
//!    best k, which raises the threshold.
//! 4. If fewer than k cells passed, the guess was too high, and the scan runs again: under a guess
//!    from another sample, and at last without one.

use super::filter::{Bits, Filter, WORD, list_bits, set_bits, widen};
use super::guess::{MOST_SURE, guess, sure_threshold};
use super::key::Keyed;
use super::pool::Pool;
use crate::span::prefetch;
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use std::ops::Range;

/// The words that are marked at a time. Their cells are still in the nearest cache when they join the pool.
const TILE_WORDS: usize = u64::BITS as usize;
const TILE: usize = TILE_WORDS * WORD;
/// With one winner in this many cells or fewer, most words hold none, and it pays to ask that first.
const RARE: usize = 128;
/// With one in this many or fewer, few words have more than four passing cells.
const SPARSE: usize = 32;
/// With a winner in every this many vectors, it pays to pack each vector's passing cells at once.
const DENSE: usize = 3;
/// The samples that a row may have.
pub const GUESSES: u32 = 2;
const NO_GUESS: i32 = i32::MIN;
const CACHE_LINE: usize = 64;
const PAGE: usize = 4096;
/// The bytes of the longest row that fits a core's own cache beside its successor.
const CACHED_ROW: usize = 128 << 10;

/// The selection of `k` cells from a row.
pub struct Scan<'a, 'p, S, T: Keyed> {
    simd: S,
    row: &'a [T::Bits],
    k: usize,
    pool: &'a mut Pool<'p>,
    /// Below `T::NAN` if there is none: then every cell passes.
    guess: i32,
    /// Whether k cells are known to pass the guess.
    certain: bool,
    /// How many bytes ahead to prefetch.
    ahead: isize,
    /// The pool counts as full at this length.
    limit: usize,
    /// Until a NaN has joined the pool, a quicker filter may let some pass.
    met_nan: bool,
}

/// All of a paused scan that is not in its pool's slots.
#[derive(Clone, Copy)]
pub struct Paused {
    len: usize,
    guess: i32,
}

impl<'a, 'p, S: Simd, T: Keyed> Scan<'a, 'p, S, T> {
    /// `next_row` is the distance in bytes to the row that this thread reads next.
    #[inline(always)]
    pub fn new(
        simd: S,
        row: &'a [T::Bits],
        k: usize,
        pool: &'a mut Pool<'p>,
        next_row: Option<isize>,
    ) -> Self {
        // A dense sample from memory costs as much as the whole read, so the next row is fetched early.
        let ahead =
            next_row.filter(|_| (PAGE..=CACHED_ROW).contains(&size_of_val(row))).unwrap_or(PAGE as isize);
        Self {
            simd,
            row,
            k,
            limit: pool.capacity(),
            pool,
            guess: NO_GUESS,
            certain: false,
            ahead,
            met_nan: false,
        }
    }

    /// The guess is the same for every thread that shares the row.
    #[simd]
    pub fn guess(&mut self, simd: S, attempt: u32) {
        if let Some(guess) = guess::<S, T>(simd, self.row, self.k, attempt, self.pool) {
            (self.guess, self.limit, self.certain) = (guess.threshold, guess.limit, guess.certain);
        }
    }

    /// Pools the cells of `part` that may win, if the guess holds.
    #[simd]
    pub fn read(&mut self, simd: S, part: Range<usize>) {
        self.pool.len = 0;
        let mut threshold = self.guess;
        let mut at = if threshold < T::NAN { self.take_all(part.clone()) } else { part.start };
        while at < part.end {
            if self.pool.len >= self.limit {
                threshold = threshold.max(self.pool.keep_best(simd, self.k));
            }
            let (filter, listed, rest) = (Filter::new::<T>(threshold), self.pool.len, part.end - at);
            let unaligned = self.row[at..].as_ptr().addr().wrapping_neg() % CACHE_LINE / size_of::<T>();
            if rest >= WORD && self.row.len() <= DENSE * S::i32s::LEN * self.k {
                at = Filter::widened::<T>(threshold).specialised(
                    #[inline(always)]
                    |filter| self.pack(at..part.end, filter),
                );
                self.make_keys(listed);
                continue;
            }
            at = match rest {
                ..WORD => self.list_few(at..part.end, filter),
                TILE.. if unaligned > 0 => self.list_few(at..at + unaligned, filter),
                _ => self.list_tile(at..at + rest.min(TILE), &mut threshold),
            };
            self.fetch_keys(listed);
        }
    }

    /// Leaves no more than k cells for the merge.
    #[inline(always)]
    pub fn pause(mut self) -> Paused {
        self.keep_best();
        Paused { len: self.pool.len, guess: self.guess }
    }

    #[inline(always)]
    pub fn resume(&mut self, paused: Paused) {
        (self.pool.len, self.guess) = (paused.len, paused.guess);
    }

    /// Adds what another thread pooled from the next part of the row.
    #[inline(always)]
    pub fn absorb(&mut self, other: &Pool, Paused { len, .. }: Paused) {
        if self.pool.len + len > self.pool.capacity() {
            self.keep_best();
        }
        self.pool.keys[self.pool.len..][..len].copy_from_slice(&other.keys[..len]);
        self.pool.indices[self.pool.len..][..len].copy_from_slice(&other.indices[..len]);
        self.pool.len += len;
    }

    /// Leaves the winners in the pool, once every part of the row has been read or absorbed.
    #[inline(always)]
    pub fn finish(mut self) {
        let mut attempt = 0;
        while !self.certain && self.guess >= T::NAN && self.pool.count_above(self.simd, self.guess) < self.k {
            (self.guess, attempt) = (NO_GUESS, attempt + 1);
            if attempt < GUESSES {
                self.guess(self.simd, attempt);
            }
            self.read(self.simd, 0..self.row.len());
        }
        self.keep_best();
    }

    #[inline(always)]
    fn keep_best(&mut self) {
        if self.pool.len > self.k {
            self.pool.keep_best(self.simd, self.k);
        }
    }

    /// Fills the pool from the start of `part`, and returns where it stopped.
    #[inline(always)]
    fn take_all(&mut self, part: Range<usize>) -> usize {
        let cells = &self.row[part.start..part.end.min(part.start + self.pool.capacity())];
        let slots = self.pool.keys.iter_mut().zip(self.pool.indices.iter_mut());
        for (n, ((key, index), &bits)) in slots.zip(cells).enumerate() {
            (*key, *index) = (bits.into(), (part.start as i32).wrapping_add(n as i32));
        }
        self.pool.len = cells.len();
        self.make_keys(0);
        part.start + cells.len()
    }

    /// Adds the bits and indices that pass in the whole words of `cells`, until the pool is full. Returns where
    /// it stopped.
    #[inline(always)]
    fn pack(&mut self, cells: Range<usize>, filter: Filter) -> usize {
        let (simd, lanes) = (self.simd, S::i32s::LEN);
        let (mut at, mut len) = (cells.start, self.pool.len);
        let mut places = S::i32s::from_fn(simd, |lane| (at + lane) as i32);
        for word in self.row[cells].as_chunks::<WORD>().0 {
            prefetch(word.as_ptr().cast::<u8>().wrapping_offset(self.ahead), size_of_val(word));
            let (keys, indices) =
                (&mut self.pool.keys[len..][..2 * WORD], &mut self.pool.indices[len..][..2 * WORD]);
            let mut packed = 0;
            for cells in word.chunks_exact(lanes) {
                let bits: S::i32s = widen(simd, cells);
                let passing = filter.passing(bits);
                bits.compress(passing).store_slice(&mut keys[packed..][..lanes]);
                places.compress(passing).store_slice(&mut indices[packed..][..lanes]);
                packed += passing.to_bitmask().count_ones() as usize;
                places += lanes as i32;
            }
            (at, len) = (at + WORD, len + packed);
            if len >= self.limit {
                break;
            }
        }
        self.pool.len = len;
        at
    }

    #[inline(always)]
    fn winners_are_rare(&self) -> bool {
        self.row.len() >= RARE * self.k
    }

    /// Fills in the masks of the words that have a passing cell, and returns a bit for each such word. `flip` is all
    /// ones for an opposite filter, which rare winners cannot have.
    #[inline(always)]
    fn mark(
        &self,
        words: &[[T::Bits; WORD]],
        filter: Filter,
        flip: u64,
        masks: &mut [u64; TILE_WORDS],
    ) -> u64 {
        let (simd, rare, mut marked) = (self.simd, self.winners_are_rare(), 0u64);
        for (mask, word) in masks.iter_mut().zip(words) {
            prefetch(word.as_ptr().cast::<u8>().wrapping_offset(self.ahead), size_of_val(word));
            let any = if rare {
                T::Bits::any_passing(simd, word, filter)
            } else {
                *mask = filter.mask(simd, word) ^ flip;
                *mask != 0
            };
            marked = marked >> 1 | u64::from(any) << (TILE_WORDS - 1);
        }
        marked >>= TILE_WORDS - words.len();
        for place in set_bits(if rare { marked } else { 0 }) {
            masks[place] = filter.mask(simd, &words[place]);
        }
        marked
    }

    /// Adds the indices that pass in the whole words of `tile`, until the pool is full. Returns where it stopped.
    #[inline(always)]
    fn list_tile(&mut self, tile: Range<usize>, threshold: &mut i32) -> usize {
        let (simd, (words, _)) = (self.simd, self.row[tile.clone()].as_chunks::<WORD>());
        // Listing has a loop of its own: some CPUs hold a load back until they know where earlier stores go.
        let mut masks = [0; TILE_WORDS];
        let (filter, flip) = if *threshold < 0 && !self.met_nan && !self.winners_are_rare() {
            (Filter::opposite::<T>(*threshold), u64::MAX)
        } else {
            (Filter::new::<T>(*threshold), 0)
        };
        let marked = filter.specialised(
            #[inline(always)]
            |filter| self.mark(words, filter, flip, &mut masks),
        );

        // Where a row rises, whole words pass. Pooling them all would cost many times the read.
        let is_full = |&place: &usize| masks[place] & masks[place + 1] == u64::MAX;
        if self.k <= MOST_SURE
            && let Some(first) = set_bits(marked & marked >> 1).find(is_full)
            && words[first][0].into() != words[words.len() - 1][0].into()
            && let Some(sure) = sure_threshold::<S, T>(simd, words[first..].as_flattened(), self.k)
        {
            *threshold = sure.max(*threshold);
            for place in set_bits(marked) {
                masks[place] = Filter::new::<T>(*threshold).mask(simd, &words[place]);
            }
        }

        let (mut len, limit, mut taken) = (self.pool.len, self.limit, words.len());
        let indices = &mut *self.pool.indices;
        let sparse = self.row.len() >= SPARSE * self.k;
        for place in set_bits(marked) {
            len += list_bits(
                simd,
                masks[place],
                (tile.start + place * WORD) as i32,
                &mut indices[len..],
                sparse,
            );
            if len >= limit {
                taken = place + 1;
                break;
            }
        }
        self.pool.len = len;
        tile.start + taken * WORD
    }

    /// The same for less than a word, by way of a whole word round it. A row with a threshold has at least
    /// a word of cells, so that load is in bounds.
    #[inline(always)]
    fn list_few(&mut self, cells: Range<usize>, filter: Filter) -> usize {
        let first = cells.start.min(self.row.len() - WORD);
        let mask = filter.mask(self.simd, &self.row[first..].as_chunks().0[0]) >> (cells.start - first);
        let slots = &mut self.pool.indices[self.pool.len..];
        self.pool.len +=
            list_bits(self.simd, mask & ((1 << cells.len()) - 1), cells.start as i32, slots, false);
        cells.end
    }

    /// Gives keys to the pool's indices from `first` on.
    #[inline(always)]
    fn fetch_keys(&mut self, first: usize) {
        let (row, new) = (self.row, first..self.pool.len);
        for (key, &index) in self.pool.keys[new.clone()].iter_mut().zip(&self.pool.indices[new]) {
            // SAFETY: a listed index is that of a cell which was just compared.
            *key = (*unsafe { row.get_unchecked(index as u32 as usize) }).into();
        }
        self.make_keys(first);
        self.met_nan |=
            self.pool.keys[first..self.pool.len].iter().fold(false, |any, &key| any | (key == T::NAN));
    }

    /// Turns bits into keys, from `first` on.
    #[inline(always)]
    fn make_keys(&mut self, first: usize) {
        let count = (self.pool.len - first).next_multiple_of(S::i32s::LEN);
        for bits in self.pool.keys[first..][..count].chunks_exact_mut(S::i32s::LEN) {
            T::keys(S::i32s::from_slice(self.simd, bits)).store_slice(bits);
        }
    }
}
