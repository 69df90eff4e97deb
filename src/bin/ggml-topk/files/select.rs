//! `ggml-topk select` and `draft`: the top k along the last axis of a NumPy file, with values or log-probabilities.

use super::{FLOAT32, INT32, Input, Output, scores};
use crate::call::Settings;
use crate::device::Device;
use crate::ops::{draft, topk};
use anyhow::{Result, ensure};
use ggml_topk::{Algo, Normalize, Order};
use std::path::PathBuf;

#[derive(clap::Args)]
struct Winners {
    #[command(flatten)]
    input: Input,
    /// The winners of each row
    #[arg(short)]
    k: usize,
    /// Receives their indices, as int32
    #[arg(short, long, value_name = "IDS.npy")]
    output: PathBuf,
}

#[derive(clap::Args)]
pub struct Select {
    #[command(flatten)]
    winners: Winners,
    /// Receives their values, as float32
    #[arg(long, value_name = "V.npy")]
    values: Option<PathBuf>,
    /// One integer a row: cells at or past it are ignored
    #[arg(long, value_name = "L.npy")]
    lengths: Option<PathBuf>,
    /// The array of lengths, in a .npz archive that holds several
    #[arg(long, value_name = "NAME", requires = "lengths")]
    lengths_array: Option<String>,
    /// any, value or index
    #[arg(long, default_value = "value")]
    order: Order,
    /// auto, radix, argsort or cub
    #[arg(long, default_value = "auto")]
    algo: Algo,
}

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub struct Draft {
    #[command(flatten)]
    winners: Winners,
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

impl Winners {
    fn outputs<'a>(&'a self, floats: Option<&'a PathBuf>) -> [Output<'a>; 2] {
        let output = |path, cell| Output { path, cell, width: Some(self.k) };
        [output(Some(&self.output), INT32), output(floats, FLOAT32)]
    }
}

pub fn draft(device: &Device, args @ Draft { winners, .. }: &Draft) -> Result<()> {
    let draft = draft::Draft { k: winners.k, temperature: args.temperature, normalize: args.normalize };
    winners.input.run(device, None, &winners.outputs(Some(&args.logprobs)), |input, _, _| {
        let call = draft.call(input, super::settings())?;
        call.launch(0).and_then(|()| draft::results(&call))
    })
}

pub fn select(device: &Device, args @ Select { winners, .. }: &Select) -> Result<()> {
    let read_lengths = |path| scores::read_lengths(path, args.lengths_array.as_deref());
    let lengths = args.lengths.as_deref().map(read_lengths).transpose()?;
    let settings =
        Settings { order: args.order, algo: args.algo, values: args.values.is_some(), ..super::settings() };
    let outputs = winners.outputs(args.values.as_ref());
    winners.input.run(device, args.lengths.as_deref(), &outputs, |input, rows, all_rows| {
        let given = lengths.as_ref().map_or(all_rows, Vec::len);
        ensure!(given == all_rows, "there are {given} lengths for {all_rows} rows");
        let lengths = lengths.as_ref().map_or(&[][..], |all| &all[rows]);
        let call = topk::call(input, lengths, winners.k, settings)?;
        call.launch(0).and_then(|()| call.results())
    })
}
