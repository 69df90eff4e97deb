//! The indexer. In this module a stream is one of ggml's sequence streams, each with its own keys.

mod call;
mod case;
mod inputs;

use super::Op;
use crate::bench::timing::{self, ROTATED_BYTES};
use crate::bench::{Sweep, Table};
use crate::call::{Call, Settings};
use crate::check::{Case, Scope};
use anyhow::{Context, Result};
use call::{Request, Workload};
use ggml_topk::KeyType;
use ggml_topk::ffi::GGML_TOPK_INDEXER_PORTABLE;
use inputs::{Inputs, Mask, Spec};
use itertools::{Itertools, iproduct};

pub struct Indexer;

#[derive(clap::Args)]
pub struct Options {
    /// The heads of each query, from 1 to 64. A row of --shape is a query
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "64,32,4")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64))]
    heads: Vec<u8>,
    /// f16, bf16, f32, q8_0, q5_1, q5_0, q4_1 or q4_0
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "f16")]
    keys: Vec<KeyType>,
    /// Which cells the queries see
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "open")]
    mask: Vec<Mask>,
    /// The most scratch
    #[arg(long, value_name = "BYTES", default_value_t = 32_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    scratch_cap: u64,
    /// Score as a card without tensor cores does
    #[arg(long)]
    no_tensor_cores: bool,
}

impl Op for Indexer {
    const NAME: &str = "indexer";
    const SHAPES: &str = "512x200000x2048,8x200000x2048,1x200000x2048";
    const COLUMNS: &str = "rows cols k us scores_us heads keys mask order length scratch";
    type Options = Options;

    fn cases(scope: Scope) -> Vec<Box<dyn Case>> {
        case::table(scope)
    }

    fn random_case(seed: u64) -> Box<dyn Case> {
        case::random(seed)
    }

    /// Times the whole step, and its scoring alone.
    fn bench(options: &Options, sweep: &Sweep, table: &mut Table) -> Result<()> {
        let Options { heads, keys, mask, scratch_cap, no_tensor_cores } = options;
        let options = if *no_tensor_cores { GGML_TOPK_INDEXER_PORTABLE } else { 0 };
        for (&(queries, cols, k), &heads, &key_type, &mask, &length) in
            iproduct!(&sweep.shapes, heads, keys, mask, &sweep.lengths)
        {
            let heads = usize::from(heads);
            sweep.ensure_room((4 * queries + key_type.size()) * cols + 512 * heads * queries)?;
            let (streams, mask_streams, integers, padding) = (1, 1, false, 0);
            let spec =
                Spec { key_type, heads, queries, streams, mask_streams, cols, mask, integers, padding };
            let inputs = Inputs::new(spec, 0);
            let copies = timing::copies(inputs.keys.len(), ROTATED_BYTES / 4);
            let row_lengths = length.map(|length| vec![length.min(cols as u32) as i32; queries]);
            let workload = Workload::new(sweep.device, inputs, row_lengths, copies)?;
            let request = Request { k, options, scratch_cap: *scratch_cap };
            let name = || format!("{queries}x{cols} k{k} heads={heads} {key_type}");

            let scoring = workload.scoring(request, sweep.settings)?;
            let scores_us = format!("{:.1}", timing::on_device(&scoring, copies)?);
            let Some(scores) = table.unless_failed(scoring.verified_scores().with_context(name)) else {
                continue;
            };
            for &order in sweep.orders {
                let call = workload.call(request, Settings { order, ..sweep.settings })?;
                let us = format!("{:.1}", timing::on_device(&call, copies)?);
                let Some(()) = table.unless_failed(call.verify(&scores).with_context(name)) else { continue };
                let (length, scratch) = (length.iter().join(""), call.buffers().exec.scratch_size);
                table.row(&[
                    &queries, &cols, &k, &us, &scores_us, &heads, &key_type, &mask, &order, &length, &scratch,
                ])?;
            }
        }
        Ok(())
    }
}
