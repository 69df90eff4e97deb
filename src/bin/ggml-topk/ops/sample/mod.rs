//! The sampler.

pub mod call;
mod case;

use super::{Op, Options, logits};
use crate::input::Matrix;
use crate::op::Sweep;
use anyhow::Result;
use call::Requests;
use ggml_topk::{Generator, Order, Penalty, SampleParams, SamplePath, reference};
use std::num::NonZeroU16;

pub const OP: Op = Op {
    name: "sample",
    cases: case::table,
    random_case: case::random,
    shapes: "1x248320x40,8x248320x40,64x248320x40,1x32000x40,1x151936x0",
    // Its k is top-k, and 0 turns that stage off.
    least_k: 0,
    columns: logits::COLUMNS,
    bench,
};

// The defaults are llama.cpp's, with penalties on.
#[derive(clap::Args)]
pub struct SampleOptions {
    /// 1 is off
    #[arg(long, value_name = "P", default_value_t = 0.95)]
    top_p: f32,
    /// 0 is off
    #[arg(long, value_name = "P", default_value_t = 0.05)]
    min_p: f32,
    /// The tokens that top-p and min-p must leave
    #[arg(long, value_name = "N", default_value_t = 0)]
    min_keep: u16,
    /// The penalised tokens of a row, half of them among its best
    #[arg(long, value_name = "N", default_value_t = 64)]
    penalties: u16,
    /// Name each penalised token this many times
    #[arg(long, value_name = "N", default_value = "1")]
    repeats: NonZeroU16,
    /// Also list this many survivors of each row
    #[arg(long, value_name = "N", default_value_t = 0)]
    listed: u16,
    /// auto, one-block or reference
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "auto")]
    path: Vec<SamplePath>,
}

fn bench(sweep: &Sweep, &Options { temperature, sample: ref options, .. }: &Options) -> Result<()> {
    logits::bench(sweep, &options.path, |matrix, input, k, path| {
        let (requests, listed) = (options.requests(matrix, k, temperature)?, options.listed.into());
        let call = requests.call(input, listed, path, sweep.settings)?;
        let answer = move |runs: usize| requests.answer(matrix, listed, runs as u64 - 1);
        Ok((call, Box::new(move |call, runs| call::verify(call, &answer(runs)))))
    })
}

impl SampleOptions {
    fn requests(&self, matrix: &Matrix, k: usize, temperature: f32) -> Result<Requests> {
        let mut params = SampleParams::default();
        (params.top_k, params.top_p, params.min_p) = (k as i32, self.top_p, self.min_p);
        (params.temperature, params.repeat_penalty, params.min_keep) =
            (temperature, 1.1, self.min_keep.into());
        (params.frequency_penalty, params.presence_penalty) = (0.1, 0.1);
        params.check()?;
        let (rows, cols, count) = (matrix.layout.rows(), matrix.layout.cols, usize::from(self.penalties));
        let penalties = (0..rows).flat_map(|row| {
            let best = reference::top_k(&matrix.row(row, cols), count, Order::Value).into_iter().step_by(2);
            let others = (1..).map(move |n| ((row + n * 7919) % cols) as i32);
            let distinct = count.div_ceil(self.repeats.get().into());
            best.chain(others).take(distinct).cycle().take(count).map(|id| Penalty { id, count: 1 + id % 3 })
        });
        let generators = (0..rows as u64).map(|seed| Generator { seed, step: 0 }).collect();
        let (params, penalties) = (vec![params; rows], penalties.collect());
        Ok(Requests { params, penalties, generators, ..Requests::default() })
    }
}
