//! `ggml-topk bench`: device time per call, with every result checked.

use crate::call::Settings;
use crate::device::Device;
use crate::files::{replace, scores::Reading};
use crate::input::{Data, Layout, Matrix, encode};
use crate::op::{Lists, Source, Sweep};
use crate::ops::{self, Op};
use anyhow::{Result, bail, ensure};
use clap::ValueEnum;
use ggml_topk::{Flags, MAX_COLS};
use itertools::Itertools;
use std::path::{Path, PathBuf};

#[derive(clap::Args)]
#[command(
    after_help = "Options marked LIST may be repeated or take commas, and the table is their product. \
    Its column `us` is microseconds a call, and `scratch` is bytes."
)]
pub struct Args {
    /// ROWSxCOLS, or ROWSxCOLSxK [default: the op's typical shapes]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = shape)]
    shape: Vec<Shape>,
    /// The k of shapes that name none
    #[arg(short, value_name = "LIST", value_delimiter = ',')]
    k: Vec<usize>,
    /// normal, equal, few, narrow, ascending, descending, periodic, clustered, masked, causal, burst, bits,
    /// subnormal, special, crowded, nan, zeros, invalid, tiny, spiked, or a .npy or .npz file to tile
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "normal")]
    data: Vec<String>,
    #[command(flatten)]
    lists: Lists,
    /// Use no clusters, dependent launch or warpgroup products
    #[arg(long)]
    portable: bool,
    /// Use no more shared memory than a consumer card has
    #[arg(long)]
    small_shared_memory: bool,
    /// Run the code for the capacity, however short the length is
    #[arg(long)]
    plain_route: bool,
    /// The threads of the cpu backend
    #[arg(long, default_value_t = 1)]
    threads: u32,
    #[arg(long, default_value = "topk", value_parser = ops::named, help = format!("What to time: {}", ops::names()))]
    op: &'static Op,
    /// Also write the table here
    #[arg(long, value_name = "FILE")]
    csv: Option<PathBuf>,
    #[command(flatten)]
    reading: Reading,
    #[command(flatten)]
    options: ops::Options,
}

impl Args {
    fn shapes(&self) -> Result<Vec<(usize, usize, usize)>> {
        let typical: Vec<Shape> = self.op.shapes.split(',').map(shape).try_collect()?;
        let least_k = self.op.least_k;
        let mut shapes = Vec::new();
        for &(rows, cols, k) in if self.shape.is_empty() { &typical } else { &self.shape } {
            ensure!(k.is_some() || !self.k.is_empty(), "the shape {rows}x{cols} has no k: add -k K");
            for k in k.map_or(self.k.clone(), |k| vec![k]) {
                let allowed = (least_k..=cols).contains(&k);
                ensure!(allowed, "k is {k}, and must be from {least_k} to the {cols} columns of a row");
                shapes.push((rows, cols, k));
            }
        }
        Ok(shapes)
    }

    fn settings(&self) -> Settings {
        let flag = |set, flags| if set { flags } else { Flags::NONE };
        let before_hopper = Flags::NO_CLUSTERS | Flags::NO_DEPENDENT_LAUNCH | Flags::NO_WARPGROUPS;
        let flags = flag(self.portable, before_hopper)
            | flag(self.plain_route, Flags::PLAIN_ROUTE)
            | flag(self.small_shared_memory, Flags::SMALL_SHARED_MEMORY);
        Settings { flags, threads: self.threads, ..Settings::default() }
    }
}

/// Rows, columns and perhaps k.
type Shape = (usize, usize, Option<usize>);

fn shape(text: &str) -> Result<Shape> {
    let sizes: Option<Vec<usize>> = text.split('x').map(|size| size.parse().ok()).collect();
    let (rows, cols, k) = match sizes.as_deref() {
        Some(&[rows, cols]) => (rows, cols, None),
        Some(&[rows, cols, k]) => (rows, cols, Some(k)),
        _ => bail!("write ROWSxCOLS or ROWSxCOLSxK"),
    };
    ensure!(rows >= 1, "there must be a row to time");
    ensure!((1..=MAX_COLS).contains(&cols), "the columns must be from 1 to {MAX_COLS}");
    ensure!(rows.checked_mul(cols).is_some_and(|cells| cells < 1 << 48), "no memory holds so many cells");
    Ok((rows, cols, k))
}

fn is_file(name: &str) -> bool {
    name == "-" || name.ends_with(".npy") || name.ends_with(".npz")
}

/// Of a file it keeps only the first `rows` x `cols` cells.
fn open_source(name: &str, reading: &Reading, (rows, cols): (usize, usize)) -> Result<Source> {
    if let Ok(data) = Data::from_str(name, false) {
        return Ok(Box::new(move |format, layout, k| {
            Matrix::new(format, layout, |row| data.row(format, layout.cols, k.max(1), row as u64))
        }));
    }
    let known = Data::value_variants().iter().map(crate::output::word).join(", ");
    ensure!(is_file(name), "unknown data `{name}`: use {known}, a .npy or .npz file, or -");
    let file = reading.with(name.as_ref(), |scores| {
        ensure!(scores.rows > 0, "{name} has no rows");
        let (format, row_bytes) = (scores.format, scores.cols * scores.format.size());
        let (layout, mut bytes) = (Layout::packed(scores.rows.min(rows), scores.cols.min(cols)), Vec::new());
        scores.for_each_batch(|cells, batch| {
            let kept = cells.chunks(row_bytes).take(rows.saturating_sub(batch.start));
            kept.for_each(|row| bytes.extend_from_slice(&row[..layout.cols * format.size()]));
            Ok(())
        })?;
        Ok(Matrix { format, layout, bytes })
    })?;
    Ok(Box::new(move |format, layout, _| {
        let values = |row| file.row(row % file.layout.rows(), file.layout.cols).into_iter();
        Matrix::new(format, layout, |row| values(row).map(move |value| encode(format, value)).cycle())
    }))
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let inputs = args.data.iter().filter(|name| is_file(name)).map(Path::new).collect_vec();
    let csv = replace::begin(&args.csv, &inputs)?;
    let shapes = args.shapes()?;
    let largest = shapes.iter().fold((0, 0), |(rows, cols), shape| (shape.0.max(rows), shape.1.max(cols)));
    let open = |name| open_source(name, &args.reading, largest).map(|source| (name, source));
    let sources = args.data.iter().map(String::as_str).map(open).try_collect()?;
    let (settings, lists) = (args.settings(), &args.lists);
    let sweep = Sweep { device, settings, shapes, sources, lists, table: Default::default() };
    let text = sweep.tabulate(args.op.columns, || (args.op.bench)(&sweep, &args.options))?;
    csv.iter().try_for_each(|file| file.write(&text))?;
    replace::commit(&csv)
}
