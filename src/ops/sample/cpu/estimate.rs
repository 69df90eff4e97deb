//! Masses in single precision, which cost a quarter of exact ones, and how far their errors can move a stage.

use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use std::f32::consts::LN_2;
use std::f64::consts::LOG2_E;

/// Bounds the relative error of a mass, in roundings to `f32`. Summing four of them adds two more.
const ROUNDINGS: f64 = 3.5;

/// Gives e^(logit / temperature), times a power of two that brings the best token's near 1.
#[derive(Clone, Copy)]
pub struct Masses {
    /// Their sum is the octaves for each unit of a logit.
    octaves: [f32; 2],
    /// Adding it leaves a mass's exponent in the low bits.
    rounder: f32,
    /// Lower logits, and NaN, get no mass.
    floor: f32,
}

impl Masses {
    /// `None` if the numbers are too extreme for the bound on the error.
    pub fn new(top: f32, temperature: f32) -> Option<Self> {
        let octaves = LOG2_E / f64::from(temperature);
        let (high, best) = (octaves as f32, (f64::from(top) * octaves).round() as f32);
        ((1e-6..1e6).contains(&high) && best.abs() < 65536.0).then(|| Self {
            octaves: [high, (octaves - f64::from(high)) as f32],
            rounder: (3 << 22) as f32 - best,
            floor: top - 100.0 / high,
        })
    }

    /// The same, with no mass below `least`.
    pub fn down_to(self, least: f32) -> Self {
        Self { floor: self.floor.max(least), ..self }
    }

    #[inline(always)]
    pub fn of<S: Simd, const N: usize>(&self, logits: [S::f32s; N]) -> [S::f32s; N] {
        // 2^x, fitted from -0.505 to 0.505.
        const SERIES: [f32; 7] =
            [1.0, LN_2, 0.240_226_48, 0.055_503_257, 0.009_618_383, 0.001_340_117_2, 0.000_153_7];
        let (simd, [high, low]) = (logits[0].token(), self.octaves);
        let (mut whole, mut rest, mut masses) = (logits, logits, [S::f32s::splat(simd, SERIES[6]); N]);
        for n in 0..N {
            // The addend makes subnormals normal, since some processors multiply them slowly.
            let logits = logits[n] + 1e-24;
            whole[n] = logits.mul_add_precise(high, self.rounder);
            rest[n] = logits.mul_add_precise(low, logits.mul_sub_precise(high, whole[n] - self.rounder));
        }
        for &term in SERIES[..6].iter().rev() {
            for n in 0..N {
                masses[n] = masses[n].mul_add_precise(rest[n], term);
            }
        }
        for n in 0..N {
            let bits = masses[n].bitcast::<S::i32s>() + (whole[n].bitcast::<S::i32s>() << 23);
            masses[n] = (bits & logits[n].simd_ge(self.floor).to_vector()).bitcast();
        }
        masses
    }

    #[simd]
    pub fn of_one<S: Simd>(&self, simd: S, logit: f32) -> f64 {
        self.of::<S, 1>([S::f32s::splat(simd, logit)])[0][0].into()
    }
}

/// What a running mass must still reach, and how far errors can move that.
pub struct Target {
    pub need: f64,
    pub margin: f64,
}

impl Target {
    /// The errors before the token and after it partly cancel. The last term covers the rounding of exact masses
    /// to integers, and of these sums.
    pub fn new(total: f64, fraction: f64, tokens: usize) -> Self {
        let (before, tokens) = (fraction.clamp(0.0, 1.0), tokens as f64 + 4.0);
        let error = (ROUNDINGS + 2.0) / f64::from(1 << 24) * 2.01 * before * (1.0 - before);
        Self {
            need: total * before,
            margin: total * error + tokens * (total + tokens / 2048.0) / 2f64.powi(51),
        }
    }

    /// The same for exact masses, from a token on: `tail` is the exact mass from there to the row's end. The error of
    /// `total` then counts only as much as the share that is dropped.
    pub fn in_tail(tail: u64, total: f64, fraction: f64, tokens: usize) -> Self {
        let error = total / f64::from(1 << 20) + tokens as f64;
        Self {
            need: tail as f64 - total * (1.0 - fraction),
            margin: error * (1.0 - fraction) + total / 2f64.powi(40) + 2.0,
        }
    }

    /// The place of the mass that reaches it, and that mass. `need` becomes what is wanted from that one.
    #[inline(always)]
    pub fn find(&mut self, masses: impl Iterator<Item = f64>) -> Option<(usize, f64)> {
        masses.enumerate().find(|&(_, mass)| mass >= self.need || (self.need -= mass, false).1)
    }

    /// That place, if there is no doubt.
    #[inline(always)]
    pub fn reach(mut self, masses: impl Iterator<Item = f64>) -> Option<usize> {
        let (place, mass) = self.find(masses)?;
        (self.need > self.margin && mass - self.need > self.margin).then_some(place)
    }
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
