//! Powers of two on the CPU's vectors, for draft's sums and attention's softmax.

use fearless_simd::prelude::*;

/// Two factors whose product is 2^(`x` x `scale`), for exponents from -120 to 0. It is exact at 0. `series` is a
/// polynomial for 2^x from -1/2 to 1/2, with its constant first.
#[inline(always)]
pub(crate) fn exp2_factors<S: Simd, V: SimdFloat<S, Element = f32>>(
    x: V,
    scale: f32,
    series: &[f32],
) -> [V; 2] {
    // Adding this leaves the nearest integer in the low bits, with the bias of an exponent.
    const ROUNDER: f32 = ((3 << 22) + 127) as f32;
    let octaves = x.mul_add(scale, ROUNDER);
    let rest = x.mul_sub(scale, octaves - ROUNDER);
    let mut sum = V::splat(x.token(), series[series.len() - 1]);
    for &term in series.iter().rev().skip(1) {
        sum = sum.mul_add(rest, term);
    }
    [sum, (octaves.bitcast::<V::Bits>() << 23).bitcast()]
}
