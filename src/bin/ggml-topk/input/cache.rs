//! A random KV cache, for the indexer, attention and gather.

use ggml_topk::ffi::GGML_TOPK_PACKED;
use ggml_topk::{KeyType, bf16, f16};
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;
use rand_distr::StandardNormal;

/// A standard normal number, or a small integer, which no backend rounds.
pub fn number(integers: bool, rng: &mut SmallRng) -> f32 {
    if integers { rng.random_range(-2..=2) as f32 } else { rng.sample(StandardNormal) }
}

/// Fills whole blocks with numbers of about that size, times `scale`, which `f8_e4m3` ignores.
pub fn fill(key_type: KeyType, bytes: &mut [u8], integers: bool, scale: f32, rng: &mut SmallRng) {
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

/// The first `size` numbers that `bytes` holds.
pub fn decode(key_type: KeyType, bytes: &[u8], size: usize) -> Vec<f32> {
    let mut numbers = vec![0.0; size];
    key_type.decode_row(&bytes[..key_type.row_size(size)], &mut numbers);
    numbers
}

/// Where each stream's cells are stored: in shuffled pages that all share, or with a page size of 0 one after another.
pub struct Pages {
    size: usize,
    cols: usize,
    pub table: Vec<i32>,
    /// The cells of the whole cache.
    pub stored: usize,
}

impl Pages {
    pub fn new(size: usize, streams: usize, cols: usize, rng: &mut SmallRng) -> Self {
        let count = if size == 0 { 0 } else { streams * cols.div_ceil(size) };
        let mut table: Vec<i32> = (0..count as i32).collect();
        table.shuffle(rng);
        Self { size, cols, table, stored: (streams * cols).max(count * size) }
    }

    pub fn place(&self, stream: usize, cell: usize) -> usize {
        match self.size {
            0 => stream * self.cols + cell,
            size => self.table[stream * self.cols.div_ceil(size) + cell / size] as usize * size + cell % size,
        }
    }

    /// The descriptor's `page_size` and `page_count`, and its stride between streams.
    pub fn describe(&self) -> [i64; 3] {
        [self.size as i64, self.table.len() as i64, if self.size == 0 { GGML_TOPK_PACKED } else { 0 }]
    }
}
