//! The indexer's cases. Each is captured once, and replayed: first with other lengths, if it has any.

use super::call::{Output, Request, Workload};
use super::inputs::{Inputs, Operand, Spec};
use super::sight::{Apart, Mask, Sequences};
use crate::call::Settings;
use crate::device::{Buffer, Device, on_host};
use crate::op::{Case, Scope, pick, size};
use crate::output::word;
use anyhow::{Context, Result};
use ggml_topk::ffi::{GGML_TOPK_INDEXER_DROP_MASKED, GGML_TOPK_INDEXER_PORTABLE};
use ggml_topk::{Flags, KeyType, Order};
use itertools::iproduct;
use rand::Rng;
use std::iter::repeat_n;

/// A scratch cap that seldom forces the scores into chunks.
const ROOMY: u64 = 32_000_000;

/// Heads, queries, streams, columns, k and the scratch cap.
type Sizes = (usize, usize, usize, usize, usize, u64);

/// These run with every key type. They have whole rows and chunks.
const TYPED: [Sizes; 3] =
    [(64, 2, 1, 700, 64, ROOMY), (32, 3, 2, 1100, 30, 12_000), (4, 19, 1, 1283, 100, 60_000)];
const SMALL: [Sizes; 16] = [
    (64, 1, 1, 1, 1, ROOMY),
    (64, 9, 1, 300, 300, ROOMY),
    (4, 2, 2, 256, 256, ROOMY),
    (32, 17, 1, 65, 7, ROOMY),
    (4, 130, 1, 520, 33, ROOMY),
    (4, 3, 6, 2304, 20, 30_000),
    (1, 5, 1, 3000, 700, 30_000),
    (3, 1, 1, 20_000, 2048, ROOMY),
    (5, 2, 3, 1025, 200, 16_000),
    (33, 1, 4, 513, 256, 8000),
    (4, 40, 1, 2048, 8, 100_000),
    (2, 1, 1, 9000, 512, 24_000),
    (4, 0, 2, 100, 10, ROOMY),
    (64, 1, 1, 4096, 512, ROOMY),
    (4, 21, 1, 6000, 30, 400_000),
    (16, 2, 2, 7001, 100, 70_000),
];
const LARGE: [Sizes; 10] = [
    (64, 1, 1, 200_000, 2048, ROOMY),
    (64, 150, 1, 100_096, 2048, ROOMY),
    (4, 300, 1, 131_072, 512, ROOMY),
    (32, 8, 4, 65_537, 2048, 4_000_000),
    (4, 1, 40, 30_000, 2048, ROOMY),
    (4, 2, 1, 1_048_576, 2048, 1_000_000),
    (32, 2100, 1, 4352, 2048, ROOMY),
    (16, 70, 2, 60_000, 2048, ROOMY),
    (32, 600, 1, 40_000, 1000, 8_000_000),
    (64, 3, 1, 150_000, 20_000, 1_000_000),
];

pub fn table(Scope { backend, quick, full_size, .. }: Scope) -> Vec<Case> {
    let large = LARGE.iter().filter(|_| !quick && full_size);
    let others =
        SMALL.iter().chain(large).flat_map(|sizes| [(sizes, &KeyType::F16), (sizes, &KeyType::Q8_0)]);
    let rounds = if quick || on_host(backend) { 1 } else { 3 };
    let all = repeat_n(iproduct!(&TYPED, KeyType::ALL).chain(others), rounds).flatten().enumerate();
    all.map(|(variant, (&sizes, &key_type))| case(sizes, key_type, variant, variant % 7 == 6)).collect()
}

pub fn random(seed: u64) -> Case {
    let rng = &mut crate::input::rng(seed);
    let [heads, queries, streams, cols] = [64, 20, 3, 5000].map(|most| size(rng, most));
    let sizes = (heads, queries, streams, cols, size(rng, cols.min(512)), pick(rng, &[ROOMY, 60_000]));
    case(sizes, pick(rng, KeyType::ALL), rng.random_range(0..100_000), rng.random_ratio(1, 4))
}

