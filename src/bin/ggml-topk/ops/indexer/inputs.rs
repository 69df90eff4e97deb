//! Generated inputs of the indexer, and the scores that they should get.

use super::sight::{Apart, Mask, Sequences};
use crate::input::cache::{self, Pages};
use crate::input::{self, rows};
use anyhow::{Result, ensure};
use ggml_topk::{KeyType, f16};
use rand::Rng;
use rand::rngs::SmallRng;
use std::collections::HashSet;

/// An operand that may be scaled far up or down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Operand {
    Q,
    Keys,
    Weights,
    Mask,
}

#[derive(Clone, Copy, Debug)]
pub struct Spec {
    pub key_type: KeyType,
    pub heads: usize,
    pub head_size: usize,
    pub queries: usize,
    pub streams: usize,
    pub mask_streams: usize,
    pub cols: usize,
    pub mask: Mask,
    pub sequences: Sequences,
    /// If not 0, the streams share shuffled pages of this many keys.
    pub page_size: usize,
    pub key_scales: bool,
    /// Each row is kept to this many random blocks of this many cells, unless both are 0.
    pub candidates: [usize; 2],
    /// Whether to use small integers, which no backend rounds, and few distinct keys, so that scores tie.
    pub integers: bool,
    /// Its numbers are multiplied by this.
    pub scaled: (Operand, f32),
    /// The gap after each head, key, or row of the weights or the mask, in units of its alignment.
    pub padding: usize,
}

/// An array that the call does without is empty.
pub struct Inputs {
    pub spec: Spec,
    pub q: Vec<f32>,
    pub keys: Vec<u8>,
    pub key_scales: Vec<f32>,
    pub pages: Pages,
    pub weights: Vec<f32>,
    /// The bits of f16 values.
    pub mask: Vec<u16>,
    pub visible: Vec<u32>,
    pub sequences: Vec<i32>,
    pub candidates: Vec<i32>,
    pub starts: Vec<i32>,
    pub lengths: Vec<i32>,
}

impl Spec {
    pub fn rows(&self) -> usize {
        self.queries * self.streams
    }

    /// The elements from one head, key, row of the weights and row of the mask to the next.
    pub fn pitches(&self) -> [usize; 4] {
        let Self { head_size, heads, cols, padding, .. } = *self;
        [head_size + 4 * padding, self.key_bytes() + 16 * padding, heads + padding, cols + padding]
    }

    pub fn key_bytes(&self) -> usize {
        self.key_type.row_size(self.head_size)
    }

    /// The rows of `visible` in a stream.
    pub fn bit_rows(&self) -> usize {
        match self.sequences.apart {
            Apart::Bits => self.queries,
            Apart::Shared => self.sequences.count,
            Apart::Mask | Apart::Starts => 0,
        }
    }

    fn scale(&self, operand: Operand) -> f32 {
        if self.scaled.0 == operand { self.scaled.1 } else { 1.0 }
    }

    fn number(&self, operand: Operand, rng: &mut SmallRng) -> f32 {
        self.scale(operand) * cache::number(self.integers, rng)
    }

    fn term(&self, row: usize, col: usize, rng: &mut SmallRng) -> f32 {
        let sequences = self.sequences;
        let own = || sequences.of_cell(col) == sequences.of_query(row % self.queries, self.queries);
        match self.mask {
            _ if sequences.count > 1 && sequences.apart == Apart::Mask && !own() => f32::NEG_INFINITY,
            Mask::Causal if col * self.queries >= (row % self.queries + 1) * self.cols => f32::NEG_INFINITY,
            Mask::Patchy if col / 397 % 3 != row / self.queries % 3 || rng.random_ratio(1, 4) => {
                f32::NEG_INFINITY
            }
            Mask::Patchy => self.number(Operand::Mask, rng),
            _ => 0.0,
        }
    }
}

