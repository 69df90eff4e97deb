//! `bench --op indexer`: the whole step, and its scoring alone.

use super::table::Table;
use super::{Args, GRAPH_TIME, MAX_CALLS, ROTATED_BYTES, copies, ensure_room, median_micros};
use crate::call::Settings;
use crate::call::indexer::{IndexerCall, Request, Workload};
use crate::device::Device;
use crate::input::indexer::{Inputs, Mask, Spec};
use anyhow::{Context, Result};
use ggml_topk::KeyType;
use ggml_topk::ffi::GGML_TOPK_INDEXER_PORTABLE;
use itertools::{Itertools, iproduct};

pub const SHAPES: &str = "512x200000x2048,8x200000x2048,1x200000x2048";
const REPLAYS: usize = 7;

#[derive(clap::Args)]
#[group(id = "indexer")]
#[command(next_help_heading = "With --op indexer, whose rows are queries")]
pub struct Options {
    /// From 1 to 64
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "64,32,4")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64))]
    heads: Vec<u8>,
    /// f16, bf16, f32, q8_0, q5_1, q5_0, q4_1 or q4_0
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "f16")]
    keys: Vec<KeyType>,
    /// What the queries see
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "open")]
    mask: Vec<Mask>,
    /// The most scratch
    #[arg(long, value_name = "BYTES", default_value_t = 32_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    scratch_cap: u64,
    /// Score as a card without them does
    #[arg(long)]
    no_tensor_cores: bool,
}

pub fn run(device: &dyn Device, args: &Args) -> Result<()> {
    let Options { heads, keys, mask, scratch_cap, no_tensor_cores } = &args.indexer;
    let (shapes, lengths, settings) = (args.shapes(1)?, args.lengths(), args.settings());
    let options = if *no_tensor_cores { GGML_TOPK_INDEXER_PORTABLE } else { 0 };
    let columns = "rows cols k us scores_us heads keys mask order length scratch";
    let mut table = Table::new(device, args.csv.as_ref(), columns)?;

    for ((queries, cols, k), &heads, &key_type, &mask, &length) in
        iproduct!(shapes, heads, keys, mask, &lengths)
    {
        let heads = usize::from(heads);
        ensure_room(device, (4 * queries + key_type.size()) * cols + 512 * heads * queries)?;
        let (streams, mask_streams, integers, padding) = (1, 1, false, 0);
        let spec = Spec { key_type, heads, queries, streams, mask_streams, cols, mask, integers, padding };
        let inputs = Inputs::new(spec, 0);
        let copies = copies(inputs.keys.len(), ROTATED_BYTES / 4);
        let row_lengths = length.map(|length| vec![length.min(cols as u32) as i32; queries]);
        let workload = Workload::new(device, inputs, row_lengths, copies)?;
        let request = Request { k, options, scratch_cap: *scratch_cap };
        let name = || format!("{queries}x{cols} k{k} heads={heads} {key_type}");

        let scoring = workload.scoring(request, settings)?;
        let scores_us = time(device, &scoring, copies)?;
        let scores = scoring.verified_scores().with_context(name)?;
        for &order in &args.order {
            let call = workload.call(request, Settings { order, ..settings })?;
            let us = time(device, &call, copies)?;
            call.verify(&scores).with_context(name)?;
            let (mask, length, scratch) =
                (format!("{mask:?}").to_lowercase(), length.iter().join(""), call.scratch_size());
            table.row(&[
                &queries, &cols, &k, &us, &scores_us, &heads, &key_type, &mask, &order, &length, &scratch,
            ])?;
        }
    }
    table.finish()
}

/// Microseconds: the median over replays of a graph of back-to-back calls.
fn time(device: &dyn Device, call: &IndexerCall, copies: usize) -> Result<String> {
    let once = device.record(Box::new(|| call.launch(0)))?;
    let calls = (GRAPH_TIME.div_duration_f64(once()?.min(once()?)) as usize).clamp(1, MAX_CALLS);
    let replay = device.record(Box::new(|| (0..calls).try_for_each(|n| call.launch(n % copies))))?;
    call.poison()?;
    Ok(format!("{:.1}", median_micros(REPLAYS, replay)? / calls as f64))
}
