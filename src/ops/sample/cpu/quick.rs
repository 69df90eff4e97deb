//! The draw with top-k off, from masses in single precision, which cost an eighth of exact ones.
//!
//! A stage stands only if their error cannot have moved it to a neighbouring token. Otherwise there is no
//! answer here, and the exact stages give it.

use super::masses::key_of;
use crate::SampleParams;
use crate::ops::topk::cpu::WORD;
use fearless_simd::prelude::*;
use std::cmp::Reverse;
use std::f32::consts::LN_2;
use std::f64::consts::LOG2_E;

/// Bounds the relative error of a mass, in roundings to `f32`. Summing four of them adds two more.
const ROUNDINGS: f64 = 3.5;
const BINS: usize = 1024;
/// The most tokens of one bin that are sorted.
const MOST_SORTED: usize = 4096;
/// Tokens this far below the best have almost no mass at temperature 1.
const WIDEST_SPREAD: f32 = 32.0;

/// Gives e^(logit / temperature), times a power of two that brings the best token's near 1.
#[derive(Clone, Copy)]
struct Masses {
    /// Their sum is the octaves for each unit of a logit.
    octaves: [f32; 2],
    /// Adding it leaves a mass's exponent, with its bias, in the low bits.
    rounder: f32,
    /// Lower logits, and NaN, get this one's mass, which is too small to matter.
    floor: f32,
}

impl Masses {
    /// `None` if the numbers are too extreme for the bound on the error.
    fn new(top: f32, temperature: f32) -> Option<Self> {
        let octaves = LOG2_E / f64::from(temperature);
        let (high, best) = (octaves as f32, (f64::from(top) * octaves).round() as f32);
        ((1e-6..1e6).contains(&high) && best.abs() < 65536.0).then(|| Self {
            octaves: [high, (octaves - f64::from(high)) as f32],
            rounder: ((3 << 22) + 127) as f32 - best,
            floor: top - 100.0 / high,
        })
    }

    #[inline(always)]
    fn of<S: Simd>(&self, logits: S::f32s) -> S::f32s {
        // 2^x, fitted from -0.505 to 0.505.
        const SERIES: [f32; 7] =
            [1.0, LN_2, 0.240_226_48, 0.055_503_257, 0.009_618_383, 0.001_340_117_2, 0.000_153_7];
        let (simd, [high, low]) = (logits.token(), self.octaves);
        // The addend makes subnormals normal, since some processors multiply them slowly.
        let logits = logits.simd_gt(self.floor).select(logits, S::f32s::splat(simd, self.floor)) + 1e-24;
        let whole = logits.mul_add_precise(high, self.rounder);
        let rest = logits.mul_add_precise(low, logits.mul_sub_precise(high, whole - self.rounder));
        let mut series = S::f32s::splat(simd, SERIES[6]);
        for &term in SERIES[..6].iter().rev() {
            series = series.mul_add_precise(rest, term);
        }
        series * (whole.bitcast::<S::u32s>() << 23).bitcast::<S::f32s>()
    }

    #[inline(always)]
    fn of_one<S: Simd>(&self, simd: S, logit: f32) -> f64 {
        self.of::<S>(S::f32s::splat(simd, logit))[0].into()
    }
}

/// What a running mass must still reach, and how far errors can move that.
struct Target {
    need: f64,
    margin: f64,
}

impl Target {
    /// The errors before the token and after it partly cancel. The last term covers the rounding of exact masses
    /// to integers, and of these sums.
    fn new(total: f64, fraction: f64, tokens: usize) -> Self {
        let (before, tokens) = (fraction.clamp(0.0, 1.0), tokens as f64 + 4.0);
        let error = (ROUNDINGS + 2.0) / f64::from(1 << 24) * 2.01 * before * (1.0 - before);
        Self {
            need: total * before,
            margin: total * error + tokens * (total + tokens / 512.0) / 2f64.powi(51),
        }
    }

    /// The place of the mass that reaches it, if there is no doubt. `need` becomes what is wanted from that one.
    #[inline(always)]
    fn reach(&mut self, masses: impl Iterator<Item = f64>) -> Option<usize> {
        for (place, mass) in masses.enumerate() {
            if mass >= self.need {
                return (self.need > self.margin && mass - self.need > self.margin).then_some(place);
            }
            self.need -= mass;
        }
        None
    }
}

/// The token and the number of survivors.
#[inline(always)]
pub fn draw<S: Simd>(simd: S, logits: &[f32], params: &SampleParams, uniform: f64) -> Option<(usize, usize)> {
    simd.vectorize(
        #[inline(always)]
        || {
            let (words, rest) = logits.as_chunks();
            let mut last = [f32::NAN; WORD];
            last[..rest.len()].copy_from_slice(rest);
            let mut row = Row { simd, logits, words, last, top: 0.0, least: 0.0 };
            row.top = row.best();
            row.least = params.min_logit(row.top);
            let masses = Masses::new(row.top, params.divisor())?;
            let drawn = if params.draws_by_id() {
                row.draw_by_id(masses, uniform)
            } else {
                row.draw_best_first(masses, params, uniform)
            };
            drawn.filter(|&(_, survivors)| survivors >= params.least_kept())
        },
    )
}

