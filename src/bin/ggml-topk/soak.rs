//! `ggml-topk check --soak`: random cases from many GPU streams at once, on a busy device.

use crate::call::Settings;
use crate::device::{self, Device};
use crate::input::{DeviceMatrix, rng};
use crate::op::pick;
use crate::ops::{Op, topk};
use crate::output;
use anyhow::{Context, Result};
use ggml_topk::Format;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};

const STREAMS: usize = 8;
/// Each thread's device memory, which must hold the largest random case.
const ARENA_BYTES: usize = 128 << 20;

pub fn run(device: &Device, ops: &[&Op], wanted: u64, first_seed: u64) -> Result<()> {
    let (next_seed, calls, over) = (AtomicU64::new(first_seed), AtomicU64::new(0), AtomicBool::new(false));
    let work = |device: Device| {
        while !over.load(Relaxed) && calls.load(Relaxed) < wanted {
            let seed = next_seed.fetch_add(1, Relaxed);
            // The op is drawn from another seed, so that the choice tells nothing about its case.
            let case = (pick(&mut rng(!seed), ops).random_case)(seed);
            (case.prepare)()(&device).with_context(|| format!("seed {seed}, {}", case.name))?;
            let (made, tenth) = (case.calls as u64, wanted.div_ceil(10));
            let before = calls.fetch_add(made, Relaxed);
            if before / tenth != (before + made) / tenth {
                eprintln!("{} of {wanted} calls", before + made);
            }
        }
        Ok(())
    };
    device::at_once(device.backend, 2 + STREAMS, |thread, device| {
        let outcome = device.and_then(|device| match thread {
            0 => run_widest(&device),
            1 => hog(&device, &over),
            _ => work(device.with_arena(ARENA_BYTES)?),
        });
        over.fetch_or(thread > 0 || outcome.is_err(), Relaxed);
        outcome
    })?;
    let (calls, cases) = (calls.into_inner(), next_seed.into_inner().wrapping_sub(first_seed));
    output::line(format_args!("soak: {calls} calls on {cases} inputs from {STREAMS} streams, all exact"))
}

fn run_widest(device: &Device) -> Result<()> {
    let case = topk::widest::case();
    if case.is_skipped(device)? {
        return Ok(());
    }
    (case.prepare)()(device).and_then(|()| output::line(format_args!("ok {}", case.name)))
}

/// Keeps every SM busy, so that the other threads' blocks start late and out of step.
fn hog(device: &Device, over: &AtomicBool) -> Result<()> {
    let (rows, cols) = (if device::on_host(device.backend) { 1 } else { 1024 }, 16_384);
    let zeros = DeviceMatrix::zeros(device, Format::F32, rows, cols)?;
    let call = topk::call(&zeros, &[], 16, Settings::default())?;
    while !over.load(Relaxed) {
        (0..16).try_for_each(|_| call.launch(0))?;
        zeros.buffer.read::<u8>(0, 1).with_context(|| format!("the {} device is lost", device.backend))?;
    }
    Ok(())
}
