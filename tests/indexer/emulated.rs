//! The kernels, on machines of many sizes.

use crate::machines::{Skipped, assert_every_barrier_is_needed, assert_reached, machine};
use crate::random::{Random, seeds};
use crate::random_call;
use ggml_topk::Backend;
use std::collections::BTreeSet;

fn workload(backend: Backend, skipped_barrier: &Skipped) -> BTreeSet<String> {
    let seeded_call = |seed| {
        let random = &mut Random::new(seed);
        let mut machine =
            machine(seed, random.pick(&[1, 2, 5, 40]), 256, random.pick(&[28, 64, 99, 227, 227]));
        machine.max_blocks = random.pick(&[machine.max_blocks, 65_535]);
        machine.skipped_barrier.clone_from(skipped_barrier);
        machine.run(|| random_call(random, backend))
    };
    seeds(60).flat_map(seeded_call).collect()
}

#[test]
fn random_calls_are_exact_at_width_32() {
    assert_reached(
        &workload(Backend::Emu32, &None),
        &["score4", "score32", "score64", "scoreportable", "carry"],
    );
}

#[test]
fn random_calls_are_exact_at_width_64() {
    assert_reached(&workload(Backend::Emu64, &None), &["scoreportable", "carry"]);
}

#[test]
fn removing_any_barrier_is_caught() {
    assert_every_barrier_is_needed(&["indexer"], 7, |skipped| drop(workload(Backend::Emu32, skipped)));
}
