//! The candidates of a row: keys and indices side by side, always in index order.
//!
//! So a tie goes to whichever comes first, and the winners need no sort for index order. The k-th key is found
//! by bisection: counting the keys above a trial takes two instructions a vector and moves nothing.

use super::filter::WORD;
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

/// The slots that a pool needs past its capacity: for the word that fills it, and for padding.
pub const SLACK: usize = 2 * WORD;
/// Below every key.
const PADDING: i32 = i32::MIN;
/// The vectors that one step of a count takes.
const UNROLL: usize = 4;
/// Up to this many keys, comparing every pair is quicker than bisection.
const FEW: usize = 48;

pub struct Pool<'a> {
    pub keys: &'a mut [i32],
    pub indices: &'a mut [i32],
    pub len: usize,
}

/// Divides the best `k` keys from the rest: those above `key`, and the first `ties` that equal it.
#[derive(Clone, Copy)]
pub struct Divide {
    pub key: i32,
    pub ties: usize,
}

impl Pool<'_> {
    #[inline(always)]
    pub fn capacity(&self) -> usize {
        self.keys.len() - SLACK
    }

    /// The keys, padded to whole steps.
    #[inline(always)]
    fn padded<S: Simd>(&mut self) -> &[i32] {
        let step = UNROLL * S::i32s::LEN;
        self.keys[self.len..][..step].fill(PADDING);
        &self.keys[..self.len.next_multiple_of(step)]
    }

    #[inline(always)]
    pub fn count_above<S: Simd>(&mut self, simd: S, threshold: i32) -> usize {
        count_above(simd, self.padded::<S>(), threshold)
    }

    /// Needs `1 <= k <= len`.
    #[simd]
    pub fn divide<S: Simd>(&mut self, simd: S, k: usize) -> Divide {
        let (len, keys) = (self.len, self.padded::<S>());
        if len <= FEW { compare_all(simd, keys, len, k) } else { bisect(simd, keys, len, k) }
    }

    /// Keeps the best `k` of more than `k`. No later cell can win unless its key is above the one returned.
    #[inline(always)]
    pub fn keep_best<S: Simd>(&mut self, simd: S, k: usize) -> i32 {
        let divide = self.divide(simd, k);
        self.keep(simd, divide);
        divide.key
    }

    /// Keeps what lies on the better side of `divide`.
    #[simd]
    pub fn keep<S: Simd>(&mut self, simd: S, divide: Divide) {
        let lanes = S::i32s::LEN;
        self.keys[self.len..][..lanes].fill(PADDING);
        self.indices[self.len..][..lanes].fill(0);
        let (keys, indices) = (&mut *self.keys, &mut self.indices[..]);
        let (mut kept, mut ties) = (0, divide.ties);
        for at in (0..self.len).step_by(lanes) {
            let key = S::i32s::from_slice(simd, &keys[at..at + lanes]);
            let index = S::i32s::from_slice(simd, &indices[at..at + lanes]);
            let mut winning = key.simd_gt(divide.key);
            if divide.ties > 0 {
                let tied = first_bits(key.simd_eq(divide.key).to_bitmask(), ties);
                ties -= tied.count_ones() as usize;
                winning |= S::mask32s::from_bitmask(simd, tied);
            }
            key.compress(winning).store_slice(&mut keys[kept..kept + lanes]);
            index.compress(winning).store_slice(&mut indices[kept..kept + lanes]);
            kept += winning.to_bitmask().count_ones() as usize;
        }
        self.len = kept;
    }
}

/// The lowest `count` set bits of `mask`.
#[inline(always)]
fn first_bits(mut mask: u64, count: usize) -> u64 {
    while mask.count_ones() as usize > count {
        mask ^= 1 << mask.ilog2();
    }
    mask
}

