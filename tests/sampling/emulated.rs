//! The kernels in the emulator, on machines small enough that short rows reach every one.

use crate::machines::{Skipped, assert_every_barrier_is_needed, assert_reached, machine};
use crate::random::{Random, seeds};
use crate::seeded::{call, small_call};
use ggml_topk::Backend;
use std::collections::BTreeSet;

fn workload(backend: Backend, skipped_barrier: &Skipped) -> BTreeSet<String> {
    let seeded_call = |seed| {
        let random = &mut Random::new(seed);
        let (multiprocessors, threads) = (random.pick(&[1, 4, 16]), random.pick(&[64, 128, 256, 256]));
        let mut machine = machine(seed, multiprocessors, threads, random.pick(&[16, 28, 64, 64]));
        machine.skipped_barrier.clone_from(skipped_barrier);
        machine.run(|| small_call(random, backend))
    };
    seeds(800).flat_map(seeded_call).collect()
}

fn assert_every_kernel_is_exact(backend: Backend) {
    let reached = workload(backend, &None);
    let kernels = ["draftrows", "draftsplit", "draftmerge", "draftfinish", "samplerows", "samplemerge"];
    assert_reached(&reached, &kernels);
    assert_reached(&reached, &["refill", "repair", "shortcut"]);
}

#[test]
fn every_kernel_is_exact_at_width_32() {
    assert_every_kernel_is_exact(Backend::Emu32);
}

#[test]
fn every_kernel_is_exact_at_width_64() {
    assert_every_kernel_is_exact(Backend::Emu64);
}

/// With little shared memory, tokens share the bits of the filter.
#[test]
fn real_vocabularies_are_exact_on_large_and_small_cards() {
    for seed in seeds(800).step_by(20) {
        let random = &mut Random::new(seed);
        let (backend, rows) = (random.pick(&[Backend::Emu32, Backend::Emu64]), random.pick(&[1, 1, 3]));
        let cols = random.pick(&[100_003, 248_320, 262_144, 262_145, 600_000]);
        machine(seed, 132, 1024, random.pick(&[16, 48, 227, 227])).run(|| call(random, backend, rows, cols));
    }
}

#[test]
fn removing_any_barrier_is_caught() {
    assert_every_barrier_is_needed(&["draft", "sample"], 12, |skipped| {
        drop(workload(Backend::Emu32, skipped))
    });
}
