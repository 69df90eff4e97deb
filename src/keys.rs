//! How a row of a KV cache is stored.

use crate::{Format, KeyType, bf16, f16};
use half::slice::HalfFloatSliceExt;
use std::hint::black_box;
use std::slice;

/// The values of a quantised block.
pub(crate) const BLOCK: usize = 32;

impl KeyType {
    /// The bytes of a row of that many values, which are a multiple of 32.
    pub const fn row_size(self, values: usize) -> usize {
        let block = match self {
            Self::F32 => 4 * BLOCK,
            Self::F16 | Self::Bf16 => 2 * BLOCK,
            Self::Q4_0 | Self::Iq4Nl => 18,
            Self::Q4_1 => 20,
            Self::Q5_0 => 22,
            Self::Q5_1 => 24,
            Self::Q8_0 => 34,
            Self::F8E4m3 => BLOCK,
        };
        block.saturating_mul(values / BLOCK)
    }

    /// Fills `values` from a row. Panics unless it has [`row_size`](Self::row_size) bytes.
    #[inline(always)]
    pub fn decode_row(self, row: &[u8], values: &mut [f32]) {
        assert_eq!(row.len(), self.row_size(values.len()), "the bytes of a {self} row");
        #[cfg(target_arch = "x86_64")]
        if self == Self::F16 && is_x86_feature_detected!("f16c") {
            // SAFETY: the processor has the feature.
            return unsafe { widen_row(row, values) };
        }
        match self {
            Self::F32 => decode_each(row, values, f32::from_le_bytes),
            Self::F16 => decode_each(row, values, |bytes| widen(u16::from_le_bytes(bytes))),
            Self::Bf16 => decode_each(row, values, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
            Self::F8E4m3 => decode_each(row, values, |[byte]| e4m3(byte)),
            Self::Q4_0 => decode_nibbles::<18>(row, values, false),
            Self::Q4_1 => decode_nibbles::<20>(row, values, true),
            Self::Q5_0 => decode_nibbles::<22>(row, values, false),
            Self::Q5_1 => decode_nibbles::<24>(row, values, true),
            Self::Q8_0 => {
                for (block, values) in blocks::<34>(row, values) {
                    let scale = half(&block, 0);
                    for i in 0..BLOCK {
                        values[i] = scale * f32::from(block[2 + i] as i8);
                    }
                }
            }
            Self::Iq4Nl => {
                for (block, values) in blocks::<18>(row, values) {
                    let (scale, levels) = (half(&block, 0), nibbles(&block));
                    for i in 0..BLOCK {
                        values[i] = scale * f32::from(IQ4_LEVELS[usize::from(levels[i])]);
                    }
                }
            }
        }
    }
}

impl Format {
    /// The same type, among those of a cache.
    pub(crate) fn key_type(self) -> KeyType {
        match self {
            Self::F32 => KeyType::F32,
            Self::F16 => KeyType::F16,
            Self::Bf16 => KeyType::Bf16,
        }
    }

    /// # Safety
    /// `row` is aligned, with room for the values in this format, and nothing else uses it.
    pub(crate) unsafe fn encode_row(self, values: &[f32], row: *mut u8) {
        // SAFETY: the caller's promise.
        unsafe {
            match self {
                Self::F32 => slice::from_raw_parts_mut(row.cast(), values.len()).copy_from_slice(values),
                Self::F16 => {
                    slice::from_raw_parts_mut(row.cast::<f16>(), values.len()).convert_from_f32_slice(values)
                }
                Self::Bf16 => {
                    slice::from_raw_parts_mut(row.cast::<bf16>(), values.len()).convert_from_f32_slice(values)
                }
            }
        }
    }
}

// These use plain loops: `array::from_fn` is not inlined, so it would lack the caller's vector instructions.

#[inline(always)]
fn decode_each<const BYTES: usize>(row: &[u8], values: &mut [f32], decode: impl Fn([u8; BYTES]) -> f32) {
    for (value, &bytes) in values.iter_mut().zip(row.as_chunks().0) {
        *value = decode(bytes);
    }
}

/// Each quantised block, with the place of its values.
#[inline(always)]
fn blocks<'a, const BYTES: usize>(
    row: &'a [u8],
    values: &'a mut [f32],
) -> impl Iterator<Item = ([u8; BYTES], &'a mut [f32; BLOCK])> {
    // Without `black_box` the compiler gives each lane of a vector a block of its own, which is five times slower.
    row.as_chunks().0.iter().map(|block| *black_box(block)).zip(values.as_chunks_mut().0)
}

