//! The arithmetic of attention on the CPU. Each of sixteen heads has a lane of a vector, so the softmax needs no sum
//! across lanes, and each number of a key or a value is used sixteen times. With at most eight heads, each has a `WIDTH`
//! of two lanes: one for its even numbers, and one for its odd ones.

use crate::ops::exp2::exp2_factors;
use fearless_simd::{f32x16, prelude::*, u64x8};
use std::f32::consts::{LN_2, LOG2_E};

pub const LANES: usize = 16;
/// The products that are summed before they join a logit. Short sums round less.
const RUN: usize = 64;

/// `WIDTH` numbers of each head.
pub type Lanes = [f32; LANES];

/// A softmax whose logits come a tile at a time.
pub struct Softmax<S: Simd> {
    /// The highest logit so far, whose weight is 1.
    pub base: f32x16<S>,
    pub sum: f32x16<S>,
}

impl<S: Simd> Softmax<S> {
    /// Turns logits into weights, and returns the factor for all earlier weights.
    #[inline(always)]
    pub fn weigh(&mut self, logits: &mut [f32x16<S>]) -> f32x16<S> {
        let mut base = self.base;
        for &logit in &*logits {
            base = logit.simd_gt(base).select(logit, base);
        }
        let shrink = weight(self.base, base);
        (self.base, self.sum) = (base, self.sum * shrink);
        for logit in logits {
            *logit = weight(*logit, base);
            self.sum += *logit;
        }
        shrink
    }
}

/// e^(logit - base). A weight too small to matter is 0, since its products would be subnormal, and slow.
#[inline(always)]
fn weight<S: Simd>(logit: f32x16<S>, base: f32x16<S>) -> f32x16<S> {
    // Taylor's, to single precision.
    const SERIES: [f32; 8] =
        [1.0, LN_2, 0.240_226_5, 0.055_504_11, 0.009_618_129, 0.001_333_355_8, 1.540_353e-4, 1.525_273e-5];
    let (power, zero) = ((logit - base) * LOG2_E, f32x16::splat(base.simd, 0.0));
    let matters = power.simd_gt(-60.0);
    let [series, octaves] = exp2_factors(matters.select(power, zero), 1.0, &SERIES);
    matters.select(series * octaves, power.simd_eq(power).select(zero, power))
}

/// The same numbers for every head.
#[inline(always)]
fn spread<S: Simd, const WIDTH: usize>(simd: S, numbers: &[f32; WIDTH]) -> f32x16<S> {
    match numbers[..] {
        [even, odd] => {
            u64x8::splat(simd, u64::from(even.to_bits()) | u64::from(odd.to_bits()) << 32).bitcast()
        }
        _ => f32x16::splat(simd, numbers[0]),
    }
}

/// Adds `scale` times the product of the heads and each of `UNROLL` keys to that key's logits.
#[inline(always)]
pub fn add_products<S: Simd, const WIDTH: usize, const UNROLL: usize>(
    simd: S,
    logits: &mut [f32x16<S>],
    q: &[Lanes],
    keys: &[f32],
    scale: f32,
) {
    let keys = keys.as_chunks::<WIDTH>().0;
    for (run, first) in q.chunks(RUN).zip((0..).step_by(RUN)) {
        let mut runs = [&[][..]; UNROLL];
        for n in 0..UNROLL {
            runs[n] = &keys[n * q.len() + first..][..run.len()];
        }
        let mut dots = [f32x16::splat(simd, 0.0); UNROLL];
        for at in 0..run.len() {
            let q = f32x16::from_slice(simd, &run[at]);
            for n in 0..UNROLL {
                dots[n] = q.mul_add(spread(simd, &runs[n][at]), dots[n]);
            }
        }
        for n in 0..UNROLL {
            if WIDTH == 2 {
                let pairs: u64x8<S> = dots[n].bitcast();
                dots[n] += (pairs << 32 | pairs >> 32).bitcast::<f32x16<S>>();
            }
            logits[n] = dots[n].mul_add(scale, logits[n]);
        }
    }
}

/// Shrinks the accumulators, and adds each row of values times its weights.
#[inline(always)]
pub fn add_values<S: Simd, const WIDTH: usize, const UNROLL: usize>(
    simd: S,
    accumulators: &mut [Lanes],
    shrink: f32x16<S>,
    weights: &[f32x16<S>],
    rows: &[f32],
    pitch: usize,
) {
    let (rows, pitch) = (rows.as_chunks::<WIDTH>().0, pitch / WIDTH);
    for (accumulators, first) in
        accumulators.as_chunks_mut::<UNROLL>().0.iter_mut().zip((0..).step_by(UNROLL))
    {
        let mut sums = [f32x16::splat(simd, 0.0); UNROLL];
        for (cell, weight) in weights.iter().enumerate() {
            let values = &rows[cell * pitch + first..][..UNROLL];
            for n in 0..UNROLL {
                sums[n] = weight.mul_add(spread(simd, &values[n]), sums[n]);
            }
        }
        for n in 0..UNROLL {
            f32x16::from_slice(simd, &accumulators[n])
                .mul_add(shrink, sums[n])
                .store_slice(&mut accumulators[n]);
        }
    }
}
