//! `ggml-topk sample`: a token from each row of a NumPy file.

use super::{FLOAT32, INT32, Input, Output};
use crate::device::Device;
use crate::ops::sample::Requests;
use anyhow::{Context, Result, ensure};
use ggml_topk::{Bias, Generator, Penalty, SampleParams, SamplePath};
use itertools::Itertools;
use std::ops::Range;
use std::path::PathBuf;

/// The stages run in the order of their options, and each is off unless it is named.
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// Receives each row's token, as int32; -1 if no logit is above -inf
    #[arg(short, long, value_name = "TOKENS.npy")]
    output: PathBuf,
    /// Each row draws its own random numbers from this seed
    #[arg(long, value_name = "S")]
    seed: u64,
    /// Add to a token's logit; -inf bans it. May be repeated or take commas
    #[arg(long, value_name = "ID=BIAS", value_delimiter = ',', value_parser = pair::<f32>)]
    bias: Vec<(i32, f32)>,
    /// A token to penalise, and how often it has appeared. May be repeated or take commas
    #[arg(long, value_name = "ID=COUNT", value_delimiter = ',', value_parser = pair::<i32>)]
    seen: Vec<(i32, i32)>,
    /// Divides a seen token's positive logit, and multiplies any other
    #[arg(long, value_name = "R", default_value_t = 1.0)]
    repeat_penalty: f32,
    /// Is subtracted from a seen token's logit, times its count
    #[arg(long, value_name = "F", default_value_t = 0.0)]
    frequency_penalty: f32,
    /// Is subtracted from a seen token's logit once
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    presence_penalty: f32,
    /// Keep the best K tokens
    #[arg(long, value_name = "K", default_value_t = 0)]
    top_k: i32,
    /// Keep the fewest tokens whose probability reaches P
    #[arg(long, value_name = "P", default_value_t = 1.0)]
    top_p: f32,
    /// Keep the tokens that are at least P times as likely as the best
    #[arg(long, value_name = "P", default_value_t = 0.0)]
    min_p: f32,
    /// The fewest tokens that top-p and min-p keep
    #[arg(long, value_name = "N", default_value_t = 0)]
    min_keep: i32,
    /// Divides the logits; 0 is greedy
    #[arg(long, value_name = "T", default_value_t = 1.0)]
    temperature: f32,
    /// Receives the number of each row's survivors, as int32
    #[arg(long, value_name = "COUNTS.npy")]
    counts: Option<PathBuf>,
    /// The survivors to list for each row, best first
    #[arg(short, value_name = "N")]
    n: Option<usize>,
    /// Receives their ids, padded with -1
    #[arg(long, value_name = "IDS.npy", requires = "n")]
    ids: Option<PathBuf>,
    /// Receives their logits after the temperature, padded with -inf
    #[arg(long, value_name = "LOGITS.npy", requires = "n")]
    logits: Option<PathBuf>,
    /// Receives their probabilities, padded with 0
    #[arg(long, value_name = "PROBS.npy", requires = "n")]
    probs: Option<PathBuf>,
    /// auto, one-block or reference: all give the same bytes
    #[arg(long, default_value = "auto")]
    path: SamplePath,
}

fn pair<T: std::str::FromStr>(text: &str) -> Result<(i32, T)> {
    let parsed = text.split_once('=').and_then(|(id, value)| id.parse().ok().zip(value.parse().ok()));
    parsed.context("write a token id, `=` and a number")
}

impl Args {
    fn requests(&self, rows: Range<usize>, cols: usize) -> Result<Requests> {
        let mut params = SampleParams::default();
        (params.top_k, params.top_p, params.min_p) = (self.top_k, self.top_p, self.min_p);
        (params.min_keep, params.temperature) = (self.min_keep, self.temperature);
        (params.repeat_penalty, params.frequency_penalty) = (self.repeat_penalty, self.frequency_penalty);
        params.presence_penalty = self.presence_penalty;
        params.check()?;
        for id in self.bias.iter().map(|pair| pair.0).chain(self.seen.iter().map(|pair| pair.0)) {
            ensure!((id as usize) < cols, "there is no token {id} in a row of {cols}");
        }
        for (id, bias) in &self.bias {
            ensure!(!bias.is_nan(), "the bias of token {id} is NaN");
        }
        let biases = self.bias.iter().map(|&(id, bias)| Bias { id, bias }).collect_vec();
        let penalties = self.seen.iter().map(|&(id, count)| Penalty { id, count }).collect_vec();
        Ok(Requests {
            params: vec![params; rows.len()],
            biases: biases.repeat(rows.len()),
            penalties: penalties.repeat(rows.len()),
            uniforms: Vec::new(),
            generators: rows.map(|row| Generator { seed: self.seed, step: (row as u64) << 32 }).collect(),
        })
    }
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let listed = args.n.unwrap_or(0);
    let one = |path| Output { path, cell: INT32, width: None };
    let list = |path, cell| Output { path, cell, width: Some(listed) };
    let outputs = [
        one(Some(&args.output)),
        one(args.counts.as_ref()),
        list(args.ids.as_ref(), INT32),
        list(args.logits.as_ref(), FLOAT32),
        list(args.probs.as_ref(), FLOAT32),
    ];
    args.input.run(device, None, &outputs, |input, rows, _| {
        let cols = input.layout.cols;
        ensure!(listed <= cols, "n is {listed}, more than the {cols} columns of a row");
        let call = args.requests(rows, cols)?.call(input, listed, args.path, super::settings())?;
        call.launch(0).and_then(|()| call.results())
    })
}