impl Inputs {
    /// The gaps that `padding` leaves hold NaN, which spoils any score that reads one.
    pub fn new(spec: Spec, seed: u64) -> Self {
        let Spec { queries, streams, cols, sequences, page_size, .. } = spec;
        let [head, key, weights, mask] = spec.pitches();
        let numbers = |operand, count, width, pitch, seed| {
            rows(count, pitch, f32::NAN, seed, |_, row, rng| {
                row[..width].fill_with(|| spec.number(operand, rng))
            })
        };
        let mask_rows = if spec.mask == Mask::Absent { 0 } else { queries * spec.mask_streams };
        let by_row = |apart, entry: &dyn Fn(usize) -> usize| {
            let count = if sequences.apart == apart { spec.rows() } else { 0 };
            (0..count).map(|row| entry(sequences.of_query(row % queries, queries)) as i32).collect()
        };
        let rng = &mut input::rng(seed);
        let pages = Pages::new(page_size, streams, cols, rng);
        // Some are out of range, and some repeat.
        let blocks = cols.div_ceil(spec.candidates[1].max(1)) as i32;
        let candidates =
            (0..spec.rows() * spec.candidates[0]).map(|_| rng.random_range(-1..=blocks)).collect();
        let scale =
            |_| if spec.integers { rng.random_range(0..4) as f32 } else { rng.random_range(0.5..2.0) };
        Self {
            spec,
            q: numbers(Operand::Q, spec.rows() * spec.heads, spec.head_size, head, 4 * seed),
            weights: numbers(Operand::Weights, spec.rows(), spec.heads, weights, 4 * seed + 1),
            keys: rows(pages.stored, key, 0xFF, 4 * seed + 2, |_, key, rng| {
                if spec.integers {
                    *rng = input::rng(seed << 8 | rng.random_range(0..100));
                }
                let key = &mut key[..spec.key_bytes()];
                cache::fill(spec.key_type, key, spec.integers, spec.scale(Operand::Keys), rng);
            }),
            key_scales: (0..if spec.key_scales { pages.stored } else { 0 }).map(scale).collect(),
            pages,
            mask: rows(mask_rows, mask, 0xFFFF, 4 * seed + 3, |row, terms, rng| {
                for (col, term) in terms[..cols].iter_mut().enumerate() {
                    *term = f16::from_f32(spec.term(row, col, rng)).to_bits();
                }
            }),
            // Each stream of the mask gives its cells to other sequences.
            visible: rows(spec.bit_rows() * spec.mask_streams, cols.div_ceil(32), 0, 0, |row, words, _| {
                let own = sequences.of_query(row % spec.bit_rows(), spec.bit_rows());
                let owns =
                    |&col: &usize| (sequences.of_cell(col) + row / spec.bit_rows()) % sequences.count == own;
                (0..32 * words.len()).filter(owns).for_each(|col| words[col / 32] |= 1 << (col % 32));
            }),
            sequences: by_row(Apart::Shared, &|sequence| sequence),
            candidates,
            starts: by_row(Apart::Starts, &|sequence| sequence * cols / sequences.count),
            lengths: by_row(Apart::Starts, &|_| cols / sequences.count),
        }
    }

    /// Whether a row sees a cell, by its start, its length, its bits and its candidates.
    pub fn sees(&self, row: usize) -> impl Fn(usize) -> bool {
        let Spec { queries, mask_streams, cols, .. } = self.spec;
        let stated = |all: &[i32]| all.get(row).map(|&entry| entry.max(0) as usize);
        let start = stated(&self.starts).unwrap_or(0);
        let cells = start..start + stated(&self.lengths).unwrap_or(cols);
        let bit_row = row / queries % mask_streams * self.spec.bit_rows()
            + stated(&self.sequences).unwrap_or(row % queries);
        let words = self.visible.chunks(cols.div_ceil(32)).nth(bit_row);
        let [count, size] = self.spec.candidates;
        let blocks: HashSet<_> =
            self.candidates[row * count..][..count].iter().map(|&block| block as usize).collect();
        move |col| {
            cells.contains(&col)
                && words.is_none_or(|words| words[col / 32] >> (col % 32) & 1 == 1)
                && col.checked_div(size).is_none_or(|block| blocks.contains(&block))
        }
    }

    /// Compares a cell's score with one in double precision, by the bound of `docs/indexer.md`.
    pub fn verify(&self, row: usize, col: usize, seen: bool, given: f32, in_halves: bool) -> Result<()> {
        let Spec { key_type, heads, head_size, queries, mask_streams, .. } = self.spec;
        let [head_pitch, key_pitch, weights_pitch, mask_pitch] = self.spec.pitches();
        let term = self.mask.get(row % (queries * mask_streams) * mask_pitch + col);
        let mut right = term.map_or(0.0, |&bits| f16::from_bits(bits).to_f64());
        let mut magnitude = 0.0;
        if !seen {
            right = f64::NEG_INFINITY;
        } else if right != f64::NEG_INFINITY {
            magnitude = right.abs();
            let stored = self.pages.place(row / queries, col);
            let key = cache::decode(key_type, &self.keys[stored * key_pitch..], head_size);
            let scale = self.key_scales.get(stored).map_or(1.0, |&scale| f64::from(scale));
            let floor = |values: &[f32]| {
                values.iter().fold(0.0, |floor, value| f64::max(floor, f64::from(value.abs()) / 16384.0))
            };
            let (size, key_floor) = (|value: f32, floor| f64::from(value.abs()).max(floor), floor(&key));
            for (head, &weight) in self.weights[row * weights_pitch..][..heads].iter().enumerate() {
                let q = &self.q[(row * heads + head) * head_pitch..][..head_size];
                let q_floor = floor(q);
                let (dot, sizes) = q.iter().zip(&key).fold((0.0, 0.0), |(dot, sizes), (&q, &key)| {
                    (dot + f64::from(q) * f64::from(key), sizes + size(q, q_floor) * size(key, key_floor))
                });
                right += scale * f64::from(weight) * f64::max(dot, 0.0);
                magnitude += scale * f64::from(weight.abs()) * sizes;
            }
        }
        let bound = match (self.spec.integers, in_halves) {
            (true, _) => 0.0,
            (_, true) => magnitude / 1000.0 + 1e-40,
            _ => magnitude / 100_000.0 + 1e-40,
        };
        // A NaN that `--scale` puts in leaves nothing to compare.
        let close = (right - bound..=right + bound).contains(&given.into()) || (right + bound).is_nan();
        ensure!(close, "row {row}, column {col}: the score is {given:e}, not within {bound:e} of {right:e}");
        Ok(())
    }
}
