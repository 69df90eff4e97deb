//! `ggml-topk bench`: device time per call, with every result checked.

mod indexer;
mod sampling;
mod source;
mod table;
pub mod topk;

use crate::call::Settings;
use crate::device::{Buffer, Device};
use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use ggml_topk::{Algo, Flags, Format, MAX_COLS, Order};
use itertools::Itertools;
use source::Source;
use std::path::PathBuf;
use std::time::Duration;

/// Larger inputs rotate among copies, so that they come from memory and not from a cache.
const CACHED_BYTES: usize = 16_000_000;
const ROTATED_BYTES: usize = 1 << 30;
const GRAPH_TIME: Duration = Duration::from_millis(4);
const MAX_CALLS: usize = 256;

#[derive(clap::Args)]
#[command(
    after_help = "Options marked LIST may be repeated or take commas, and the table is their product. \
    Its column `us` is microseconds a call, and `scratch` is bytes."
)]
pub struct Args {
    /// ROWSxCOLS, or ROWSxCOLSxK [default: 14 shapes from attention, sampling and expert routing]
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = topk::SHAPES, hide_default_value = true)]
    #[arg(default_value_if("op", "draft", sampling::DRAFT_SHAPES))]
    #[arg(default_value_if("op", "sample", sampling::SAMPLE_SHAPES))]
    #[arg(default_value_if("op", "indexer", indexer::SHAPES))]
    shape: Vec<Shape>,
    /// The k of shapes that name none
    #[arg(short, value_name = "LIST", value_delimiter = ',')]
    k: Vec<usize>,
    /// any, value or index
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "any")]
    order: Vec<Order>,
    /// f32, f16 or bf16
    #[arg(long = "type", value_name = "LIST", value_delimiter = ',', default_value = "f32")]
    format: Vec<Format>,
    /// normal, equal, few, narrow, ascending, descending, periodic, clustered, masked, causal, burst, bits,
    /// subnormal, special, crowded, nan, zeros, or a .npy file to tile
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "normal")]
    data: Vec<String>,
    /// auto, radix, argsort or cub
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "auto")]
    algo: Vec<Algo>,
    /// Give every row this length, in device memory
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    length: Vec<u32>,
    /// Start the input this many cells past an aligned address
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0")]
    offset: Vec<u16>,
    /// Use no clusters, dependent launch or warpgroup products
    #[arg(long)]
    portable: bool,
    /// Run the code for the capacity, however short the length is
    #[arg(long)]
    plain_route: bool,
    /// The threads of the cpu backend
    #[arg(long, default_value_t = 1)]
    threads: u32,
    /// What to time
    #[arg(long, value_enum, default_value_t = Op::Topk)]
    op: Op,
    /// Also write the table here
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    sampling: sampling::Options,
    #[command(flatten)]
    indexer: indexer::Options,
}

impl Args {
    /// Rows, columns and k.
    fn shapes(&self, least_k: usize) -> Result<Vec<(usize, usize, usize)>> {
        let mut shapes = Vec::new();
        for &Shape { rows, cols, k } in &self.shape {
            ensure!(k.is_some() || !self.k.is_empty(), "the shape {rows}x{cols} has no k: add -k K");
            for k in k.map_or(self.k.clone(), |k| vec![k]) {
                ensure!(
                    (least_k..=cols).contains(&k),
                    "k is {k}, and must be from {least_k} to the {cols} columns of a row"
                );
                shapes.push((rows, cols, k));
            }
        }
        Ok(shapes)
    }

    fn sources(&self) -> Result<Vec<(&String, Source)>> {
        self.data.iter().map(|name| Ok((name, Source::open(name)?))).collect()
    }

    fn settings(&self) -> Settings {
        let flag = |set, flags| if set { flags } else { Flags::NONE };
        let before_hopper = Flags::NO_CLUSTERS | Flags::NO_DEPENDENT_LAUNCH | Flags::NO_WARPGROUPS;
        let flags = flag(self.portable, before_hopper) | flag(self.plain_route, Flags::PLAIN_ROUTE);
        Settings { flags, threads: self.threads, ..Settings::default() }
    }

    fn lengths(&self) -> Vec<Option<u32>> {
        if self.length.is_empty() { vec![None] } else { self.length.iter().copied().map(Some).collect() }
    }
}

#[derive(Clone, Copy, ValueEnum)]
enum Op {
    Topk,
    Draft,
    Sample,
    Indexer,
}

#[derive(Clone, Copy)]
struct Shape {
    rows: usize,
    cols: usize,
    k: Option<usize>,
}

impl std::str::FromStr for Shape {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let sizes: Option<Vec<usize>> = text.split('x').map(|size| size.parse().ok()).collect();
        let (rows, cols, k) = match sizes.as_deref() {
            Some(&[rows, cols]) => (rows, cols, None),
            Some(&[rows, cols, k]) => (rows, cols, Some(k)),
            _ => bail!("write ROWSxCOLS or ROWSxCOLSxK"),
        };
        ensure!(rows >= 1, "there must be a row to time");
        ensure!((1..=MAX_COLS).contains(&cols), "the columns must be from 1 to {MAX_COLS}");
        ensure!(rows.checked_mul(cols).is_some_and(|cells| cells < 1 << 48), "no memory holds so many cells");
        Ok(Self { rows, cols, k })
    }
}

pub fn run(device: &dyn Device, args: &Args) -> Result<()> {
    match args.op {
        Op::Topk => topk::run(device, args),
        Op::Draft | Op::Sample => sampling::run(device, args),
        Op::Indexer => indexer::run(device, args),
    }
}

/// The device refuses an impossible size with a message, where the host's vectors would abort.
fn ensure_room(device: &dyn Device, bytes: usize) -> Result<()> {
    Buffer::new(device, bytes).map(drop)
}

/// The copies that an input of `bytes` rotates among.
fn copies(bytes: usize, total_bytes: usize) -> usize {
    if bytes > CACHED_BYTES { total_bytes.div_ceil(bytes) } else { 1 }
}

fn median_micros(runs: usize, mut run: impl FnMut() -> Result<Duration>) -> Result<f64> {
    let mut times: Vec<Duration> = (0..runs).map(|_| run()).try_collect()?;
    times.sort();
    Ok(times[runs / 2].as_secs_f64() * 1e6)
}
