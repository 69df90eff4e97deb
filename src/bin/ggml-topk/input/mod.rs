//! Inputs that several ops share.

pub mod cache;
mod data;
mod matrix;

pub use data::Data;
pub use matrix::{DeviceMatrix, Layout, Matrix, decode, encode, store};

use rand::SeedableRng;
use rand::rngs::SmallRng;
use rayon::prelude::*;

pub fn rng(seed: u64) -> SmallRng {
    SmallRng::seed_from_u64(seed)
}

/// Rows of `pitch` elements, each filled from its own random generator.
pub fn rows<T: Copy + Send>(
    count: usize,
    pitch: usize,
    blank: T,
    seed: u64,
    fill: impl Fn(usize, &mut [T], &mut SmallRng) + Sync,
) -> Vec<T> {
    let mut all = vec![blank; count * pitch];
    let rng = |row: usize| rng(seed << 32 ^ row as u64);
    all.par_chunks_mut(pitch).enumerate().for_each(|(row, items)| fill(row, items, &mut rng(row)));
    all
}
