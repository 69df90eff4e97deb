//! The indexer. In this module a stream is one of ggml's sequence streams, each with its own keys.

mod call;
mod case;
mod inputs;
mod sight;

use super::{Op, Options};
use crate::call::Settings;
use crate::device::Buffer;
use crate::op::Sweep;
use crate::op::timing::{self, ROTATED_BYTES};
use crate::output::word;
use anyhow::{Result, ensure};
use call::{Output, Request, Workload};
use clap::builder::TypedValueParser;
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
    columns: "rows,cols,k,us,scores_us,heads,size,keys,mask,sequences,page,scale,order,length,scratch",
    bench,
};

#[derive(clap::Args)]
pub struct IndexerOptions {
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

fn bench(sweep: &Sweep, all @ Options { indexer: options, .. }: &Options) -> Result<()> {
    let portable = if options.no_tensor_cores { GGML_TOPK_INDEXER_PORTABLE } else { 0 };
    let output = options.block_size.map_or(Output::Picks, |size| Output::Maxima(size.get()));
    for (&(rows, cols, k), length) in iproduct!(&sweep.shapes, sweep.lengths()) {
        let request = Request { k, options: portable, scratch_cap: options.scratch_cap };
        for spec in specs(all, rows, cols)? {
            time(sweep, spec, length, request, output)?;
        }
    }
    Ok(())
}

fn specs(options: &Options, rows: usize, cols: usize) -> Result<Vec<Spec>> {
    let Options { heads, keys, page_size, indexer: own, .. } = options;
    let (streams, count) = (own.streams.get(), own.sequences.get());
    let heads = if heads.is_empty() { &[64, 32, 4][..] } else { heads };
    ensure!(heads.iter().all(|&heads| heads <= 64), "the indexer has from 1 to 64 heads");
    // The descriptor has only each stream's queries, so the library cannot see a remainder.
    ensure!(rows.is_multiple_of(streams), "{streams} streams cannot share {rows} rows evenly");
    let unmasked = count > 1 && own.apart.contains(&Apart::Mask) && own.mask.contains(&Mask::Absent);
    ensure!(!unmasked, "an absent mask cannot keep sequences apart: add --apart");
    let runs = own.run.iter().copied().pad_using(1, |_| cols.div_ceil(count));
    let sequences = iproduct!(&own.apart, runs).map(|(&apart, run)| Sequences { count, apart, run });
    let scaled = iproduct!(own.scaled.iter().copied(), own.scale.iter().copied());
    let all = iproduct!(heads, &own.head_size, keys, &own.mask, sequences, page_size, scaled);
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
        key_scales: own.key_scales,
        candidates: own.candidates.map_or([0; 2], |count| [count.get().into(), 8]),
        integers: false,
        scaled,
        padding: 0,
    });
    Ok(specs.collect())
}

/// Times the whole step in each order, and its scoring alone.
fn time(sweep: &Sweep, spec: Spec, length: Option<u32>, request: Request, output: Output) -> Result<()> {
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
    let name = format!("{rows}x{cols} k{k} heads={heads} {key_type}");
    let scale =
        if scaled.1 == 1.0 { "1".into() } else { format!("{:?}*{:e}", scaled.0, scaled.1).to_lowercase() };

    let scoring = workload.call(Output::Scores, sweep.settings)?;
    let (scores_us, length) = (timing::on_device(&scoring, copies)?, length.iter().join(""));
    let scores = match workload.verified_scores(&scoring) {
        Ok(scores) => scores,
        Err(error) => return sweep.row(&name, Err(error)),
    };
    drop(scoring);
    let input = format!("{heads},{head_size},{key_type},{mask},{sequences},{page_size},{scale}");
    sweep.lists.order.iter().try_for_each(|&order| {
        let call = workload.call(output, Settings { order, ..sweep.settings })?;
        let (us, scratch) = (timing::on_device(&call, copies)?, call.buffers.exec.scratch_size);
        let row = format!("{rows},{cols},{k},{us:.1},{scores_us:.1},{input},{order},{length},{scratch}");
        sweep.row(&name, workload.verify(output, &call, &scores).map(|()| row))
    })
}
