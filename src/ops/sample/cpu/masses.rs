//! Sums of the tokens' masses, and where a running sum reaches a target.

use crate::ops::sample::math::Scale;
use crate::ops::topk::cpu::{Divide, Keyed};
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;

/// The masses that are computed at a time: eight of the widest vectors.
const BATCH: usize = 64;
const MOST_BINS: usize = 2048;

/// Of the bits of an `f32`.
#[inline(always)]
pub fn key_of(bits: i32) -> i32 {
    match bits & i32::MAX {
        magnitude if magnitude > <f32 as Keyed>::INFINITY => <f32 as Keyed>::NAN,
        magnitude if bits < 0 => -magnitude,
        magnitude => magnitude,
    }
}

#[inline(always)]
pub fn logit_of(key: i32) -> f32 {
    f32::from_bits(key.unsigned_abs() | (key & i32::MIN) as u32)
}

/// Room for the logits of a batch, and their masses.
struct Batch([f32; BATCH], [u64; BATCH]);

impl Batch {
    const EMPTY: Self = Self([0.0; BATCH], [0; BATCH]);

    /// Those of at most `BATCH` items. `logit` reads one.
    #[inline(always)]
    fn masses<S: Simd>(
        &mut self,
        simd: S,
        items: &[i32],
        logit: impl Fn(i32) -> f32,
        scale: &Scale,
    ) -> &[u64] {
        let Self(logits, masses) = self;
        logits.iter_mut().zip(items).for_each(|(slot, &item)| *slot = logit(item));
        scale.masses(simd, &logits[..items.len().next_multiple_of(8 * S::f64s::LEN)], masses);
        &masses[..items.len()]
    }
}

#[inline(always)]
pub fn total<S: Simd>(simd: S, items: &[i32], logit: impl Fn(i32) -> f32, scale: &Scale) -> u64 {
    let (mut batch, mut sum) = (Batch::EMPTY, 0);
    for items in items.chunks(BATCH) {
        sum += batch.masses(simd, items, &logit, scale).iter().sum::<u64>();
    }
    sum
}

/// The mass of the logits from `floor` to `top`, and their number.
#[simd]
pub fn total_within<S: Simd>(simd: S, logits: &[f32], [floor, top]: [f32; 2], scale: &Scale) -> (u64, usize) {
    let (lanes, mut kept, mut masses) = (S::f32s::LEN, [0.0; 17 * BATCH], [0; BATCH]);
    let (mut sum, mut count) = (0, 0);
    for run in logits.chunks(16 * BATCH) {
        let (vectors, mut len) = (run.chunks_exact(lanes), 0);
        for &logit in vectors.remainder().iter().filter(|&logit| (floor..=top).contains(logit)) {
            (kept[len], len) = (logit, len + 1);
        }
        for logits in vectors.map(|logits| S::f32s::from_slice(simd, logits)) {
            let passing = logits.simd_ge(floor) & logits.simd_le(top);
            logits.compress(passing).store_slice(&mut kept[len..][..lanes]);
            len += passing.to_bitmask().count_ones() as usize;
        }
        for first in (0..len).step_by(BATCH) {
            scale.masses(simd, &kept[first..][..BATCH], &mut masses);
            sum += masses[..BATCH.min(len - first)].iter().sum::<u64>();
        }
        count += len;
    }
    (sum, count)
}

pub struct Reached {
    /// Its last tie is the token at which the running mass reaches the target.
    pub divide: Divide,
    pub total: u64,
}

/// Goes through the keys best first. `target` gets their total mass, and returns from 1 to that.
///
/// Each round adds the masses into bins of keys, and moves the bin that crosses the target into `spare`.
#[simd]
pub fn reach<S: Simd>(
    simd: S,
    keys: &[i32],
    spare: &mut [i32],
    scale: &Scale,
    target: &dyn Fn(u64) -> u64,
) -> Reached {
    let (mut bins, mut batch) = ([0u64; MOST_BINS], Batch::EMPTY);
    let (mut len, mut total, mut need) = (keys.len(), 0, 0);
    loop {
        let first_round = total == 0;
        let left = if first_round { keys } else { &spare[..len] };
        let (low, high) =
            left.iter().fold((i32::MAX, i32::MIN), |(low, high), &key| (low.min(key), high.max(key)));
        if low == high {
            let mass = scale.mass(logit_of(high));
            if first_round {
                (total, need) = (mass * len as u64, target(mass * len as u64));
            }
            return Reached { divide: Divide { key: high, ties: need.div_ceil(mass) as usize }, total };
        }

        let bins = &mut bins[..(2 * len).next_power_of_two().min(MOST_BINS)];
        let shift = (high.abs_diff(low).ilog2() + 1).saturating_sub(bins.len().ilog2());
        let bin_of = |key: i32| (high.wrapping_sub(key) as u32 >> shift) as usize;
        bins.fill(0);
        for keys in left.chunks(BATCH) {
            let masses = batch.masses(simd, keys, logit_of, scale);
            keys.iter().zip(masses).for_each(|(&key, mass)| bins[bin_of(key)] += mass);
        }
        if first_round {
            total = bins.iter().sum();
            need = target(total);
        }
        let bin = crossing(bins.iter().copied(), &mut need);

        let (lanes, count) = (S::i32s::LEN, std::mem::take(&mut len));
        for at in (0..count).step_by(lanes) {
            let left = if first_round { &keys[at..] } else { &spare[at..count] };
            let keys = match left.get(..lanes) {
                Some(keys) => S::i32s::from_slice(simd, keys),
                None => S::i32s::from_fn(simd, |lane| left.get(lane).copied().unwrap_or(i32::MAX)),
            };
            let bins: S::i32s = ((S::i32s::splat(simd, high) - keys).bitcast::<S::u32s>() >> shift).bitcast();
            let inside = bins.simd_eq(bin as i32) & keys.simd_lt(i32::MAX);
            keys.compress(inside).store_slice(&mut spare[len..][..lanes]);
            len += inside.to_bitmask().count_ones() as usize;
        }
    }
}

/// The same in the order that the keys have. Returns the token's place, and the total mass.
#[inline(always)]
pub fn reach_in_order<S: Simd>(
    simd: S,
    keys: &[i32],
    spare: &mut [i32],
    scale: &Scale,
    target: &dyn Fn(u64) -> u64,
) -> (usize, u64) {
    // Each batch's sum waits in two words.
    let (sums, mut total) = (&mut spare.as_chunks_mut().0[..keys.len().div_ceil(BATCH)], 0);
    let mut batch = Batch::EMPTY;
    for (slot, keys) in sums.iter_mut().zip(keys.chunks(BATCH)) {
        let sum: u64 = batch.masses(simd, keys, logit_of, scale).iter().sum();
        *slot = [sum as i32, (sum >> 32) as i32];
        total += sum;
    }
    let mut need = target(total);
    let start = BATCH
        * crossing(sums.iter().map(|&[low, high]| u64::from(low as u32) | (high as u64) << 32), &mut need);
    let masses = batch.masses(simd, &keys[start..keys.len().min(start + BATCH)], logit_of, scale);
    (start + crossing(masses.iter().copied(), &mut need), total)
}

/// The place at which the running sum reaches `need`, which becomes what is still needed there.
#[inline(always)]
fn crossing(masses: impl Iterator<Item = u64>, need: &mut u64) -> usize {
    masses.take_while(|&mass| mass < *need && (*need -= mass, true).1).count()
}
