//! The cases of attention and gather: seeded mixtures of every option, and real models' shapes.

use super::call::{Heads, HeadsSpec, gather, verify_gathered};
use super::cells::{Cells, CellsSpec, ListSpec};
use super::model::{Model, specs};
use crate::call::Settings;
use crate::device::{Device, Limits, emulating};
use crate::op::{Case, Scope, pick, size, turn};
use clap::ValueEnum;
use ggml_topk::ffi::{self, ggml_topk_attend_desc, ggml_topk_cells, ggml_topk_exec};
use ggml_topk::{Backend, Flags, Format, KeyType, MmaKind};
use itertools::{Itertools, iproduct};
use rand::Rng;
use rand::rngs::SmallRng;

const FLAGS: [Flags; 3] = [Flags::NONE, Flags::NO_WARPGROUPS, Flags::SMALL_SHARED_MEMORY];
/// The sizes of a key and a value, the KV heads, and the most heads for each.
const SHAPES: [([usize; 2], usize, usize); 7] = [
    ([576, 512], 1, 128),
    ([256, 256], 2, 20),
    ([512, 512], 1, 70),
    ([576, 512], 1, 40),
    ([128, 128], 3, 20),
    ([512, 512], 2, 17),
    ([256, 256], 1, 8),
];

pub fn table(Scope { quick, full_size, limits, .. }: Scope, attends: bool) -> Vec<Case> {
    let (mixtures, most_slots) = match (quick, full_size) {
        (true, _) => (30, 300),
        (_, true) => (600, 3000),
        _ => (50, 200),
    };
    let mixtures = (0..mixtures).map(|seed| random(seed, most_slots, attends, limits));
    let sizes = [(1, 204_800), (5, 30_000), (if attends { 150 } else { 9 }, 4096)];
    let models = iproduct!(Model::value_variants(), sizes, [KeyType::F16, KeyType::Q8_0])
        .filter(|_| full_size && !quick);
    let models = models.enumerate().map(|(seed, (model, (queries, cols), key_type))| {
        let (mut cells, heads) = specs(*model, key_type, queries, cols, 2048);
        (cells.lists[0].page_size, cells.working_set) =
            (turn(&[0, 0, 0, 0, 64], seed), turn(&[0, 0, 0, 0, 0, 4, 4], seed));
        case(cells, attends.then_some(heads), turn(&FLAGS, seed / 2 % 4), seed as u64, limits)
    });
    let mut all = mixtures.chain(models).collect_vec();
    if attends {
        let prompts = if full_size && !quick { 14 } else { 10 };
        all.extend((0..6).map(|seed| short_prompt(seed, limits)));
        all.extend((6..prompts).map(|seed| host_prompt(seed, limits)));
    } else {
        all.extend((0..14).map(|seed| super::store::case(seed, 4 * most_slots)));
    }
    let batches = if quick { 4 } else { 2 * KeyType::ALL.len() };
    all.extend((0..batches).filter(|_| attends && full_size).map(|seed| large_batch(seed, limits)));
    all
}

/// A prompt whose cache is in host memory, and takes a GPU several passes. The last ones outgrow its scratch too.
fn host_prompt(seed: usize, card: Option<Limits>) -> Case {
    let model = turn(&[Model::Deepseek32, Model::Minimax, Model::Deepseek4, Model::Qwen4], seed);
    let (queries, cols, k) = if seed < 10 { (49, 90, 12) } else { (601, 3000, 128) };
    let (mut cells, heads) = specs(model, turn(&[KeyType::F16, KeyType::Q8_0], seed), queries, cols, k);
    (cells.guarded, cells.streams, cells.working_set) = (true, 1 + seed % 2, 3);
    cells.lists[0] = ListSpec { visible: true, holes: true, ..cells.lists[0] };
    if cells.lists[0].by_head {
        (cells.lists[0].block, cells.lists[0].k) = (Some(4), k / 4);
    }
    if cells.lists[1].every_cell {
        (cells.lists[1].k, cells.lists[1].cols) = (k, k);
    }
    let count = if seed < 10 { cells.kv_heads.max(2) } else { heads.heads };
    case(cells, Some(HeadsSpec { heads: count, spread: 4.0, ..heads }), Flags::NONE, 1000 + seed as u64, card)
}

/// So many queries in so short a quantised cache that a GPU converts it whole.
fn short_prompt(seed: usize, card: Option<Limits>) -> Case {
    let model = turn(&[Model::Qwen4, Model::Qwen4, Model::Deepseek32], seed);
    let (mut cells, heads) = specs(model, turn(&[KeyType::Q8_0, KeyType::Q4_0], seed), 26, 50, 32);
    (cells.guarded, cells.streams) = (seed >= 3, 1 + seed % 2);
    cells.working_set = turn(&[0, 0, 0, 0, 9], seed + 4);
    cells.lists[1].cols = cells.lists[1].cols.min(50 - seed % 3);
    cells.lists[0] = ListSpec { page_size: 16 * (seed / 4), visible: true, holes: true, ..cells.lists[0] };
    case(cells, Some(HeadsSpec { heads: 8, ..heads }), Flags::NONE, 1000 + seed as u64, card)
}

