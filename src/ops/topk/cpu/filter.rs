//! Finds the cells that pass a threshold, from their raw bits.

use fearless_simd::{i32x8, prelude::*};

/// The cells that one mask covers.
pub const WORD: usize = 64;

/// Passes the cells whose key is above a threshold, and also positive NaNs, whose keys then lose.
#[derive(Clone, Copy)]
pub struct Filter {
    flip: i32,
    bound: i32,
}

/// A cell's bits, as a signed integer.
pub trait Bits: Copy + Into<i32> {
    const MAGNITUDE: i32;

    fn any_passing<S: Simd>(simd: S, word: &[Self; WORD], filter: Filter) -> bool;

    /// For as many cells as the mask has lanes.
    fn passing<S: Simd>(simd: S, cells: &[Self], filter: Filter) -> S::mask16s;
}

/// The first cells, as many as `V` has lanes, with their signs.
#[inline(always)]
pub fn widen<S: Simd, V: SimdInt<S, Element = i32>>(simd: S, cells: &[impl Bits]) -> V {
    let cells = &cells[..V::LEN];
    V::from_fn(
        simd,
        #[inline(always)]
        |lane| cells[lane].into(),
    )
}

#[inline(always)]
fn any_above<S: Simd, V: SimdInt<S>>(
    simd: S,
    word: &[V::Element],
    flip: V::Element,
    bound: V::Element,
) -> bool {
    let mut best = V::from_slice(simd, &word[..V::LEN]) ^ flip;
    for cells in word[V::LEN..].chunks_exact(V::LEN) {
        best = best.max(V::from_slice(simd, cells) ^ flip);
    }
    best.simd_gt(V::splat(simd, bound)).any_true()
}

impl Bits for i32 {
    const MAGNITUDE: i32 = i32::MAX;

    #[inline(always)]
    fn any_passing<S: Simd>(simd: S, word: &[Self; WORD], filter: Filter) -> bool {
        any_above::<S, S::i32s>(simd, word, filter.flip, filter.bound)
    }

    #[inline(always)]
    fn passing<S: Simd>(simd: S, cells: &[Self], Filter { flip, bound }: Filter) -> S::mask16s {
        let (low, high) = cells.split_at(S::i32s::LEN);
        let (low, high) = (S::i32s::from_slice(simd, low) ^ flip, S::i32s::from_slice(simd, high) ^ flip);
        low.simd_gt(bound).narrow(high.simd_gt(bound))
    }
}

impl Bits for i16 {
    const MAGNITUDE: i32 = i16::MAX as i32;

    #[inline(always)]
    fn any_passing<S: Simd>(simd: S, word: &[Self; WORD], filter: Filter) -> bool {
        any_above::<S, S::i16s>(simd, word, filter.flip as i16, filter.bound as i16)
    }

    #[inline(always)]
    fn passing<S: Simd>(simd: S, cells: &[Self], Filter { flip, bound }: Filter) -> S::mask16s {
        (S::i16s::from_slice(simd, cells) ^ flip as i16).simd_gt(bound as i16)
    }
}

impl Filter {
    /// `threshold` is a key of cells with these bits.
    #[inline(always)]
    pub fn new<B: Bits>(threshold: i32) -> Self {
        // Flipping the magnitude puts the negative cells in order, and leaves the others above them.
        let negative = threshold >> 31;
        Self { flip: B::MAGNITUDE & negative, bound: threshold + negative }
    }

    /// For widened cells.
    #[inline(always)]
    pub fn passing<S: Simd, V: SimdInt<S, Element = i32>>(self, bits: V) -> V::Mask {
        (bits ^ self.flip).simd_gt(self.bound)
    }

    /// A bit for each cell.
    #[inline(always)]
    pub fn mask<S: Simd, B: Bits>(self, simd: S, word: &[B; WORD]) -> u64 {
        let mut mask = 0;
        for (n, cells) in word.chunks_exact(S::i16s::LEN).enumerate() {
            mask |= B::passing(simd, cells, self).to_bitmask() << (n * S::i16s::LEN);
        }
        mask
    }
}

#[inline(always)]
pub fn set_bits(mut mask: u64) -> impl Iterator<Item = usize> {
    std::iter::from_fn(move || {
        let place = (mask != 0).then(|| mask.trailing_zeros() as usize)?;
        mask &= mask - 1;
        Some(place)
    })
}

/// The places of the set bits of each byte.
static PLACES: [[i32; 8]; 256] = {
    let mut places = [[0; 8]; 256];
    let mut n = 0;
    while n < 256 * 8 {
        let (byte, bit) = (n / 8, n % 8);
        places[byte][(byte & ((1 << bit) - 1)).count_ones() as usize] |=
            (byte >> bit & 1) as i32 * bit as i32;
        n += 1;
    }
    places
};

/// Writes `start` plus the place of each set bit, and returns their number. Writing garbage after them saves a
/// branch for each bit. `sparse` says that most masks have few.
#[inline(always)]
pub fn list_bits<S: Simd>(simd: S, mut mask: u64, start: i32, slots: &mut [i32], sparse: bool) -> usize {
    const FEW: usize = 4;
    let (slots, count) = (&mut slots[..2 * WORD], mask.count_ones() as usize);
    if sparse && count <= FEW {
        for slot in &mut slots[..FEW] {
            *slot = start.wrapping_add(mask.trailing_zeros() as i32);
            mask &= mask.wrapping_sub(1);
        }
    } else {
        let (mut starts, mut listed) = (i32x8::splat(simd, start), 0);
        for byte in mask.to_le_bytes() {
            (i32x8::load_array_ref(simd, &PLACES[usize::from(byte)]) + starts)
                .store_slice(&mut slots[listed..][..8]);
            listed += byte.count_ones() as usize;
            starts += 8;
        }
    }
    count
}
