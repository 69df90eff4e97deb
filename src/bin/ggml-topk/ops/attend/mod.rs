//! Attention over the picks, and gather, which reads the same lists.

mod call;
mod case;
mod cells;
mod model;
mod recency;
mod store;

use super::{Op, Options};
use crate::call::{Call, Settings};
use crate::op::Sweep;
use crate::op::timing::{self, FEW_REPLAYS, Graph, ROTATED_BYTES};
use anyhow::Result;
use call::{Heads, HeadsSpec};
use cells::{Cells, CellsSpec};
use clap::ValueEnum;
use ggml_topk::Format;
use itertools::{Itertools, iproduct};
use model::Model;

pub const ATTEND: Op = Op {
    name: "attend",
    cases: |scope| case::table(scope, true),
    random_case: |seed| case::random(seed, 300, true, None),
    shapes: "512x204800x2048,4x204800x2048,1x204800x2048",
    least_k: 1,
    columns: "rows,cols,k,us,model,heads,keys,page,q_type,scratch,link_bytes,link_share",
    bench: |sweep, options| bench(sweep, options, true),
};

pub const GATHER: Op = Op {
    name: "gather",
    cases: |scope| case::table(scope, false),
    random_case: |seed| case::random(seed, 300, false, None),
    shapes: "8x204800x2048,1x204800x2048",
    bench: |sweep, options| bench(sweep, options, false),
    ..ATTEND
};

#[derive(clap::Args)]
pub struct AttendOptions {
    /// Whose attention. The k of --shape counts cells
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "deepseek32")]
    model: Vec<Model>,
    /// The type of q and of the result: f32, f16 or bf16
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "f32")]
    q_type: Vec<Format>,
    /// Look each pick up in a mask of halves
    #[arg(long)]
    masked: bool,
    /// Keep the cache in host memory, with a working set of this many queries' picks; 0 for the device's memory
    #[arg(long, value_name = "LISTS", default_value_t = 0)]
    working_set: u16,
    /// Let each query pick most of what the last ones did, as a real model does
    #[arg(long)]
    local: bool,
}

/// Calls take turns at lists that together name more rows than L2 holds.
fn bench(sweep: &Sweep, shared @ Options { attend: options, .. }: &Options, attends: bool) -> Result<()> {
    let all = iproduct!(&sweep.shapes, &options.model, &shared.keys, &shared.page_size);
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
        let settings = Settings { sets: turns, ..sweep.settings };
        let model = model.to_possible_value().expect("--model names each").get_name().to_owned();
        let all_heads = shared.heads.iter().map(|&heads| heads.into()).pad_using(1, |_| own.heads);
        for (heads, &format) in iproduct!(all_heads, &options.q_type) {
            let timed = if attends {
                let heads = Heads::new(&cells, HeadsSpec { heads, formats: [format; 2], ..own });
                time(&heads.call(sweep.device, settings)?, &spec, |call| heads.verify(call))
            } else {
                let call = call::gather(sweep.device, &cells, spec.slots(), Format::F16, settings)?;
                time(&call, &spec, |call| call::verify_gathered(call, &cells, spec.slots(), Format::F16))
            };
            let row = timed.map(|(us, scratch, fetched)| {
                let bytes = fetched * cell_bytes / spec.set_heads();
                let share = fetched as f64 / (queries * spec.host_slots()).max(1) as f64;
                format!("{queries},{cols},{k},{us:.1},{model},{heads},{keys},{page},{format},{scratch},{bytes},{share:.3}")
            });
            sweep.row(&format!("{queries}x{cols} k{k} {model} {keys}"), row)?;
        }
    }
    Ok(())
}

/// The microseconds, the scratch and the filled lines of a call, whose every set of outputs is then checked.
fn time(call: &Call, spec: &CellsSpec, verify: impl Fn(&Call) -> Result<()>) -> Result<(f64, usize, usize)> {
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
    Ok((us, call.buffers.exec.scratch_size, fetched))
}
