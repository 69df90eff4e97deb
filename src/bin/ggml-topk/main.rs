//! The `ggml-topk` command. It reaches the library through the C API, as any host does.

mod bench;
mod call;
mod check;
mod demo;
mod device;
mod files;
mod input;
mod op;
mod ops;
mod output;
mod soak;

use anyhow::Result;
use clap::Parser;
use device::{Card, Device, emulating};
use files::{sample, select};
use ggml_topk::{Algo, Backend, is_built};
use itertools::Itertools;
use std::process::ExitCode;

/// Fast, exact, low-memory top-k. Without a command: a short checked run on the best device, beside a sort.
#[derive(Parser)]
#[command(version, after_help = "GGML_TOPK_LOG=1 prints the plan of each call.")]
struct Cli {
    /// auto (the best device there is), cpu, cuda, hip, musa, emu32 or emu64
    #[arg(long, global = true, default_value = "auto")]
    backend: String,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    /// Show the gates, the toolchain and the devices
    Info,
    /// Check every op's results on a device
    Check(check::Args),
    /// Time calls, and check their results
    Bench(Box<bench::Args>),
    /// Give the top k of each row of a NumPy file
    Select(select::Select),
    /// Give the top k of a NumPy file of logits, best first, with log-probabilities
    Draft(select::Draft),
    /// Draw tokens from a NumPy file of logits
    Sample(sample::Args),
}

fn main() -> ExitCode {
    let Err(error) = run(Cli::parse()) else { return ExitCode::SUCCESS };
    eprintln!("error: {error:#}");
    ExitCode::FAILURE
}

fn run(cli: Cli) -> Result<()> {
    let named: Option<Backend> = (cli.backend != "auto").then(|| cli.backend.parse()).transpose()?;
    let open = || named.map_or_else(Device::best, Device::open);
    match cli.command {
        None => demo::run(&open()?),
        Some(Command::Info) => info(named),
        Some(Command::Check(args)) => {
            let (backend, limits) = args.like.map(Card::stand_in).unzip();
            let device = backend.map_or_else(open, Device::open)?;
            emulating(limits, || check::run(&device, &args, limits))
        }
        Some(Command::Bench(args)) => bench::run(&open()?, &args),
        Some(Command::Select(args)) => select::select(&open()?, &args),
        Some(Command::Draft(args)) => select::draft(&open()?, &args),
        Some(Command::Sample(args)) => sample::run(&open()?, &args),
    }
}

fn info(only: Option<Backend>) -> Result<()> {
    output::line(ggml_topk::build_info().trim_end())?;
    for &backend in Backend::ALL.iter().filter(|&&backend| only.is_none_or(|only| only == backend)) {
        let algos = Algo::ALL.iter().filter(|&&algo| is_built(backend, algo)).join(", ");
        let state = match Device::open(backend).and_then(|device| device.queue.describe()) {
            _ if algos.is_empty() => "not built".into(),
            Ok(description) => format!("{description} ({algos})"),
            Err(error) => format!("{error:#} ({algos})"),
        };
        output::line(format_args!("backend {backend}: {state}"))?;
    }
    Ok(())
}
