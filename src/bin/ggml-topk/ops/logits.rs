//! What draft and the sampler share: generated logits, a table of cases, and how they are timed.

use crate::bench::timing::{self, Graph, REPLAYS, ROTATED_BYTES};
use crate::bench::{Sweep, Table};
use crate::call::{Call, Output, Settings};
use crate::check::{Scope, soak};
use crate::input::data::Data;
use crate::input::matrix::{DeviceMatrix, Layout, Matrix};
use anyhow::{Context, Result, ensure};
use ggml_topk::Format::{self, Bf16, F16, F32};
use itertools::iproduct;
use rand::Rng;
use rand::rngs::SmallRng;
use std::fmt::Display;
use std::time::Duration;

pub const COLUMNS: &str = "rows cols k us call_us type mode data scratch";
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

/// The logits of a case.
#[derive(Clone, Copy)]
pub struct Logits {
    pub rows: usize,
    pub cols: usize,
    /// Picks the seed, the data, the type, the alignment and the op's settings.
    pub variant: usize,
}

impl Logits {
    pub fn random(rng: &mut SmallRng) -> Self {
        let cols = soak::size(rng, 1 << 18).max(soak::size(rng, 1 << 16));
        Self {
            rows: soak::size(rng, ((1 << 18) / cols).min(70)),
            cols,
            variant: rng.random_range(0..1 << 20),
        }
    }

    fn format(&self) -> Format {
        [F32, F32, F16, F32, F32, Bf16, F32][self.variant % 7]
    }

    pub fn name(&self, op: &str, details: impl Display) -> String {
        let Self { rows, cols, variant } = self;
        format!("{op} {rows}x{cols} {details} {} {}", self.format(), DATA[variant % DATA.len()])
    }

    pub fn generate(&self) -> Matrix {
        let Self { rows, cols, variant } = *self;
        let layout = Layout { offset: variant % 3, padding: variant % 5, ..Layout::packed(rows, cols) };
        Matrix::new(self.format(), layout, |row| {
            DATA[(variant + row) % DATA.len()].row(self.format(), cols, 40, (variant << 20 | row) as u64)
        })
    }
}

/// The settings of every case.
pub fn settings() -> Settings {
    Settings { threads: 2, ..Settings::default() }
}

pub enum Kind {
    Draft { k: usize },
    Sample { pairs: usize, listed: usize, replays: usize },
}

/// The cases of both ops. They are numbered together, and the numbers decide their names.
pub fn table(Scope { quick, full_size, .. }: Scope) -> Vec<(Logits, Kind)> {
    let large = !quick && full_size;
    let mut cases = Vec::new();
    let mut add = |kind, rows, cols| cases.push((Logits { rows, cols, variant: cases.len() }, kind));
    let sample = |pairs, listed, replays| Kind::Sample { pairs, listed, replays };
    for (cols, rows) in iproduct!(VOCABULARIES, [1, 64, 65]).filter(|shape| !quick || shape.0 <= 100_003) {
        let replays = match (large, rows) {
            (true, 1) => super::sample::case::SETTINGS.len(),
            (true, _) | (false, 1) => 2,
            (false, _) if cols == 1000 => 1,
            (false, _) => continue,
        };
        add(Kind::Draft { k: 8 }, rows, cols);
        (0..if large && rows == 1 { 5 } else { 1 }).for_each(|_| add(sample(32, 40, replays), rows, cols));
    }
    let (many, cols) = if large { (300, 151_936) } else { (9, 20_011) };
    for (rows, cols, k) in
        [(15, cols, 8), (many, 32_000, 10), (1, cols, 1), (2, cols, 2048), (2, 20_011, 20_011), (3, 7, 7)]
    {
        (0..2).for_each(|_| add(Kind::Draft { k }, rows, cols));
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
    // With nothing to list, a long nucleus takes a way of its own, in which blocks watch for each other.
    if full_size {
        add(sample(32, 0, super::sample::case::SETTINGS.len()), DATA.len(), cols);
    }
    cases
}

pub struct Timing {
    on_device: f64,
    round_trip: f64,
    scratch: usize,
    /// How many times the call ran.
    pub launches: usize,
}

/// `result` is the output that a caller cannot do without.
pub fn time(call: &impl Call, input: &DeviceMatrix, result: Output<i32>) -> Result<Timing> {
    let turns = input.copies.count;
    let round_trip = timing::round_trip(call, turns, result)?;
    let launches = timing::launches(Duration::from_secs_f64(round_trip / 1e6), 2).next_multiple_of(turns);
    let on_device = Graph { launches, turns, warm_ups: 0, replays: REPLAYS }.time(call)?;
    let scratch = call.buffers().exec.scratch_size;
    Ok(Timing { on_device, round_trip, scratch, launches: REPLAYS * (1 + launches) })
}

/// Adds a row for each input and mode. `time` gets the logits on the host and on the device, k and the mode.
pub fn bench<Mode: Copy + Display>(
    sweep: &Sweep,
    table: &mut Table,
    modes: &[Mode],
    time: impl Fn(&Matrix, &DeviceMatrix, usize, Mode) -> Result<Timing>,
) -> Result<()> {
    ensure!(sweep.lengths == [None], "draft and sample take no lengths");
    sweep.for_each_matrix(|matrix, k, data| {
        let (format, rows, cols) = (matrix.format, matrix.layout.rows(), matrix.layout.cols);
        let input = matrix.upload(sweep.device, timing::copies(matrix.bytes.len(), ROTATED_BYTES))?;
        for &mode in modes {
            let name = || format!("{rows}x{cols} k{k} {format} {data} {mode}");
            let Some(timing) = table.unless_failed(time(matrix, &input, k, mode).with_context(name)) else {
                continue;
            };
            let (us, call_us) = (format!("{:.2}", timing.on_device), format!("{:.1}", timing.round_trip));
            table.row(&[&rows, &cols, &k, &us, &call_us, &format, &mode, &data, &timing.scratch])?;
        }
        Ok(())
    })
}
