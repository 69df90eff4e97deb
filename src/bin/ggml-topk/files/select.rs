//! `ggml-topk select`: the top k along the last axis of a NumPy file.

use super::{FLOAT32, INT32, Input, Output, scores};
use crate::call::Settings;
use crate::device::Device;
use crate::device::buffer::Buffer;
use crate::ops::topk;
use anyhow::{Result, ensure};
use ggml_topk::{Algo, Order};
use std::path::PathBuf;

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    input: Input,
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

pub fn run(device: &Device, args: &Args) -> Result<()> {
    let read_lengths = |path| scores::read_lengths(path, args.lengths_array.as_deref());
    let lengths = args.lengths.as_deref().map(read_lengths).transpose()?;
    let settings =
        Settings { order: args.order, algo: args.algo, values: args.values.is_some(), ..super::settings() };
    let output = |path, cell| Output { path, cell, width: Some(args.k) };
    let outputs = [output(Some(&args.output), INT32), output(args.values.as_ref(), FLOAT32)];
    args.input.run(device, args.lengths.as_deref(), &outputs, |batch| {
        let (given, rows) = (lengths.as_ref().map_or(batch.all_rows, Vec::len), batch.all_rows);
        ensure!(given == rows, "there are {given} lengths for {rows} rows");
        let lengths =
            lengths.as_ref().map(|all| Buffer::holding(device, &all[batch.rows.clone()])).transpose()?;
        let call = topk::call::new(&batch.input, lengths.as_ref(), args.k, settings)?;
        call.launch(0).and_then(|()| call.results())
    })
}
