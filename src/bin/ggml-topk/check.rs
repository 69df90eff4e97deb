//! `ggml-topk check`: every op's cases, on one device.

use crate::device::{self, Card, Device, Limits};
use crate::op::{Case, Scope};
use crate::ops::{self, Op};
use crate::output::{self, Progress};
use crate::soak;
use anyhow::{Result, anyhow, ensure};
use ggml_topk::{Algo, Backend, is_built};
use itertools::Itertools;
use rayon::prelude::*;
use std::time::Instant;

/// How many cases are prepared side by side, and so held in memory at once.
const BATCH: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names contain this, such as draft or f16; -v shows the names
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    filter: String,
    /// Check only these ops [default: all]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = ops::named)]
    op: Vec<&'static Op>,
    /// Run a few cases from every regime, for slow tools such as compute-sanitizer
    #[arg(long)]
    quick: bool,
    /// Use a GPU's sizes on the CPU or an emulator too
    #[arg(long)]
    full_size: bool,
    /// Run in the emulator, with the warp width and the limits of this card
    #[arg(long, value_name = "CARD", conflicts_with = "backend")]
    pub like: Option<Card>,
    /// Instead of the table, make this many seeded calls from eight GPU streams while a ninth keeps the device busy
    #[arg(long, value_name = "CALLS", conflicts_with_all = ["filter", "quick", "full_size", "like"])]
    #[arg(value_parser = clap::value_parser!(u64).range(1..))]
    soak: Option<u64>,
    /// The soak's first seed
    #[arg(long, default_value_t = 0, requires = "soak")]
    seed: u64,
    /// Also name the cases that pass
    #[arg(short, long)]
    verbose: bool,
}

pub fn run(device: &Device, args: &Args, limits: Option<Limits>) -> Result<()> {
    let (backend, start) = (device.backend, Instant::now());
    let mut ops = if args.op.is_empty() { ops::ALL.iter().collect() } else { args.op.clone() };
    // A GPU build without the radix kernels serves only top-k.
    let has_every_op = backend == Backend::Cpu || is_built(backend, Algo::Radix);
    ops.retain(|op| has_every_op || op.name == ops::topk::OP.name);
    ensure!(!ops.is_empty(), "the {backend} backend was built for top-k alone");
    if let Some(calls) = args.soak {
        return soak::run(device, &ops, calls, args.seed);
    }
    let full_size = args.full_size || !device::on_host(backend);
    let scope = Scope { backend, quick: args.quick, full_size, limits };
    let cases = ops.iter().flat_map(|op| (op.cases)(scope));
    let cases = cases.filter(|case| case.name.contains(&args.filter)).collect_vec();
    ensure!(!cases.is_empty(), "no case's name contains `{}`", args.filter);
    output::line(device.title()?)?;

    let (all, mut passed, mut failed) = (cases.len(), 0, 0);
    let wanted = cases.into_iter().map(|case| anyhow::Ok((!case.is_skipped(device)?).then_some(case)));
    let cases: Vec<Case> = wanted.flatten_ok().try_collect()?;
    let (skipped, mut progress) = (all - cases.len(), Progress::new(cases.len(), "cases"));
    for batch in &cases.into_iter().chunks(BATCH) {
        let runs: Vec<_> =
            batch.collect_vec().into_par_iter().map(|case| (case.name, (case.prepare)())).collect();
        for (name, run) in runs {
            let since = Instant::now();
            if let Err(error) = run(device) {
                failed += 1;
                output::line(format_args!("FAILED {name}: {error:#}"))?;
            } else {
                passed += 1;
                if args.verbose {
                    output::line(format_args!("ok {name} ({:.0?})", since.elapsed()))?;
                }
            }
            progress.reach(passed + failed);
            // A faulting kernel takes the context with it, and every later case would fail for that alone.
            device.queue.free_bytes().map_err(|error| anyhow!("the device is lost after {name}: {error}"))?;
        }
    }
    let time = start.elapsed();
    output::line(format_args!("{passed} passed, {failed} failed, {skipped} skipped in {time:.1?}"))?;
    ensure!(failed == 0, "{failed} cases failed on {backend}");
    Ok(())
}
