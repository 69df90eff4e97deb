//! The kernels in the emulator, on machines small enough that short rows reach every arm.

#![cfg(all(feature = "emu", topk_radix, topk_argsort))]

#[path = "support/machines.rs"]
mod machines;
#[path = "support/random.rs"]
mod random;

use ggml_topk::emu::ARMS;
use ggml_topk::{Algo, Backend, Cell, Flags, Order, TopK, bf16, f16, reference};
use machines::{Skipped, assert_every_barrier_is_needed, assert_reached, machine};
use random::{Random, seeds};
use std::collections::BTreeSet;

const WIDTHS: [Backend; 2] = [Backend::Emu32, Backend::Emu64];

fn scores(random: &mut Random, count: usize) -> Vec<f32> {
    let specials =
        [f32::NAN, -f32::NAN, f32::INFINITY, f32::NEG_INFINITY, 0.0, -0.0, 1e-45, -1e-45, f32::MAX, 1.0];
    let (kind, period, common) = (random.below(11), random.size(2048), random.pick(&specials));
    let mut level = 0.0;
    let cell = |i: usize| match kind {
        0 => random.bell(),
        1 => i as f32,
        2 => -(i as f32),
        3 => common,
        4 => random.pick(&specials),
        5 => f32::from_bits(random.bits()),
        6 => f32::from_bits(0x3f80_0000 + random.below(period) as u32),
        7 => (i % period) as f32,
        8 if random.below(period) > 0 => common,
        8 => random.bell(),
        _ => {
            level = if random.below(period) == 0 { 4.0 * random.bell() } else { level };
            level + random.bell() / 8.0
        }
    };
    (0..count).map(cell).collect()
}

/// Panics unless the call gives the reference's indices and the cells' own values.
fn assert_exact<T: Cell>(
    call: TopK,
    input: &[T],
    [cols, k]: [usize; 2],
    lengths: Option<&[i32]>,
    order: Order,
) {
    let rows = input.len() / cols;
    let (mut indices, mut values) = (vec![-7; rows * k], vec![-7.0; rows * k]);
    call.order(order)
        .select(input, lengths, &mut indices, Some(&mut values))
        .unwrap_or_else(|e| panic!("{call:?}: {e}"));
    for (row, cells) in input.chunks(cols).enumerate() {
        let length = lengths.map_or(cols, |lengths| lengths[row].clamp(0, cols as i32) as usize);
        let (indices, values) = (&mut indices[row * k..][..k], &values[row * k..][..k]);
        for (&index, value) in indices.iter().zip(values) {
            let cell = usize::try_from(index).map_or(f32::NEG_INFINITY, |index| cells[index].into());
            assert!(
                value.to_bits() == cell.to_bits() || value.is_nan() && cell.is_nan(),
                "{call:?} row {row}"
            );
        }
        if order == Order::Any {
            indices[..k.min(length)].sort_unstable();
        }
        assert!(
            indices == reference::top_k(&cells[..length], k, order),
            "{call:?} {order} row {row} of {length}"
        );
    }
}

/// A seeded call on a seeded machine.
fn random_call(seed: u64, backend: Backend, skipped_barrier: &Skipped) -> BTreeSet<String> {
    let random = &mut Random::new(seed);
    let (multiprocessors, threads) = (random.pick(&[1, 1, 4, 16]), random.pick(&[64, 128, 256]));
    let mut machine = machine(seed, multiprocessors, threads, random.pick(&[16, 28, 64]));
    machine.skipped_barrier.clone_from(skipped_barrier);

    let algo = if random.below(10) == 0 { Algo::Argsort } else { Algo::Radix };
    let cols = if random.below(3) == 0 { random.size(4096) } else { 1 + random.below(30_000) };
    let (rows, k) = (random.pick(&[1, 1, 1, 2, 5]), random.size(cols.min(8192)));
    let lengths: Vec<i32> = (0..rows).map(|_| random.size(2 * cols) as i32 - 2).collect();
    let lengths = (random.below(4) == 0).then_some(&lengths[..]);
    let flags = random.pick(&[Flags::NONE, Flags::PLAIN_ROUTE]);
    let call = TopK::new(rows, cols, k).backend(backend).algo(algo).flags(flags);

    let (order, skew, format) = (random.pick(Order::ALL), random.below(8), random.below(4));
    let cells = scores(random, skew + rows * cols);
    fn narrow<T>(cells: &[f32], convert: fn(f32) -> T) -> Vec<T> {
        cells.iter().copied().map(convert).collect()
    }
    machine.run(|| match format {
        0 => assert_exact(call, &narrow(&cells, f16::from_f32)[skew..], [cols, k], lengths, order),
        1 => assert_exact(call, &narrow(&cells, bf16::from_f32)[skew..], [cols, k], lengths, order),
        _ => assert_exact(call, &cells[skew..], [cols, k], lengths, order),
    })
}

