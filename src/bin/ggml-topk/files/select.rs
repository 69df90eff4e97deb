//! `ggml-topk select`: the top k along the last axis of a NumPy file.

use super::npy;
use crate::call::{Call, Settings};
use crate::device::{Buffer, Device};
use crate::ops::topk::call::TopKCall;
use crate::output;
use anyhow::{Result, ensure};
use ggml_topk::{Algo, Order};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    /// Scores, as float32 or float16. The last axis is the row
    #[arg(value_name = "IN.npy")]
    input: PathBuf,
    /// The winners of each row
    #[arg(short)]
    k: usize,
    /// Receives their indices, as int32
    #[arg(short, long, value_name = "IDS.npy")]
    output: PathBuf,
    /// Receives their values, as float32
    #[arg(long, value_name = "V.npy")]
    values: Option<PathBuf>,
    /// One integer a row: cells at or past it are ignored
    #[arg(long, value_name = "L.npy")]
    lengths: Option<PathBuf>,
    /// any, value or index
    #[arg(long, default_value = "value")]
    order: Order,
    /// auto, radix, argsort or cub
    #[arg(long, default_value = "auto")]
    algo: Algo,
}

pub fn run(device: &dyn Device, args: &Args) -> Result<()> {
    let files = output::create(&[Some(&args.output), args.values.as_ref()])?;
    let (matrix, mut shape) = npy::read_scores(&args.input)?;
    let lengths = args.lengths.as_deref().map(npy::read_lengths).transpose()?;
    let rows = matrix.layout.rows();
    let given = lengths.as_ref().map_or(rows, Vec::len);
    ensure!(given == rows, "there are {given} lengths for {rows} rows");

    let input = matrix.upload(device, 1)?;
    let lengths = lengths.map(|lengths| Buffer::holding(device, &lengths)).transpose()?;
    let (order, algo, values, threads) = (args.order, args.algo, args.values.is_some(), crate::all_threads());
    let settings = Settings { order, algo, values, threads, ..Settings::default() };
    let call = TopKCall::new(&input, lengths.as_ref(), args.k, settings)?;
    call.launch(0)?;
    let winners = call.read()?;

    shape.push(args.k as u64);
    let indices = npy::to_bytes(&shape, winners.indices)?;
    let values = winners.values.map(|values| npy::to_bytes(&shape, values)).transpose()?;
    output::commit(files, std::iter::once(indices).chain(values))
}
