//! Plans for many shapes on many devices, most of them too large to run. `tests/fuzz.rs` runs small ones.

use super::Plan;
use super::attend::abi::{CellsShape, ListShape};
use super::attend::{AttendShape, plan::AttendPlan};
use super::draft::DraftShape;
use super::sample::{SampleShape, plan::SamplePlan};
use super::topk::{Shape, plan::GpuPlan};
use crate::gpu::Gpu;
use crate::gpu::abi::{Device, Kernel, MmaKind};
use crate::random::{Random, seeds};
use crate::tuning::Tuning;
use crate::{Algo, Backend, Flags, Format, KeyType, MAX_COLS, Normalize, Order, SamplePath};

fn gpu(device: Device, flags: Flags) -> Gpu {
    Gpu { backend: Backend::Cuda, device, flags, tuning: &Tuning::H100 }
}

fn card(warp: u32, sms: u32, shared_kb: u32) -> Device {
    let (max_threads, max_blocks, shared_per_block) = (1024, i32::MAX as u32, shared_kb << 10);
    Device { warp, sms, max_threads, max_blocks, shared_per_block, ..Device::default() }
}

/// From 1 to `most`, and often beside a power of two.
fn size(random: &mut Random, most: usize) -> i128 {
    let any = random.size(most);
    let beside = (1 << any.ilog2()) + random.below(3) - 1;
    random.pick(&[any, beside]).clamp(1, most) as i128
}

fn device(random: &mut Random) -> Device {
    let sms = size(random, 512) as u32;
    Device {
        warp: random.pick(&[32, 64]),
        sms,
        max_threads: 64 << random.below(5),
        max_blocks: random.pick(&[4 * sms, 65_535, i32::MAX as u32]),
        shared_per_block: ((17 + random.below(211) as u32) << 10) - random.pick(&[0, 256]),
        ..Device::default()
    }
}

#[track_caller]
fn assert_fits(plan: &GpuPlan, rows: u64, device: &Device, scratch_cap: usize, case: impl std::fmt::Debug) {
    let fits = plan.steps.iter().all(|step| {
        (1..=device.max_threads).contains(&step.threads)
            && step.threads.is_multiple_of(device.warp)
            && step.shared_bytes <= device.shared_per_block
            && (1..=device.max_blocks).contains(&plan.launch(step, rows).blocks)
            && step.layout.slot >= step.layout.keep
    });
    assert!(
        fits && plan.scratch_size <= scratch_cap,
        "{case:?}: {} for {rows} rows on {device:?}",
        plan.describe()
    );
}

#[test]
fn every_plan_fits_its_device_and_its_scratch_limit() {
    for seed in seeds(200_000) {
        let random = &mut Random::new(seed);
        let (device, format) = (device(random), random.pick(Format::ALL));
        let most_rows = random.pick(&[600, 1 << 40]);
        let (rows, cols) = (size(random, most_rows), size(random, MAX_COLS));
        let (k, order) = (size(random, cols as usize), random.pick(Order::ALL));
        let gpu = gpu(device, random.pick(&[Flags::NONE, Flags::PLAIN_ROUTE]));
        let check = |plan, scratch_cap| assert_fits(&plan, rows as u64, &device, scratch_cap, ("seed", seed));

        let top = Shape::new(format, [rows, 1, 1], cols, k, order, Algo::Auto).unwrap();
        check(GpuPlan::new(&top, Algo::Radix, gpu), 4_000_000);
        check(GpuPlan::new(&top, Algo::Argsort, gpu), (32 << 20).max(16 * k as usize));

        let draft = DraftShape::new(format, [rows, cols, k], 1.0, Normalize::Row).unwrap();
        // It adds a sum for each of the device's warps.
        let sums = 8 * device.sms * device.max_threads / device.warp;
        check(draft.launches(gpu).0, 4_000_000 + sums as usize);

        let [biases, penalties] = [0; 2].map(|_| size(random, 1 << 30) - 1);
        let path = random.pick(SamplePath::ALL);
        let sampled = SampleShape::new(format, [rows, cols, biases, penalties, k], path).unwrap();
        check(SamplePlan::new(&sampled, gpu).launches, 4_000_000);
    }
}

#[test]
fn radix_plans_beside_every_power_of_two_fit() {
    let sizes: Vec<i128> = (0..=31).flat_map(|bits| [(1 << bits) - 1, 1 << bits, 3 << bits >> 1]).collect();
    let sizes = || sizes.iter().copied().filter(|size| (1..=MAX_COLS as i128).contains(size));
    let kinds = [(Format::F32, Order::Index), (Format::F16, Order::Value), (Format::Bf16, Order::Any)];

    for device in [card(32, 132, 227), card(32, 1, 48), card(64, 304, 64), card(32, 32, 28)] {
        for (cols, k) in sizes().flat_map(|cols| sizes().filter(move |&k| k <= cols).map(move |k| (cols, k)))
        {
            for rows in [0, 1, 2, 8, 31, 56, 130, 133, 1 << 33] {
                for (format, order) in kinds {
                    let shape = Shape::new(format, [rows, 1, 1], cols, k, order, Algo::Radix).unwrap();
                    let plan = GpuPlan::new(&shape, Algo::Radix, gpu(device, Flags::NONE));
                    assert_fits(&plan, shape.rows.max(1), &device, 4_000_000, shape);
                }
            }
        }
    }
}

