//! `ggml-topk sample`: a token from each row of a NumPy file.

use super::npy;
use crate::call::{Call, Settings};
use crate::device::Device;
use crate::ops::sample::call::{Requests, SampleCall};
use crate::output;
use anyhow::{Context, Result, ensure};
use ggml_topk::{Bias, Generator, Penalty, SampleParams, SamplePath};
use itertools::Itertools;
use std::path::PathBuf;

/// The stages run in the order of their options, and each is off unless it is named.
#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// Logits, as float32 or float16. The last axis is the row
    #[arg(value_name = "IN.npy")]
    input: PathBuf,
    /// Receives each row's token, as int32; -1 if no logit is above -inf
    #[arg(short, long, value_name = "TOKENS.npy")]
    output: PathBuf,
    /// Each row gets its own stream of this seed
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
    fn requests(&self, rows: usize, cols: usize) -> Result<Requests> {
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
        Ok(Requests {
            params: vec![params; rows],
            biases: self.bias.iter().map(|&(id, bias)| Bias { id, bias }).collect_vec().repeat(rows),
            penalties: self.seen.iter().map(|&(id, count)| Penalty { id, count }).collect_vec().repeat(rows),
            uniforms: Vec::new(),
            generators: (0..rows as u64).map(|row| Generator { seed: self.seed, step: row << 32 }).collect(),
        })
    }
}

pub fn run(device: &dyn Device, args: &Args) -> Result<()> {
    let Args { output, counts, ids, logits, probs, .. } = args;
    let files =
        output::create(&[Some(output), counts.as_ref(), ids.as_ref(), logits.as_ref(), probs.as_ref()])?;
    let (matrix, shape) = npy::read_scores(&args.input)?;
    let (listed, cols) = (args.n.unwrap_or(0), matrix.layout.cols);
    ensure!(listed <= cols, "n is {listed}, more than the {cols} columns of a row");
    let requests = args.requests(matrix.layout.rows(), cols)?;
    let logits = matrix.upload(device, 1)?;
    let settings = Settings { threads: crate::all_threads(), ..Settings::default() };
    let call = SampleCall::new(&logits, &requests, listed, args.path, settings)?;
    call.launch(0)?;
    let [tokens, counts, ids, logits, probs] = call.read()?;

    let list_shape = [&shape[..], &[listed as u64]].concat();
    // A 1-D array is one row, and gets an array of one token.
    let shape = if shape.is_empty() { vec![1] } else { shape };
    let contents = [
        npy::to_bytes(&shape, tokens)?,
        npy::to_bytes(&shape, counts)?,
        npy::to_bytes(&list_shape, ids)?,
        npy::to_bytes::<f32>(&list_shape, bytemuck::cast_vec(logits))?,
        npy::to_bytes::<f32>(&list_shape, bytemuck::cast_vec(probs))?,
    ];
    output::commit(files, contents)
}
