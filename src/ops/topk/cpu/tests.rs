//! Every instruction set that this CPU has, where the public API only reaches the best.

use super::filter::{Bits, Filter, WORD};
use super::guess::{MAX_PIECES, SAMPLE_STRIDE, salt, sampled_piece};
use super::key::Keyed;
use super::scan::GUESSES;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::ops::topk::{Buffers, Outputs};
use crate::random::Random;
use crate::workers::Threads;
use crate::{Backend, Cell, Order, TopK, bf16, f16, reference};
use fearless_simd::{Level, dispatch, i32x4, prelude::*};

fn levels() -> Vec<Level> {
    let best = Level::new();
    let mut levels = vec![best];
    #[cfg(feature = "test-portable")]
    levels.insert(0, Level::fallback());
    #[cfg(any(target_arch = "x86", target_arch = "x86_64"))]
    levels.extend(
        [
            best.as_sse2().map(Level::Sse2),
            best.as_sse4_2().map(Level::Sse4_2),
            best.as_avx2().map(Level::Avx2),
        ]
        .into_iter()
        .flatten(),
    );
    levels.dedup_by_key(|level| std::mem::discriminant(level));
    levels
}

#[track_caller]
fn assert_selects<T: Cell>(row: &[T], k: usize, order: Order, threads: usize) {
    let (top, right) = (TopK::new(1, row.len(), k).order(order), reference::top_k(row, k, order));
    let shape = top.shape::<T>().unwrap();
    let mut exec = Exec { threads: Threads::Own(threads), ..Exec::new(Backend::Cpu) };
    let plan = super::CpuPlan::new(&shape, exec.threads).unwrap();
    let mut scratch = vec![0x7B_u8; plan.scratch_size()];
    exec.scratch = scratch.as_mut_ptr();
    for level in levels() {
        let mut indices = vec![-7; k];
        let outputs = Outputs::packed(indices.as_mut_ptr(), std::ptr::null_mut(), k);
        let buffers = Buffers { outputs, ..Buffers::reading(row.as_ptr().cast(), 0) };
        // SAFETY: the slices have the shape's sizes, and the scratch has the size that was asked for.
        unsafe { plan.run_with(level, &buffers, &exec) };
        assert!(indices == right, "{level:?}: {k} of {} {} in {order} order", row.len(), T::FORMAT);
    }
}

#[test]
fn random_rows() {
    let mut random = Random::new(1);
    for round in 0..900 {
        let (cols, skip) = (random.size(40_000), random.below(32));
        let (k, spread) = (random.size(cols), random.size(1 << 31));
        // Bits that start at a boundary between kinds of value, or anywhere.
        let bases = [0, 0x8000_0000, 0x7F7F_FFF0, 0xFF7F_FFF0, 0x7C00_0000, 0xFBFF_0000, random.bits()];
        let base = random.pick(&bases);
        let mut bits = |i: usize| match round % 5 {
            0 => base.wrapping_add((i * (spread / cols)) as u32),
            1 => base.wrapping_add(random.below(spread) as u32) ^ (random.below(2) as u32) << 31,
            2 if random.below(20) > 0 => base,
            _ => base.wrapping_add(random.below(spread) as u32),
        };
        let bits: Vec<u32> = (0..skip + cols).map(&mut bits).collect();
        let halves = bits.iter().map(|bits| (bits >> 16) as u16);
        let order = random.pick(Order::ALL);
        match round % 3 {
            0 => assert_selects(&halves.map(f16::from_bits).collect::<Vec<_>>()[skip..], k, order, 1),
            1 => assert_selects(&halves.map(bf16::from_bits).collect::<Vec<_>>()[skip..], k, order, 1),
            _ => {
                assert_selects(&bits.into_iter().map(f32::from_bits).collect::<Vec<_>>()[skip..], k, order, 1)
            }
        }
    }
}

#[test]
fn a_guess_that_is_too_high_is_found_out() {
    // Only the sampled pieces score, so far fewer than k cells pass.
    for (width, stratum, threads) in [(1, SAMPLE_STRIDE, 1), (4, SAMPLE_STRIDE, 1), (16, 520, 2)] {
        for (background, misled) in [(-1.0, 1), (f32::NAN, 1), (-1.0, GUESSES)] {
            let mut row = vec![background; MAX_PIECES * stratum * width];
            for attempt in 0..misled {
                let salt = salt(&row, attempt);
                (0..MAX_PIECES).for_each(|n| row[sampled_piece(n, stratum, salt) * width] = n as f32);
            }
            assert_selects(&row, 2_000, Order::Index, threads);
        }
    }
}

#[test]
fn every_16_bit_cell_has_the_right_key_and_mark() {
    fn check<T: Keyed<Bits = i16>>(from_bits: fn(u16) -> T) {
        let key = |bits: i16| dispatch!(Level::new(), simd => T::keys(i32x4::splat(simd, bits.into()))[0]);
        let mut all: Vec<i16> = (i16::MIN..=i16::MAX).collect();
        let cells: Vec<T> = all.iter().map(|&bits| from_bits(bits as u16)).collect();
        let ranking = reference::top_k(&cells, cells.len(), Order::Value);
        let unsorted = all.clone();
        all.sort_by_key(|&bits| -key(bits));
        assert!(ranking.iter().map(|&index| unsorted[index as usize]).eq(all.iter().copied()));

        for (level, threshold) in levels().into_iter().flat_map(|level| {
            [T::NAN, -T::INFINITY, -77, -1, 0, 1, T::INFINITY - 1, T::INFINITY]
                .map(|threshold| (level, threshold))
        }) {
            for word in all.as_chunks::<WORD>().0 {
                let filter = Filter::new::<T>(threshold);
                let (mask, any) =
                    dispatch!(level, simd => (filter.mask(simd, word), i16::any_passing(simd, word, filter)));
                assert_eq!(any, mask != 0);
                if threshold < 0 {
                    let failing = dispatch!(level, simd => Filter::opposite::<T>(threshold).mask(simd, word));
                    let is_spared = |n: usize| word[n] > 0 && key(word[n]) == T::NAN;
                    assert_eq!(!(failing ^ mask), (0..WORD).map(|n| u64::from(is_spared(n)) << n).sum());
                }
                for (n, &bits) in word.iter().enumerate() {
                    let passes = key(bits) > threshold;
                    let widened = Filter::widened::<T>(threshold);
                    let wide =
                        dispatch!(level, simd => widened.passing(i32x4::splat(simd, bits.into())).any_true());
                    assert_eq!(wide, passes);
                    assert_eq!(
                        mask >> n & 1 == 1,
                        passes,
                        "{level:?}: {bits:#x} at the threshold {threshold}"
                    );
                }
            }
        }
    }
    check(f16::from_bits);
    check(bf16::from_bits);
}
