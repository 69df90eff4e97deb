//! How a row of a KV cache is stored.

use crate::{HEAD_SIZE, KeyType};

/// The values of a quantised block.
pub(crate) const BLOCK: usize = 32;

impl KeyType {
    /// The bytes of one key of [`HEAD_SIZE`] values.
    pub const fn size(self) -> usize {
        self.row_size(HEAD_SIZE)
    }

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

    /// The pieces in which a GPU reads an indexer's key.
    pub(crate) const fn alignment(self) -> usize {
        match self {
            Self::F32 | Self::F16 | Self::Bf16 => 16,
            Self::Q4_0 | Self::Q4_1 | Self::Q5_0 | Self::Q5_1 | Self::Q8_0 | Self::Iq4Nl | Self::F8E4m3 => 8,
        }
    }

    /// The values of a key. Panics unless it has [`size`](Self::size) bytes.
    #[inline(always)]
    pub fn decode(self, key: &[u8]) -> [f32; HEAD_SIZE] {
        let mut values = [0.0; HEAD_SIZE];
        self.decode_row(key, &mut values);
        values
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
        for (values, block) in values.as_chunks_mut().0.iter_mut().zip(row.chunks_exact(self.row_size(BLOCK)))
        {
            self.decode_block(block, values);
        }
    }

    /// A quantised block has a scale, perhaps a minimum, perhaps a word of fifth bits, and then its levels.
    #[inline(always)]
    fn decode_block(self, block: &[u8], values: &mut [f32; BLOCK]) {
        use std::array::from_fn;
        let (halves, words) = (block.as_chunks::<2>().0, block.as_chunks::<4>().0);
        let half = |at: usize| widen(u16::from_le_bytes(halves[at]));
        let nibbles = || {
            let bytes = block.last_chunk::<{ BLOCK / 2 }>().expect("the block ends in nibbles");
            let both = [bytes.map(|byte| byte & 15), bytes.map(|byte| byte >> 4)];
            from_fn::<_, BLOCK, _>(|i| both.as_flattened()[i])
        };
        let linear = |minimum: f32, fifths_at: Option<usize>| {
            let fifths = fifths_at.map_or(0, |at| u32::from_le_bytes(from_fn(|i| block[at + i])));
            let (scale, lows) = (half(0), nibbles());
            from_fn(|i| {
                scale * (i32::from(lows[i]) + if fifths & 1 << i == 0 { 0 } else { 16 }) as f32 + minimum
            })
        };
        *values = match self {
            Self::F32 => from_fn(|i| f32::from_le_bytes(words[i])),
            Self::F16 => from_fn(half),
            Self::Bf16 => from_fn(|i| f32::from_bits(u32::from(u16::from_le_bytes(halves[i])) << 16)),
            Self::F8E4m3 => from_fn(|i| e4m3(block[i])),
            Self::Q4_0 => linear(-8.0 * half(0), None),
            Self::Q4_1 => linear(half(1), None),
            Self::Q5_0 => linear(-16.0 * half(0), Some(2)),
            Self::Q5_1 => linear(half(1), Some(4)),
            Self::Q8_0 => {
                let scale = half(0);
                from_fn(|i| scale * f32::from(block[2 + i] as i8))
            }
            Self::Iq4Nl => {
                let scale = half(0);
                nibbles().map(|nibble| scale * f32::from(IQ4_LEVELS[usize::from(nibble)]))
            }
        };
    }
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
        let (ours, exact) = (widen(bits), crate::f16::from_bits(bits).to_f32());
        assert!(ours.to_bits() == exact.to_bits() || ours.is_nan() && exact.is_nan(), "{bits:#x}");
    }
}
