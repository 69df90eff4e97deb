//! Finds the cells that pass a threshold, from their raw bits.

use fearless_simd::{i32x8, prelude::*};

/// The cells that one mask covers.
pub const WORD: usize = 64;

/// Passes the cells whose key is above a threshold. No NaN passes.
#[derive(Clone, Copy)]
pub struct Filter {
    /// Added to a cell's bits, this makes +inf the largest integer, so that positive NaNs wrap round.
    pub(super) lift: i32,
    /// A positive cell passes if its lifted bits are above this.
    pub(super) above: i32,
    /// A negative cell passes if its bits are below this. `None` if the threshold is not negative.
    pub(super) below: Option<i32>,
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
fn any_passing<S: Simd, V: SimdInt<S>>(
    simd: S,
    word: &[V::Element],
    filter: Filter,
    narrow: impl Fn(i32) -> V::Element,
) -> bool {
    let (first, lift) = (V::from_slice(simd, &word[..V::LEN]), narrow(filter.lift));
    let (mut highest, mut lowest) = (first + lift, first);
    for cells in word[V::LEN..].chunks_exact(V::LEN) {
        highest = highest.max(V::from_slice(simd, cells) + lift);
    }
    let mut passing = highest.simd_gt(V::splat(simd, narrow(filter.above)));
    if let Some(below) = filter.below {
        for cells in word[V::LEN..].chunks_exact(V::LEN) {
            lowest = lowest.min(V::from_slice(simd, cells));
        }
        passing |= lowest.simd_lt(V::splat(simd, narrow(below)));
    }
    passing.any_true()
}

impl Bits for i32 {
    const MAGNITUDE: i32 = i32::MAX;

    #[inline(always)]
    fn any_passing<S: Simd>(simd: S, word: &[Self; WORD], filter: Filter) -> bool {
        any_passing::<S, S::i32s>(simd, word, filter, |bound| bound)
    }

    #[inline(always)]
    fn passing<S: Simd>(simd: S, cells: &[Self], filter: Filter) -> S::mask16s {
        let (low, high) = cells.split_at(S::i32s::LEN);
        let (low, high) = (S::i32s::from_slice(simd, low), S::i32s::from_slice(simd, high));
        filter.passing(low).narrow(filter.passing(high))
    }
}

impl Bits for i16 {
    const MAGNITUDE: i32 = i16::MAX as i32;

    #[inline(always)]
    fn any_passing<S: Simd>(simd: S, word: &[Self; WORD], filter: Filter) -> bool {
        any_passing::<S, S::i16s>(simd, word, filter, |bound| bound as i16)
    }

    #[inline(always)]
    fn passing<S: Simd>(simd: S, cells: &[Self], filter: Filter) -> S::mask16s {
        let bits = S::i16s::from_slice(simd, cells);
        let positive = (bits + filter.lift as i16).simd_gt(filter.above as i16);
        match filter.below {
            Some(below) => positive | bits.simd_lt(below as i16),
            None => positive,
        }
    }
}

impl Filter {
    /// Calls `work(self)`, which is compiled twice, so that its loops need not ask for the threshold's sign.
    #[inline(always)]
    pub fn specialised<R>(self, mut work: impl FnMut(Self) -> R) -> R {
        match self.below {
            Some(below) => work(Self { below: Some(below), ..self }),
            None => work(Self { below: None, ..self }),
        }
    }

    /// For 32-bit lanes.
    #[inline(always)]
    pub fn passing<S: Simd, V: SimdInt<S, Element = i32>>(self, bits: V) -> V::Mask {
        let positive = (bits + self.lift).simd_gt(self.above);
        match self.below {
            Some(below) => positive | bits.simd_lt(below),
            None => positive,
        }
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