/// A block has a scale, perhaps a minimum, perhaps a word of fifth bits, and then its nibbles.
#[inline(always)]
fn decode_nibbles<const BYTES: usize>(row: &[u8], values: &mut [f32], has_minimum: bool) {
    for (block, values) in blocks::<BYTES>(row, values) {
        let (scale, lows) = (half(&block, 0), nibbles(&block));
        let fifths = block[if has_minimum { 4 } else { 2 }..BYTES - BLOCK / 2].first_chunk();
        let (fifths, middle) = fifths.map_or((0, 8.0), |&word| (u32::from_le_bytes(word), 16.0));
        let minimum = if has_minimum { half(&block, 1) } else { -middle * scale };
        for i in 0..BLOCK {
            values[i] =
                scale * (i32::from(lows[i]) + if fifths & 1 << i == 0 { 0 } else { 16 }) as f32 + minimum;
        }
    }
}

/// The nibbles that end a block: the low ones, and then the high ones.
#[inline(always)]
fn nibbles(block: &[u8]) -> [u8; BLOCK] {
    let mut nibbles = [0; BLOCK];
    for (i, byte) in block[block.len() - BLOCK / 2..].iter().enumerate() {
        (nibbles[i], nibbles[BLOCK / 2 + i]) = (byte & 15, byte >> 4);
    }
    nibbles
}

#[inline(always)]
fn half(halves: &[u8], at: usize) -> f32 {
    widen(u16::from_le_bytes(halves.as_chunks().0[at]))
}

/// An `f16`'s value. Unlike `f16::to_f32`, which is a call, this is inlined and vectorised.
#[inline(always)]
fn widen(bits: u16) -> f32 {
    let magnitude = match u32::from(bits & 0x7fff) {
        small @ ..0x400 => (small as i32 as f32 / 16_777_216.0).to_bits(),
        special @ 0x7c00.. => special << 13 | 255 << 23,
        normal => (normal << 13) + (112 << 23),
    };
    f32::from_bits(magnitude | u32::from(bits & 0x8000) << 16)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "f16c")]
fn widen_row(row: &[u8], values: &mut [f32]) {
    use std::arch::x86_64::{_mm_loadu_si128, _mm256_cvtph_ps, _mm256_storeu_ps};
    for (values, halves) in values.as_chunks_mut::<8>().0.iter_mut().zip(row.as_chunks::<16>().0) {
        // SAFETY: each array is one vector.
        unsafe {
            _mm256_storeu_ps(values.as_mut_ptr(), _mm256_cvtph_ps(_mm_loadu_si128(halves.as_ptr().cast())))
        }
    }
}

/// Without a subnormal operand, which would be slow.
#[inline(always)]
fn e4m3(byte: u8) -> f32 {
    let magnitude = match u32::from(byte & 127) {
        127 => f32::NAN,
        small @ ..8 => small as f32 / 512.0,
        normal => f32::from_bits((normal << 20) + (120 << 23)),
    };
    if byte < 128 { magnitude } else { -magnitude }
}

/// What the nibbles of `iq4_nl` stand for.
const IQ4_LEVELS: [i8; 16] = [-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113];

#[test]
fn widens_every_half() {
    for bits in 0..=u16::MAX {
        let (ours, exact) = (widen(bits), f16::from_bits(bits).to_f32());
        assert!(ours.to_bits() == exact.to_bits() || ours.is_nan() && exact.is_nan(), "{bits:#x}");
    }
}
