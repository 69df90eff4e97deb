//! Random rows of a KV cache.

use ggml_topk::{KeyType, bf16, f16};
use rand::Rng;
use rand::rngs::SmallRng;
use rand_distr::StandardNormal;

/// A standard normal number, or a small integer, which no backend rounds.
pub fn number(integers: bool, rng: &mut SmallRng) -> f32 {
    if integers { rng.random_range(-2..=2) as f32 } else { rng.sample(StandardNormal) }
}

/// Fills whole blocks with numbers of about that size.
pub fn fill(key_type: KeyType, bytes: &mut [u8], integers: bool, rng: &mut SmallRng) {
    fill_scaled(key_type, bytes, integers, 1.0, rng);
}

/// The same, times `scale`, which `f8_e4m3` ignores.
pub fn fill_scaled(key_type: KeyType, bytes: &mut [u8], integers: bool, scale: f32, rng: &mut SmallRng) {
    let half = |value: f32| f16::from_f32(value).to_le_bytes();
    match key_type {
        KeyType::F32 => bytes.as_chunks_mut().0.fill_with(|| (scale * number(integers, rng)).to_le_bytes()),
        KeyType::F16 => bytes.as_chunks_mut().0.fill_with(|| half(scale * number(integers, rng))),
        KeyType::Bf16 => {
            bytes.as_chunks_mut().0.fill_with(|| bf16::from_f32(scale * number(integers, rng)).to_le_bytes())
        }
        // 0x38 is 1 and 0x40 is 2.
        KeyType::F8E4m3 if integers => {
            bytes.fill_with(|| [0, 0x38, 0x40, 0xb8, 0xc0][rng.random_range(0..5)])
        }
        KeyType::F8E4m3 => bytes.fill_with(|| rng.random_range(0..0x48) | rng.random::<u8>() & 0x80),
        quantised => {
            rng.fill(bytes);
            let factors = if matches!(quantised, KeyType::Q4_1 | KeyType::Q5_1) { 2 } else { 1 };
            for block in bytes.chunks_mut(quantised.row_size(32)) {
                let shrink = if integers { 1.0 } else { 0.03 };
                block.as_chunks_mut().0[..factors].fill_with(|| half(shrink * scale * number(integers, rng)));
            }
        }
    }
}
