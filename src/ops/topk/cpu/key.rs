//! Cells as integers. No float instruction sees a subnormal, so the host's flush-to-zero mode cannot matter.

use super::filter::{Bits, Filter, widen};
use crate::{Cell, bf16, f16};
use fearless_simd::prelude::*;

/// A cell with a key: an integer that is larger for a better value, and equal for a tie.
pub trait Keyed: Cell {
    /// Of the same size and alignment as the cell.
    type Bits: Bits;
    const INFINITY: i32;
    /// The lowest key, which every NaN has.
    const NAN: i32 = -Self::INFINITY - 1;

    /// From bits that were widened with their sign.
    #[inline(always)]
    fn keys<S: Simd, V: SimdInt<S, Element = i32>>(bits: V) -> V {
        let magnitude = bits & Self::Bits::MAGNITUDE;
        // As a negative number a NaN is below -inf, and the floor makes them all one.
        let negative = (bits | (V::splat(bits.token(), Self::INFINITY) - magnitude)) >> 31;
        ((magnitude ^ negative) - negative).max(Self::NAN)
    }

    /// The bits of the same values as `f32`, from bits that were widened with their sign.
    fn as_f32<S: Simd>(bits: S::i32s) -> S::i32s;

    /// The keys of the first cells, as many as `V` has lanes.
    #[inline(always)]
    fn load_keys<S: Simd, V: SimdInt<S, Element = i32>>(simd: S, cells: &[Self::Bits]) -> V {
        Self::keys(widen(simd, cells))
    }

    #[inline(always)]
    fn bits(cells: &[Self]) -> &[Self::Bits] {
        // SAFETY: a cell and its bits have one layout.
        unsafe { std::slice::from_raw_parts(cells.as_ptr().cast(), cells.len()) }
    }

    /// The bits, as `f32`, of a vector of cells. Lanes past the end of `cells` are NaN.
    #[inline(always)]
    fn load_f32<S: Simd>(simd: S, cells: &[Self]) -> S::i32s {
        let cells = Self::bits(cells);
        Self::as_f32::<S>(if cells.len() >= S::i32s::LEN {
            widen(simd, cells)
        } else {
            S::i32s::from_fn(simd, |lane| cells.get(lane).map_or(-1, |&bits| bits.into()))
        })
    }
}

impl Filter {
    /// For cells of type `T` as they lie in memory. `threshold` is one of their keys.
    #[inline(always)]
    pub fn new<T: Keyed>(threshold: i32) -> Self {
        Self::in_lanes::<T>(threshold, T::Bits::MAGNITUDE)
    }

    /// For cells that were widened to 32 bits.
    #[inline(always)]
    pub fn widened<T: Keyed>(threshold: i32) -> Self {
        Self::in_lanes::<T>(threshold, i32::MAX)
    }

    #[inline(always)]
    fn in_lanes<T: Keyed>(threshold: i32, largest_integer: i32) -> Self {
        let (lift, negative_zero) = (largest_integer - T::INFINITY, !T::Bits::MAGNITUDE);
        let below = (threshold < 0).then(|| negative_zero - threshold);
        Self { lift, above: threshold.max(-1) + lift, below }
    }

    /// For a negative threshold: passes the cells that fail it, but for positive NaNs. That takes half the work.
    #[inline(always)]
    pub fn opposite<T: Keyed>(threshold: i32) -> Self {
        Self { lift: !T::Bits::MAGNITUDE, above: -threshold - 1, below: None }
    }
}

impl Keyed for f32 {
    type Bits = i32;
    const INFINITY: i32 = f32::INFINITY.to_bits() as i32;

    #[inline(always)]
    fn as_f32<S: Simd>(bits: S::i32s) -> S::i32s {
        bits
    }
}

impl Keyed for f16 {
    type Bits = i16;
    const INFINITY: i32 = f16::INFINITY.to_bits() as i32;

    #[inline(always)]
    fn as_f32<S: Simd>(bits: S::i32s) -> S::i32s {
        const REBIAS: i32 = (127 - 15) << 23;
        const LEAST_NORMAL: f32 = f16::MIN_POSITIVE.to_f32_const();
        let magnitude = (bits & i32::from(i16::MAX)) << 13;
        let special = magnitude.simd_gt((<Self as Keyed>::INFINITY << 13) - 1).to_vector() & REBIAS;
        // Read with the exponent of the least normal number, a subnormal is too large by just that number.
        let subnormal: S::f32s = (magnitude + (REBIAS + (1 << 23))).bitcast();
        let subnormal: S::i32s = (subnormal - LEAST_NORMAL).bitcast();
        magnitude.simd_lt(1 << 23).select(subnormal, magnitude + REBIAS + special) | (bits & i32::MIN)
    }
}

impl Keyed for bf16 {
    type Bits = i16;
    const INFINITY: i32 = bf16::INFINITY.to_bits() as i32;

    #[inline(always)]
    fn as_f32<S: Simd>(bits: S::i32s) -> S::i32s {
        bits << 16
    }
}