/// The k-th key is the least that has fewer than k above it.
#[inline(always)]
fn compare_all<S: Simd>(simd: S, keys: &[i32], len: usize, k: usize) -> Divide {
    let zero = S::i32s::splat(simd, 0);
    let (mut least, mut most_above) = (S::i32s::splat(simd, i32::MAX), zero);
    for pair in keys[..len.next_multiple_of(2 * S::i32s::LEN)].chunks_exact(2 * S::i32s::LEN) {
        let (low, high) = pair.split_at(S::i32s::LEN);
        let (own, mut above) = ([S::i32s::from_slice(simd, low), S::i32s::from_slice(simd, high)], [zero; 2]);
        for others in keys[..len.next_multiple_of(4)].as_chunks::<4>().0 {
            for &other in others {
                above = [
                    above[0] - own[0].simd_lt(other).to_vector(),
                    above[1] - own[1].simd_lt(other).to_vector(),
                ];
            }
        }
        for (own, above) in own.into_iter().zip(above) {
            let winning = above.simd_lt(k as i32);
            (least, most_above) =
                (least.min(winning.select(own, least)), most_above.max(winning.to_vector() & above));
        }
    }
    Divide { key: least.reduce_min(), ties: k - most_above.reduce_max() as usize }
}

#[inline(always)]
fn bisect<S: Simd>(simd: S, keys: &[i32], len: usize, k: usize) -> Divide {
    // A key, and how many are above it: at least k for `low`, and fewer for `high`.
    let (mut low, mut high) = ((PADDING, len), (i32::MAX, 0));
    for trial in 0.. {
        // Without this, ties would take a trial for every bit.
        if trial % 10 == 0 {
            (low.0, high.0) = tighten(simd, keys, low.0, high.0);
        }
        let width = high.0.abs_diff(low.0);
        if width == 1 {
            break;
        }
        let step = match trial {
            // Masked rows often have their k-th key in a run of the lowest.
            0 => 1,
            // After a few halvings most scores are spread about evenly, and the counts say where to look.
            4..10 => (width as f32 * ((low.1 - k) as f32 + 0.25) / (low.1 - high.1) as f32) as u32,
            _ => width / 2,
        };
        let key = low.0.wrapping_add_unsigned(step.max(1).min(width - 1));
        let above = count_above(simd, keys, key);
        if above == k {
            return Divide { key, ties: 0 };
        }
        (low, high) = std::hint::select_unpredictable(above > k, ((key, above), high), (low, (key, above)));
    }
    Divide { key: high.0, ties: k - high.1 }
}

/// The narrowest bounds that hold the same keys as `low < key <= high`.
#[inline(always)]
fn tighten<S: Simd>(simd: S, keys: &[i32], low: i32, high: i32) -> (i32, i32) {
    // As unsigned distances from a bound, keys on its wrong side wrap round and are never the nearest.
    let (first, last) = (S::u32s::splat(simd, (low + 1) as u32), S::u32s::splat(simd, high as u32));
    let (mut rise, mut fall) = (S::u32s::splat(simd, u32::MAX), S::u32s::splat(simd, u32::MAX));
    for keys in keys.chunks_exact(S::i32s::LEN) {
        let keys: S::u32s = S::i32s::from_slice(simd, keys).bitcast();
        (rise, fall) = (rise.min(keys - first), fall.min(last - keys));
    }
    (low.wrapping_add_unsigned(rise.reduce_min()), high.wrapping_sub_unsigned(fall.reduce_min()))
}

#[inline(always)]
fn count_above<S: Simd>(simd: S, keys: &[i32], threshold: i32) -> usize {
    let mut counts = [S::i32s::splat(simd, 0); UNROLL];
    for step in keys.chunks_exact(UNROLL * S::i32s::LEN) {
        for (count, keys) in counts.iter_mut().zip(step.chunks_exact(S::i32s::LEN)) {
            *count -= S::i32s::from_slice(simd, keys).simd_gt(threshold).to_vector();
        }
    }
    let [a, b, c, d] = counts;
    ((a + b) + (c + d)).reduce_sum() as usize
}
