//! The draw with top-k off, from estimated masses.
//!
//! A stage stands only if their error cannot have moved it to a neighbouring token. Otherwise there is no
//! answer here, and the exact stages give it.

use super::as_logits;
use super::estimate::{Masses, Target};
use super::masses::{key_of, total_within};
use crate::SampleParams;
use crate::ops::sample::math::Scale;
use crate::ops::topk::cpu::{Pool, WORD};
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use std::cmp::Reverse;

/// The vectors that go through the series side by side, to hide its latency.
const QUAD: usize = 4;
const MAXIMA: usize = 1024;
const SAMPLED: usize = 256;
const BINS: usize = 1024;
/// The most tokens of one bin that are sorted.
const MOST_SORTED: usize = 4096;
/// Tokens this far below the best have almost no mass at temperature 1.
const WIDEST_SPREAD: f32 = 32.0;
/// Up to this top-p, a doubt comes from the estimates themselves, and the tail's exact mass would not settle it.
const NEAR_ONE: f64 = 0.99;

pub struct Drawn {
    pub token: usize,
    pub survivors: usize,
    /// No survivor is below this logit, and every token above it survives.
    pub floor: f32,
}

/// For top-k off, and leaving `min_keep` aside. The pool is empty, and has room for the row.
#[simd]
pub fn draw<S: Simd>(
    simd: S,
    logits: &[f32],
    params: &SampleParams,
    uniform: f64,
    pool: Pool,
) -> Option<Drawn> {
    let mut row = Row::new(simd, logits, 0.0, 0.0);
    let maxima = row.maxima();
    row.top = maxima.into_iter().fold(f32::NEG_INFINITY, f32::max);
    row.least = Some(params.min_logit(row.top)).filter(|&least| least <= row.top)?;
    let masses = [Masses::new(row.top, 1.0)?, Masses::new(row.top, params.divisor())?.down_to(row.least)];
    if params.draws_by_id() {
        row.draw_by_id(masses[1], uniform)
    } else {
        // A top-k of the whole row also draws best first, and its top-p may be off.
        let top_p = params.has_top_p().then_some(f64::from(params.top_p));
        let Pool { keys, indices, .. } = pool;
        let bound = row.bound(&maxima, masses[0], top_p.unwrap_or(1.0));
        let (logits, dropped) = match bound {
            Some(bound) => row.thin(bound, masses[0], as_logits(keys), indices),
            None => (logits, 0.0),
        };
        let rest = Dropped {
            mass: dropped,
            by_min_p: bound.is_none_or(|bound| bound == row.least),
            row: row.logits,
        };
        let drawn =
            Row::new(simd, logits, row.top, row.least).draw_best_first(masses, top_p, uniform, rest)?;
        Some(Drawn { token: bound.map_or(drawn.token, |_| indices[drawn.token] as usize), ..drawn })
    }
}

/// The light tokens that were left out of a row.
struct Dropped<'a> {
    /// For top-p.
    mass: f64,
    /// Whether min-p drops them all.
    by_min_p: bool,
    /// The whole row, with them.
    row: &'a [f32],
}

struct Row<'a, S> {
    simd: S,
    logits: &'a [f32],
    /// The logits after the whole quads, padded with NaN.
    last: [f32; WORD],
    top: f32,
    /// The lowest logit that min-p keeps.
    least: f32,
}

impl<'a, S: Simd> Row<'a, S> {
    #[inline(always)]
    fn new(simd: S, logits: &'a [f32], top: f32, least: f32) -> Self {
        let (rest, mut last) = (logits.chunks_exact(QUAD * S::f32s::LEN).remainder(), [f32::NAN; WORD]);
        last[..rest.len()].copy_from_slice(rest);
        Self { simd, logits, last, top, least }
    }

    /// How many there are of `quad`.
    #[inline(always)]
    fn quads(&self) -> usize {
        self.logits.len().div_ceil(QUAD * S::f32s::LEN)
    }

