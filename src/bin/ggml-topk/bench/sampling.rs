//! `bench --op draft` and `--op sample`: the device's time, and that of a whole call as the host sees it.

use super::table::Table;
use super::{Args, GRAPH_TIME, MAX_CALLS, Op, ROTATED_BYTES, copies, ensure_room, median_micros};
use crate::call::draft::DraftCall;
use crate::call::logits::{Launch, Logits};
use crate::call::sample::{Requests, SampleCall};
use crate::device::Device;
use crate::input::matrix::{Layout, Matrix};
use anyhow::{Context, Result, ensure};
use ggml_topk::{Generator, Normalize, Order, Penalty, SampleParams, SamplePath, reference};
use itertools::iproduct;
use std::time::Instant;

pub const DRAFT_SHAPES: &str = "1x151936x8,15x151936x8,1x248320x10,256x151936x8";
pub const SAMPLE_SHAPES: &str = "1x248320x40,8x248320x40,64x248320x40,1x32000x40,1x151936x0";
const RUNS: usize = 15;

/// The sampler's defaults are llama.cpp's, with penalties on. Its k is top-k, and 0 is off.
#[derive(clap::Args)]
#[command(next_help_heading = "With --op draft or sample")]
pub struct Options {
    /// Divides the logits
    #[arg(long, value_name = "T", default_value_t = 0.8)]
    temperature: f32,
    /// draft: row or winners
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "row")]
    normalize: Vec<Normalize>,
    /// sample: 1 is off
    #[arg(long, value_name = "P", default_value_t = 0.95)]
    top_p: f32,
    /// sample: 0 is off
    #[arg(long, value_name = "P", default_value_t = 0.05)]
    min_p: f32,
    /// sample: the penalised tokens of a row, half of them among its best
    #[arg(long, value_name = "N", default_value_t = 64)]
    penalties: u16,
    /// sample: auto, one-block or reference
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "auto")]
    path: Vec<SamplePath>,
}

pub fn run(device: &dyn Device, args: &Args) -> Result<()> {
    ensure!(args.length.is_empty(), "only top-k and the indexer take lengths");
    let (shapes, sources) = (args.shapes(matches!(args.op, Op::Draft).into())?, args.sources()?);
    let mut table = Table::new(device, args.csv.as_ref(), "rows cols k us call_us type mode data scratch")?;
    for ((rows, cols, k), &format, (name, source), &offset) in
        iproduct!(shapes, &args.format, &sources, &args.offset)
    {
        ensure_room(device, rows * cols * format.size())?;
        let layout = Layout { offset: offset.into(), ..Layout::packed(rows, cols) };
        let matrix = source.matrix(format, layout, k.max(1));
        let copies = copies(matrix.bytes.len(), ROTATED_BYTES);
        let timings = args.sampling.time(&Logits::new(device, matrix, copies, args.settings())?, args.op, k);
        for (mode, Timing { on_device, whole, scratch }) in
            timings.with_context(|| format!("{rows}x{cols} k{k} {format} {name}"))?
        {
            let (us, call_us) = (format!("{on_device:.2}"), format!("{whole:.1}"));
            table.row(&[&rows, &cols, &k, &us, &call_us, &format, &mode, name, &scratch])?;
        }
    }
    table.finish()
}

impl Options {
    /// Times each mode, and checks its last result.
    fn time(&self, logits: &Logits, op: Op, k: usize) -> Result<Vec<(&'static str, Timing)>> {
        if matches!(op, Op::Draft) {
            let draft = |&normalize: &Normalize| {
                let call = DraftCall::new(logits, k, self.temperature, normalize)?;
                let (timing, _) = time(logits, &call)?;
                call.verify().map(|_| (normalize.name(), timing))
            };
            return self.normalize.iter().map(draft).collect();
        }
        let requests = self.requests(&logits.matrix, k)?;
        let sample = |&path: &SamplePath| {
            let call = SampleCall::new(logits, &requests, 0, path)?;
            let (timing, calls) = time(logits, &call)?;
            call.finish()?
                .verify(&requests.answer(&logits.matrix, 0, calls - 1))
                .map(|()| (path.name(), timing))
        };
        self.path.iter().map(sample).collect()
    }

    fn requests(&self, matrix: &Matrix, k: usize) -> Result<Requests> {
        let mut params = SampleParams::default();
        (params.top_k, params.top_p, params.min_p) = (k as i32, self.top_p, self.min_p);
        (params.temperature, params.repeat_penalty) = (self.temperature, 1.1);
        (params.frequency_penalty, params.presence_penalty) = (0.1, 0.1);
        params.check()?;
        let (rows, cols, count) = (matrix.layout.rows(), matrix.layout.cols, usize::from(self.penalties));
        let penalties = (0..rows).flat_map(|row| {
            let best = reference::top_k(&matrix.row(row, cols), count, Order::Value).into_iter().step_by(2);
            let others = (1..).map(move |n| ((row + n * 7919) % cols) as i32);
            best.chain(others).take(count).map(|id| Penalty { id, count: 1 + id % 3 })
        });
        let generators = (0..rows as u64).map(|seed| Generator { seed, step: 0 }).collect();
        Ok(Requests {
            params: vec![params; rows],
            penalties: penalties.collect(),
            generators,
            ..Requests::default()
        })
    }
}

/// Medians, in microseconds.
struct Timing {
    /// A call in a graph of back-to-back calls.
    on_device: f64,
    /// A lone call with no graph, the wait for it, and the copy of its result.
    whole: f64,
    scratch: usize,
}

/// Also returns the number of calls that it made.
fn time(logits: &Logits, call: &dyn Launch) -> Result<(Timing, u64)> {
    let (device, copies) = (logits.device, logits.copies.count);
    let mut turns = (0..copies).cycle();
    let whole = median_micros(RUNS, || {
        let start = Instant::now();
        call.launch(turns.next().unwrap_or(0))?;
        call.fetch().map(|()| start.elapsed())
    })?;
    let calls =
        ((GRAPH_TIME.as_secs_f64() * 1e6 / whole) as usize).clamp(2, MAX_CALLS).next_multiple_of(copies);
    let replay = device.record(Box::new(|| (0..calls).try_for_each(|n| call.launch(n % copies))))?;
    call.poison()?;
    let on_device = median_micros(RUNS, replay)? / calls as f64;
    Ok((Timing { on_device, whole, scratch: call.scratch_size() }, (RUNS * (1 + calls)) as u64))
}
