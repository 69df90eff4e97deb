//! Attention over the picks, and gather, which reads the same lists.

mod call;
mod case;
mod cells;
mod model;

use super::Op;
use crate::bench::timing::{self, FEW_REPLAYS, Graph, ROTATED_BYTES};
use crate::bench::{Sweep, Table};
use crate::call::{Call, Settings};
use crate::check::{Case, Scope};
use crate::device::Device;
use anyhow::{Context, Result};
use call::{AttendCall, GatherCall};
use case::PickedCase;
use cells::{Cells, CellsSpec};
use ggml_topk::ffi::{self, ggml_topk_attend_desc, ggml_topk_cells, ggml_topk_exec};
use ggml_topk::{Format, KeyType};
use itertools::{Itertools, iproduct};
use model::Model;

/// Attention if `ATTENDS`, and else gather.
pub struct Picked<const ATTENDS: bool>;

#[derive(clap::Args)]
pub struct Options {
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
}

impl<const ATTENDS: bool> Op for Picked<ATTENDS> {
    const NAME: &str = if ATTENDS { "attend" } else { "gather" };
    const SHAPES: &str =
        if ATTENDS { "512x204800x2048,4x204800x2048,1x204800x2048" } else { "8x204800x2048,1x204800x2048" };
    const COLUMNS: &str = "rows cols k us model heads keys q_type scratch";
    type Options = Options;

    fn cases(scope: Scope) -> Vec<Box<dyn Case>> {
        case::table(scope, ATTENDS)
    }

    fn random_case(seed: u64) -> Box<dyn Case> {
        Box::new(PickedCase::random(seed, 300, ATTENDS))
    }

    /// Calls take turns at lists that together name more rows than L2 holds.
    fn bench(options: &Options, sweep: &Sweep, table: &mut Table) -> Result<()> {
        let all_heads =
            options.heads.iter().map(|&heads| Some(heads.into())).pad_using(1, |_| None).collect_vec();
        for (&(queries, cols, k), &model, &key_type) in
            iproduct!(&sweep.shapes, &options.model, &options.keys)
        {
            let (mut spec, model_heads) = model.specs(key_type, queries, cols, k);
            spec.lists[0].mask = options.masked;
            let cell_bytes =
                spec.kv_heads * spec.sides().map(|(kind, size)| kind.row_size(size)).sum::<usize>();
            sweep.ensure_room(cell_bytes * cols.max(if ATTENDS { 0 } else { 4 * queries * k }))?;
            let turns = (ROTATED_BYTES / 4 / (queries * spec.slots() * cell_bytes)).clamp(1, 64);
            let cells = Cells::new(CellsSpec { queries: queries * turns, ..spec }, 0);
            let settings = Settings { sets: turns, ..sweep.settings };
            for (heads, &format) in iproduct!(&all_heads, &options.q_type) {
                let heads = call::HeadsSpec {
                    heads: heads.unwrap_or(model_heads.heads),
                    formats: [format; 2],
                    ..model_heads
                };
                let timed = match ATTENDS {
                    true => time(&AttendCall::new(sweep.device, &cells, heads, settings)?, &cells),
                    false => time(&GatherCall::new(sweep.device, &cells, spec.slots(), settings)?, &cells),
                };
                let model = format!("{model:?}").to_lowercase();
                let timed = timed.with_context(|| format!("{queries}x{cols} k{k} {model} {key_type}"));
                let Some((us, scratch)) = table.unless_failed(timed) else { continue };
                table.row(&[
                    &queries,
                    &cols,
                    &k,
                    &format!("{us:.1}"),
                    &model,
                    &heads.heads,
                    &key_type,
                    &format,
                    &scratch,
                ])?;
            }
        }
        Ok(())
    }
}

/// The microseconds and the scratch of a call, whose every set of outputs is then checked.
fn time(call: &impl Call<Expected = Cells>, cells: &Cells) -> Result<(f64, usize)> {
    let turns = call.buffers().settings.sets;
    let launches = timing::launches(timing::estimate(call)?, 1).next_multiple_of(turns);
    let us = Graph { launches, turns, warm_ups: 1, replays: FEW_REPLAYS }.time(call)?;
    call.verify(cells).map(|()| (us, call.buffers().exec.scratch_size))
}

/// Whether the device has attention's kernels at all.
fn attends_on(device: &dyn Device) -> bool {
    let desc =
        ggml_topk_attend_desc::packed(ggml_topk_cells::packed(KeyType::F16, [128; 2], 1, 1, 1, 1), 1, 1.0);
    let exec = ggml_topk_exec { backend: device.backend() as u32, ..Default::default() };
    // SAFETY: both pointers come from references.
    unsafe { ffi::ggml_topk_attend_support(&desc, &exec) == ffi::GGML_TOPK_OK }
}
