//! The kernels, on machines of many sizes.

use crate::cards::OTHER_CARDS;
use crate::machines::{Skipped, assert_every_barrier_is_needed, assert_reached, machine};
use crate::random::{Random, seeds};
use crate::range::assert_range_is_kept;
use crate::{Problem, random_problem};
use ggml_topk::{Backend, Flags, KeyType, MmaKind};
use std::collections::BTreeSet;

const KERNELS: [&str; 8] = [
    "attendhopper",
    "attendwide",
    "attend512",
    "attend256",
    "attend128",
    "onewarp256",
    "onewarp128",
    "combine",
];

/// Each kernel, with and without conversion, on lists that are long enough to reuse every buffer.
fn workload(skipped_barrier: &Skipped) -> BTreeSet<String> {
    let (hopper, turing, pascal) = ((None, 227), (Some(MmaKind::Turing), 64), (Some(MmaKind::None), 48));
    let kernels = [
        ([128, 128], [1, 5, 300], 64, Flags::NONE, hopper),
        ([256, 256], [2, 9, 200], 1, Flags::NONE, hopper),
        ([256, 256], [5, 12, 400], 1, Flags::SMALL_SHARED_MEMORY, hopper),
        ([128, 128], [9, 16, 200], 1, Flags::NONE, hopper),
        ([576, 512], [1, 64, 330], 1, Flags::NONE, hopper),
        ([512, 512], [1, 60, 400], 1, Flags::SMALL_SHARED_MEMORY, hopper),
        ([576, 512], [1, 3, 150], 1, Flags::SMALL_SHARED_MEMORY, hopper),
        ([128, 128], [1, 3, 2500], 1, Flags::NONE, hopper),
        ([576, 512], [1, 64, 100], 1, Flags::NONE, turing),
        ([128, 128], [1, 5, 100], 1, Flags::NONE, pascal),
    ];
    let calls = kernels.into_iter().flat_map(|kernel| [(kernel, KeyType::F16), (kernel, KeyType::Q8_0)]);
    let seeded_call = |(seed, ((sizes, counts, sms, flags, (mma, shared_kb)), kind))| {
        let problem = Problem::new(&mut Random::new(seed), kind, sizes, counts);
        let mut machine = machine(seed, sms, 512, shared_kb);
        machine.mma = mma;
        machine.skipped_barrier.clone_from(skipped_barrier);
        machine.run(|| {
            if seed == 0 {
                problem.assert_gathers(problem.attention(Backend::Emu32));
            }
            problem.assert_attends(problem.attention(Backend::Emu32).flags(flags));
        })
    };
    (0..).zip(calls).flat_map(seeded_call).collect()
}

#[test]
fn every_kernel_attends() {
    let reached = workload(&None);
    assert_reached(&reached, &[&KERNELS[..], &["gather"]].concat());
    assert!(!reached.contains("wide_range"), "numbers that fit a half took the slow way");
}

#[test]
fn every_kernel_keeps_the_range_of_large_operands() {
    let on = |sms, flags| {
        let attend = |problem: &Problem| problem.attend(problem.attention(Backend::Emu32).flags(flags));
        machine(1, sms, 512, 227).run(|| assert_range_is_kept(attend))
    };
    let reached = [on(1, Flags::NONE), on(1, Flags::SMALL_SHARED_MEMORY), on(64, Flags::NONE)];
    assert_reached(&reached.into_iter().flatten().collect(), &[&KERNELS[..], &["wide_range"]].concat());
}

#[test]
fn every_card_without_cp_async_attends_and_keeps_the_range() {
    for (card, (mma, backend, shared_kb)) in (0..).zip(OTHER_CARDS) {
        let on = |sms, calls: &dyn Fn()| {
            let mut machine = machine(card, sms, 256, shared_kb);
            machine.mma = Some(mma);
            machine.run(calls)
        };
        let random_call = |seed| {
            let problem = random_problem(&mut Random::new(100 * card + seed));
            on([1, 3, 80][seed as usize % 3], &|| problem.assert_attends(problem.attention(backend)))
        };
        let large = on(2, &|| assert_range_is_kept(|problem| problem.attend(problem.attention(backend))));
        let names = ["attend512", "attend256", "attend128", "combine", "wide_range"];
        assert_reached(&seeds(12).flat_map(random_call).chain(large).collect(), &names);
    }
}

#[test]
fn random_calls_are_right_at_both_widths() {
    for seed in seeds(30) {
        let random = &mut Random::new(seed);
        let problem = random_problem(random);
        machine(seed, random.pick(&[1, 3, 80]), random.pick(&[256, 512]), random.pick(&[99, 163, 227])).run(
            || {
                problem.assert_attends(problem.attention(Backend::Emu32));
                problem.assert_gathers(problem.attention(random.pick(&[Backend::Emu32, Backend::Emu64])));
            },
        );
    }
}

#[test]
fn removing_any_barrier_is_caught() {
    assert_every_barrier_is_needed(&["attend", "gather"], 18, |skipped| drop(workload(skipped)));
}
