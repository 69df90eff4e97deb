//! Seeded choices, for every property test.

#![allow(dead_code, reason = "each test takes what it needs")]

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

pub struct Random {
    pub seed: u64,
    pub generator: SmallRng,
}

impl Random {
    pub fn new(seed: u64) -> Self {
        Self { seed, generator: SmallRng::seed_from_u64(seed) }
    }

    pub fn bits(&mut self) -> u32 {
        self.generator.random()
    }

    pub fn below(&mut self, end: usize) -> usize {
        self.generator.random_range(0..end)
    }

    pub fn pick<T: Copy>(&mut self, choices: &[T]) -> T {
        choices[self.below(choices.len())]
    }

    /// From 1 to `most`, with every magnitude about as likely.
    pub fn size(&mut self, most: usize) -> usize {
        let magnitude = self.below(most.ilog2() as usize + 2);
        1 + self.below(most.min(1 << magnitude))
    }

    /// From 0 to below 1.
    pub fn unit(&mut self) -> f32 {
        self.generator.random()
    }

    pub fn bell(&mut self) -> f32 {
        (0..4).map(|_| self.unit() - 0.5).sum()
    }
}

/// The seeds of a test. `GGML_TOPK_TEST_CALLS` makes it run longer.
pub fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("GGML_TOPK_TEST_CALLS").map_or(usual, |calls| calls.parse().unwrap())
}
