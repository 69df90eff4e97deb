//! `ggml-topk check`: the conformance table, on one device.

mod case;
mod indexer;
mod sampling;
mod soak;
mod table;
mod widest;

use crate::device::card::{Card, emulating};
use crate::device::{self, Device};
use crate::output;
use anyhow::{Result, anyhow, ensure};
use case::{Case, Prepared};
use ggml_topk::{Algo, Backend, is_built};
use rayon::prelude::*;
use std::sync::Barrier;
use std::time::{Duration, Instant};

/// The groups whose inputs and answers are built side by side, and held at once.
const BATCH: usize = 32;
const PROGRESS_INTERVAL: Duration = Duration::from_secs(5);

#[derive(clap::Args)]
pub struct Args {
    /// Run only the cases whose names contain this, such as draft or f16; -v shows the names
    #[arg(long, value_name = "TEXT", default_value = "", hide_default_value = true)]
    filter: String,
    /// Run a few cases from every regime, for slow tools such as compute-sanitizer
    #[arg(long)]
    quick: bool,
    /// Use a GPU's sizes on the CPU or an emulator too
    #[arg(long)]
    full_size: bool,
    /// Run in the emulator, with the warp width and the limits of this card
    #[arg(long, value_name = "CARD", conflicts_with = "backend")]
    pub like: Option<Card>,
    /// Instead of the table, make this many seeded calls from eight streams while a ninth keeps the device busy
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

struct Tally {
    passed: usize,
    failed: usize,
    cases: usize,
    verbose: bool,
    last_progress: Instant,
}

impl Tally {
    fn report(&mut self, name: &dyn std::fmt::Display, since: Instant, outcome: Result<()>) -> Result<()> {
        *if outcome.is_ok() { &mut self.passed } else { &mut self.failed } += 1;
        if self.last_progress.elapsed() >= PROGRESS_INTERVAL {
            self.last_progress = Instant::now();
            eprintln!("... {} of {} cases", self.passed + self.failed, self.cases);
        }
        match outcome {
            Ok(()) if self.verbose => output::line(format_args!("ok {name} ({:.0?})", since.elapsed())),
            Ok(()) => Ok(()),
            Err(error) => output::line(format_args!("FAILED {name}: {error:#}")),
        }
    }
}

pub fn run(device: &dyn Device, args: &Args) -> Result<()> {
    if let Some(calls) = args.soak {
        return soak::run(device, calls, args.seed);
    }
    let (backend, start) = (device.backend(), Instant::now());
    let full_size = args.full_size || !device::on_host(backend);
    let named = |case: &dyn std::fmt::Display| case.to_string().contains(&args.filter);
    let mut groups = table::groups(backend, args.quick, full_size);
    groups.retain(|group| group.iter().any(|case| named(case)));
    // The other ops have only radix kernels.
    let served = backend == Backend::Cpu || is_built(backend, Algo::Radix);
    let mut sampling = sampling::cases(args.quick, full_size);
    sampling.retain(|case| served && named(case));
    let mut indexer = indexer::cases(backend, args.quick, full_size);
    indexer.retain(|case| served && named(case));
    let widest = !args.quick && named(&widest::NAME);
    let cases = groups.iter().flatten().count() + sampling.len() + indexer.len() + usize::from(widest);
    ensure!(cases > 0, "no case's name contains `{}`", args.filter);
    output::line(format_args!("{backend}: {}", device.describe()?))?;

    let mut tally = Tally { passed: 0, failed: 0, cases, verbose: args.verbose, last_progress: start };
    for batch in groups.chunks(BATCH) {
        let prepared: Vec<Vec<_>> =
            batch.par_iter().map(|group| group.iter().map(Case::prepare).collect()).collect();
        for group in prepared {
            let since = Instant::now();
            for (member, outcome) in group.iter().zip(run_group(device, args.like, &group)) {
                tally.report(member.case, since, outcome)?;
            }
            // A faulting kernel takes the context with it, and every later case would fail for that alone.
            device
                .free_bytes()
                .map_err(|error| anyhow!("the device is lost after {}: {error}", group[0].case))?;
        }
    }
    for case in sampling {
        tally.report(&case, Instant::now(), case.run(device))?;
    }
    for case in indexer {
        tally.report(&case, Instant::now(), case.run(device))?;
    }
    let skipped = usize::from(widest && !widest::fits(device)?);
    if widest && skipped == 0 {
        tally.report(&widest::NAME, Instant::now(), widest::run(device))?;
    }

    let Tally { passed, failed, .. } = tally;
    output::line(format_args!(
        "{passed} passed, {failed} failed, {skipped} skipped in {:.1?}",
        start.elapsed()
    ))?;
    ensure!(failed == 0, "{failed} cases failed on {backend}");
    Ok(())
}

fn run_group(device: &dyn Device, card: Option<Card>, group: &[Prepared]) -> Vec<Result<()>> {
    let (backend, start) = (device.backend(), &Barrier::new(group.len()));
    let on_new_stream = |member: &Prepared| match device::open(backend) {
        Ok(device) => emulating(card, || member.run(Ok(&*device), start)),
        Err(error) => member.run(Err(error), start),
    };
    std::thread::scope(|scope| {
        let others: Vec<_> =
            group[1..].iter().map(|member| scope.spawn(move || on_new_stream(member))).collect();
        let first = group[0].run(Ok(device), start);
        let others =
            others.into_iter().map(|thread| thread.join().unwrap_or_else(|_| Err(anyhow!("a panic"))));
        std::iter::once(first).chain(others).collect()
    })
}