/// A row whose sample is as misleading as can be: the sampled vectors hold its only high cells.
fn misleading_sample(seed: u64, backend: Backend, skipped_barrier: &Skipped) -> BTreeSet<String> {
    let (threads, passes, k) = (256, 8, 512);
    let cols = 16 * threads * passes;
    // A row for each multiprocessor, so that none is split.
    let mut cells = vec![0.0f32; 2 * cols + 3];
    let skew = cells.as_ptr().align_offset(16);
    let rows = &mut cells[skew..][..2 * cols];
    let warp = if backend == Backend::Emu64 { 64 } else { 32 };
    let chunk = 16 * warp;
    for (stratum, cells) in rows[..cols].chunks_mut(chunk * passes).enumerate() {
        // The first chunk of a `Scan` in kernels/topk/scan.h.
        let first = ((stratum as u32).wrapping_mul(0x9e37_79b9) as usize * passes) >> 32;
        for (vector, cell) in cells[chunk * first..][..chunk].iter_mut().step_by(4).enumerate() {
            *cell = (1 + stratum * chunk + vector) as f32;
        }
    }
    let mut machine = machine(seed, 2, threads as u32, 64);
    machine.skipped_barrier.clone_from(skipped_barrier);
    machine.run(|| assert_exact(TopK::new(2, cols, k).backend(backend), rows, [cols, k], None, Order::Index))
}

/// A row whose winners are all dealt to a few of its parts, which cannot report them all.
fn lopsided_deal(seed: u64, backend: Backend, skipped_barrier: &Skipped) -> BTreeSet<String> {
    let random = &mut Random::new(seed);
    let (cols, k) = (20_000 + random.below(9), 300 + random.below(700));
    let (call, mut machine) = (TopK::new(1, cols, k).backend(backend), machine(seed, 4, 256, 64));
    let reached = machine.run(|| call.select(&vec![0f32; cols], None, &mut vec![0; k], None).unwrap());
    let deal = reached.iter().find_map(|name| name.strip_prefix("deal ")?.split_once(' ')).unwrap();
    let (parts, piece): (usize, usize) = (deal.0.parse().unwrap(), 4 * deal.1.parse::<usize>().unwrap());

    // Later parts are higher, so each overflows the buffer again as it is read.
    let favoured = [random.below(parts), random.below(parts), random.below(parts)];
    let mut cells = scores(random, cols + 3);
    let skew = cells.as_ptr().align_offset(16);
    let row = &mut cells[skew..][..cols];
    for (round, pieces) in (0u32..).zip(row.chunks_mut(parts * piece)) {
        // `Part` in kernels/topk/split.h.
        let turn = ((round / 4).wrapping_mul(0x9e37_79b9) as usize * parts) >> 32;
        for part in favoured {
            let piece = pieces.iter_mut().skip((part + turn) % parts * piece).take(piece);
            piece.for_each(|cell| *cell += 1e5 * (1 + part) as f32);
        }
    }
    machine.skipped_barrier.clone_from(skipped_barrier);
    let order = random.pick(Order::ALL);
    machine.run(|| assert_exact(call, row, [cols, k], None, order))
}

fn workload(backend: Backend, skipped_barrier: &Skipped) -> BTreeSet<String> {
    let case = |seed| match seed % 32 {
        0 => misleading_sample,
        1 | 2 => lopsided_deal,
        _ => random_call,
    };
    seeds(1200).flat_map(|seed| case(seed)(seed, backend, skipped_barrier)).collect()
}

fn assert_every_arm_is_exact(backend: Backend) {
    let reached = workload(backend, &None);
    let kernels =
        ["lanes", "resident", "rows", "split", "merge", "count", "write", "order", "interleave", "argsort"];
    let arms =
        ARMS.into_iter().filter(|arm| !["packed_tile", "rescue", "wide_range", "eviction"].contains(arm)); // other ops'
    assert_reached(&reached, &kernels.into_iter().chain(arms).collect::<Vec<_>>());
}

#[test]
fn every_arm_is_exact_at_width_32() {
    assert_every_arm_is_exact(Backend::Emu32);
}

#[test]
fn every_arm_is_exact_at_width_64() {
    assert_every_arm_is_exact(Backend::Emu64);
}

#[test]
fn plans_for_a_large_card_are_exact() {
    let shapes =
        [(1, 200_000, 2048), (3, 65_536, 2048), (1, 151_936, 40), (70, 20_000, 512), (1, 600_000, 2048)];
    for (seed, (rows, cols, k)) in (0..).zip(shapes) {
        let cells = scores(&mut Random::new(seed), rows * cols);
        let call = TopK::new(rows, cols, k).backend(WIDTHS[seed as usize % 2]);
        machine(seed, 132, 1024, 227).run(|| assert_exact(call, &cells, [cols, k], None, Order::Index));
    }
}

#[test]
fn removing_any_barrier_is_caught() {
    let workload = |skipped: &Skipped| drop(workload(Backend::Emu32, skipped));
    assert_every_barrier_is_needed(&["primitives", "topk"], 14, workload);
}
