//! `ggml-topk draft`: the top k of each row of a NumPy file, with log-probabilities.

use super::{FLOAT32, INT32, Input, Output};
use crate::device::Device;
use crate::ops::draft::{self, Draft};
use anyhow::Result;
use ggml_topk::Normalize;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    #[command(flatten)]
    input: Input,
    /// The winners of each row
    #[arg(short)]
    k: usize,
    /// Receives their ids, best first, as int32
    #[arg(short, long, value_name = "IDS.npy")]
    output: PathBuf,
    /// Receives their natural log-probabilities, as float32
    #[arg(long, value_name = "LP.npy")]
    logprobs: PathBuf,
    /// Divides the logits
    #[arg(long, value_name = "T", default_value_t = 1.0)]
    temperature: f32,
    /// What the probabilities sum to 1 over: row or winners
    #[arg(long, value_name = "OVER", default_value = "row")]
    normalize: Normalize,
}

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let output = |path, cell| Output { path: Some(path), cell, width: Some(args.k) };
    let request = Draft { k: args.k, temperature: args.temperature, normalize: args.normalize };
    args.input.run(device, None, &[output(&args.output, INT32), output(&args.logprobs, FLOAT32)], |batch| {
        let call = request.call(&batch.input, super::settings())?;
        call.launch(0).and_then(|()| draft::results(&call))
    })
}
