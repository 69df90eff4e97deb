//! `ggml-topk check --soak`: seeded calls of every kind, from many streams at once, on a busy device.

use super::case::Case;
use super::widest;
use crate::call::Settings;
use crate::call::topk::Call;
use crate::device::arena::Arena;
use crate::device::{self, Buffer, Device};
use crate::input::data::Data;
use crate::input::matrix::Layout;
use crate::output;
use anyhow::{Context, Result, anyhow};
use clap::ValueEnum;
use ggml_topk::ffi::ggml_topk_desc;
use ggml_topk::{Backend, Flags, Format, Order};
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

const STREAMS: usize = 8;
const MOST_CELLS: usize = 1 << 20;
/// What the largest case allocates, with room to spare.
const ARENA_BYTES: usize = 128 << 20;

struct Soak {
    backend: Backend,
    wanted_calls: u64,
    next_seed: AtomicU64,
    calls: AtomicU64,
    over: AtomicBool,
}

pub fn run(device: &dyn Device, wanted_calls: u64, first_seed: u64) -> Result<()> {
    let (backend, next_seed) = (device.backend(), AtomicU64::new(first_seed));
    let soak = &Soak { backend, wanted_calls, next_seed, calls: 0.into(), over: false.into() };
    std::thread::scope(|scope| {
        let spawn = |job: fn(&Soak, &dyn Device) -> Result<()>| {
            scope.spawn(move || {
                let outcome = device::open(backend).and_then(|device| job(soak, &*device));
                soak.over.store(true, Relaxed);
                outcome
            })
        };
        let threads: Vec<_> = (0..STREAMS).map(|_| spawn(Soak::work)).chain([spawn(Soak::hog)]).collect();
        let widest = widest::fits(device).and_then(|fits| match fits {
            true => widest::run(device).and_then(|()| output::line(format_args!("ok {}", widest::NAME))),
            false => Ok(()),
        });
        soak.over.fetch_or(widest.is_err(), Relaxed);
        widest?;
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a panic"))))
    })?;
    let (calls, cases) = (soak.calls.load(Relaxed), soak.next_seed.load(Relaxed).wrapping_sub(first_seed));
    output::line(format_args!("soak: {calls} calls on {cases} inputs from {STREAMS} streams, all exact"))
}

impl Soak {
    fn work(&self, device: &dyn Device) -> Result<()> {
        let (arena, alone) = (Arena::new(device, ARENA_BYTES)?, Barrier::new(1));
        while !self.over.load(Relaxed) && self.calls.load(Relaxed) < self.wanted_calls {
            let seed = self.next_seed.fetch_add(1, Relaxed);
            let case = random_case(seed);
            case.prepare().run(Ok(&arena), &alone).with_context(|| format!("seed {seed}, {case}"))?;
            let calls = (case.orders.len() * case.settings.outputs * case.steps.len().max(1)) as u64;
            let (before, tenth) = (self.calls.fetch_add(calls, Relaxed), self.wanted_calls.div_ceil(10));
            if before / tenth != (before + calls) / tenth {
                eprintln!("{} of {} calls", before + calls, self.wanted_calls);
            }
        }
        Ok(())
    }

    /// Keeps every multiprocessor busy, so that the others' blocks start late and out of step.
    fn hog(&self, device: &dyn Device) -> Result<()> {
        let (rows, cols) = (if device::on_host(self.backend) { 1 } else { 1024 }, 16_384);
        let input = Buffer::new(device, 4 * rows * cols)?;
        input.fill(0)?;
        let packed = ggml_topk_desc::packed(Format::F32, rows as i64, cols as i64, 16);
        let desc = ggml_topk_desc { input: input.at(0, 0).cast(), ..packed };
        // SAFETY: the input outlives the call.
        let call = unsafe { Call::new(device, desc, Settings::default()) }?;
        while !self.over.load(Relaxed) {
            (0..16).try_for_each(|_| call.launch(0))?;
            input.read::<u8>(0, 1).with_context(|| format!("the {} device is lost", self.backend))?;
        }
        Ok(())
    }
}

/// From 1 to `most`, with every magnitude about as likely.
fn size(rng: &mut SmallRng, most: usize) -> usize {
    ((most as f64 + 1.0).powf(rng.random()) as usize).clamp(1, most)
}

fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(rng).expect("there are choices")
}

fn random_case(seed: u64) -> Case {
    let rng = &mut SmallRng::seed_from_u64(seed);
    // Of two draws the larger, since long rows have more ways to go wrong.
    let cols = size(rng, MOST_CELLS).max(size(rng, MOST_CELLS / 4));
    let rows = size(rng, (MOST_CELLS / cols).min(300));
    let (rows, cols) = if seed % 1000 == 1 { (66_000, size(rng, 15)) } else { (rows, cols) };
    let k = if rng.random_ratio(1, 20) { cols.min(20_000) } else { size(rng, cols.min(20_000)) };

    let (packed, inner) = (Layout::packed(rows, cols), rows.div_ceil(4));
    let (extents, steps) =
        pick(rng, &[([rows, 1, 1], [1, 0, 0]), ([rows, 1, 1], [-1, 0, 0]), ([inner, 2, 2], [4, -1, 2])]);
    let (extents, steps) = if rows < 4 { (packed.extents, packed.steps) } else { (extents, steps) };
    let layout = Layout { cols, extents, steps, padding: size(rng, 9) - 1, offset: size(rng, 9) - 1 };
    let lengths = |rng: &mut SmallRng| (0..layout.rows()).map(|_| size(rng, 4 * cols) as i32 - 2).collect();
    let settings = Settings {
        flags: pick(rng, &[Flags::NONE, Flags::NONE, Flags::NO_DEPENDENT_LAUNCH, Flags::PLAIN_ROUTE]),
        values: rng.random(),
        gap: size(rng, 5) - 1,
        outputs: (20_000 / (layout.rows() * k)).clamp(1, 12),
        ..Settings::default()
    };
    Case {
        family: "soak",
        layout,
        k,
        format: pick(rng, Format::ALL),
        data: pick(rng, Data::value_variants()),
        orders: Order::ALL.to_vec(),
        settings,
        steps: (0..pick(rng, &[0, 0, 1, 2])).map(|_| lengths(rng)).collect(),
        captured: false,
        stale_scratch: rng.random(),
    }
}
