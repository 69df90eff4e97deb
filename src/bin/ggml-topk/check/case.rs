//! One conformance case: an input, the ways to call on it, and its run.

use crate::call::Settings;
use crate::call::topk::Call;
use crate::call::verify::{Answer, verify};
use crate::device::{Buffer, Device};
use crate::input::data::Data;
use crate::input::matrix::{Layout, Matrix};
use anyhow::{Context, Result, ensure};
use ggml_topk::{Algo, Flags, Format, Order};
use itertools::Itertools;
use rayon::prelude::*;
use std::collections::HashMap;
use std::fmt;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Barrier;

/// As any type of cell, a finite value above all ordinary data.
const HIGH_BYTE: u8 = 0x7B;

#[derive(Clone)]
pub struct Case {
    pub family: &'static str,
    pub layout: Layout,
    pub k: usize,
    pub format: Format,
    pub data: Data,
    pub orders: Vec<Order>,
    /// Its order is ignored. With values, the second of `orders` goes without, and the reverse.
    pub settings: Settings,
    /// The rows' lengths at each step. Without any, there is one step with no lengths.
    pub steps: Vec<Vec<i32>>,
    /// Whether the call is captured once, and replayed at each step.
    pub captured: bool,
    /// Whether the scratch is left from a call on higher scores.
    pub stale_scratch: bool,
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { family, layout, k, format, data, settings, .. } = self;
        write!(f, "{family} {}x{} k{k} {format} {data}", layout.rows(), layout.cols)?;
        let Layout { extents, steps, padding, offset, .. } = layout;
        let details = [
            (settings.algo != Algo::Auto, settings.algo.to_string()),
            (settings.flags != Flags::NONE, format!("flags={}", settings.flags.bits())),
            (settings.threads != 1, format!("threads={}", settings.threads)),
            (*steps != [1, 0, 0], format!("rows={extents:?} steps={steps:?}")),
            (*padding != 0, format!("padding={padding}")),
            (*offset != 0, format!("offset={offset}")),
        ];
        details.iter().filter(|detail| detail.0).try_for_each(|detail| write!(f, " {}", detail.1))
    }
}

/// The host's half of a case, which needs no device.
pub struct Prepared<'a> {
    pub case: &'a Case,
    matrix: Matrix,
    /// By row and length.
    answers: HashMap<(usize, usize), Answer>,
}

impl Case {
    pub fn prepare(&self) -> Prepared<'_> {
        // Seeded by name, so that a case is the same under any filter.
        let mut seed = DefaultHasher::new();
        self.to_string().hash(&mut seed);
        let row = |slot| self.data.row(self.format, self.layout.cols, self.k, seed.finish() ^ slot as u64);
        let matrix = Matrix::new(self.format, self.layout, row);
        let asked = self.lengths().flat_map(|lengths| self.live_cells(lengths)).unique().collect_vec();
        let answer = |(row, length)| ((row, length), Answer::by_sorting(&matrix.row(row, length), self.k));
        Prepared { case: self, answers: asked.into_par_iter().map(answer).collect(), matrix }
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

impl Prepared<'_> {
    /// Waits at `start` once the input is in place, so that cases on other threads overlap with this one.
    pub fn run(&self, device: Result<&dyn Device>, start: &Barrier) -> Result<()> {
        let Self { case, matrix, .. } = self;
        let staged = device.and_then(|device| {
            Ok((
                device,
                Buffer::holding(device, &matrix.bytes)?,
                Buffer::new(device, 4 * case.layout.rows())?,
            ))
        });
        start.wait();
        let (device, input, lengths) = staged?;
        let mut desc = matrix.desc(case.k, input.at(0, 0));
        if !case.steps.is_empty() {
            desc.lengths = lengths.at(0, 0).cast();
        }
        for (n, &order) in case.orders.iter().enumerate() {
            let settings = Settings { order, values: case.settings.values != (n == 1), ..case.settings };
            // SAFETY: both buffers outlive the call.
            let call = unsafe { Call::new(device, desc, settings) }?;
            self.walk(device, &call, order, &input, &lengths).with_context(|| format!("{order} order"))?;
        }
        if case.steps.is_empty() {
            ensure!(input.read::<u8>(0, input.len())? == matrix.bytes, "the input was written");
        }
        Ok(())
    }

    fn walk(
        &self,
        device: &dyn Device,
        call: &Call,
        order: Order,
        input: &Buffer,
        lengths: &Buffer,
    ) -> Result<()> {
        let Self { case, matrix, answers } = self;
        let launch = || (0..case.settings.outputs).try_for_each(|output| call.launch(output));
        let graph = case.captured.then(|| device.record(Box::new(launch))).transpose()?;
        if case.stale_scratch {
            input.fill(HIGH_BYTE)?;
            lengths.fill(HIGH_BYTE)?;
            call.launch(0)?;
            input.write(0, &matrix.bytes)?;
        }
        for step in case.lengths() {
            if let Some(step) = step {
                let mut cut = matrix.clone();
                case.live_cells(Some(step)).for_each(|(row, length)| cut.cut(row, length));
                input.write(0, &cut.bytes)?;
                lengths.write(0, step)?;
            }
            call.poison()?;
            graph.as_ref().map_or_else(launch, |replay| replay().map(drop))?;
            let answers = case.live_cells(step).map(|key| &answers[&key]).collect_vec();
            let outcome = call.finish().and_then(|winners| verify(matrix, &answers, order, &winners));
            match step {
                Some(step) => outcome.with_context(|| format!("lengths {:?}", &step[..step.len().min(9)]))?,
                None => outcome?,
            }
        }
        Ok(())
    }
}
