//! The indexer. In this module a stream is one of ggml's sequence streams, each with its own keys.

mod call;
mod case;
mod inputs;
mod sight;

use crate::call::Settings;
use crate::device::Buffer;
use crate::op::timing::{self, ROTATED_BYTES};
use crate::op::{Op, Sweep, Table};
use crate::output::word;
use anyhow::{Context, Result, ensure};
use call::{Output, Request, Workload};
use clap::builder::TypedValueParser;
use clap::{Args, FromArgMatches};
use ggml_topk::KeyType;
use ggml_topk::ffi::GGML_TOPK_INDEXER_PORTABLE;
use inputs::{Inputs, Operand, Spec};
use itertools::{Itertools, iproduct};
use sight::{Apart, Mask, Sequences};
use std::num::NonZero;

pub const OP: Op = Op {
    name: "indexer",
    cases: case::table,
    random_case: case::random,
    shapes: "512x200000x2048,8x200000x2048,1x200000x2048",
    least_k: 1,
    columns: "rows cols k us scores_us heads size keys mask sequences page scale order length scratch",
    add_options: Options::augment_args,
    bench,
};

#[derive(clap::Args)]
struct Options {
    /// The heads of each query, from 1 to 64. A row of --shape is a query
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "64,32,4")]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=64))]
    heads: Vec<u8>,
    /// f16, bf16, f32, q8_0, q5_1, q5_0, q4_1, q4_0, iq4_nl or f8_e4m3
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "f16")]
    keys: Vec<KeyType>,
    /// Which cells the queries see
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "open")]
    mask: Vec<Mask>,
    /// The values of a head: 64, 128 or 256
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "128")]
    #[arg(value_parser = clap::builder::PossibleValuesParser::new(["64", "128", "256"]).try_map(|size| size.parse::<usize>()))]
    head_size: Vec<usize>,
    /// Divide the rows among this many streams, each with the columns of --shape
    #[arg(long, default_value = "1")]
    streams: NonZero<usize>,
    /// Divide each stream's queries and cells among this many sequences
    #[arg(long, default_value = "1")]
    sequences: NonZero<usize>,
    /// How the sequences are kept apart
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "mask")]
    apart: Vec<Apart>,
    /// The sequences take runs of this many cells in turn, or with 0 any cells [default: one run each]
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    run: Vec<usize>,
    /// Find the keys through a shuffled table, with this many to a page; 0 for none
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0")]
    page_size: Vec<u16>,
    /// Give each key a scale
    #[arg(long)]
    key_scales: bool,
    /// Multiply the numbers of --scaled by this, which may be nan
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "1")]
    scale: Vec<f32>,
    /// The operand that --scale applies to
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "keys")]
    scaled: Vec<Operand>,
    /// Time the best score of each block of this many cells, in place of the picks
    #[arg(long, value_name = "CELLS")]
    block_size: Option<NonZero<usize>>,
    /// Keep each query to this many random blocks of 8 cells
    #[arg(long, value_name = "BLOCKS")]
    candidates: Option<NonZero<u16>>,
    /// The most scratch
    #[arg(long, value_name = "BYTES", default_value_t = 32_000_000, value_parser = clap::value_parser!(u64).range(1..))]
    scratch_cap: u64,
    /// Score in single precision
    #[arg(long)]
    no_tensor_cores: bool,
}

/// Times the whole step, and its scoring alone.
fn bench(sweep: &Sweep, table: &mut Table) -> Result<()> {
    let options = Options::from_arg_matches(sweep.matches)?;
    let portable = if options.no_tensor_cores { GGML_TOPK_INDEXER_PORTABLE } else { 0 };
    let output = options.block_size.map_or(Output::Picks, |size| Output::Maxima(size.get()));
    for (&(rows, cols, k), &length) in iproduct!(&sweep.shapes, &sweep.lengths) {
        let request = Request { k, options: portable, scratch_cap: options.scratch_cap };
        for spec in options.specs(rows, cols)? {
            time(spec, length, request, output, sweep, table)?;
        }
    }
    Ok(())
}

