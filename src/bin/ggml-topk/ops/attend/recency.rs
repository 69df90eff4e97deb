//! Picks with the locality of a real model's, which random weights lack.

use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::SliceRandom;

/// The share of a token's picks that are not among the last 1, 2, 4 and 8 lists' worth of picked cells. They were
/// measured on Qwen3.8 Flash Next at 38K, by mochgolf/qsa-hisparse.
const MISSES: [(usize, f64); 4] = [(1, 0.34), (2, 0.17), (4, 0.071), (8, 0.024)];

/// All that can be picked, from the most recently picked on.
pub struct Recency(Vec<usize>);

impl Recency {
    pub fn new(count: usize, rng: &mut SmallRng) -> Self {
        let mut order: Vec<_> = (0..count).collect();
        order.shuffle(rng);
        Self(order)
    }

    /// `k` distinct picks, which must be there.
    pub fn pick(&mut self, k: usize, rng: &mut SmallRng) -> Vec<usize> {
        let mut taken = vec![false; self.0.len()];
        for _ in 0..k {
            let draw: f64 = rng.random();
            let first = MISSES.iter().take_while(|miss| draw < miss.1).last().map_or(0, |miss| miss.0 * k);
            let end = MISSES.iter().find(|miss| draw >= miss.1).map_or(usize::MAX, |miss| miss.0 * k);
            let places = if first + k <= taken.len() { first..end.min(taken.len()) } else { 0..taken.len() };
            let mut tries = std::iter::repeat_with(|| rng.random_range(places.clone()));
            let place = tries.find(|&place| !taken[place]).expect("there are k places or more");
            taken[place] = true;
        }
        let (mut picks, rest): (Vec<_>, Vec<_>) = self.0.iter().zip(taken).partition(|each| each.1);
        picks.shuffle(rng);
        self.0 = picks.iter().chain(&rest).map(|each| *each.0).collect();
        self.0[..k].to_vec()
    }
}
