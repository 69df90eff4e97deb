//! `ggml-topk check --soak`: random cases from many GPU streams at once, on a busy device.

use crate::call::Settings;
use crate::device::buffer::Buffer;
use crate::device::{self, Device};
use crate::input::matrix::{DeviceMatrix, Layout};
use crate::input::rng;
use crate::op::Op;
use crate::op::case::pick;
use crate::ops::topk::{self, widest};
use crate::output;
use anyhow::{Context, Result, anyhow};
use ggml_topk::Format;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

const STREAMS: usize = 8;
/// Each thread's device memory, which must hold the largest random case.
const ARENA_BYTES: usize = 128 << 20;

struct Soak {
    ops: Vec<&'static Op>,
    wanted_calls: u64,
    next_seed: AtomicU64,
    calls: AtomicU64,
    over: AtomicBool,
}

pub fn run(device: &Device, ops: Vec<&'static Op>, wanted_calls: u64, first_seed: u64) -> Result<()> {
    let (backend, next_seed) = (device.backend, AtomicU64::new(first_seed));
    let soak = &Soak { ops, wanted_calls, next_seed, calls: 0.into(), over: false.into() };
    std::thread::scope(|scope| {
        let spawn = |job: fn(&Soak, Device) -> Result<()>| {
            scope.spawn(move || {
                let outcome = Device::open(backend).and_then(|device| job(soak, device));
                soak.over.store(true, Relaxed);
                outcome
            })
        };
        let threads: Vec<_> = (0..STREAMS).map(|_| spawn(Soak::work)).chain([spawn(Soak::hog)]).collect();
        let case = widest::case();
        let widest = case.is_skipped(device).and_then(|skipped| match skipped {
            true => Ok(()),
            false => (case.prepare)()(device).and_then(|()| output::line(format_args!("ok {}", case.name))),
        });
        soak.over.fetch_or(widest.is_err(), Relaxed);
        widest?;
        threads.into_iter().try_for_each(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a panic"))))
    })?;
    let (calls, cases) = (soak.calls.load(Relaxed), soak.next_seed.load(Relaxed).wrapping_sub(first_seed));
    output::line(format_args!("soak: {calls} calls on {cases} inputs from {STREAMS} streams, all exact"))
}

impl Soak {
    fn work(&self, device: Device) -> Result<()> {
        let device = device.with_arena(ARENA_BYTES)?;
        while !self.over.load(Relaxed) && self.calls.load(Relaxed) < self.wanted_calls {
            let seed = self.next_seed.fetch_add(1, Relaxed);
            // The op is drawn from another seed, so that the choice tells nothing about its case.
            let case = (pick(&mut rng(!seed), &self.ops).random_case)(seed);
            (case.prepare)()(&device).with_context(|| format!("seed {seed}, {}", case.name))?;
            let calls = case.calls as u64;
            let (before, tenth) = (self.calls.fetch_add(calls, Relaxed), self.wanted_calls.div_ceil(10));
            if before / tenth != (before + calls) / tenth {
                eprintln!("{} of {} calls", before + calls, self.wanted_calls);
            }
        }
        Ok(())
    }

    /// Keeps every SM busy, so that the other threads' blocks start late and out of step.
    fn hog(&self, device: Device) -> Result<()> {
        let (rows, cols) = (if device::on_host(device.backend) { 1 } else { 1024 }, 16_384);
        let input = Buffer::new(&device, 4 * rows * cols)?;
        input.fill(0)?;
        let zeros = DeviceMatrix::new(&device, Format::F32, Layout::packed(rows, cols), (&input).into());
        let call = topk::call::new(&zeros, None, 16, Settings::default())?;
        while !self.over.load(Relaxed) {
            (0..16).try_for_each(|_| call.launch(0))?;
            input.read::<u8>(0, 1).with_context(|| format!("the {} device is lost", device.backend))?;
        }
        Ok(())
    }
}
