//! Seeded rows of scores, from ordinary to hostile.

use super::matrix::encode;
use ggml_topk::Format;
use rand::Rng;
use rand_distr::StandardNormal;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum Data {
    /// Standard normal.
    Normal,
    /// One value.
    Equal,
    /// The integers 0 to 15.
    Few,
    /// Uniform in [1, 1.001).
    Narrow,
    Ascending,
    Descending,
    /// A sawtooth whose period is a power of two, with a little noise.
    Periodic,
    /// Runs of correlated neighbours.
    Clustered,
    /// Normal, with 90% -inf at random places.
    Masked,
    /// A normal prefix of fewer than k cells, then -inf.
    Causal,
    /// One run of about k high cells, which a sparse sample misses or overrates.
    Burst,
    /// Any bit pattern.
    Bits,
    /// The smallest subnormals, of both signs.
    Subnormal,
    /// Mostly NaNs with any payload; infinities, zeros and the largest numbers, of both signs.
    Special,
    /// Distinct neighbours of 1.0, shuffled: they share all their leading bits.
    Crowded,
    /// NaNs of both signs, but 1.0 in the last 10 cells.
    Nan,
    /// Zeros of alternating sign, but 1.0 in every 128th cell.
    Zeros,
    /// Positive NaNs alone.
    Invalid,
    /// Normal, times 1e-40.
    Tiny,
    /// Ascending, with 8 huge cells where a sample that kept to fixed places would look.
    Spiked,
}

impl Data {
    /// The bits of each cell of a row.
    pub fn row(self, format: Format, cols: usize, k: usize, seed: u64) -> impl Iterator<Item = u32> {
        let mut rng = super::rng(seed);
        let bits = move |value: f32| encode(format, value);
        let (sign, infinity, one) = (bits(-0.0), bits(f32::INFINITY), bits(1.0));
        let (prefix, burst) = (rng.random_range(0..k), rng.random_range(0..cols));
        let burst = burst..burst + rng.random_range(k / 2..=2 * k);
        let period = 32usize << rng.random_range(0..8);
        let spikes: [usize; 8] = std::array::from_fn(|n| unsalted_sample(n, cols));
        let mut drift = 0.0;
        (0..cols).map(move |i| {
            let mut normal = || rng.sample::<f32, _>(StandardNormal);
            match self {
                Self::Normal => bits(normal()),
                Self::Equal => one,
                Self::Few => bits(rng.random_range(0..16) as f32),
                Self::Narrow => bits(rng.random_range(1.0..1.001)),
                Self::Ascending => bits(i as f32 / cols as f32),
                Self::Descending => bits((cols - i) as f32 / cols as f32),
                Self::Periodic => bits((i % period) as f32 + 0.1 * normal()),
                Self::Clustered => {
                    drift = 0.995 * drift + 0.1 * normal();
                    bits(drift)
                }
                Self::Masked => {
                    let score = normal();
                    if rng.random_ratio(9, 10) { sign | infinity } else { bits(score) }
                }
                Self::Causal if i < prefix => bits(normal()),
                Self::Causal => sign | infinity,
                Self::Burst => bits(normal() + if burst.contains(&i) { 10.0 } else { 0.0 }),
                Self::Bits => rng.random::<u32>() & (sign | (sign - 1)),
                Self::Subnormal => rng.random::<u32>() & (sign | 63),
                Self::Special => {
                    let rare = [infinity, infinity - 1, 0, 1];
                    let pick = rng.random_range(0..(4 * cols / k).max(8));
                    let size =
                        rare.get(pick).copied().unwrap_or_else(|| rng.random_range(infinity + 1..sign));
                    size | (rng.random::<u32>() & sign)
                }
                Self::Crowded => one + (i * 40503 % cols.next_power_of_two().min(sign as usize / 4)) as u32,
                Self::Nan if i + 10 >= cols => one,
                Self::Nan => bits(f32::NAN) | (sign * (i as u32 % 2)),
                Self::Zeros if i.is_multiple_of(128) => one,
                Self::Zeros => sign * (i as u32 % 2),
                Self::Invalid => bits(f32::NAN),
                Self::Tiny => bits(1e-40 * normal()),
                Self::Spiked if spikes.contains(&i) => bits(1000.0 + i as f32 / 16.0),
                Self::Spiked => bits(i as f32 / cols as f32),
            }
        })
    }
}

/// The first cell of the CPU backend's `n`th sampled piece, for a small k and no salt.
fn unsalted_sample(n: usize, cols: usize) -> usize {
    let pieces = cols / 16;
    let stratum = pieces / (pieces / 48).clamp(1, 512);
    let scrambled = (n as u32).wrapping_mul(0x9E37_79B9);
    let scrambled = (scrambled ^ scrambled >> 15).wrapping_mul(0x85EB_CA6B);
    16 * (n * stratum + ((u64::from(scrambled) * stratum as u64) >> 32) as usize)
}
