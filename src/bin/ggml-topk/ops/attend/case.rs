//! The cases of attention and gather: seeded mixtures of every option, and real models' shapes.

use super::call::{AttendCall, GatherCall, HeadsSpec};
use super::cells::{Cells, CellsSpec, ListSpec};
use super::model::Model;
use crate::call::{Call, Settings};
use crate::check::{Case, Run, Scope, soak};
use crate::device::{Device, card};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use ggml_topk::{Flags, Format, KeyType};
use itertools::iproduct;
use rand::Rng;

#[derive(Clone, Copy)]
pub struct PickedCase {
    cells: CellsSpec,
    /// `None` for gather.
    heads: Option<HeadsSpec>,
    flags: Flags,
    seed: u64,
}

const FLAGS: [Flags; 3] = [Flags::NONE, Flags::NO_WARPGROUPS, Flags::SMALL_SHARED_MEMORY];

pub fn table(Scope { quick, full_size, .. }: Scope, attends: bool) -> Vec<Box<dyn Case>> {
    let (mixtures, most_slots) = if quick {
        (30, 300)
    } else if full_size {
        (600, 3000)
    } else {
        (50, 200)
    };
    let mixtures = (0..mixtures).map(|seed| PickedCase::random(seed, most_slots, attends));
    let sizes = [(1, 204_800), (5, 30_000), (if attends { 150 } else { 9 }, 4096)];
    let models = iproduct!(Model::value_variants(), sizes, [KeyType::F16, KeyType::Q8_0]);
    let models = (0..).zip(models).filter(|_| full_size && !quick).map(
        |(seed, (model, (queries, cols), key_type))| {
            let (cells, heads) = model.specs(key_type, queries, cols, 2048);
            PickedCase {
                cells,
                heads: attends.then_some(heads),
                flags: FLAGS[seed as usize / 2 % 4 % 3],
                seed,
            }
        },
    );
    mixtures.chain(models).map(|case| Box::new(case) as _).collect()
}

impl PickedCase {
    /// Consecutive seeds go through every type and shape.
    pub fn random(seed: u64, most_slots: usize, attends: bool) -> Self {
        let rng = &mut soak::rng(seed);
        let shapes = [
            ([576, 512], 1, 128),
            ([256, 256], 2, 20),
            ([512, 512], 1, 70),
            ([576, 512], 1, 40),
            ([128, 128], 3, 20),
            ([512, 512], 2, 17),
            ([256, 256], 1, 8),
        ];
        let (sizes, kv_heads, most_heads) = shapes[seed as usize % shapes.len()];
        let key_type = if seed.is_multiple_of(3) {
            KeyType::F16
        } else {
            KeyType::ALL[seed as usize % KeyType::ALL.len()]
        };
        let value_type =
            (sizes[1] < 512).then(|| if rng.random() { key_type } else { soak::pick(rng, KeyType::ALL) });
        let streams = soak::pick(rng, &[1, 1, 1, 3]);
        let mut list = |used: bool| {
            let block = soak::pick(rng, &[None, None, None, Some(4), Some(7)]);
            let k = if used {
                rng.random_range(1..=most_slots)
                    .min(soak::size(rng, 4 * most_slots))
                    .div_ceil(block.unwrap_or(1))
            } else {
                0
            };
            let [table, every_cell, by_head, lengths, mask, visible] =
                [(); 6].map(|()| rng.random_ratio(1, 4));
            let cols =
                if used { soak::size(rng, 4) * k * block.unwrap_or(1) + rng.random_range(0..40) } else { 0 };
            ListSpec {
                k,
                cols,
                block,
                table,
                every_cell,
                by_head,
                lengths,
                mask,
                visible,
                holes: rng.random(),
            }
        };
        let lists = [list(true), list(seed % 4 == 1)];
        let (queries, mask_streams) = (soak::size(rng, 3 + most_slots / 200), rng.random_range(1..=streams));
        let cells = CellsSpec {
            key_type,
            value_type,
            sizes,
            kv_heads,
            queries,
            streams,
            mask_streams,
            lists,
            guarded: true,
        };
        let heads = HeadsSpec {
            heads: kv_heads * if rng.random() { most_heads } else { rng.random_range(1..=most_heads) },
            formats: [(); 2]
                .map(|()| soak::pick(rng, &[Format::F32, Format::F32, Format::F16, Format::Bf16])),
            sinks: rng.random(),
            spread: soak::pick(rng, &[1.0, 1.0, 4.0, 60.0]),
        };
        Self { cells, heads: attends.then_some(heads), flags: soak::pick(rng, &FLAGS), seed }
    }

    fn run(&self, device: &dyn Device, cells: &Cells) -> Result<()> {
        let settings = Settings {
            flags: self.flags,
            threads: 2,
            gap: 16 * (self.seed as usize % 2),
            ..Settings::default()
        };
        // A device without the kernels must say so, and gather in their place.
        let Some(heads) = self.heads.filter(|_| super::attends_on(device)) else {
            let call =
                GatherCall::new(device, cells, self.cells.slots() + self.seed as usize % 3 * 50, settings)?;
            return call.capture(1, 1)?().and_then(|_| call.verify(cells));
        };
        let call = AttendCall::new(device, cells, heads, settings)?;
        call.capture(1, 1)?().and_then(|_| call.verify(cells))?;
        let first = call.read()?;
        call.poison().and_then(|()| call.launch(0))?;
        ensure!(call.read()? == first, "a second run differs");
        Ok(())
    }
}

impl Case for PickedCase {
    fn name(&self) -> String {
        let CellsSpec { key_type, sizes: [keys, values], kv_heads, queries, streams, lists, .. } = self.cells;
        let op = self.heads.map_or("gather".into(), |spec| format!("attend heads={}", spec.heads));
        let (cols, slots, seed, flags) = (lists[0].cols, self.cells.slots(), self.seed, self.flags.bits());
        format!(
            "{op} {streams}x{queries}x{cols} slots={slots} {kv_heads}x{keys}/{values} {key_type} flags={flags} seed={seed}."
        )
    }

    fn calls(&self) -> usize {
        1 + usize::from(self.heads.is_some())
    }

    fn prepare(&self) -> Run<'_> {
        // One SM leads to the kernels of prefill, and many to the split lists of decode.
        let sms = [1, 1, 1, 64, 132][self.seed as usize % 5];
        Box::new(move |device| {
            let run = || self.run(device, &Cells::new(self.cells, self.seed));
            // Gather alone must also pass within the limits that `--like` sets.
            if self.heads.is_some() { card::with_room(device, sms, run) } else { run() }
        })
    }
}
