//! The kernels, on machines of many sizes.

use crate::cards::OTHER_CARDS;
use crate::machines::{Skipped, assert_every_barrier_is_needed, assert_reached, machine};
use crate::random::{Random, seeds};
use crate::{Problem, call_with, candidates_call, maxima_call, random_call, unscored_call};
use ggml_topk::{Backend, MmaKind, Order, f16};
use std::collections::BTreeSet;

/// Just enough to be sifted, where the largest block has 256 threads.
const SIFTED_COLS: usize = 12_300;

const HOPPER: (MmaKind, Backend, u32) = (MmaKind::Hopper, Backend::Emu32, 227);

/// A matrix that is over the cap, in rows that are long beside k.
fn sifted_call(random: &mut Random, backend: Backend) {
    let (heads, queries) = random.pick(&[(4, 14), (3, 2), (16, 3), (32, 2), (64, 2)]);
    let head_size = random.pick(&[64, 128, 256]);
    let (cols, k) = (SIFTED_COLS + 4 * random.below(100), random.pick(&[1, 20, 70]));
    call_with(random, backend, [heads, queries, 1, cols], head_size, k, 3 * queries * cols);
}

/// The sample of one query has nothing but winners, and that of another only losers.
fn misleading_call(backend: Backend) {
    let (cols, k) = (SIFTED_COLS, 40);
    let mut problem = Problem::with_head_size(5, [2, 3, 1, cols], 64);
    let is_sampled = |col: u32| {
        let mixed = (col / 64).wrapping_mul(0x9e37_79b9);
        (mixed ^ mixed >> 15).wrapping_mul(0x85eb_ca6b) >> 26 == col % 64
    };
    let terms =
        |term: f32| (0..cols as u32).map(move |col| f16::from_f32(if is_sampled(col) { term } else { 0.0 }));
    problem.mask = Some([4096.0, -4096.0, 0.0].into_iter().flat_map(terms).collect());
    let mut indices = vec![-7; 3 * k];
    let indexer = problem.indexer(k, Order::Index, backend).scratch_cap(70_000);
    indexer.select(&problem.inputs(), &mut indices, None).unwrap();
    assert_eq!(indices, problem.answer(k, Order::Index, false).0);
}

/// Several warps carry their picks through several chunks.
fn chunked_call(backend: Backend) {
    let (problem, k) = (Problem { mask: None, ..Problem::new(6, [1, 1, 1, 2500]) }, 500);
    let mut indices = vec![-7; k];
    let indexer = problem.indexer(k, Order::Index, backend).portable(true).scratch_cap(10_000);
    indexer.select(&problem.inputs(), &mut indices, None).unwrap();
    assert_eq!(indices, problem.answer(k, Order::Index, false).0);
}

fn workload((mma, backend, most_kb): (MmaKind, Backend, u32), skipped_barrier: &Skipped) -> BTreeSet<String> {
    let seeded_call = |seed| {
        let random = &mut Random::new(seed);
        let shared_kb = random.pick(&[28, 64, 99, 227, 227]).min(most_kb);
        let mut machine =
            machine(seed, random.pick(&[1, 2, 5, 40]), random.pick(&[256, 256, 256, 512]), shared_kb);
        machine.max_blocks = random.pick(&[machine.max_blocks, 65_535]);
        machine.skipped_barrier.clone_from(skipped_barrier);
        machine.mma = Some(mma);
        let sifts = shared_kb > 28 && machine.max_threads == 256;
        machine.run(|| match seed % 30 {
            1 | 2 if sifts => misleading_call(backend),
            4 | 5 => call_with(random, backend, [64, 5, 1, 400], 128, 20, 1 << 20),
            7 | 8 => call_with(random, backend, [32, 9, 1, 300], 128, 20, 1 << 20),
            10 => call_with(random, backend, [4, 2, 1, 3000], 64, 20, 1 << 20),
            29 => chunked_call(backend),
            turn if sifts && turn % 3 == 0 => sifted_call(random, backend),
            _ => random_call(random, backend),
        })
    };
    let seeded_call_of_an_option = |seed| {
        let mut machine = machine(seed, 2, 256, 64);
        machine.skipped_barrier.clone_from(skipped_barrier);
        let call = [unscored_call, maxima_call, candidates_call][seed as usize % 3];
        machine.run(|| call(&mut Random::new(seed), backend))
    };
    seeds(75).flat_map(seeded_call).chain(seeds(33).flat_map(seeded_call_of_an_option)).collect()
}

/// What every card must reach.
const NAMES: [&str; 11] = [
    "scoremany",
    "siftmany",
    "scoreportable",
    "carry",
    "shift",
    "picklisted",
    "pickseen",
    "blockmaxima",
    "markcandidates",
    "packed_tile",
    "rescue",
];

#[test]
fn random_calls_are_exact_on_hopper() {
    assert_reached(&workload(HOPPER, &None), &[&NAMES[..], &["scoredecode"]].concat());
}

#[test]
fn random_calls_are_exact_on_every_card_without_cp_async() {
    for card in OTHER_CARDS {
        assert_reached(&workload(card, &None), &NAMES);
    }
}

#[test]
fn removing_any_barrier_is_caught() {
    assert_every_barrier_is_needed(&["indexer"], 9, |skipped| drop(workload(HOPPER, skipped)));
}
