//! Cells as integers. No float instruction sees a score, so the host's flush-to-zero mode cannot matter.

use super::filter::{Bits, widen};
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

    /// The keys of the first cells, as many as `V` has lanes.
    #[inline(always)]
    fn load_keys<S: Simd, V: SimdInt<S, Element = i32>>(simd: S, cells: &[Self::Bits]) -> V {
        Self::keys(widen(simd, cells))
    }
}

impl Keyed for f32 {
    type Bits = i32;
    const INFINITY: i32 = f32::INFINITY.to_bits() as i32;
}

impl Keyed for f16 {
    type Bits = i16;
    const INFINITY: i32 = f16::INFINITY.to_bits() as i32;
}

impl Keyed for bf16 {
    type Bits = i16;
    const INFINITY: i32 = bf16::INFINITY.to_bits() as i32;
}
