//! Plans for many shapes on many devices, most of them too large to run. `tests/fuzz.rs` runs small ones.

use super::{Algo, Device, Flags, Plan, Shape, sample};
use crate::random::{Random, seeds};
use crate::sampling::problem::{DraftShape, SampleShape};
use crate::{Format, MAX_COLS, Normalize, Order, SamplePath};

/// From 1 to `most`, and often beside a power of two.
fn size(random: &mut Random, most: usize) -> i128 {
    let any = random.size(most);
    let beside = (1 << any.ilog2()) + random.below(3) - 1;
    random.pick(&[any, beside]).clamp(1, most) as i128
}

fn device(random: &mut Random) -> Device {
    let multiprocessors = size(random, 512) as u32;
    Device {
        warp: random.pick(&[32, 64]),
        multiprocessors,
        max_threads: 64 << random.below(5),
        max_blocks: random.pick(&[4 * multiprocessors, 65_535, i32::MAX as u32]),
        shared_per_block: (16 + random.below(212) as u32) << 10,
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
    for seed in seeds(200_000) {
        let random = &mut Random::new(seed);
        let (device, format) = (device(random), random.pick(Format::ALL));
        let most_rows = random.pick(&[600, 1 << 40]);
        let (rows, cols) = (size(random, most_rows), size(random, MAX_COLS));
        let (k, order) = (size(random, cols as usize), random.pick(Order::ALL));
        let flags = random.pick(&[Flags::NONE, Flags::PLAIN_ROUTE]);
        let check = |plan, scratch_cap| assert_fits(&plan, rows as u64, &device, scratch_cap, ("seed", seed));

        let top = Shape::new(format, [rows, 1, 1], cols, k, order, Algo::Auto).unwrap();
        check(Plan::new(&top, Algo::Radix, flags, &device), 4_000_000);
        check(Plan::new(&top, Algo::Argsort, flags, &device), (32 << 20).max(16 * k as usize));

        let draft = DraftShape::new(format, [rows, cols, k], 1.0, Normalize::Row).unwrap();
        // It adds a sum for each of the device's warps.
        let sums = 8 * device.multiprocessors * device.max_threads / device.warp;
        check(sample::draft(&draft, flags, &device).0, 4_000_000 + sums as usize);

        let [biases, penalties] = [0; 2].map(|_| size(random, 1 << 30) - 1);
        let path = random.pick(SamplePath::ALL);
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
