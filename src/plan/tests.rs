//! Plans for many shapes on many devices, most of them too large to run. `tests/fuzz.rs` runs small ones.

use super::{Algo, Device, Flags, Plan, Shape, sample};
use crate::sampling::problem::{DraftShape, SampleShape};
use crate::{Format, MAX_COLS, Normalize, Order, SamplePath};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};

/// From 1 to `most`, with small numbers as likely as large ones, and often beside a power of two.
fn size(random: &mut SmallRng, most: i128) -> i128 {
    let bits = random.random_range(0.0..=(most as f64).log2() + 0.1);
    let beside = (1 << bits as u32) + random.random_range(-1..=1);
    if random.random() { bits.exp2() as i128 } else { beside }.clamp(1, most)
}

fn device(random: &mut SmallRng) -> Device {
    let multiprocessors = size(random, 512) as u32;
    Device {
        warp: 32 << random.random_range(0..2),
        multiprocessors,
        max_threads: 64 << random.random_range(0..5),
        max_blocks: *[4 * multiprocessors, 65_535, i32::MAX as u32].choose(random).unwrap(),
        shared_per_block: random.random_range(16..=227) << 10,
        ..Device::default()
    }
}

#[track_caller]
fn assert_fits(plan: &Plan, rows: u64, device: &Device, scratch_cap: usize, case: impl std::fmt::Debug) {
    let fits = plan.steps().all(|step| {
        (1..=device.max_threads).contains(&step.threads)
            && step.threads.is_multiple_of(device.warp)
            && step.shared_bytes <= device.shared_per_block
            && (1..=device.max_blocks).contains(&plan.blocks(step, plan.batch.min(rows)))
            && step.layout.slot >= step.layout.keep
    });
    assert!(fits && plan.scratch_size <= scratch_cap, "{case:?}: {plan} for {rows} rows on {device:?}");
}

#[test]
fn every_plan_fits_its_device_and_its_scratch_limit() {
    for seed in
        0..std::env::var("GGML_TOPK_FUZZ_CALLS").map_or(200_000, |calls| 10 * calls.parse::<u64>().unwrap())
    {
        let random = &mut SmallRng::seed_from_u64(seed);
        let (device, format) = (device(random), *Format::ALL.choose(random).unwrap());
        let most_rows = if random.random() { 600 } else { 1 << 40 };
        let (rows, cols) = (size(random, most_rows), size(random, i32::MAX.into()));
        let (k, order) = (size(random, cols), *Order::ALL.choose(random).unwrap());
        let flags = *[Flags::NONE, Flags::PLAIN_ROUTE].choose(random).unwrap();
        let check = |plan, scratch_cap| assert_fits(&plan, rows as u64, &device, scratch_cap, ("seed", seed));

        let top = Shape::new(format, [rows, 1, 1], cols, k, order, Algo::Auto).unwrap();
        check(Plan::new(&top, Algo::Radix, flags, &device), 4_000_000);
        check(Plan::new(&top, Algo::Argsort, flags, &device), (32 << 20).max(16 * k as usize));

        let draft = DraftShape::new(format, [rows, cols, k], 1.0, Normalize::Row).unwrap();
        // It adds a sum for each of the device's warps.
        let sums = 8 * device.multiprocessors * device.max_threads / device.warp;
        check(sample::draft(&draft, flags, &device).0, 4_000_000 + sums as usize);

        let [biases, penalties] = [0; 2].map(|_| size(random, 1 << 30) - 1);
        let path = *SamplePath::ALL.choose(random).unwrap();
        let sampled = SampleShape::new(format, [rows, cols, biases, penalties, k], path).unwrap();
        check(sample::sample(&sampled, flags, &device).0, 4_000_000);
    }
}

#[test]
fn radix_plans_beside_every_power_of_two_fit() {
    let device = |warp, multiprocessors, shared_kb: u32| Device {
        warp,
        multiprocessors,
        max_threads: 1024,
        max_blocks: i32::MAX as u32,
        shared_per_block: shared_kb << 10,
        ..Device::default()
    };
    let sizes: Vec<i128> = (0..=31).flat_map(|bits| [(1 << bits) - 1, 1 << bits, 3 << bits >> 1]).collect();
    let sizes = || sizes.iter().copied().filter(|size| (1..=MAX_COLS as i128).contains(size));
    let kinds = [(Format::F32, Order::Index), (Format::F16, Order::Value), (Format::Bf16, Order::Any)];

    for device in [device(32, 132, 227), device(32, 1, 48), device(64, 304, 64), device(32, 32, 28)] {
        for (cols, k) in sizes().flat_map(|cols| sizes().filter(move |&k| k <= cols).map(move |k| (cols, k)))
        {
            for rows in [0, 1, 2, 8, 31, 56, 130, 133, 1 << 33] {
                for (format, order) in kinds {
                    let shape = Shape::new(format, [rows, 1, 1], cols, k, order, Algo::Radix).unwrap();
                    let plan = Plan::new(&shape, Algo::Radix, Flags::NONE, &device);
                    assert_fits(&plan, shape.rows.max(1), &device, 4_000_000, shape);
                }
            }
        }
    }
}
