//! A case of top-k: an input, the ways to call on it, and its run.

use super::answer::{self, Answer};
use crate::call::{Call, Settings};
use crate::device::{Buffer, Device, Limits, at_once, emulating};
use crate::input::{Data, Layout, Matrix};
use crate::op::{Case, Run, pick, size};
use crate::output::word;
use anyhow::{Context, Result, anyhow, ensure};
use clap::ValueEnum;
use ggml_topk::{Algo, Flags, Format, Order};
use itertools::Itertools;
use rand::Rng;
use rand::rngs::SmallRng;
use rayon::prelude::*;
use std::collections::HashMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Barrier;

/// Cells made of this byte are finite and above all ordinary data, in every format.
const HIGH_BYTE: u8 = 0x7B;
/// The most cells of a random case.
const MOST_CELLS: usize = 1 << 20;

pub struct TopKCase {
    pub family: &'static str,
    pub layout: Layout,
    pub k: usize,
    pub format: Format,
    pub data: Data,
    pub orders: Vec<Order>,
    /// `orders` replaces its order. The second of them flips `values`, so both ways are covered.
    pub settings: Settings,
    /// The rows' lengths at each step. Without any, there is one step with no lengths.
    pub steps: Vec<Vec<i32>>,
    /// Whether the call is captured once, and replayed at each step.
    pub captured: bool,
    /// Whether the scratch is left from a call on higher scores.
    pub stale_scratch: bool,
}

/// Rows, columns and k.
pub type Shape = (usize, usize, usize);

/// Packed rows in every order, with no lengths.
pub fn case(family: &'static str, (rows, cols, k): Shape, format: Format, data: Data) -> TopKCase {
    let (layout, orders) = (Layout::packed(rows, cols), Order::ALL.to_vec());
    let (settings, steps, captured, stale_scratch) = Default::default();
    TopKCase { family, layout, k, format, data, orders, settings, steps, captured, stale_scratch }
}

/// Runs cases at once, each on its own thread and GPU stream.
pub fn together(cases: Vec<TopKCase>, limits: Option<Limits>) -> Case {
    let name = cases.iter().map(TopKCase::name).join(" + ");
    let prepare = move || -> Run {
        let members = cases.into_iter().map(TopKCase::generate).collect_vec();
        Box::new(move |device| {
            let start = Barrier::new(members.len());
            at_once(device.backend, members.len(), |n, device| {
                let (member, device) = (&members[n], device.as_ref().map_err(|error| anyhow!("{error:#}")));
                emulating(limits, || member.run(device, &start)).with_context(|| member.case.name())
            })
        })
    };
    Case { name, calls: 1, prepare: Box::new(prepare), gpu_gibibytes: None }
}

/// A case's input and answers, on the host.
struct Prepared {
    case: TopKCase,
    matrix: Matrix,
    /// By row and length.
    answers: HashMap<(usize, usize), Answer>,
}

impl TopKCase {
    fn name(&self) -> String {
        let Self { family, layout, k, format, data, settings, .. } = self;
        let name = format!("{family} {}x{} k{k} {format} {}", layout.rows(), layout.cols, word(data));
        let Layout { extents, steps, padding, offset, .. } = layout;
        let details = [
            (settings.algo != Algo::Auto, settings.algo.to_string()),
            (settings.flags != Flags::NONE, format!("flags={}", settings.flags.bits())),
            (settings.threads != 1, format!("threads={}", settings.threads)),
            (*steps != [1, 0, 0], format!("rows={extents:?} steps={steps:?}")),
            (*padding != 0, format!("padding={padding}")),
            (*offset != 0, format!("offset={offset}")),
        ];
        details.iter().filter(|detail| detail.0).fold(name, |name, detail| name + " " + &detail.1)
    }

    pub fn alone(self) -> Case {
        let (name, calls) = (self.name(), self.orders.len() * self.settings.sets * self.steps.len().max(1));
        let prepare = || -> Run {
            let prepared = self.generate();
            Box::new(move |device| prepared.run(Ok(device), &Barrier::new(1)))
        };
        Case { name, calls, prepare: Box::new(prepare), gpu_gibibytes: None }
    }

    fn generate(self) -> Prepared {
        // Seeded by name, so that a case is the same under any filter.
        let mut seed = DefaultHasher::new();
        self.name().hash(&mut seed);
        let row = |slot| self.data.row(self.format, self.layout.cols, self.k, seed.finish() ^ slot as u64);
        let matrix = Matrix::new(self.format, self.layout, row);
        let asked = self.lengths().flat_map(|lengths| self.live_cells(lengths)).unique().collect_vec();
        let answer = |(row, length)| ((row, length), Answer::by_sorting(&matrix.row(row, length), self.k));
        Prepared { answers: asked.into_par_iter().map(answer).collect(), case: self, matrix }
    }