impl Options {
    fn specs(&self, rows: usize, cols: usize) -> Result<Vec<Spec>> {
        let (streams, count) = (self.streams.get(), self.sequences.get());
        // The descriptor has only each stream's queries, so the library cannot see a remainder.
        ensure!(rows.is_multiple_of(streams), "{streams} streams cannot share {rows} rows evenly");
        let unmasked = count > 1 && self.apart.contains(&Apart::Mask) && self.mask.contains(&Mask::Absent);
        ensure!(!unmasked, "an absent mask cannot keep sequences apart: add --apart");
        let runs = self.run.iter().copied().pad_using(1, |_| cols.div_ceil(count));
        let sequences = iproduct!(&self.apart, runs).map(|(&apart, run)| Sequences { count, apart, run });
        let scaled = iproduct!(self.scaled.iter().copied(), self.scale.iter().copied());
        let Self { heads, head_size, keys, mask, page_size, .. } = self;
        let all = iproduct!(heads, head_size, keys, mask, sequences, page_size, scaled);
        let specs = all.map(|(&heads, &head_size, &key_type, &mask, sequences, &page_size, scaled)| Spec {
            key_type,
            heads: heads.into(),
            head_size,
            queries: rows / streams,
            streams,
            mask_streams: streams,
            cols,
            mask,
            sequences,
            page_size: page_size.into(),
            key_scales: self.key_scales,
            candidates: self.candidates.map_or([0; 2], |count| [count.get().into(), 8]),
            integers: false,
            scaled,
            padding: 0,
        });
        Ok(specs.collect())
    }
}

fn time(
    spec: Spec,
    length: Option<u32>,
    request: Request,
    output: Output,
    sweep: &Sweep,
    table: &mut Table,
) -> Result<()> {
    let Spec { key_type, heads, head_size, cols, mask, sequences, page_size, scaled, .. } = spec;
    let (rows, k, mask, sequences) = (spec.rows(), request.k, word(mask), sequences.name());
    sweep.ensure_room((4 * rows + spec.key_bytes() * spec.streams) * cols + 4 * head_size * heads * rows)?;
    let mut inputs = Inputs::new(spec, 0);
    if let Some(length) = length {
        inputs.lengths = vec![length.min(cols as u32) as i32; rows];
    }
    let copies = timing::copies(inputs.keys.len(), ROTATED_BYTES / 4);
    let keys = Buffer::holding(sweep.device, &inputs.keys, copies)?;
    let workload = Workload { inputs: &inputs, keys, request };
    let name = || format!("{rows}x{cols} k{k} heads={heads} {key_type}");
    let scale =
        if scaled.1 == 1.0 { "1".into() } else { format!("{:?}*{:e}", scaled.0, scaled.1).to_lowercase() };

    let scoring = workload.call(Output::Scores, sweep.settings)?;
    let scores_us = format!("{:.1}", timing::on_device(&scoring, copies)?);
    let Some(scores) = table.unless_failed(workload.verified_scores(&scoring).with_context(name)) else {
        return Ok(());
    };
    drop(scoring);
    for &order in sweep.orders {
        let call = workload.call(output, Settings { order, ..sweep.settings })?;
        let us = format!("{:.1}", timing::on_device(&call, copies)?);
        let Some(()) = table.unless_failed(workload.verify(output, &call, &scores).with_context(name)) else {
            continue;
        };
        let (length, scratch) = (length.iter().join(""), call.buffers.exec.scratch_size);
        table.row(&[
            &rows, &cols, &k, &us, &scores_us, &heads, &head_size, &key_type, &mask, &sequences, &page_size,
            &scale, &order, &length, &scratch,
        ])?;
    }
    Ok(())
}
