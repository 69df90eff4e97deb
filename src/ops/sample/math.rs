//! Arithmetic that gives the same bits on every machine. `kernels/sample/math.h` is its twin.
//!
//! Libraries' `exp` and `log` differ in their last bits, so these are series of fused multiply-adds. Masses are
//! integers, which sum alike in any order.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use std::f64::consts::{LN_2, LOG2_E, SQRT_2};

/// Below this, e^x is zero even as an `f32`.
const LEAST_EXPONENT: f64 = -104.0;
/// 1 / n!
const EXP_SERIES: [f64; 14] = {
    let (mut terms, mut factorial, mut n) = ([1.0; 14], 1.0, 1);
    while n < terms.len() {
        factorial *= n as f64;
        terms[n] = 1.0 / factorial;
        n += 1;
    }
    terms
};

/// For x up to 0. NaN gives 0.
#[inline(always)]
pub fn exp(x: f64) -> f64 {
    let octaves = (x * LOG2_E).round_ties_even();
    let rest = octaves.mul_add(-LN_2, x);
    let series = EXP_SERIES.iter().rfold(0.0f64, |sum, &term| sum.mul_add(rest, term));
    if x >= LEAST_EXPONENT { series * f64::from_bits(((octaves as i64 + 1023) as u64) << 52) } else { 0.0 }
}

/// For a positive, normal x: twice the inverse hyperbolic tangent of (x - 1) / (x + 1).
pub fn log(x: f64) -> f64 {
    let octaves = ((x * SQRT_2).to_bits() >> 52) as i64 - 1023;
    let near_one = x * f64::from_bits(((1023 - octaves) as u64) << 52);
    let ratio = (near_one - 1.0) / (near_one + 1.0);
    let series = (0..11).rfold(0.0f64, |sum, n| sum.mul_add(ratio * ratio, 2.0 / f64::from(2 * n + 1)));
    (octaves as f64).mul_add(LN_2, series * ratio)
}

/// SplitMix64's output for a state.
pub fn mix(state: u64, steps: u64) -> u64 {
    let x = state.wrapping_add(steps.wrapping_mul(0x9e37_79b9_7f4a_7c15));
    let x = (x ^ x >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let x = (x ^ x >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    x ^ x >> 31
}

/// The mass that a running sum must reach for `fraction` of `total`: at least 1, and at most all.
pub fn share(total: u64, fraction: f64) -> u64 {
    ((total as f64 * fraction.clamp(0.0, 1.0)).ceil() as u64).clamp(1, total)
}

/// Turns logits into masses.
#[derive(Clone, Copy)]
pub struct Scale {
    top: f32,
    inverse_temperature: f64,
    /// The mass of the best token.
    unit: f64,
}

impl Scale {
    /// As fine as lets `tokens` masses sum below 2^63.
    pub fn new(top: f32, temperature: f32, tokens: u32) -> Self {
        Self {
            top,
            inverse_temperature: 1.0 / f64::from(temperature),
            unit: (1u64 << (62 - tokens.ilog2())) as f64,
        }
    }

    #[inline(always)]
    fn weight(&self, logit: f32) -> f64 {
        let ratio = exp((f64::from(logit) - f64::from(self.top)) * self.inverse_temperature);
        if logit == self.top { self.unit } else { self.unit * ratio }
    }

    #[inline(always)]
    pub fn mass(&self, logit: f32) -> u64 {
        (self.weight(logit) + 0.5) as i64 as u64
    }

    /// `mass` for each logit. They come eight vectors at a time, which go through the series side by side, to hide its latency.
    #[simd]
    pub fn masses<S: Simd>(&self, simd: S, logits: &[f32], masses: &mut [u64]) {
        // Adding one of these rounds to a multiple of 1 or of 2^32, which it leaves in the low bits.
        const ONES: f64 = (3u64 << 51) as f64;
        const HIGH: f64 = (1u128 << 84) as f64;
        let (lanes, zero) = (S::f64s::LEN, S::f64s::splat(simd, 0.0));
        let unit_exponent = (self.unit.to_bits() >> 52) as f64;
        let top = f64::from(self.top);
        for (logits, masses) in logits.chunks_exact(8 * lanes).zip(masses.chunks_exact_mut(8 * lanes)) {
            let (mut rest, mut power) = ([zero; 8], [zero; 8]);
            for i in 0..8 {
                let logits = &logits[i * lanes..][..lanes];
                let logits = S::f64s::from_fn(
                    simd,
                    #[inline(always)]
                    |lane| logits[lane].into(),
                );
                let x = logits.simd_eq(top).select(zero, (logits - top) * self.inverse_temperature);
                // At the least exponent, a mass rounds to zero.
                let x = x.simd_gt(LEAST_EXPONENT).select(x, zero + LEAST_EXPONENT);
                let octaves = (x * LOG2_E).round_ties_even();
                rest[i] = octaves.mul_add_precise(-LN_2, x);
                power[i] = ((octaves + (ONES + unit_exponent)).bitcast::<S::u64s>() << 52).bitcast();
            }
            let mut series = [S::f64s::splat(simd, EXP_SERIES[13]); 8];
            for &term in EXP_SERIES[..13].iter().rev() {
                for i in 0..8 {
                    series[i] = series[i].mul_add_precise(rest[i], term);
                }
            }
            for i in 0..8 {
                // Before AVX-512 no instruction converts to 64 bits, so a mass goes in two halves.
                let mass = series[i].mul_add(power[i], 0.5).floor();
                let (high, low) = (mass + HIGH, mass - (mass + HIGH - HIGH) + ONES);
                let mass = (high.bitcast::<S::u64s>() << 32) + low.bitcast::<S::u64s>() - ONES.to_bits();
                mass.store_slice(&mut masses[i * lanes..][..lanes]);
            }
        }
    }

    /// A logit below which no token has more than this mass.
    pub fn logit_under(&self, mass: u64) -> f32 {
        let gap = ((mass as f64).max(0.25) / self.unit).ln() - 0.01;
        ((f64::from(self.top) + gap / self.inverse_temperature) as f32).next_down().max(f32::MIN)
    }

    pub fn probability(&self, logit: f32, total: u64) -> f32 {
        (self.weight(logit) / total as f64) as f32
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn vectors_give_the_same_masses() {
        let mut random = crate::random::Random::new(1);
        for round in 0..3000 {
            let spread = random.pick(&[1e-40, 1e-3, 1.0, 30.0, 1e38]);
            let mut logits = [0; 64].map(|_| spread * random.bell());
            logits[..3].copy_from_slice(&[
                f32::NAN,
                f32::NEG_INFINITY,
                if round % 50 == 0 { f32::INFINITY } else { 0.0 },
            ]);
            let top = logits.into_iter().fold(f32::MIN, f32::max);
            let temperature = random.pick(&[1.0, 0.7, 1e-42, f32::MAX]);
            let (scale, mut masses) =
                (super::Scale::new(top, temperature, random.size(1 << 30) as u32), [0; 64]);
            fearless_simd::dispatch!(fearless_simd::Level::new(), simd => scale.masses(simd, &logits, &mut masses));
            assert_eq!(masses, logits.map(|logit| scale.mass(logit)));
        }
    }

    #[test]
    fn the_series_have_double_precision() {
        for step in 0..100_000 {
            let x = -f64::from(step) / 1000.0;
            assert!((super::exp(x) / x.exp() - 1.0).abs() <= f64::EPSILON * (2.0 - x), "exp({x})");
            assert!((super::log(x.exp()) - x.exp().ln()).abs() <= f64::EPSILON * -2.0 * x, "log at {x}");
        }
    }
}
