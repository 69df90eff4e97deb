//! The indexer's cases. Each is captured once, and replayed: first with other lengths, if it has any.

use crate::call::Settings;
use crate::call::indexer::{Request, Workload};
use crate::device::{Device, on_host};
use crate::input::indexer::{Inputs, Mask, Spec};
use anyhow::{Context, Result};
use clap::ValueEnum;
use ggml_topk::ffi::{GGML_TOPK_INDEXER_DROP_MASKED, GGML_TOPK_INDEXER_PORTABLE};
use ggml_topk::{Backend, Flags, KeyType, Order};
use itertools::iproduct;
use std::fmt;

const ROOMY: u64 = 32_000_000;

/// Heads, queries, streams, columns, k and the scratch cap.
type Sizes = (usize, usize, usize, usize, usize, u64);

/// Every key type meets these: each tensor kernel, with whole rows and with chunks.
const TYPED: [Sizes; 3] =
    [(64, 2, 1, 700, 64, ROOMY), (32, 3, 2, 1100, 30, 12_000), (4, 19, 1, 1283, 100, 60_000)];
const SMALL: [Sizes; 14] = [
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
];
const LARGE: [Sizes; 8] = [
    (64, 1, 1, 200_000, 2048, ROOMY),
    (64, 150, 1, 100_096, 2048, ROOMY),
    (4, 300, 1, 131_072, 512, ROOMY),
    (32, 8, 4, 65_537, 2048, 4_000_000),
    (4, 1, 40, 30_000, 2048, ROOMY),
    (4, 2, 1, 1_048_576, 2048, 1_000_000),
    (32, 2100, 1, 4352, 2048, ROOMY),
    (64, 3, 1, 150_000, 20_000, 1_000_000),
];

pub struct Case {
    spec: Spec,
    request: Request,
    /// Picks the seed, the order, and whether there are lengths and values.
    turn: usize,
}

pub fn cases(backend: Backend, quick: bool, full_size: bool) -> Vec<Case> {
    let large = LARGE.iter().filter(|_| !quick && full_size);
    let others =
        SMALL.iter().chain(large).flat_map(|sizes| [(sizes, &KeyType::F16), (sizes, &KeyType::Q8_0)]);
    // The last round is without tensor cores. Among host backends, `emu64` has none.
    let rounds = if quick || on_host(backend) { 1 } else { 3 };
    let all = iproduct!(0..rounds, iproduct!(&TYPED, KeyType::ALL).chain(others)).enumerate();
    let case = |(turn, (round, (&sizes, &key_type))): (usize, (usize, (&Sizes, &KeyType)))| {
        let (heads, queries, streams, cols, k, scratch_cap) = sizes;
        // Periods with no common factor combine in every way.
        let mask = [Mask::Patchy, Mask::Open, Mask::Causal, Mask::Absent, Mask::Patchy][turn % 5];
        let mask_streams = [streams, 1, 2 - streams % 2][turn / 3 % 3];
        let (integers, padding) = (turn % 3 != 1, usize::from(turn % 7 < 2));
        let dropping = if turn % 11 < 4 { GGML_TOPK_INDEXER_DROP_MASKED } else { 0 };
        let options = dropping | if round == 2 { GGML_TOPK_INDEXER_PORTABLE } else { 0 };
        let spec = Spec { key_type, heads, queries, streams, mask_streams, cols, mask, integers, padding };
        Case { spec, request: Request { k, options, scratch_cap }, turn }
    };
    all.map(case).collect()
}

impl fmt::Display for Case {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Spec { key_type, heads, queries, streams, cols, mask, integers, .. } = self.spec;
        let (Request { k, options, .. }, data) = (self.request, if integers { "integers" } else { "normal" });
        let mask = mask.to_possible_value().ok_or(fmt::Error)?;
        write!(f, "indexer {streams}x{queries}x{cols} k{k} heads={heads} options={options} ")?;
        write!(f, "{key_type} {data} {}", mask.get_name())
    }
}

impl Case {
    pub fn run(&self, device: &dyn Device) -> Result<()> {
        let Self { spec, request, turn } = *self;
        let (cols, k) = (spec.cols as i32, request.k as i32);
        let lengths = [cols - 1, k - 1, cols / 2 + 3, -4, i32::MAX, k + 1, 256, 0, cols / 7, i32::MIN, 1];
        let lengths = lengths.into_iter().cycle().skip(turn).take(spec.rows());
        let lengths = (turn % 13 < 5).then(|| lengths.collect());
        let replays_first = lengths.is_some();
        let workload = Workload::new(device, Inputs::new(spec, turn as u64), lengths, 1)?;

        let (order, values) = (Order::ALL[turn / 2 % 3], turn % 17 < 9);
        let settings = Settings { order, values, gap: spec.padding, threads: 2, ..Settings::default() };
        // One of the two calls does without warpgroups, which must change no bit of a score.
        let flags = [Flags::NONE, Flags::NO_WARPGROUPS];
        let scoring = workload.scoring(request, Settings { flags: flags[turn / 3 % 2], ..settings })?;
        let scores = scoring.launch(0).and_then(|()| scoring.verified_scores()).context("all scores")?;

        let call = workload.call(request, Settings { flags: flags[1 - turn / 3 % 2], ..settings })?;
        let replay = device.record(Box::new(|| call.launch(0)))?;
        if replays_first {
            workload.with_lengths(cols / 3, &replay).and_then(|_| call.poison())?;
        }
        replay().and_then(|_| call.verify(&scores)).with_context(|| format!("{order} order"))
    }
}
