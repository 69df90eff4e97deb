//! The kernels in the emulator, on machines small enough that short rows reach every one.

use crate::machines::{Skipped, assert_every_barrier_is_needed, assert_reached, machine};
use crate::random::{Random, seeds};
use crate::seeded::{call, long_nucleus, small_call};
use crate::{Request, sample};
use ggml_topk::{Backend, Batch, Generator, Host, SamplePath, Sampler, reference};
use std::collections::BTreeSet;

/// Top-p in one block, which ends within the shortlist but past its first warp.
fn short_nucleus(random: &mut Random, backend: Backend) {
    let row: Vec<f32> =
        (0..3000).map(|id| random.bell() / 8.0 + if id % 50 == 0 { 9.0 } else { 0.0 }).collect();
    let request =
        Request { params: crate::params(|p| p.top_p = 0.9), uniform: random.unit(), ..Request::default() };
    let sampler = Sampler::new(1, row.len()).backend(backend).path(SamplePath::OneBlock);
    assert_eq!(sample(sampler, &row, std::slice::from_ref(&request), 0), [request.expected(&row, 0)]);
}

fn workload(backend: Backend, skipped_barrier: &Skipped) -> BTreeSet<String> {
    let seeded_call = |seed| {
        let random = &mut Random::new(seed);
        let (multiprocessors, threads) = (random.pick(&[1, 4, 16]), random.pick(&[64, 128, 256, 256]));
        let mut machine = machine(seed, multiprocessors, threads, random.pick(&[16, 28, 64, 64]));
        machine.skipped_barrier.clone_from(skipped_barrier);
        machine.run(|| match seed % 40 {
            1 => short_nucleus(random, backend),
            2 | 12 | 22 | 32 => long_nucleus(random, backend),
            _ => small_call(random, backend),
        })
    };
    seeds(800).flat_map(seeded_call).collect()
}

fn assert_every_kernel_is_exact(backend: Backend) {
    let reached = workload(backend, &None);
    let kernels = ["draftrows", "draftsplit", "draftmerge", "draftfinish"];
    assert_reached(&reached, &["samplerows", "samplesurvey", "sampledraw"]);
    assert_reached(&reached, &kernels);
    assert_reached(&reached, &["refill", "shortcut"]);
}

#[test]
fn every_kernel_is_exact_at_width_32() {
    assert_every_kernel_is_exact(Backend::Emu32);
}

#[test]
fn every_kernel_is_exact_at_width_64() {
    assert_every_kernel_is_exact(Backend::Emu64);
}

/// The generator that draws `uniform` next: SplitMix64, run backwards.
fn generator_at(uniform: f64) -> Generator {
    // The state of seed 0, and the inverses of the three multipliers.
    const STATE: u64 = 0xe220_a839_7b1d_cdaf;
    const INVERSES: [u64; 3] = [0x3196_42b2_d24d_8ec3, 0x96de_1b17_3f11_9089, 0xf1de_83e1_9937_733d];
    let unshift = |x: u64, by: u32| x ^ x >> by ^ x >> (2 * by);
    let x = unshift(((uniform * 2f64.powi(53)) as u64) << 11, 31).wrapping_mul(INVERSES[0]);
    let x = unshift(unshift(x, 27).wrapping_mul(INVERSES[1]), 30);
    let generator = Generator { seed: 0, step: x.wrapping_sub(STATE).wrapping_mul(INVERSES[2]) };
    assert!((generator.uniform() - uniform).abs() < 1e-15);
    generator
}

/// Quick masses are a little off, so a draw this near the edge of a token's share must be made with exact ones.
#[test]
fn draws_at_the_edge_of_a_token_are_exact() {
    const COLS: usize = 20_000;
    for (seed, top_k) in (0..16).zip([0, COLS as i32].into_iter().cycle()) {
        let random = &mut Random::new(seed);
        let mut row: Vec<f32> = (0..COLS).map(|_| random.bell()).collect();
        // Now the order of the draw is that of the ids, whether top-k is on or off.
        row.sort_by(|a, b| b.total_cmp(a));
        let add = |sum: &mut f64, &logit: &f32| Some((*sum += f64::from(logit).exp(), *sum).1);
        let edges: Vec<f64> = row.iter().scan(0.0, add).collect();
        let generator = generator_at(edges[random.below(COLS)] / edges[COLS - 1]);

        let params = [crate::params(|p| p.top_k = top_k)];
        let expected = reference::sample(&row, &params[0], &[], &[], generator.uniform()).0;
        for backend in [Backend::Cpu, Backend::Emu32] {
            let (mut generators, mut tokens) = ([generator], [-7]);
            let mut batch = Batch::<Host>::new(&params, &mut tokens);
            batch.generators = Some(&mut generators[..]);
            machine(seed, 4, 256, 64)
                .run(|| Sampler::new(1, COLS).backend(backend).sample(&row, batch).unwrap());
            assert_eq!(tokens[0], expected, "seed {seed} on {backend}");
        }
    }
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
    assert_every_barrier_is_needed(&["draft", "sample"], 24, |skipped| {
        drop(workload(Backend::Emu32, skipped))
    });
}