/// So many queries with short keys that a card gives each to one warp.
fn large_batch(seed: usize, card: Option<Limits>) -> Case {
    let (model, key_type) = (turn(&[Model::Qwen4, Model::Minimax], seed), turn(KeyType::ALL, seed / 2));
    let (mut cells, heads) = specs(model, key_type, 300, 20_000, 256);
    (cells.guarded, cells.value_type) = (true, Some(turn(KeyType::ALL, seed / 2 + seed / 3 % 2)));
    cells.lists[0] = ListSpec { mask: seed.is_multiple_of(3), holes: true, ..cells.lists[0] };
    case(cells, Some(heads), turn(&FLAGS, seed), 2000 + seed as u64, card)
}

fn random_list(rng: &mut SmallRng, most_slots: usize) -> ListSpec {
    let block = pick(rng, &[None, None, None, Some(4), Some(7)]);
    let k = rng.random_range(1..=most_slots).min(size(rng, 4 * most_slots)).div_ceil(block.unwrap_or(1));
    let mut list = ListSpec { k, block, ..ListSpec::default() };
    [list.table, list.every_cell, list.by_head, list.lengths, list.mask, list.visible] =
        [(); 6].map(|()| rng.random_ratio(1, 4));
    let cols = size(rng, 4) * k * block.unwrap_or(1) + rng.random_range(0..40);
    ListSpec { cols, holes: rng.random(), page_size: pick(rng, &[0, 0, 0, 1, 16, 64]), ..list }
}

/// Consecutive seeds go through every type and shape.
pub fn random(seed: u64, most_slots: usize, attends: bool, card: Option<Limits>) -> Case {
    let rng = &mut crate::input::rng(seed);
    let (sizes, kv_heads, most_heads) = turn(&SHAPES, seed as usize);
    let key_type = if seed.is_multiple_of(3) { KeyType::F16 } else { turn(KeyType::ALL, seed as usize) };
    let value_type = (sizes[1] < 512).then(|| if rng.random() { key_type } else { pick(rng, KeyType::ALL) });
    let lists = [true, seed % 4 == 1]
        .map(|used| if used { random_list(rng, most_slots) } else { ListSpec::default() });
    let (queries, streams) = (size(rng, 3 + most_slots / 200), pick(rng, &[1, 1, 1, 3]));
    let cells = CellsSpec {
        key_type,
        value_type,
        sizes,
        kv_heads,
        queries,
        streams,
        mask_streams: rng.random_range(1..=streams),
        lists,
        guarded: true,
        working_set: turn(&[0, 0, 1, 0, 2], seed as usize),
    };
    let heads = HeadsSpec {
        heads: kv_heads * if rng.random() { most_heads } else { rng.random_range(1..=most_heads) },
        formats: [(); 2].map(|()| pick(rng, &[Format::F32, Format::F32, Format::F16, Format::Bf16])),
        sinks: rng.random(),
        spread: pick(rng, &[1.0, 1.0, 4.0, 60.0]),
    };
    case(cells, attends.then_some(heads), pick(rng, &FLAGS), seed, card)
}

/// Without heads, it gathers. An emulator stands in for `card`, or else for an H100 or a CDNA card.
fn case(spec: CellsSpec, heads: Option<HeadsSpec>, flags: Flags, seed: u64, card: Option<Limits>) -> Case {
    let CellsSpec { key_type, sizes: [keys, values], kv_heads, queries, streams, lists, .. } = spec;
    let op = heads.map_or("gather".into(), |spec| format!("attend heads={}", spec.heads));
    let op = if spec.working_set > 0 { op + " host" } else { op };
    let (cols, slots, bits) = (lists[0].cols, spec.slots(), flags.bits());
    let name = format!(
        "{op} {streams}x{queries}x{cols} slots={slots} {kv_heads}x{keys}/{values} {key_type} flags={bits} seed={seed}."
    );
    Case::new(name, 1 + usize::from(heads.is_some()), move |device| {
        let settings = Settings { flags, threads: 2, gap: 16 * (seed as usize % 2), ..Settings::default() };
        let cells = Cells::new(spec, seed);
        let (mma, [_, threads, blocks, shared]) = card.unwrap_or(match device.backend {
            Backend::Emu64 => (MmaKind::Cdna, [0, 512, 65_535, 64 << 10]),
            _ => (MmaKind::Hopper, [0, 1024, 65_535, 227 << 10]),
        });
        // One SM leads to the kernels of prefill, and many to split lists.
        let limits = (mma, [turn(&[1, 1, 1, 64, 132], seed as usize), threads, blocks, shared]);
        emulating(heads.and(Some(limits)), || {
            // A device without the kernels must say so, and gather in their place.
            let Some(heads) = heads.filter(|_| attends_on(device)).map(|spec| Heads::new(&cells, spec))
            else {
                let (slots, format) = (slots + seed as usize % 3 * 50, turn(Format::ALL, seed as usize / 4));
                let call = gather(device, &cells, slots, format, settings)?;
                return call.capture(1, 1)?().and_then(|_| verify_gathered(&call, &cells, slots, format));
            };
            let call = heads.call(device, settings)?;
            call.run_twice().and_then(|()| heads.verify(&call))
        })
    })
}

/// Whether the device has room for attention's largest tiles.
fn attends_on(device: &Device) -> bool {
    let desc =
        ggml_topk_attend_desc::packed(ggml_topk_cells::packed(KeyType::F16, [576, 512], 1, 1, 1, 1), 1, 1.0);
    let exec = ggml_topk_exec { backend: device.backend as u32, ..Default::default() };
    // SAFETY: both pointers come from references.
    unsafe { ffi::ggml_topk_attend_support(&desc, &exec) == ffi::GGML_TOPK_OK }
}