    #[inline(always)]
    fn quad(&self, number: usize) -> [S::f32s; QUAD] {
        let lanes = S::f32s::LEN;
        let logits = self
            .logits
            .get(number * QUAD * lanes..(number + 1) * QUAD * lanes)
            .unwrap_or(&self.last[..QUAD * lanes]);
        let mut quad = [S::f32s::splat(self.simd, 0.0); QUAD];
        for (n, vector) in quad.iter_mut().enumerate() {
            *vector = S::f32s::from_slice(self.simd, &logits[n * lanes..][..lanes]);
        }
        quad
    }

    /// The best logit of each of some sets of tokens. Nearly every heavy token is among them.
    #[inline(always)]
    fn maxima(&self) -> [f32; MAXIMA] {
        let (lanes, mut maxima) = (S::f32s::LEN, [f32::NEG_INFINITY; MAXIMA]);
        let run = self.quads().div_ceil(MAXIMA / (QUAD * lanes));
        for (maxima, first) in maxima.chunks_exact_mut(QUAD * lanes).zip((0..self.quads()).step_by(run)) {
            let mut best = [S::f32s::splat(self.simd, f32::NEG_INFINITY); QUAD];
            for quad in first..self.quads().min(first + run) {
                for (best, logits) in best.iter_mut().zip(self.quad(quad)) {
                    *best = logits.simd_gt(*best).select(logits, *best);
                }
            }
            for (best, maxima) in best.into_iter().zip(maxima.chunks_exact_mut(lanes)) {
                best.store_slice(maxima);
            }
        }
        maxima
    }

    /// Sums the survivors' masses in runs of quads, and then goes through one run.
    #[inline(always)]
    fn draw_by_id(&self, masses: Masses, uniform: f64) -> Option<Drawn> {
        let (simd, run) = (self.simd, self.quads().div_ceil(BINS).max(8));
        let (mut sums, mut counts) = ([0.0; BINS], S::i32s::splat(simd, 0));
        for (sum, first) in sums.iter_mut().zip((0..self.quads()).step_by(run)) {
            let (mut wide, before, quads) =
                (S::f64s::splat(simd, 0.0), counts, first..self.quads().min(first + run));
            for quad in quads.clone() {
                for logits in self.quad(quad) {
                    counts -= logits.simd_ge(self.least).to_vector();
                }
            }
            if counts.simd_gt(before).any_true() {
                for quad in quads {
                    wide += sum_of::<S>(masses.of::<S, QUAD>(self.quad(quad)));
                }
                *sum = wide.reduce_sum();
            }
        }
        let mut target = Target::new(sums.iter().sum(), uniform, self.logits.len());
        let first = QUAD * S::f32s::LEN * run * target.find(sums.into_iter())?.0;
        let place = target.reach(self.logits[first..].iter().map(|&logit| masses.of_one(simd, logit)))?;
        Some(Drawn { token: first + place, survivors: counts.reduce_sum() as usize, floor: self.least })
    }

    /// Logits from all over the row, lowest first. NaN counts as -inf.
    fn sample(&self) -> [f32; SAMPLED] {
        let logit = |n: usize| self.logits[n * self.logits.len() / SAMPLED].max(f32::NEG_INFINITY);
        let mut sample = std::array::from_fn(logit);
        sample.sort_unstable_by(f32::total_cmp);
        sample
    }

    /// A logit that every survivor very likely reaches: by a sample, the tokens below it have half the mass that
    /// top-p drops. `None` if too few are below it to pay for a pass.
    #[inline(always)]
    fn bound(&self, maxima: &[f32], masses: Masses, top_p: f64) -> Option<f32> {
        // The sample's best few say little about the row.
        let (sample, mut light) = (self.sample(), [0.0; SAMPLED - 8]);
        for (mass, &logit) in light.iter_mut().zip(&sample) {
            *mass = masses.of_one(self.simd, logit) * (self.logits.len() / SAMPLED) as f64;
        }
        let mut heavy = S::f32s::splat(self.simd, 0.0);
        for logits in maxima.chunks_exact(S::f32s::LEN) {
            heavy += masses.of::<S, 1>([S::f32s::from_slice(self.simd, logits)])[0];
        }
        // Either falls short of the row's mass.
        let total = f64::max(light.iter().sum(), heavy.reduce_sum().into());
        let mut left = total * (1.0 - top_p) / 2.0;
        let below = light.iter().take_while(|&mass| (left -= mass, left > 0.0).1).count();
        let bound = sample[below].max(self.least);
        (sample[SAMPLED / 3] < bound).then_some(bound)
    }

