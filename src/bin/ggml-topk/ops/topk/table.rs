//! Top-k's part of the conformance table. It is the same for every backend, with smaller inputs where there is no GPU.

use super::case::{Shape, TopKCase, case, together};
use crate::call::Settings;
use crate::input::{Data, Layout};
use crate::op::{Case, Scope, turn};
use clap::ValueEnum;
use ggml_topk::Format::{Bf16, F16, F32};
use ggml_topk::{Algo, Backend, Flags, Format, Order, is_built};
use itertools::{Itertools, iproduct};

/// A shape well inside each of the planner's regimes: for a GPU, and scaled down for the host.
/// The names are what `--filter` takes. `stream` there is the kernel that gives each row one block.
const REGIMES: [(&str, Shape, Shape); 8] = [
    ("warp", (301, 250, 8), (9, 250, 8)),
    ("resident", (37, 3_001, 300), (2, 1_501, 150)),
    ("stream", (140, 40_003, 1_000), (9, 17_003, 300)),
    ("stream-small-k", (270, 20_011, 10), (9, 17_011, 10)),
    ("split", (3, 150_001, 2_048), (1, 40_001, 1_024)),
    ("split-small-k", (5, 100_003, 40), (1, 40_003, 40)),
    ("split-handful", (15, 60_007, 8), (1, 40_007, 8)),
    ("wide", (3, 90_001, 20_000), (1, 24_001, 20_000)),
];

pub fn cases(scope: Scope) -> Vec<Case> {
    let mut table = Table { scope, cases: Vec::new() };
    if scope.quick {
        table.quick();
    } else {
        table.first_calls();
        table.known_faults();
        table.distributions();
        table.edges();
        table.layouts();
        table.lengths();
        table.options();
        table.replay_walks();
        table.cases.push(super::widest::case());
    }
    table.cases
}

/// Lengths on both sides of every limit, dealt to the rows until each has been used.
fn awkward_lengths((rows, cols, k): Shape) -> Vec<Vec<i32>> {
    let (cols, k) = (cols as i32, k as i32);
    let all = [cols - 1, k + 1, 0, k, cols / 2, k - 1, i32::MAX, 1, -4, cols / 7, i32::MIN];
    let step = |step: usize| (0..rows).map(|row| turn(&all, step * rows + row)).collect();
    (0..all.len().div_ceil(rows)).map(step).collect()
}

struct Table {
    scope: Scope,
    cases: Vec<Case>,
}

impl Table {
    fn scaled<T>(&self, full: T, small: T) -> T {
        if self.scope.full_size { full } else { small }
    }

