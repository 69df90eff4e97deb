//! Generated inputs of the indexer, and the scores that they should get.

use anyhow::{Result, ensure};
use ggml_topk::{HEAD_SIZE, KeyType, bf16, f16};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rand_distr::StandardNormal;
use rayon::prelude::*;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Mask {
    /// No mask at all
    Absent,
    /// Zeros
    Open,
    /// The queries are spread evenly over the context, and none sees past itself
    Causal,
    /// Runs hidden from every query, random cells hidden from one, and non-zero terms elsewhere
    Patchy,
}

impl std::fmt::Display for Mask {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.pad(&format!("{self:?}").to_lowercase())
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub key_type: KeyType,
    pub heads: usize,
    pub queries: usize,
    pub streams: usize,
    pub mask_streams: usize,
    pub cols: usize,
    pub mask: Mask,
    /// Whether to use small integers, which no backend rounds, and few distinct keys, so that scores tie.
    pub integers: bool,
    /// The gap after each head, key, or row of the weights or the mask, in units of its alignment.
    pub padding: usize,
}

pub struct Inputs {
    pub spec: Spec,
    pub q: Vec<f32>,
    pub keys: Vec<u8>,
    pub weights: Vec<f32>,
    /// The bits of f16 values.
    pub mask: Vec<u16>,
}

impl Spec {
    pub fn rows(&self) -> usize {
        self.queries * self.streams
    }

    /// The elements from one head, key, row of the weights and row of the mask to the next.
    pub fn pitches(&self) -> [usize; 4] {
        let Self { key_type, heads, cols, padding, .. } = *self;
        [HEAD_SIZE + 4 * padding, key_type.size() + 16 * padding, heads + padding, cols + padding]
    }

    fn number(&self, rng: &mut SmallRng) -> f32 {
        if self.integers { rng.random_range(-2..=2) as f32 } else { rng.sample(StandardNormal) }
    }

    fn key(&self, bytes: &mut [u8], rng: &mut SmallRng) {
        let half = |value: f32| f16::from_f32(value).to_le_bytes();
        match self.key_type {
            KeyType::F32 => bytes.as_chunks_mut().0.fill_with(|| self.number(rng).to_le_bytes()),
            KeyType::F16 => bytes.as_chunks_mut().0.fill_with(|| half(self.number(rng))),
            KeyType::Bf16 => {
                bytes.as_chunks_mut().0.fill_with(|| bf16::from_f32(self.number(rng)).to_le_bytes())
            }
            // 0x38 is 1 and 0x40 is 2.
            KeyType::F8E4m3 if self.integers => {
                bytes.fill_with(|| [0, 0x38, 0x40, 0xb8, 0xc0][rng.random_range(0..5)])
            }
            KeyType::F8E4m3 => bytes.fill_with(|| rng.random_range(0..0x48) | rng.random::<u8>() & 0x80),
            quantised => {
                rng.fill(bytes);
                let factors = if matches!(quantised, KeyType::Q4_1 | KeyType::Q5_1) { 2 } else { 1 };
                for block in bytes.chunks_mut(quantised.size() / 4) {
                    let shrink = if self.integers { 1.0 } else { 0.03 };
                    block.as_chunks_mut().0[..factors].fill_with(|| half(shrink * self.number(rng)));
                }
            }
        }
    }

    fn term(&self, row: usize, col: usize, rng: &mut SmallRng) -> f32 {
        match self.mask {
            Mask::Causal if col * self.queries >= (row % self.queries + 1) * self.cols => f32::NEG_INFINITY,
            Mask::Patchy if col / 397 % 3 != row / self.queries % 3 || rng.random_ratio(1, 4) => {
                f32::NEG_INFINITY
            }
            Mask::Patchy => self.number(rng),
            _ => 0.0,
        }
    }
}

/// Rows of `pitch` elements, each filled from its own random generator.
fn rows<T: Copy + Send>(
    count: usize,
    pitch: usize,
    blank: T,
    seed: u64,
    fill: impl Fn(usize, &mut [T], &mut SmallRng) + Sync,
) -> Vec<T> {
    let mut all = vec![blank; count * pitch];
    let rng = |row: usize| SmallRng::seed_from_u64(seed << 32 ^ row as u64);
    all.par_chunks_mut(pitch).enumerate().for_each(|(row, items)| fill(row, items, &mut rng(row)));
    all
}

impl Inputs {
    /// The gaps that `padding` leaves hold NaN, which spoils any score that reads one.
    pub fn new(spec: Spec, seed: u64) -> Self {
        let [head, key, weights, mask] = spec.pitches();
        let numbers = |count, width, pitch, seed| {
            rows(count, pitch, f32::NAN, seed, |_, row, rng| row[..width].fill_with(|| spec.number(rng)))
        };
        let mask_rows = if spec.mask == Mask::Absent { 0 } else { spec.queries * spec.mask_streams };
        Self {
            spec,
            q: numbers(spec.rows() * spec.heads, HEAD_SIZE, head, 4 * seed),
            weights: numbers(spec.rows(), spec.heads, weights, 4 * seed + 1),
            keys: rows(spec.cols * spec.streams, key, 0xFF, 4 * seed + 2, |_, key, rng| {
                if spec.integers {
                    *rng = SmallRng::seed_from_u64(seed << 8 | rng.random_range(0..100));
                }
                spec.key(&mut key[..spec.key_type.size()], rng);
            }),
            mask: rows(mask_rows, mask, 0xFFFF, 4 * seed + 3, |row, terms, rng| {
                for (col, term) in terms[..spec.cols].iter_mut().enumerate() {
                    *term = f16::from_f32(spec.term(row, col, rng)).to_bits();
                }
            }),
        }
    }

    /// Compares a cell's score with one in double precision, by the bound of `docs/indexer.md`.
    pub fn verify(&self, row: usize, col: usize, given: f32, tensor_cores: bool) -> Result<()> {
        let Spec { key_type, heads, queries, mask_streams, cols, integers, .. } = self.spec;
        let [head_pitch, key_pitch, weights_pitch, mask_pitch] = self.spec.pitches();
        let term = self.mask.get(row % (queries * mask_streams) * mask_pitch + col);
        let mut right = term.map_or(0.0, |&bits| f16::from_bits(bits).to_f64());
        let mut magnitude = 0.0;
        if right != f64::NEG_INFINITY {
            magnitude = right.abs();
            let key =
                key_type.decode(&self.keys[(row / queries * cols + col) * key_pitch..][..key_type.size()]);
            let size = |value: f32| f64::from(value.abs().max(f16::MIN_POSITIVE.into()));
            for (head, &weight) in self.weights[row * weights_pitch..][..heads].iter().enumerate() {
                let pairs = self.q[(row * heads + head) * head_pitch..].iter().zip(key);
                let (dot, sizes) = pairs.fold((0.0, 0.0), |(dot, sizes), (&q, key)| {
                    (dot + f64::from(q) * f64::from(key), sizes + size(q) * size(key))
                });
                right += f64::from(weight) * f64::max(dot, 0.0);
                magnitude += f64::from(weight.abs()) * sizes;
            }
        }
        let bound = magnitude
            * if integers {
                0.0
            } else if tensor_cores {
                1e-3
            } else {
                1e-5
            };
        let close = (right - bound..=right + bound).contains(&given.into());
        ensure!(close, "row {row}, column {col}: the score is {given}, not within {bound:e} of {right}");
        Ok(())
    }
}
