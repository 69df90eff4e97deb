//! `ggml-topk draft`: the top k of each row of a NumPy file, with log-probabilities.

use super::npy;
use crate::call::{Call, Settings};
use crate::device::Device;
use crate::ops::draft::DraftCall;
use crate::output;
use anyhow::Result;
use ggml_topk::Normalize;
use std::path::PathBuf;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Args {
    /// Logits, as float32 or float16. The last axis is the row
    #[arg(value_name = "IN.npy")]
    input: PathBuf,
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

pub fn run(device: &dyn Device, args: &Args) -> Result<()> {
    let files = output::create(&[Some(&args.output), Some(&args.logprobs)])?;
    let (matrix, mut shape) = npy::read_scores(&args.input)?;
    let logits = matrix.upload(device, 1)?;
    let settings = Settings { threads: crate::all_threads(), ..Settings::default() };
    let call = DraftCall::new(&logits, args.k, args.temperature, args.normalize, settings)?;
    call.launch(0)?;
    let [ids, logprobs] = call.read()?;

    shape.push(args.k as u64);
    output::commit(
        files,
        [npy::to_bytes(&shape, ids)?, npy::to_bytes::<f32>(&shape, bytemuck::cast_vec(logprobs))?],
    )
}
