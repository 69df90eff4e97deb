//! Attention over the picks, and gather, which reads the same lists.

mod call;
mod case;
mod cells;
mod model;
mod recency;
mod store;

use crate::call::{Call, Settings};
use crate::op::timing::{self, FEW_REPLAYS, Graph, ROTATED_BYTES};
use crate::op::{Op, Sweep, Table};
use anyhow::{Context, Result};
use call::{Heads, HeadsSpec};
use cells::{Cells, CellsSpec};
use clap::{Args, FromArgMatches};
use ggml_topk::{Format, KeyType};
use itertools::{Itertools, iproduct};
use model::Model;

pub const ATTEND: Op = Op {
    name: "attend",
    cases: |scope| case::table(scope, true),
    random_case: |seed| case::random(seed, 300, true, None),
    shapes: "512x204800x2048,4x204800x2048,1x204800x2048",
    least_k: 1,
    columns: "rows cols k us model heads keys page q_type scratch link_bytes link_share",
    add_options: Options::augment_args,
    bench: |sweep, table| bench(sweep, table, true),
};

pub const GATHER: Op = Op {
    name: "gather",
    cases: |scope| case::table(scope, false),
    random_case: |seed| case::random(seed, 300, false, None),
    shapes: "8x204800x2048,1x204800x2048",
    bench: |sweep, table| bench(sweep, table, false),
    ..ATTEND
};

#[derive(clap::Args)]
struct Options {
    /// Whose attention. A row of --shape is a query, and k counts cells
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "deepseek32")]
    model: Vec<Model>,
    /// The heads of each query [default: the model's]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    heads: Vec<u16>,
    /// The cache's type: any that llama.cpp's -ctk takes
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "f16")]
    keys: Vec<KeyType>,
    /// The type of q and of the result: f32, f16 or bf16
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "f32")]
    q_type: Vec<Format>,
    /// Look each pick up in a mask of halves
    #[arg(long)]
    masked: bool,
    /// Find the first list's cells through a shuffled table, with this many to a page; 0 for none
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0")]
    page_size: Vec<u16>,
    /// Keep the cache in host memory, with a working set of this many queries' picks; 0 for the device's memory
    #[arg(long, value_name = "LISTS", default_value_t = 0)]
    working_set: u16,
    /// Let each query pick most of what the last ones did, as a real model does
    #[arg(long)]
    local: bool,
}

/// Calls take turns at lists that together name more rows than L2 holds.
fn bench(sweep: &Sweep, table: &mut Table, attends: bool) -> Result<()> {
    let options = Options::from_arg_matches(sweep.matches)?;
    let all = iproduct!(&sweep.shapes, &options.model, &options.keys, &options.page_size);
    for (&(queries, cols, k), &model, &keys, &page) in all {
        let (mut spec, own) = model::specs(model, keys, queries, cols, k);
        (spec.lists[0].mask, spec.lists[0].page_size) = (options.masked, page.into());
        (spec.lists[0].local, spec.working_set) = (options.local, options.working_set.into());
        // As in the model, a tail lies in the same cache.
        if spec.working_set > 0 && !spec.lists[1].every_cell && page == 0 {
            spec.lists[1].cols = spec.lists[0].cols;
        }
        let cell_bytes = spec.cell_bytes();
        sweep.ensure_room(cell_bytes * cols.max(if attends { 0 } else { 4 * queries * k }))?;
        let turns = (ROTATED_BYTES / 4 / (queries * spec.slots() * cell_bytes)).clamp(1, 64);
        let turns = if spec.working_set > 0 { turns.max(2) } else { turns };
        let cells = Cells::new(CellsSpec { queries: queries * turns, ..spec }, 0);
        let (settings, model) = (Settings { sets: turns, ..sweep.settings }, crate::output::word(model));
        let all_heads = options.heads.iter().map(|&heads| heads.into()).pad_using(1, |_| own.heads);
        for (heads, &format) in iproduct!(all_heads, &options.q_type) {
            let timed = if attends {
                let heads = Heads::new(&cells, HeadsSpec { heads, formats: [format; 2], ..own });
                time(&heads.call(sweep.device, settings)?, &spec, |call| heads.verify(call))
            } else {
                let call = call::gather(sweep.device, &cells, spec.slots(), Format::F16, settings)?;
                time(&call, &spec, |call| call::verify_gathered(call, &cells, spec.slots(), Format::F16))
            };
            let timed = timed.with_context(|| format!("{queries}x{cols} k{k} {model} {keys}"));
            let Some((us, scratch, fetched)) = table.unless_failed(timed) else { continue };
            let (bytes, share) = (
                fetched * cell_bytes / spec.set_heads(),
                format!("{:.3}", fetched as f64 / (queries * spec.host_slots()).max(1) as f64),
            );
            table.row(&[
                &queries, &cols, &k, &us, &model, &heads, &keys, &page, &format, &scratch, &bytes, &share,
            ])?;
        }
    }
    Ok(())
}

/// The microseconds, the scratch and the filled lines of a call, whose every set of outputs is then checked.
fn time(
    call: &Call,
    spec: &CellsSpec,
    verify: impl Fn(&Call) -> Result<()>,
) -> Result<(String, usize, usize)> {
    let turns = call.buffers.settings.sets;
    let launches = timing::launches(timing::estimate(call)?, 1).next_multiple_of(turns);
    let us = Graph { launches, turns, warm_ups: 1, replays: FEW_REPLAYS }.time(call)?;
    verify(call)?;
    let mut fetched = 0;
    if spec.working_set > 0 {
        let count = || call.buffers.read::<u64>("state").map(|state| state[0] as usize);
        let before = count()?;
        (0..turns).try_for_each(|turn| call.launch(turn))?;
        fetched = (count()? - before) / turns;
    }
    Ok((format!("{us:.1}"), call.buffers.exec.scratch_size, fetched))
}