    /// Each has its number, too.
    fn regimes(&self) -> [(usize, &'static str, Shape); 8] {
        std::array::from_fn(|n| (n, REGIMES[n].0, self.scaled(REGIMES[n].1, REGIMES[n].2)))
    }

    fn slow_algos(&self) -> Vec<Algo> {
        [Algo::Argsort, Algo::Cub].into_iter().filter(|&algo| is_built(self.scope.backend, algo)).collect()
    }

    fn add(&mut self, case: TopKCase) {
        self.cases.push(case.alone());
    }

    /// Adds a case, with values and a gap between output rows that vary from one case to the next.
    fn vary(&mut self, mut case: TopKCase) {
        let n = self.cases.len();
        case.settings =
            Settings { values: n.is_multiple_of(2), gap: turn(&[0, 3, 0, 4, 1], n), ..case.settings };
        self.add(case);
    }

    fn quick(&mut self) {
        for (n, name, shape) in self.regimes() {
            let shape = (shape.0.min(140), shape.1.min(60_001), shape.2);
            self.vary(case(name, shape, F32, Data::Normal));
            let data = turn(&[Data::Few, Data::Ascending, Data::Burst], n / 2);
            let mut hostile = case(name, shape, turn(Format::ALL, n), data);
            hostile.layout.offset = 1;
            hostile.steps = awkward_lengths(shape);
            hostile.orders = vec![turn(Order::ALL, n)];
            self.vary(hostile);
        }
        for algo in self.slow_algos() {
            let settings = Settings { algo, ..Settings::default() };
            self.vary(TopKCase { settings, ..case("algorithm", (2, 3_001, 70), F32, Data::Few) });
        }
    }

    /// These lead the table, so each algorithm's first call is made under capture.
    fn first_calls(&mut self) {
        for algo in [Algo::Auto].into_iter().chain(self.slow_algos()) {
            let mut first = case("first-call", (self.scaled(501, 5), 2_048, 64), F32, Data::Normal);
            (first.orders, first.settings.algo, first.captured) = (vec![Order::Value], algo, true);
            self.add(first);
        }
        for (_, _, shape) in self.regimes() {
            self.vary(TopKCase { captured: true, ..case("captured", shape, F32, Data::Normal) });
        }
    }

    /// Inputs of the kinds that have broken other selectors.
    fn known_faults(&mut self) {
        let f32_case = |family, shape, data| case(family, shape, F32, data);
        self.add(f32_case("full-bin", self.scaled((64, 262_144, 2_048), (2, 65_536, 2_048)), Data::Crowded));
        self.add(f32_case("nan-slots", (4, 5_000, 512), Data::Nan));

        let steps = vec![vec![-4, 0, 1, 512, 513, i32::MAX, i32::MIN]];
        self.add(TopKCase { steps, ..f32_case("negative-length", (7, 16_384, 512), Data::Normal) });

        let mut ties =
            f32_case("repeated-ties", self.scaled((8, 131_072, 2_048), (2, 32_768, 512)), Data::Zeros);
        ties.settings.sets = self.scaled(100, 3);
        self.add(ties);

        let mut padded =
            f32_case("row-stride", self.scaled((192, 100_278, 2_048), (9, 17_014, 512)), Data::Normal);
        (padded.layout.padding, padded.layout.offset) = (10, 1);
        self.add(padded);

        let vocabulary = self.scaled((4, 248_320, 40), (2, 31_040, 40));
        let filler = self.scaled((300, 50_000, 64), (3, 5_000, 64));
        let settings = Settings { sets: self.scaled(200, 2), ..Settings::default() };
        for stale_scratch in [false, true] {
            let family = if stale_scratch { "streams-stale" } else { "streams" };
            let members = [(vocabulary, Data::Normal), (vocabulary, Data::Clustered), (filler, Data::Normal)];
            let member =
                |(shape, data)| TopKCase { settings, stale_scratch, ..f32_case(family, shape, data) };
            self.cases.push(together(members.map(member).into(), self.scope.limits));
        }
        for (_, _, shape) in self.regimes() {
            self.vary(TopKCase { stale_scratch: true, ..f32_case("stale-scratch", shape, Data::Masked) });
        }
    }

    fn distributions(&mut self) {
        let all_data = Data::value_variants().iter().enumerate();
        for ((r, name, shape), (d, &data)) in iproduct!(self.regimes(), all_data) {
            let formats = self.scaled(Format::ALL.to_vec(), vec![turn(Format::ALL, r + d)]);
            formats.into_iter().for_each(|format| self.vary(case(name, shape, format, data)));
        }
    }

    /// Both sides of every size at which a planner may change its mind.
    fn edges(&mut self) {
        let around = |sizes: &[usize]| sizes.iter().flat_map(|&size| size - 1..=size + 1).collect_vec();
        let mut shapes = vec![(0, 100, 5), (0, 100_000, 2_048), (1, 1, 1), (3, 2, 1), (3, 2, 2), (5, 7, 7)];
        let many = self.scaled(135, 1);
        let widths = around(&[32, 64, 128, 256, 512, 1_024, 2_048, 4_096, 8_192, 16_384, 24_576, 32_768]);
        for (n, cols) in widths.into_iter().enumerate() {
            let ks = [1, 8, 32, 33, 512, cols / 2, cols - 1, cols].map(|k| k.min(cols));
            let ks = self.scaled(ks.to_vec(), vec![turn(&ks, n), turn(&ks, n + 3)]);
            shapes.extend(ks.into_iter().enumerate().map(|(i, k)| (turn(&[2, 1, many], n + i), cols, k)));
        }
        let ks = around(&[2, 16, 32, 64, 256, 1_024, 2_048, 4_096, 6_144, 8_192, 16_384]);
        for (n, k) in ks.into_iter().enumerate() {
            shapes.extend(self.scaled(vec![(2, 120_000, k), (135, 36_000, k)], vec![(1 + n % 2, 20_000, k)]));
        }
        let rows = self
            .scaled(vec![2, 8, 9, 16, 17, 33, 65, 66, 67, 99, 131, 132, 133, 265, 600], vec![2, 3, 4, 5, 8]);
        shapes.extend(iproduct!(rows, [self.scaled(50_000, 17_000)], [16, 1_500]));
        shapes.extend([(1, 100_000, 70_000), (1, 70_000, 70_000), (1, 300_000, 1)]);
        if self.scope.full_size {
            shapes.extend([(1, 1_048_576, 2_048), (2, 3_000_001, 50), (1, 2_000_000, 70_000)]);
            shapes.extend([(140, 80_000, 70_000), (70_000, 64, 6), (70_000, 130, 40)]);
            shapes.extend([(2_048, 8_192, 2_048), (128, 200_000, 2_048)]);
        }
        for (n, shape) in shapes.into_iter().unique().enumerate() {
            let data = turn(&[Data::Normal, Data::Few, Data::Bits, Data::Masked, Data::Ascending], n);
            self.vary(case("edge", shape, turn(&[F32, F16, F32, Bf16], n), data));
        }
    }

    fn layouts(&mut self) {
        for (r, _, (rows, cols, k)) in self.regimes() {
            let (packed, inner) = (Layout::packed(rows.max(2), cols), rows.div_ceil(6));
            let layouts = [
                Layout { offset: 1, ..packed },
                Layout { offset: 7, padding: 2, ..packed },
                Layout { padding: cols.next_multiple_of(64) - cols, ..packed },
                Layout { steps: [-1, 0, 0], offset: 2, ..packed },
                Layout { steps: [0, 0, 0], offset: 3, ..packed },
                Layout { extents: [inner, 3, 2], steps: [6, -1, 3], padding: 5, ..packed },
                Layout { extents: [2, inner, 2], steps: [1, 2, 0], ..packed },
                Layout { extents: [2, 0, 3], steps: [1, 2, 2], ..packed },
            ];
            for (n, layout) in layouts.into_iter().enumerate() {
                let packed = case("layout", (0, 0, k), turn(Format::ALL, n + r), Data::Normal);
                self.vary(TopKCase { layout, ..packed });
            }
        }
    }

    fn lengths(&mut self) {
        for (r, _, shape) in self.regimes() {
            for n in r..r + self.scaled(3, 1) {
                let data = turn(&[Data::Normal, Data::Special, Data::Causal, Data::Ascending], n);
                let mut case = case("lengths", shape, turn(Format::ALL, n), data);
                (case.layout.offset, case.steps) = (n % 4, awkward_lengths(shape));
                self.vary(case);
            }
        }
    }

    fn options(&mut self) {
        let default = Settings::default();
        let portable = Flags::NO_CLUSTERS | Flags::NO_DEPENDENT_LAUNCH;
        let flags = [Flags::NO_CLUSTERS, Flags::NO_DEPENDENT_LAUNCH, portable, Flags::PLAIN_ROUTE];
        let mut options = flags.map(|flags| Settings { flags, ..default }).to_vec();
        if self.scope.backend == Backend::Cpu {
            options.extend([2, 3, 16].map(|threads| Settings { threads, ..default }));
        }
        for ((r, _, shape), (n, &settings)) in iproduct!(self.regimes(), options.iter().enumerate()) {
            let data = turn(&[Data::Normal, Data::Few, Data::Burst, Data::Ascending, Data::Causal], r + n);
            let steps =
                if settings.flags == Flags::PLAIN_ROUTE { awkward_lengths(shape) } else { Vec::new() };
            self.vary(TopKCase { settings, steps, ..case("option", shape, turn(Format::ALL, r + n), data) });
        }

        let longest = self.scaled(70_001, 9_001);
        let shapes = [(3, 1, 1), (5, 100, 100), (3, 1_025, 7), (2, 5_000, 512), (1, longest, 2_048)];
        for (algo, (n, shape)) in iproduct!(self.slow_algos(), shapes.into_iter().enumerate()) {
            let settings = Settings { algo, ..default };
            let data = turn(&[Data::Normal, Data::Special, Data::Zeros, Data::Few, Data::Bits], n);
            self.vary(TopKCase { settings, ..case("algorithm", shape, turn(Format::ALL, n), data) });
            let mut awkward = case("algorithm", shape, turn(Format::ALL, n + 1), data);
            awkward.layout = Layout { steps: [-1, 0, 0], padding: 3, offset: 1, ..awkward.layout };
            self.vary(TopKCase { settings, steps: awkward_lengths(shape), ..awkward });
        }
    }

    /// One graph at a cache's capacity, replayed while the context grows and then shrinks.
    fn replay_walks(&mut self) {
        const CAPACITY: i32 = 204_800;
        let windows = [
            (1, 2_048, F32, Data::Clustered),
            (6, 2_048, F16, Data::Few),
            (8, 512, F32, Data::Ascending),
            (9, 1_500, Bf16, Data::Special),
        ];
        for (rows, k, format, data) in windows {
            let others = self.scaled(&[3, 5, 6, 12, 20, 24, 48, 96, 200][..], &[3, 12, 24, 200]);
            let marks = (0..18).map(|power| 1 << power).chain(others.iter().map(|n| n * 1_024)).chain([k]);
            // Each query of a window sees one cell more than the last, so one step of a wide window already
            // has a row on either side of its mark.
            let sides = if self.scope.full_size || rows == 1 { -1..=1 } else { 1..=1 };
            let last_rows = iproduct!(marks, sides).map(|(mark, side)| mark + side).sorted().dedup();
            let up = last_rows.map(|last| (last + 1 - rows..=last).collect_vec()).collect_vec();
            let steps = up.iter().chain(up.iter().rev().skip(1)).cloned().collect();
            let shape = (rows as usize, CAPACITY as usize, k as usize);
            self.vary(TopKCase { steps, captured: true, ..case("walk", shape, format, data) });
        }
    }
}
