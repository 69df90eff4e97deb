//! Arithmetic that gives the same bits on every machine. `kernels/sample/math.h` is its twin.
//!
//! Libraries' `exp` and `log` differ in their last bits, so these are series of fused multiply-adds. Masses are
//! integers, which sum alike in any order.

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

    pub fn probability(&self, logit: f32, total: u64) -> f32 {
        (self.weight(logit) / total as f64) as f32
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn the_series_have_double_precision() {
        for step in 0..100_000 {
            let x = -f64::from(step) / 1000.0;
            assert!((super::exp(x) / x.exp() - 1.0).abs() <= f64::EPSILON * (2.0 - x), "exp({x})");
            assert!((super::log(x.exp()) - x.exp().ln()).abs() <= f64::EPSILON * -2.0 * x, "log at {x}");
        }
    }
}