struct Row<'a, S> {
    simd: S,
    logits: &'a [f32],
    words: &'a [[f32; WORD]],
    /// The logits after the whole words, padded with NaN.
    last: [f32; WORD],
    top: f32,
    /// The lowest logit that min-p keeps.
    least: f32,
}

impl<S: Simd> Row<'_, S> {
    #[inline(always)]
    fn vector(&self, word: usize, n: usize) -> S::f32s {
        let word = self.words.get(word).unwrap_or(&self.last);
        S::f32s::from_slice(self.simd, &word[n * S::f32s::LEN..][..S::f32s::LEN])
    }

    #[inline(always)]
    fn best(&self) -> f32 {
        let mut best = [S::f32s::splat(self.simd, f32::NEG_INFINITY); 4];
        for word in 0..=self.words.len() {
            for n in 0..WORD / S::f32s::LEN {
                let logits = self.vector(word, n);
                best[n % 4] = logits.simd_gt(best[n % 4]).select(logits, best[n % 4]);
            }
        }
        best[0].max(best[1]).max(best[2].max(best[3])).reduce_max()
    }

    /// Sums the survivors' masses in runs of words, and then goes through one run.
    #[inline(always)]
    fn draw_by_id(&self, masses: Masses, uniform: f64) -> Option<(usize, usize)> {
        let (simd, words, zero) = (self.simd, self.words.len() + 1, S::f32s::splat(self.simd, 0.0));
        let (mut sums, run, mut counts) = ([0.0; BINS], words.div_ceil(BINS).max(4), S::i32s::splat(simd, 0));
        for (sum, first) in sums.iter_mut().zip((0..words).step_by(run)) {
            let mut wide = S::f64s::splat(simd, 0.0);
            for word in first..words.min(first + run) {
                let mut any = self.vector(word, 0).simd_ge(self.least);
                (1..WORD / S::f32s::LEN).for_each(
                    #[inline(always)]
                    |n| any |= self.vector(word, n).simd_ge(self.least),
                );
                if !any.any_true() {
                    continue;
                }
                for quad in 0..WORD / S::f32s::LEN / 4 {
                    let mut own = [zero; 4];
                    for (n, own) in own.iter_mut().enumerate() {
                        let logits = self.vector(word, 4 * quad + n);
                        let survives = logits.simd_ge(self.least);
                        *own = survives.select(masses.of::<S>(logits), zero);
                        counts -= survives.to_vector();
                    }
                    let (low, high) = ((own[0] + own[1]) + (own[2] + own[3])).widen();
                    wide += low + high;
                }
            }
            *sum = wide.reduce_sum();
        }
        let mut target = Target::new(sums.iter().sum(), uniform, self.logits.len());
        let first = WORD * run * target.reach(sums.into_iter())?;
        let place = target.reach(self.logits[first..].iter().map(
            #[inline(always)]
            |&logit| self.surviving_mass(&masses, logit),
        ))?;
        Some((first + place, counts.reduce_sum() as usize))
    }

    #[inline(always)]
    fn surviving_mass(&self, masses: &Masses, logit: f32) -> f64 {
        if logit >= self.least { masses.of_one(self.simd, logit) } else { 0.0 }
    }

    /// Sums the masses for top-p and for the draw into bins by logit, and sorts the bin that each ends in.
    #[inline(always)]
    fn draw_best_first(&self, masses: Masses, params: &SampleParams, uniform: f64) -> Option<(usize, usize)> {
        let (simd, tokens, unscaled) = (self.simd, self.logits.len(), Masses::new(self.top, 1.0)?);
        let (density, mut ids) = (self.density()?, [0; MOST_SORTED]);
        let sums = self.histogram(density, [unscaled, masses]);

        // With no top-p, the nucleus ends past the last bin.
        let (mut total, mut survivors) = (sums.iter().map(|sum| sum[1]).sum(), None);
        if params.has_top_p() {
            let mut target = Target::new(sums.iter().map(|sum| sum[0]).sum(), params.top_p.into(), tokens);
            let bin = target.reach(sums.iter().map(|sum| sum[0]))?;
            let (ids, earlier) = self.sorted(density, bin, &mut ids)?;
            let logits = ids.iter().map(|&id| self.logits[id as usize]);
            let last = target.reach(logits.clone().map(
                #[inline(always)]
                |logit| unscaled.of_one(simd, logit),
            ))?;
            let kept = logits.take(last + 1).filter(|&logit| logit >= self.least);
            survivors = Some(earlier + kept.clone().count());
            total = sums[..bin].iter().map(|sum| sum[1]).sum::<f64>();
            for logit in kept {
                total += masses.of_one(simd, logit);
            }
        }
        let survivors = survivors.or_else(
            #[inline(always)]
            || Some(self.sorted(density, BINS, &mut ids)?.1),
        )?;

        let mut target = Target::new(total, uniform, tokens);
        let (ids, _) = self.sorted(density, target.reach(sums.iter().map(|sum| sum[1]))?, &mut ids)?;
        let place = target.reach(ids.iter().map(
            #[inline(always)]
            |&id| self.surviving_mass(&masses, self.logits[id as usize]),
        ))?;
        Some((ids[place] as usize, survivors))
    }

    /// The bins for each unit of a logit. A few low tokens must not stretch them, so a sample says where they end.
    fn density(&self) -> Option<f32> {
        let mut gaps: [f32; 256] =
            std::array::from_fn(|n| self.top - self.logits[n * self.logits.len() / 256]);
        gaps.iter_mut().filter(|gap| !gap.is_finite()).for_each(|gap| *gap = 0.0);
        let spread = *gaps.select_nth_unstable_by(253, f32::total_cmp).1;
        (spread > 1e-20).then(|| BINS as f32 / spread.min(WIDEST_SPREAD))
    }

    #[inline(always)]
    fn bins(&self, logits: S::f32s, density: f32) -> S::i32s {
        let (bins, last) = (
            (S::f32s::splat(self.simd, self.top) - logits) * density,
            S::f32s::splat(self.simd, (BINS - 1) as f32),
        );
        bins.simd_lt(last).select(bins, last).to_int()
    }

    /// Each bin's mass by both scales. The second leaves out what min-p drops.
    #[inline(always)]
    fn histogram(&self, density: f32, masses: [Masses; 2]) -> [[f64; 2]; BINS] {
        let (lanes, zero, mut sums) = (S::f32s::LEN, S::f32s::splat(self.simd, 0.0), [[0.0; 2]; BINS]);
        let (mut bins, mut pairs) = ([0; WORD], [[0.0; 2]; WORD]);
        for word in 0..=self.words.len() {
            for n in 0..WORD / lanes {
                let logits = self.vector(word, n);
                self.bins(logits, density).store_slice(&mut bins[n * lanes..][..lanes]);
                let second = logits.simd_ge(self.least).select(masses[1].of::<S>(logits), zero);
                let (low, high) = masses[0].of::<S>(logits).interleave(second);
                let (to_low, to_high) = pairs[n * lanes..][..lanes].as_flattened_mut().split_at_mut(lanes);
                low.store_slice(to_low);
                high.store_slice(to_high);
            }
            for (&bin, &[first, second]) in bins.iter().zip(&pairs) {
                let sum = &mut sums[bin as usize % BINS];
                *sum = [sum[0] + f64::from(first), sum[1] + f64::from(second)];
            }
        }
        sums
    }

    /// The ids of a bin's tokens, best first, and how many of the earlier bins' tokens min-p keeps. `None` if
    /// `ids` is too short.
    #[inline(always)]
    fn sorted<'i>(&self, density: f32, bin: usize, ids: &'i mut [u32]) -> Option<(&'i [u32], usize)> {
        let (lanes, mut len, mut earlier) = (S::f32s::LEN, 0, S::i32s::splat(self.simd, 0));
        for word in 0..=self.words.len() {
            let mut inside = 0;
            for n in 0..WORD / lanes {
                let logits = self.vector(word, n);
                let bins = self.bins(logits, density);
                earlier -= (bins.simd_lt(bin as i32) & logits.simd_ge(self.least)).to_vector();
                inside |= (bins.simd_eq(bin as i32) & logits.simd_ge(f32::MIN)).to_bitmask() << (n * lanes);
            }
            while inside != 0 {
                *ids.get_mut(len)? = (word * WORD) as u32 + inside.trailing_zeros();
                (len, inside) = (len + 1, inside & (inside - 1));
            }
        }
        sort_best_first(&mut ids[..len], self.logits);
        Some((&ids[..len], earlier.reduce_sum() as usize))
    }
}

fn sort_best_first(ids: &mut [u32], logits: &[f32]) {
    ids.sort_unstable_by_key(|&id| (Reverse(key_of(logits[id as usize].to_bits() as i32)), id));
}

#[cfg(test)]
mod tests {
    use super::{LOG2_E, Masses, ROUNDINGS};

    #[test]
    fn masses_keep_to_their_bound() {
        let mut random = crate::random::Random::new(1);
        for _ in 0..200_000 {
            let top = random.pick(&[1e-40, 1.0, 30.0, 2e4]) * random.bell();
            let temperature = random.pick(&[1.0, 0.8, 0.05, 1e3]);
            let Some(masses) = Masses::new(top, temperature) else { continue };
            let logit = top - random.pick(&[1.0, 60.0]) * temperature * random.unit();
            let octaves = |logit| f64::from(logit) * (LOG2_E / f64::from(temperature));
            let mass =
                fearless_simd::dispatch!(fearless_simd::Level::new(), simd => masses.of_one(simd, logit));
            let error = mass / (octaves(logit) - octaves(top).round()).exp2() - 1.0;
            assert!(error.abs() * f64::from(1 << 24) <= ROUNDINGS, "{logit} below {top} at {temperature}");
        }
    }
}