    fn lengths(&self) -> impl Iterator<Item = Option<&[i32]>> {
        self.steps.iter().map(|lengths| Some(&lengths[..])).pad_using(1, |_| None)
    }

    /// Each row, with its clamped length.
    fn live_cells(&self, lengths: Option<&[i32]>) -> impl Iterator<Item = (usize, usize)> {
        let cols = self.layout.cols;
        (0..self.layout.rows())
            .map(move |row| (row, lengths.map_or(cols, |all| cols.min(all[row].max(0) as usize))))
    }
}

impl Prepared {
    /// Waits at `start` once the input is in place, so that cases on other threads overlap with this one.
    fn run(&self, device: Result<&Device>, start: &Barrier) -> Result<()> {
        let Self { case, matrix, .. } = self;
        let staged = device.and_then(|device| matrix.upload(device, 1));
        start.wait();
        let input = staged?;
        // Until a step sets them, the lengths are those of whole rows.
        let lengths = vec![i32::MAX; if case.steps.is_empty() { 0 } else { case.layout.rows() }];
        for (n, &order) in case.orders.iter().enumerate() {
            let settings = Settings { order, values: case.settings.values != (n == 1), ..case.settings };
            let call = super::call(&input, &lengths, case.k, settings)?;
            self.walk(&call, &input.buffer).with_context(|| format!("{order} order"))?;
        }
        if case.steps.is_empty() {
            ensure!(input.buffer.read::<u8>(0, matrix.bytes.len())? == matrix.bytes, "the input was written");
        }
        Ok(())
    }

    /// Launches into every set of outputs at each step, and verifies them all.
    fn walk(&self, call: &Call, input: &Buffer) -> Result<()> {
        let (Self { case, matrix, answers }, sets) = (self, self.case.settings.sets);
        let launch = || (0..sets).try_for_each(|set| call.launch(set));
        let graph = case.captured.then(|| call.capture(sets, sets)).transpose()?;
        if case.stale_scratch {
            input.fill(HIGH_BYTE)?;
            call.launch(0)?;
            input.write(0, &matrix.bytes)?;
        }
        for step in case.lengths() {
            if let Some(step) = step {
                let mut cut = matrix.clone();
                case.live_cells(Some(step)).for_each(|(row, length)| cut.cut(row, length));
                input.write(0, &cut.bytes)?;
                call.buffers.write("lengths", step)?;
            }
            call.poison()?;
            graph.as_ref().map_or_else(launch, |replay| replay().map(drop))?;
            let answers = case.live_cells(step).map(|key| &answers[&key]).collect_vec();
            let outcome = answer::compare(matrix, &answers, call.buffers.settings.order, &call.results()?);
            match step {
                Some(step) => outcome.with_context(|| format!("lengths {:?}", &step[..step.len().min(9)]))?,
                None => outcome?,
            }
        }
        Ok(())
    }
}

pub fn random(seed: u64) -> Case {
    let rng = &mut crate::input::rng(seed);
    // The larger of two draws, since long rows have more ways to go wrong.
    let cols = size(rng, MOST_CELLS).max(size(rng, MOST_CELLS / 4));
    let rows = size(rng, (MOST_CELLS / cols).min(300));
    let (rows, cols) = if seed % 1000 == 1 { (66_000, size(rng, 15)) } else { (rows, cols) };
    let k = if rng.random_ratio(1, 20) { cols.min(20_000) } else { size(rng, cols.min(20_000)) };

    let (packed, inner) = (([rows, 1, 1], [1, 0, 0]), rows.div_ceil(4));
    let drawn = pick(rng, &[packed, ([rows, 1, 1], [-1, 0, 0]), ([inner, 2, 2], [4, -1, 2])]);
    let (extents, steps) = if rows < 4 { packed } else { drawn };
    let layout = Layout { cols, extents, steps, padding: size(rng, 9) - 1, offset: size(rng, 9) - 1 };
    let lengths = |rng: &mut SmallRng| (0..layout.rows()).map(|_| size(rng, 4 * cols) as i32 - 2).collect();
    let settings = Settings {
        flags: pick(rng, &[Flags::NONE, Flags::NONE, Flags::NO_DEPENDENT_LAUNCH, Flags::PLAIN_ROUTE]),
        values: rng.random(),
        gap: size(rng, 5) - 1,
        sets: (20_000 / (layout.rows() * k)).clamp(1, 12),
        ..Settings::default()
    };
    let packed = case("soak", (rows, cols, k), pick(rng, Format::ALL), pick(rng, Data::value_variants()));
    let steps = (0..pick(rng, &[0, 0, 1, 2])).map(|_| lengths(rng)).collect();
    TopKCase { layout, settings, steps, stale_scratch: rng.random(), ..packed }.alone()
}