/// `variant` picks the seed and every other choice.
fn case(sizes: Sizes, key_type: KeyType, variant: usize, portable: bool) -> Case {
    let (heads, queries, streams, cols, k, scratch_cap) = sizes;
    // Each choice cycles with its own period, so that the cases cover many combinations.
    let mask = [Mask::Patchy, Mask::Open, Mask::Causal, Mask::Absent, Mask::Patchy][variant % 5];
    let integers = variant % 3 != 1;
    let dropping = if variant % 11 < 4 { GGML_TOPK_INDEXER_DROP_MASKED } else { 0 };
    let options = dropping | if portable { GGML_TOPK_INDEXER_PORTABLE } else { 0 };
    let apart = [Apart::Mask, Apart::Bits, Apart::Mask, Apart::Starts, Apart::Shared][variant % 19 % 5];
    let count = if variant % 19 < 3 { 1 } else { 3 };
    let (operand, factor) =
        [(Operand::Q, 1e25), (Operand::Keys, 1e-25), (Operand::Q, 1e-25), (Operand::Keys, 3000.0)]
            [variant / 3 % 4];
    let (head_size, page_size) = ([128, 64, 256, 128][variant % 23 % 4], [0, 1, 0, 64][variant % 29 % 4]);
    let sequences = Sequences { count, apart, run: [0, 1, 700][variant / 2 % 3] };
    // Their bits take up to half of the scratch.
    let block = [8, 3, 70][variant % 3];
    let has_candidates = variant % 41 % 5 == 2 && scratch_cap > 20 * k as u64 + 20_000;
    let candidates = if has_candidates { [(4 * k).min(cols).div_ceil(block), block] } else { [0; 2] };
    let spec = Spec {
        key_type,
        heads,
        head_size,
        queries,
        streams,
        mask_streams: [streams, 1, 2 - streams % 2][variant / 3 % 3],
        cols,
        mask,
        sequences,
        page_size,
        key_scales: variant % 31 % 3 == 2,
        candidates,
        integers,
        scaled: (operand, if integers || (variant % 37).is_multiple_of(2) { 1.0 } else { factor }),
        padding: usize::from(variant % 7 < 2),
    };
    let (data, mask, sequences) =
        (if integers { "integers" } else { "normal" }, word(mask), sequences.name());
    let name = format!(
        "indexer {streams}x{queries}x{cols} k{k} heads={heads}x{head_size} options={options} {key_type} {data} {mask} \
        sequences={sequences} page={page_size} candidates={}",
        candidates[0]
    );
    Case::new(name, 2, move |device| run(device, spec, Request { k, options, scratch_cap }, variant))
}

fn run(device: &Device, spec: Spec, request: Request, variant: usize) -> Result<()> {
    let (cols, k) = (spec.cols as i32, request.k as i32);
    let lengths = [cols - 1, k - 1, cols / 2 + 3, -4, i32::MAX, k + 1, 256, 0, cols / 7, i32::MIN, 1];
    let lengths = lengths.into_iter().cycle().skip(variant).take(spec.rows());
    let mut inputs = Inputs::new(spec, variant as u64);
    if variant % 13 < 5 {
        inputs.lengths = lengths.collect();
    }
    let workload = Workload { inputs: &inputs, keys: Buffer::holding(device, &inputs.keys, 1)?, request };

    let (order, values) = (Order::ALL[variant / 2 % 3], variant % 17 < 9);
    let settings = Settings { order, values, gap: spec.padding, threads: 2, ..Settings::default() };
    // One of the two calls does without warpgroups, which must change no bit of a score.
    let flags = [Flags::NONE, Flags::NO_WARPGROUPS];
    let scoring = workload.call(Output::Scores, Settings { flags: flags[variant / 3 % 2], ..settings })?;
    let scores = scoring.launch(0).and_then(|()| workload.verified_scores(&scoring)).context("all scores")?;
    if variant % 4 == 1 {
        let blocks = Output::Maxima(4 << (variant / 4 % 6));
        let call = workload.call(blocks, settings)?;
        call.launch(0).and_then(|()| workload.verify(blocks, &call, &scores)).context("block maxima")?;
    }

    let call = workload.call(Output::Picks, Settings { flags: flags[1 - variant / 3 % 2], ..settings })?;
    let replay = call.capture(1, 1)?;
    if !inputs.lengths.is_empty() {
        call.buffers.write("lengths", &vec![cols / 3; spec.rows()])?;
        replay()?;
        call.buffers.write("lengths", &inputs.lengths).and_then(|()| call.poison())?;
    }
    replay()
        .and_then(|_| workload.verify(Output::Picks, &call, &scores))
        .with_context(|| format!("{order} order"))
}
