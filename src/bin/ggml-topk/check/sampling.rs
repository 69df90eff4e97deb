//! The cases of `draft` and `sample`. Each is captured once, and replayed with other requests.

use crate::call::Settings;
use crate::call::draft::DraftCall;
use crate::call::logits::{Launch, Logits};
use crate::call::sample::{Requests, SampleCall};
use crate::device::Device;
use crate::input::data::Data;
use crate::input::matrix::{Layout, Matrix};
use anyhow::{Context, Result, ensure};
use ggml_topk::{Backend, Bias, Format, Generator, Normalize, Penalty, SampleParams, SamplePath};
use itertools::{Itertools, iproduct};
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;
use std::fmt;

const VOCABULARIES: [usize; 5] = [1000, 100_003, 248_320, 262_144, 262_145];
/// A case's rows take these in turn.
const DATA: [Data; 10] = [
    Data::Normal,
    Data::Few,
    Data::Special,
    Data::Zeros,
    Data::Burst,
    Data::Equal,
    Data::Nan,
    Data::Ascending,
    Data::Masked,
    Data::Bits,
];
/// Top-k, top-p, min-p, min-keep and temperature, which rows and replays take in turn.
const SETTINGS: [(i32, f32, f32, i32, f32); 11] = [
    (40, 0.95, 0.05, 0, 0.8),
    (0, 1.0, 0.1, 0, 1.0),
    (0, 0.95, 0.0, 0, 1.0),
    (40, 1.0, 0.0, 0, 0.0),
    (0, 1.0, 0.0, 0, 0.7),
    (500, 0.5, 0.0, 300, 2.0),
    (64, 1.0, 0.0, 0, 1.0),
    (20_000, 0.9, 0.001, 0, 1.0),
    (-1, 1.0, 1.0, 700, 1.0),
    (0, 0.001, 0.0, 0, 1.0),
    (i32::MAX, 1.0, 0.0, 0, 0.1),
];

#[derive(Clone, Copy)]
enum Op {
    Draft { k: usize },
    Sample { pairs: usize, listed: usize, replays: usize },
}

#[derive(Clone, Copy)]
pub struct Case {
    op: Op,
    rows: usize,
    cols: usize,
    /// Picks the data, the type, the alignment and the first settings.
    turn: usize,
}

pub fn cases(quick: bool, full_size: bool) -> Vec<Case> {
    let large = !quick && full_size;
    let mut cases = Vec::new();
    let mut add = |op, rows, cols| cases.push(Case { op, rows, cols, turn: cases.len() });
    let sample = |pairs, listed, replays| Op::Sample { pairs, listed, replays };
    for (cols, rows) in iproduct!(VOCABULARIES, [1, 64, 65]).filter(|shape| !quick || shape.0 <= 100_003) {
        let replays = match (large, rows) {
            (true, 1) => SETTINGS.len(),
            (true, _) | (false, 1) => 2,
            (false, _) if cols == 1000 => 1,
            (false, _) => continue,
        };
        add(Op::Draft { k: 8 }, rows, cols);
        (0..if large && rows == 1 { 5 } else { 1 }).for_each(|_| add(sample(32, 40, replays), rows, cols));
    }
    let (many, cols) = if large { (300, 151_936) } else { (9, 20_011) };
    for (rows, cols, k) in
        [(15, cols, 8), (many, 32_000, 10), (1, cols, 1), (2, cols, 2048), (2, 20_011, 20_011), (3, 7, 7)]
    {
        (0..2).for_each(|_| add(Op::Draft { k }, rows, cols));
    }
    for (rows, cols, pairs, listed) in [
        (many, 32_000, 8, 3),
        (11, cols, 0, 0),
        (11, cols, 700, 1500),
        (2, 20_011, if large { 7000 } else { 1600 }, 1),
        (11, 7, 3, 9),
    ] {
        add(sample(pairs, listed, 1), rows, cols);
    }
    cases
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { rows, cols, turn, .. } = self;
        match self.op {
            Op::Draft { k } => write!(f, "draft {rows}x{cols} k{k}")?,
            Op::Sample { pairs, listed, .. } => {
                write!(f, "sample {rows}x{cols} pairs={pairs} listed={listed}")?
            }
        }
        write!(f, " {} {}", self.format(), DATA[turn % DATA.len()])
    }
}

impl Case {
    fn format(&self) -> Format {
        [Format::F32, Format::F32, Format::F16, Format::F32, Format::F32, Format::Bf16, Format::F32]
            [self.turn % 7]
    }

