//! The sum of e^((logit - top) / T) over a row, on the CPU.
//!
//! Many CPUs take a hundred cycles over a subnormal, so no float instruction here is given one or makes one.

use crate::ops::exp2::exp2_factors;
use crate::ops::topk::cpu::Keyed;
use fearless_simd::prelude::*;
use fearless_simd_macros::simd;
use std::f64::consts::LOG2_E;

/// The vectors that are summed in single precision.
const RUN: usize = 32;
/// Below this temperature, logits that are nearly subnormal still count.
const TINY_TEMPERATURE: f32 = power_of_two(-60);
/// Above this one, logits whose difference overflows still count.
const HUGE_TEMPERATURE: f32 = power_of_two(100);
/// The octaves by which such temperatures, and their logits, are moved towards 1.
const BOOST: i32 = 64;

const fn power_of_two(exponent: i32) -> f32 {
    f32::from_bits(((127 + exponent) as u32) << 23)
}

/// `top` is the largest of the logits, or `f32::MIN` if none is above -inf.
#[simd]
pub fn exp_sum<S: Simd, T: Keyed>(simd: S, logits: &[T], top: f32, temperature: f32) -> f64 {
    let top_bits = S::i32s::splat(simd, top.to_bits() as i32);
    if f64::from(top.abs()) >= f64::from(temperature) * f64::from(power_of_two(32)) {
        // Even the next float below `top` adds nothing. This covers +inf.
        let one = 1f32.to_bits() as i32;
        sum_of(
            simd,
            logits,
            #[inline(always)]
            |bits, sum| sum + (bits.simd_eq(top_bits).to_vector() & one).bitcast::<S::f32s>(),
        )
    } else if temperature < TINY_TEMPERATURE {
        let terms = Terms::new(boosted::<S>(top_bits)[0], temperature * power_of_two(BOOST));
        sum_of(
            simd,
            logits,
            #[inline(always)]
            |bits, sum| terms.add::<S>(boosted::<S>(bits), sum),
        )
    } else {
        let negligible = (temperature * power_of_two(-30)).to_bits() as i32;
        let top = flushed::<S>(top_bits, negligible)[0];
        if temperature > HUGE_TEMPERATURE {
            let shrink = power_of_two(-BOOST);
            let terms = Terms::new(top * shrink, temperature * shrink);
            return sum_of(
                simd,
                logits,
                #[inline(always)]
                |bits, sum| terms.add::<S>(flushed::<S>(bits, negligible) * shrink, sum),
            );
        }
        let terms = Terms::new(top, temperature);
        sum_of(
            simd,
            logits,
            #[inline(always)]
            |bits, sum| terms.add::<S>(flushed::<S>(bits, negligible), sum),
        )
    }
}

/// `add(bits, sum)` adds the terms of a vector of logits.
#[inline(always)]
fn sum_of<S: Simd, T: Keyed>(simd: S, logits: &[T], add: impl Fn(S::i32s, S::f32s) -> S::f32s) -> f64 {
    let (lanes, zero) = (S::i32s::LEN, S::f32s::splat(simd, 0.0));
    let (whole, rest) = logits.split_at(logits.len() / (2 * lanes) * (2 * lanes));
    let mut sum = 0.0;
    for run in whole.chunks(2 * RUN * lanes) {
        let (mut even, mut odd) = (zero, zero);
        for pair in run.chunks_exact(2 * lanes) {
            even = add(T::load_f32(simd, &pair[..lanes]), even);
            odd = add(T::load_f32(simd, &pair[lanes..]), odd);
        }
        sum += f64::from((even + odd).reduce_sum());
    }
    for cells in rest.chunks(lanes) {
        sum += f64::from(add(T::load_f32(simd, cells), zero).reduce_sum());
    }
    sum
}

/// Zero for the logits whose magnitude, as bits, is `negligible` or less.
#[inline(always)]
fn flushed<S: Simd>(bits: S::i32s, negligible: i32) -> S::f32s {
    (bits & (bits & i32::MAX).simd_gt(negligible).to_vector()).bitcast()
}

/// Logits below 1, times 2^BOOST. NaN and whatever is below -1 count as -1.
#[inline(always)]
fn boosted<S: Simd>(bits: S::i32s) -> S::f32s {
    let (one, magnitude) = (1f32.to_bits() as i32, bits & i32::MAX);
    let sign = (bits | magnitude.simd_gt(one).to_vector()) & i32::MIN;
    let subnormal: S::i32s = (magnitude.to_float::<S::f32s>() * power_of_two(BOOST - 149)).bitcast();
    (magnitude.simd_lt(1 << 23).select(subnormal, magnitude.min(one) + (BOOST << 23)) | sign).bitcast()
}

/// A term is 2 to the power (`top` - logit) * `scale`.
struct Terms {
    top: f32,
    scale: f32,
    /// The gap below `top` whose power is -120.
    widest_gap: f32,
}

impl Terms {
    #[inline(always)]
    fn new(top: f32, temperature: f32) -> Self {
        let scale = (-LOG2_E / f64::from(temperature)) as f32;
        Self { top: top + 0.0, scale, widest_gap: -120.0 / scale }
    }

    /// Each term is right to three parts in a million, and that of `top` is exactly 1. NaN has the widest gap.
    #[inline(always)]
    fn add<S: Simd>(&self, logits: S::f32s, sum: S::f32s) -> S::f32s {
        // The quartic with the least relative error from -1/2 to 1/2.
        const SERIES: [f32; 5] = [1.0, 0.693_124_2, 0.240_240_99, 0.055_906_456, 0.009_582_863];
        let simd = logits.token();
        // As unsigned integers, NaNs of both signs are above every gap.
        let gap: S::u32s = (S::f32s::splat(simd, self.top) - logits).bitcast();
        let gap: S::f32s = gap.min(self.widest_gap.to_bits()).bitcast();
        let [series, octaves] = exp2_factors(gap, self.scale, &SERIES);
        series.mul_add(octaves, sum)
    }
}
