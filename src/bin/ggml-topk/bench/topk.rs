//! `bench --op topk`.

use super::table::Table;
use super::{Args, GRAPH_TIME, MAX_CALLS, ROTATED_BYTES, copies, ensure_room, median_micros};
use crate::call::Settings;
use crate::call::topk::Call;
use crate::call::verify::{Answer, verify};
use crate::device::{Buffer, Copies, Device};
use crate::input::matrix::{Layout, Matrix};
use anyhow::{Context, Result, ensure};
use itertools::{Itertools, iproduct};
use rayon::prelude::*;
use std::time::Duration;

pub const SHAPES: &str = "128x200000x2048,512x131072x2048,2048x32768x2048,512x8192x512,\
    1x200000x2048,8x65536x2048,1x24576x512,1x4096x512,1x1048576x2048,\
    1x151936x40,15x151936x8,64x248320x64,4096x256x8,1x128x8";
const SLOW_CALL: Duration = Duration::from_micros(1500);

/// An input on the device, with its answers.
pub struct Workload<'d> {
    device: &'d dyn Device,
    matrix: Matrix,
    k: usize,
    answers: Vec<Answer>,
    copies: Copies<'d>,
    lengths: Option<Buffer<'d>>,
}

pub struct Timing {
    pub micros: f64,
    pub scratch: usize,
}

impl<'d> Workload<'d> {
    pub fn new(device: &'d dyn Device, matrix: Matrix, k: usize, length: Option<u32>) -> Result<Self> {
        let (rows, cols, bytes) = (matrix.layout.rows(), matrix.layout.cols, matrix.bytes.len());
        let live = length.map_or(cols, |length| cols.min(length as usize));
        let answers = (0..rows).into_par_iter().map(|row| Answer::by_partition(&matrix.row(row, live), k));
        let answers = answers.collect();
        let lengths = length.map(|_| Buffer::holding(device, &vec![live as i32; rows])).transpose()?;
        let copies = Copies::new(device, &matrix.bytes, copies(bytes, ROTATED_BYTES))?;
        Ok(Self { device, matrix, k, answers, copies, lengths })
    }

    /// The median over replays of a graph of back-to-back calls. Each copy has an output of its own.
    pub fn time(&self, settings: Settings) -> Result<Timing> {
        let probe = self.call(settings)?;
        let replay = self.device.record(Box::new(|| probe.launch(0)))?;
        let once = replay()?.min(replay()?);

        // A lone call's time is largely the launch of its graph, so this errs towards fewer calls.
        let calls = (GRAPH_TIME.div_duration_f64(once) as usize).clamp(2, MAX_CALLS);
        let outputs = calls.min(self.copies.count);
        let calls = calls - calls % outputs;
        let call = self.call(Settings { outputs, ..settings })?;
        let replay = self.device.record(Box::new(|| {
            // SAFETY: there are at least as many copies as outputs.
            let launch = |copy| unsafe { call.launch_shifted(copy, copy * self.copies.pitch) };
            (0..outputs).cycle().take(calls).try_for_each(launch)
        }))?;
        replay()?;
        call.poison()?;
        let micros = median_micros(if once > SLOW_CALL { 7 } else { 15 }, replay)? / calls as f64;
        verify(&self.matrix, &self.answers.iter().collect_vec(), settings.order, &call.finish()?)?;
        Ok(Timing { micros, scratch: call.scratch_size() })
    }

    fn call(&self, settings: Settings) -> Result<Call<'_>> {
        let mut desc = self.matrix.desc(self.k, self.copies.start(0));
        desc.lengths = self.lengths.as_ref().map_or(std::ptr::null(), |lengths| lengths.at(0, 0).cast());
        // SAFETY: the call borrows `self`, which holds both buffers.
        unsafe { Call::new(self.device, desc, settings) }
    }
}

pub fn run(device: &dyn Device, args: &Args) -> Result<()> {
    let (shapes, lengths, sources) = (args.shapes(1)?, args.lengths(), args.sources()?);
    let columns = "rows cols k us type order data scratch algo length offset";
    let (mut table, mut failures) = (Table::new(device, args.csv.as_ref(), columns)?, 0);
    for ((rows, cols, k), &format, (name, source), &offset, &length) in
        iproduct!(shapes, &args.format, &sources, &args.offset, &lengths)
    {
        ensure_room(device, rows * cols * format.size())?;
        let layout = Layout { offset: offset.into(), ..Layout::packed(rows, cols) };
        let workload = Workload::new(device, source.matrix(format, layout, k), k, length)?;
        for (&algo, &order) in iproduct!(&args.algo, &args.order) {
            let timing = workload.time(Settings { order, algo, ..args.settings() });
            match timing.with_context(|| format!("{rows}x{cols} k{k} {format} {name} {algo} {order}")) {
                Ok(Timing { micros, scratch }) => {
                    let (us, length) = (format!("{micros:.2}"), length.iter().join(""));
                    table.row(&[
                        &rows, &cols, &k, &us, &format, &order, name, &scratch, &algo, &length, &offset,
                    ])?;
                }
                Err(error) => {
                    eprintln!("FAILED {error:#}");
                    failures += 1;
                }
            }
        }
    }
    ensure!(failures == 0, "{failures} of the table's rows failed");
    table.finish()
}