    pub fn run(&self, device: &dyn Device) -> Result<()> {
        let Self { rows, cols, turn, .. } = *self;
        let layout = Layout { offset: turn % 3, padding: turn % 5, ..Layout::packed(rows, cols) };
        let cells = |row: usize| {
            DATA[(turn + row) % DATA.len()].row(self.format(), cols, 40, (turn << 20 | row) as u64)
        };
        let settings = Settings { threads: 2, ..Settings::default() };
        let logits = Logits::new(device, Matrix::new(self.format(), layout, cells), 1, settings)?;
        match self.op {
            Op::Draft { k } => Normalize::ALL.iter().try_for_each(|&normalize| {
                let call = DraftCall::new(&logits, k, [1.0, 0.6, 3.0][turn % 3], normalize)?;
                let replay = device.record(Box::new(|| call.launch(0)))?;
                let first =
                    replay().and_then(|_| call.verify()).with_context(|| format!("over the {normalize}"))?;
                call.poison().and_then(|()| call.launch(0))?;
                ensure!(bytemuck::cast_slice::<_, u32>(&call.finish()?.1) == first, "a second run differs");
                Ok(())
            }),
            Op::Sample { pairs, listed, replays } => self.sample(&logits, pairs, listed, replays),
        }
    }

    fn sample(&self, logits: &Logits, pairs: usize, listed: usize, replays: usize) -> Result<()> {
        let Logits { device, matrix, .. } = logits;
        let step = |replay| {
            let requests = self.requests(matrix, pairs, replay);
            // Each is run twice, so a generator's second step is the one that shows.
            let answer = requests.answer(matrix, listed, 1);
            (requests, answer)
        };
        let steps: Vec<_> = (0..replays).into_par_iter().map(step).collect();
        for &path in SamplePath::ALL {
            let call = SampleCall::new(logits, &steps[0].0, listed, path)?;
            ensure!(
                path == SamplePath::Auto || device.backend() == Backend::Cpu || call.scratch_size() == 0,
                "{path} has scratch"
            );
            let replay = device.record(Box::new(|| call.launch(0)))?;
            for (n, (requests, answer)) in steps.iter().enumerate() {
                call.set(requests).and_then(|()| call.launch(0)).and_then(|()| call.poison())?;
                replay()?;
                call.finish()?.verify(answer).with_context(|| format!("the {path} path, replay {n}"))?;
            }
        }
        Ok(())
    }

    /// Whole numbers move a token of `Few` or `Zeros` onto another's value.
    fn requests(&self, matrix: &Matrix, pairs: usize, replay: usize) -> Requests {
        let mut rng = SmallRng::seed_from_u64((self.turn << 20 | replay) as u64);
        let mut requests = Requests::default();
        for row in 0..self.rows {
            let mut p = SampleParams::default();
            (p.top_k, p.top_p, p.min_p, p.min_keep, p.temperature) =
                SETTINGS[(self.turn + row + replay) % SETTINGS.len()];
            (p.repeat_penalty, p.frequency_penalty, p.presence_penalty) =
                if rng.random() { (2.0, 1.0, -2.0) } else { (1.1, 0.1, 0.3) };
            requests.params.push(p);

            // Tokens that stand out, any tokens, token 0, and ids that are none.
            let cols = self.cols;
            let ids = (0..2 * pairs).map(|_| match rng.random_range(0..8) {
                0 => [0, -1, cols as i32, i32::MIN][rng.random_range(0..4)],
                kind => {
                    let tries = (0..if kind < 4 { 1 } else { 200 }).map(|_| rng.random_range(0..cols));
                    tries.max_by(|&a, &b| matrix.get(row, a).total_cmp(&matrix.get(row, b))).unwrap_or(0)
                        as i32
                }
            });
            let ids = ids.collect_vec();
            let biases = [1.0, -1.0, 2.5, f32::NEG_INFINITY].into_iter().cycle();
            requests.biases.extend(ids[..pairs].iter().zip(biases).map(|(&id, bias)| Bias { id, bias }));
            requests
                .penalties
                .extend(ids[pairs..].iter().zip(0..).map(|(&id, n)| Penalty { id, count: n % 4 }));
            if self.turn.is_multiple_of(2) {
                requests.generators.push(Generator { seed: rng.random(), step: replay as u64 });
            } else {
                requests.uniforms.push([0.0, 0.25, 0.5, 1.0, rng.random()][rng.random_range(0..5)]);
            }
        }
        requests
    }
}