    /// Copies the logits that reach `bound`, with their ids. Returns them, and the mass of the others.
    #[inline(always)]
    fn thin<'k>(
        &self,
        bound: f32,
        masses: Masses,
        kept: &'k mut [f32],
        indices: &mut [i32],
    ) -> (&'k [f32], f64) {
        let (simd, lanes, zero) = (self.simd, S::f32s::LEN, S::f32s::splat(self.simd, 0.0));
        let (mut len, mut dropped, mut ids) =
            (0, S::f64s::splat(simd, 0.0), S::i32s::from_fn(simd, |lane| lane as i32));
        for quad in 0..self.quads() {
            let logits = self.quad(quad);
            let mut light = masses.of::<S, QUAD>(logits);
            for (light, logits) in light.iter_mut().zip(logits) {
                let passing = logits.simd_ge(bound);
                *light = passing.select(zero, *light);
                logits.compress(passing).store_slice(&mut kept[len..][..lanes]);
                ids.compress(passing).store_slice(&mut indices[len..][..lanes]);
                len += passing.to_bitmask().count_ones() as usize;
                ids += lanes as i32;
            }
            dropped += sum_of::<S>(light);
        }
        (&kept[..len], dropped.reduce_sum())
    }

    /// Sums the masses for top-p and for the draw into bins by logit, and sorts the bin that each ends in.
    #[inline(always)]
    fn draw_best_first(
        &self,
        [unscaled, masses]: [Masses; 2],
        top_p: Option<f64>,
        uniform: f64,
        rest: Dropped,
    ) -> Option<Drawn> {
        let (simd, tokens) = (self.simd, rest.row.len());
        let (density, mut ids) = (self.density(), [0; MOST_SORTED]);
        let sums = self.histogram(density, [unscaled, masses]);

        let binned: f64 = sums.iter().map(|sum| sum[0]).sum();
        let nucleus = top_p.map(|top_p| Target::new(binned + rest.mass, top_p, tokens));
        let mut floor = self.least;
        let (total, survivors) =
            match nucleus.filter(|target| !rest.by_min_p || target.need - target.margin <= binned) {
                // The nucleus holds every token that min-p keeps.
                None => (sums.iter().map(|sum| sum[1]).sum(), self.sorted(density, BINS, &mut ids)?.1),
                Some(mut target) => {
                    let (bin, _) = target.find(sums.iter().map(|sum| sum[0]))?;
                    let (ids, earlier) = self.sorted(density, bin, &mut ids)?;
                    let logits = ids.iter().map(|&id| self.logits[id as usize]);
                    let last = match target.reach(logits.clone().map(|logit| unscaled.of_one(simd, logit))) {
                        Some(last) => last,
                        None => {
                            let total = (binned + rest.mass) / unscaled.of_one(simd, self.top);
                            self.end_in_tail(logits.clone(), total, top_p?, rest.row)?
                        }
                    };
                    floor = floor.max(self.logits[ids[last] as usize]);
                    let (mut total, mut survivors) = (sums[..bin].iter().map(|sum| sum[1]).sum(), earlier);
                    for logit in logits.take(last + 1).filter(|&logit| logit >= self.least) {
                        (total, survivors) = (total + masses.of_one(simd, logit), survivors + 1);
                    }
                    (total, survivors)
                }
            };

        let mut target = Target::new(total, uniform, tokens);
        let (ids, _) = self.sorted(density, target.find(sums.iter().map(|sum| sum[1]))?.0, &mut ids)?;
        let place = target.reach(ids.iter().map(|&id| masses.of_one(simd, self.logits[id as usize])))?;
        Some(Drawn { token: ids[place] as usize, survivors, floor })
    }

    /// Where the nucleus ends among a bin's `logits`, if they are so light that the rounding of exact masses decides.
    /// `total` is the row's mass as a multiple of the best token's.
    #[inline(always)]
    fn end_in_tail(
        &self,
        logits: impl Iterator<Item = f32> + Clone,
        total: f64,
        top_p: f64,
        row: &[f32],
    ) -> Option<usize> {
        let scale = Scale::new(self.top, 1.0, row.len() as u32);
        let first = logits.clone().next().filter(|_| top_p > NEAR_ONE)?;
        let (tail, _) = total_within(self.simd, row, [f32::MIN, first], &scale);
        Target::in_tail(tail, total * scale.mass(self.top) as f64, top_p, row.len())
            .reach(logits.map(|logit| scale.mass(logit) as f64))
    }

    /// The bins for each unit of a logit. A few low tokens must not stretch them, so a sample says where they end.
    fn density(&self) -> f32 {
        let low = self.sample().into_iter().filter(|logit| logit.is_finite()).nth(2).unwrap_or(f32::MIN);
        BINS as f32 / (self.top - low).clamp(1e-20, WIDEST_SPREAD)
    }

    #[inline(always)]
    fn bins(&self, logits: S::f32s, density: f32) -> S::i32s {
        let (bins, last) = (
            (S::f32s::splat(self.simd, self.top) - logits) * density,
            S::f32s::splat(self.simd, (BINS - 1) as f32),
        );
        bins.simd_lt(last).select(bins, last).to_int()
    }

    /// Each bin's mass by both scales.
    #[inline(always)]
    fn histogram(&self, density: f32, masses: [Masses; 2]) -> [[f64; 2]; BINS] {
        let (lanes, mut sums) = (S::f32s::LEN, [[0.0; 2]; BINS]);
        let (mut bins, mut pairs) = ([0; 8 * WORD], [[0.0; 2]; 8 * WORD]);
        let run = bins.len() / (QUAD * lanes);
        for first in (0..self.quads()).step_by(run) {
            let quads = run.min(self.quads() - first);
            for quad in 0..quads {
                let logits = self.quad(first + quad);
                let [unscaled, scaled] = [masses[0].of::<S, QUAD>(logits), masses[1].of::<S, QUAD>(logits)];
                for n in 0..QUAD {
                    let (at, (low, high)) = ((quad * QUAD + n) * lanes, unscaled[n].interleave(scaled[n]));
                    self.bins(logits[n], density).store_slice(&mut bins[at..][..lanes]);
                    let (to_low, to_high) = pairs[at..][..lanes].as_flattened_mut().split_at_mut(lanes);
                    low.store_slice(to_low);
                    high.store_slice(to_high);
                }
            }
            for (&bin, &[first, second]) in bins[..quads * QUAD * lanes].iter().zip(&pairs) {
                let sum = &mut sums[bin as usize % BINS];
                *sum = [sum[0] + f64::from(first), sum[1] + f64::from(second)];
            }
        }
        sums
    }

    /// The ids of a bin's tokens, best first, and how many of the earlier bins' tokens min-p keeps. `None` if
    /// `ids` is too short.
    #[inline(always)]
    fn sorted<'i>(&self, density: f32, bin: usize, ids: &'i mut [i32]) -> Option<(&'i [i32], usize)> {
        let (lanes, mut len, mut earlier) = (S::f32s::LEN, 0, S::i32s::splat(self.simd, 0));
        for quad in 0..self.quads() {
            let mut inside = 0;
            for (n, logits) in self.quad(quad).into_iter().enumerate() {
                let bins = self.bins(logits, density);
                earlier -= (bins.simd_lt(bin as i32) & logits.simd_ge(self.least)).to_vector();
                inside |= (bins.simd_eq(bin as i32) & logits.simd_ge(f32::MIN)).to_bitmask() << (n * lanes);
            }
            while inside != 0 {
                *ids.get_mut(len)? = (quad * QUAD * lanes) as i32 + inside.trailing_zeros() as i32;
                (len, inside) = (len + 1, inside & (inside - 1));
            }
        }
        sort_best_first(&mut ids[..len], self.logits);
        Some((&ids[..len], earlier.reduce_sum() as usize))
    }
}

#[inline(always)]
fn sum_of<S: Simd>([a, b, c, d]: [S::f32s; QUAD]) -> S::f64s {
    let (low, high) = ((a + b) + (c + d)).widen();
    low + high
}

pub fn sort_best_first(ids: &mut [i32], logits: &[f32]) {
    ids.sort_unstable_by_key(|&id| (Reverse(key_of(logits[id as usize].to_bits() as i32)), id));
}