/// A change to `Tuning` that moves one of these needs a new sweep.
#[test]
fn each_regime_of_an_h100_gets_its_kernels() {
    use Kernel::*;
    let h100 = gpu(card(32, 132, 227), Flags::NONE);
    let kernels = |plan: GpuPlan| plan.steps.iter().map(|step| step.kernel).collect::<Vec<_>>();
    let wide = [Count, Count, Count, Write];
    let regimes: [([i128; 3], &[Kernel]); 17] = [
        ([4096, 512, 8], &[Lanes]),
        ([1, 256, 8], &[Lanes]),
        ([1, 512, 8], &[Resident]),
        ([1, 4096, 512], &[Resident]),
        ([1, 20_000, 2048], &[Resident]),
        ([1, 200_000, 200_000], &[Resident]),
        ([512, 6000, 512], &[Resident]),
        ([512, 8192, 512], &[Rows]),
        ([128, 200_000, 2048], &[Rows]),
        ([60, 200_000, 2048], &[Rows]),
        ([64, 248_320, 64], &[Rows]),
        ([1, 24_576, 512], &[Split, Merge]),
        ([40, 200_000, 2048], &[Split, Merge]),
        ([64, 151_936, 8], &[Split, Merge]),
        ([1, 200_000, 6000], &[Split, Merge]),
        ([1, 200_000, 8192], &wide),
        ([128, 200_000, 20_000], &wide),
    ];
    for ([rows, cols, k], right) in regimes {
        let shape = Shape::new(Format::F32, [rows, 1, 1], cols, k, crate::Order::Index, Algo::Auto).unwrap();
        assert_eq!(kernels(GpuPlan::new(&shape, Algo::Radix, h100)), right, "{shape:?}");
    }

    let draft = |sizes| DraftShape::new(Format::F32, sizes, 1.0, Normalize::Row).unwrap();
    let draft = |sizes| kernels(draft(sizes).launches(h100).0);
    assert_eq!(draft([15, 151_936, 8]), [DraftSplit, DraftMerge]);
    assert_eq!(draft([128, 151_936, 8]), [DraftRows]);
    assert_eq!(draft([1, 20, 8]), [Lanes, DraftFinish]);

    let sample = |rows| SampleShape::new(Format::F32, [rows, 151_936, 0, 64, 0], SamplePath::Auto).unwrap();
    let sample = |rows| kernels(SamplePlan::new(&sample(rows), h100).launches);
    assert_eq!(sample(1), [SampleSurvey, SampleDraw]);
    assert_eq!(sample(64), sample(1));
    assert_eq!(sample(128), [SampleRows]);
}

fn attention(gpu: Gpu, kind: KeyType, [keys, values]: [i64; 2], [queries, heads, k]: [i64; 3]) -> AttendPlan {
    let lists = [k, 0].map(|k| ListShape::new([k, 1 << 20, 1, 0], false).unwrap());
    let cells =
        CellsShape::new((kind, (values < 512).then_some(kind)), [keys, values, 1, queries, 1, 0], lists);
    let shape = AttendShape::new(cells.unwrap(), heads, [Format::F32; 2], 1.0).unwrap();
    AttendPlan::new(&shape, gpu).unwrap()
}

#[test]
fn every_real_attention_fits_every_card() {
    for seed in seeds(20_000) {
        let random = &mut Random::new(seed);
        let (mma, warp, shared_kb) = random.pick(&[
            (MmaKind::None, 32, 48),
            (MmaKind::None, 64, 63),
            (MmaKind::Turing, 32, 64),
            (MmaKind::Ampere, 32, 99),
            (MmaKind::Ampere, 32, 163),
            (MmaKind::Hopper, 32, 227),
            (MmaKind::Rdna3, 32, 63),
            (MmaKind::Cdna, 64, 63),
        ]);
        let device = Device { mma, ..card(warp, size(random, 200) as u32, shared_kb) };
        let (kind, sizes) =
            (random.pick(KeyType::ALL), random.pick(&[[576, 512], [512, 512], [256; 2], [128; 2]]));
        let plan = attention(
            gpu(device, Flags::NONE),
            kind,
            sizes,
            [1 << 16, 256, 1 << 20].map(|most| size(random, most) as i64),
        );
        assert!(
            plan.pipeline(true).unwrap().1 <= device.shared_per_block && plan.scratch_size() <= 32_000_000,
            "{}",
            plan.describe()
        );
    }
}

#[test]
fn each_regime_of_attention_gets_its_kernel() {
    const LATENT: [i64; 2] = [576, 512];
    let regimes = [
        (227, KeyType::F16, LATENT, [512, 128], "attendhopper(heads=64,splits=1,"),
        (227, KeyType::F16, LATENT, [4, 128], "attendhopper(heads=64,splits=11,"),
        (227, KeyType::F16, LATENT, [1, 128], "attend512(heads=16,splits=16,"),
        (99, KeyType::Q8_0, LATENT, [512, 128], "attendwide(heads=64,splits=1,"),
        (99, KeyType::F16, LATENT, [2, 128], "attend512("),
        (99, KeyType::F16, LATENT, [512, 16], "attend512(heads=16,splits=1,"),
        (99, KeyType::F16, [256; 2], [2, 12], "attend256("),
        (99, KeyType::F16, [256; 2], [4096, 12], "onewarp256(heads=16,splits=1,"),
        (99, KeyType::Q8_0, [128; 2], [2800, 16], "onewarp128(heads=16,splits=1,"),
    ];
    for (shared_kb, kind, sizes, [queries, heads], right) in regimes {
        let mma = if shared_kb == 227 { MmaKind::Hopper } else { MmaKind::Ampere };
        let plan = attention(
            gpu(Device { mma, ..card(32, 132, shared_kb) }, Flags::NONE),
            kind,
            sizes,
            [queries, heads, 2048],
        )
        .describe();
        assert!(plan.starts_with(right), "{queries} x {heads}: {plan}");
    }
}
