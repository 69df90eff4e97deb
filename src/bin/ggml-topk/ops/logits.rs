//! What draft and the sampler share: generated logits, and how they are timed.

use crate::call::{Call, Settings};
use crate::input::Data::{self, *};
use crate::input::{DeviceMatrix, Layout, Matrix};
use crate::op::timing::{self, Graph, REPLAYS, ROTATED_BYTES};
use crate::op::{Scope, Sweep, size, turn};
use anyhow::{Result, ensure};
use ggml_topk::Format::{self, Bf16, F16, F32};
use itertools::iproduct;
use rand::Rng;
use rand::rngs::SmallRng;
use std::fmt::Display;
use std::time::Duration;

pub const COLUMNS: &str = "rows,cols,k,us,call_us,type,mode,data,scratch";
const VOCABULARIES: [usize; 5] = [1000, 100_003, 248_320, 262_144, 262_145];
/// A case's rows take these in turn.
pub const DATA: [Data; 10] = [Normal, Few, Special, Zeros, Burst, Equal, Nan, Ascending, Masked, Bits];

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
        let cols = size(rng, 1 << 18).max(size(rng, 1 << 16));
        Self { rows: size(rng, ((1 << 18) / cols).min(70)), cols, variant: rng.random_range(0..1 << 20) }
    }

    fn format(&self) -> Format {
        [F32, F32, F16, F32, F32, Bf16, F32][self.variant % 7]
    }

    pub fn name(&self, op: &str, details: impl Display) -> String {
        let data = crate::output::word(turn(&DATA, self.variant));
        format!("{op} {}x{} {details} {} {data}", self.rows, self.cols, self.format())
    }

    pub fn generate(&self) -> Matrix {
        let Self { rows, cols, variant } = *self;
        let layout = Layout { offset: variant % 3, padding: variant % 5, ..Layout::packed(rows, cols) };
        Matrix::new(self.format(), layout, |row| {
            turn(&DATA, variant + row).row(self.format(), cols, 40, (variant << 20 | row) as u64)
        })
    }
}

/// The settings of every case.
pub fn settings() -> Settings {
    Settings { threads: 2, ..Settings::default() }
}

/// Rows and columns on both sides of the planners' limits, and then a batch and a vocabulary that suit the scope.
pub fn shapes(Scope { quick, full_size, .. }: Scope) -> (Vec<(usize, usize)>, (usize, usize)) {
    let large = !quick && full_size;
    let shapes = iproduct!([1, 64, 65], VOCABULARIES).filter(|&(_, cols)| !quick || cols <= 100_003);
    let shapes = shapes.filter(|&(rows, cols)| large || rows == 1 || cols == 1000);
    (shapes.collect(), if large { (300, 151_936) } else { (9, 20_011) })
}

/// Checks the outputs of a call that has run that many times.
pub type Verify<'a> = Box<dyn Fn(&Call, usize) -> Result<()> + 'a>;

/// Adds a row for each input and mode. `prepare` gets the logits on the host and on the device, k and the mode.
pub fn bench<Mode: Copy + Display>(
    sweep: &Sweep,
    modes: &[Mode],
    prepare: impl for<'a> Fn(&'a Matrix, &'a DeviceMatrix, usize, Mode) -> Result<(Call<'a>, Verify<'a>)>,
) -> Result<()> {
    ensure!(sweep.lengths() == [None], "draft and sample take no lengths");
    sweep.for_each_matrix(|matrix, k, data| {
        let (format, rows, cols) = (matrix.format, matrix.layout.rows(), matrix.layout.cols);
        let turns = timing::copies(matrix.bytes.len(), ROTATED_BYTES);
        let input = matrix.upload(sweep.device, turns)?;
        for &mode in modes {
            let row = prepare(matrix, &input, k, mode).and_then(|(call, verify)| {
                let call_us = timing::round_trip(&call, turns)?;
                let launches =
                    timing::launches(Duration::from_secs_f64(call_us / 1e6), 2).next_multiple_of(turns);
                let us = Graph { launches, turns, warm_ups: 0, replays: REPLAYS }.time(&call)?;
                verify(&call, REPLAYS * (1 + launches))?;
                let scratch = call.buffers.exec.scratch_size;
                Ok(format!("{rows},{cols},{k},{us:.2},{call_us:.1},{format},{mode},{data},{scratch}"))
            });
            sweep.row(&format!("{rows}x{cols} k{k} {format} {data} {mode}"), row)?;
        }
        Ok(())
    })
}
