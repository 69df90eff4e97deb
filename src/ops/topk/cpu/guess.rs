//! A first threshold, from the best keys of a few groups of cells.

use super::key::Keyed;
use super::pool::{Pool, SLACK};
use fearless_simd::{i32x4, i32x16, prelude::*};
use fearless_simd_macros::simd;

/// One cell in this many is sampled.
pub const SAMPLE_STRIDE: usize = 48;
/// Each piece of a long row is a cache miss. Every pool has room for this many.
pub const MAX_PIECES: usize = 512;
/// A short row with a small k is read twice instead: it stays in the cache, and the threshold is tight and certain.
const SHORT_ROW: usize = 2048;
const SMALL_K: usize = 32;

pub struct Guess {
    /// A little over k cells should have a higher key.
    pub threshold: i32,
    /// The candidates that are worth gathering before the threshold is raised.
    pub limit: usize,
    /// Whether k cells are known to pass.
    pub certain: bool,
}

/// `None` if so much of the row wins that a threshold is not worth its cost. It uses the pool as working memory.
#[inline(always)]
pub fn guess<S: Simd, T: Keyed>(
    simd: S,
    row: &[T::Bits],
    k: usize,
    attempt: u32,
    pool: &mut Pool,
) -> Option<Guess> {
    let certain = row.len() <= SHORT_ROW && k <= SMALL_K;
    let (rank, limit) = if certain {
        // Only ties make many more than k pass here, and the first few of them settle the threshold.
        (k, 4 * offer_maxima::<S, T>(simd, row, k, pool)?)
    } else {
        (offer_sample::<S, T>(simd, row, k, salt(row, attempt), pool)?, pool.capacity())
    };
    let divide = pool.divide(simd, rank);
    Some(Guess { threshold: divide.key - i32::from(divide.ties > 0), limit, certain })
}

/// The largest k for which `sure_threshold` pays.
pub const MOST_SURE: usize = 128;

/// A threshold that at least k of `cells` pass and, unless many tie, few more. `None` if the cells are too few.
#[simd]
pub fn sure_threshold<S: Simd, T: Keyed>(simd: S, cells: &[T::Bits], k: usize) -> Option<i32> {
    let maxima = &mut Pool { keys: &mut [0; 2 * MOST_SURE + SLACK], indices: &mut [], len: 0 };
    offer_maxima::<S, T>(simd, cells, k, maxima)?;
    let divide = maxima.divide(simd, k);
    Some(divide.key - i32::from(divide.ties > 0))
}

/// Pools the best key of each of some interleaved groups, and returns their number. At least k cells reach the
/// k-th of them.
#[inline(always)]
fn offer_maxima<S: Simd, T: Keyed>(simd: S, row: &[T::Bits], k: usize, pool: &mut Pool) -> Option<usize> {
    const LANES: usize = 16;
    let groups = (2 * k).next_multiple_of(LANES);
    if row.len() < 4 * groups {
        return None;
    }
    for (n, maxima) in pool.keys[..groups].chunks_exact_mut(LANES).enumerate() {
        let (mut best, mut at) = (i32x16::splat(simd, T::NAN), n * LANES);
        while let Some(cells) = row.get(at..at + LANES) {
            best = best.max(T::load_keys::<S, i32x16<S>>(simd, cells));
            at += groups;
        }
        best.store_slice(maxima);
    }
    pool.len = groups;
    Some(groups)
}

/// Pools the best key of a piece from each stratum. Returns a rank among them that k cells reach in all but
/// about one row of 1,000: a piece counts once, so neighbours that correlate cannot mislead it, and it lies at
/// a scrambled place, so periods cannot either.
#[inline(always)]
fn offer_sample<S: Simd, T: Keyed>(
    simd: S,
    row: &[T::Bits],
    k: usize,
    salt: u32,
    pool: &mut Pool,
) -> Option<usize> {
    // Wide pieces cost fewer cache lines, but tell little once most of them hold a winner.
    let width = match row.len() / k {
        512.. => 16,
        32.. => 4,
        _ => 1,
    };
    let pieces = row.len() / width;
    let count = (pieces / SAMPLE_STRIDE).min(MAX_PIECES);
    let stratum = pieces.checked_div(count)?;
    let expected = k as f32 / stratum as f32;
    let rank = k.min((expected + 2.8 * expected.sqrt() + 3.0) as usize);
    if 8 * rank > 7 * count {
        return None;
    }
    for (n, best) in pool.keys[..count].iter_mut().enumerate() {
        let piece = &row[sampled_piece(n, stratum, salt) * width..];
        *best = match width {
            16 => T::load_keys::<S, i32x16<S>>(simd, piece).reduce_max(),
            4 => T::load_keys::<S, i32x4<S>>(simd, piece).reduce_max(),
            _ => T::keys(i32x4::splat(simd, piece[0].into()))[0],
        };
    }
    pool.len = count;
    Some(rank)
}

/// Moves the sample with the row's address, so that no row is misjudged everywhere and every time. The threads
/// that share a row agree on it, and no result depends on it.
#[inline(always)]
pub fn salt<B>(row: &[B], attempt: u32) -> u32 {
    ((row.as_ptr().addr() as u64 + u64::from(attempt)).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32
}

/// The piece that stands for the `n`th stratum.
#[inline(always)]
pub fn sampled_piece(n: usize, stratum: usize, salt: u32) -> usize {
    let scrambled = (n as u32).wrapping_add(salt).wrapping_mul(0x9E37_79B9);
    let scrambled = (scrambled ^ scrambled >> 15).wrapping_mul(0x85EB_CA6B);
    n * stratum + ((u64::from(scrambled) * stratum as u64) >> 32) as usize
}
