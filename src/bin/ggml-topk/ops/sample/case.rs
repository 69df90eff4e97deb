//! The sampler's cases. Each path is captured once, and replayed with other requests.

use super::call::{Requests, verify};
use crate::input::Matrix;
use crate::op::{Case, Scope, size, turn};
use crate::ops::logits::{self, Logits};
use anyhow::{Context, ensure};
use ggml_topk::{Backend, Bias, Generator, Penalty, SampleParams, SamplePath};
use itertools::Itertools;
use rand::Rng;
use rayon::prelude::*;

/// Top-k, top-p, min-p, min-keep and temperature, which rows and replays take in turn.
const SETTINGS: [(i32, f32, f32, i32, f32); 11] = [
    (40, 0.95, 0.05, 0, 0.8),
    (0, 1.0, 0.1, 0, 1.0),
    (0, 0.95, 0.0, 0, 1.0),
    (40, 1.0, 0.0, 0, 0.0),
    (0, 1.0, 0.0, 0, 0.7),
    (500, 0.5, 0.0, 300, 2.0),
    (64, 1.0, 0.0, 0, 1.0),
    (20_000, 0.9, 0.001, 0, 1.0),
    (-1, 1.0, 1.0, 700, 1.0),
    (0, 0.001, 0.0, 0, 1.0),
    (i32::MAX, 1.0, 0.0, 0, 0.1),
];

pub fn table(scope: Scope) -> Vec<Case> {
    let ((shapes, (many, cols)), large) = (logits::shapes(scope), scope.full_size && !scope.quick);
    let mut all = Vec::new();
    for (rows, cols) in shapes {
        let (copies, replays) = match (large, rows) {
            (true, 1) => (5, SETTINGS.len()),
            (true, _) | (false, 1) => (1, 2),
            (false, _) => (1, 1),
        };
        all.extend(vec![(rows, cols, 32, 40, replays); copies]);
    }
    all.extend([(many, 32_000, 8, 3, 1), (11, cols, 0, 0, 1), (11, cols, 700, 1500, 1), (11, 7, 3, 9, 1)]);
    all.push((2, 20_011, if large { 7000 } else { 1600 }, 1, 1));
    // With nothing to list, a long nucleus takes a way of its own, in which blocks watch for each other.
    all.extend(scope.full_size.then_some((logits::DATA.len(), cols, 32, 0, SETTINGS.len())));
    let case = |(variant, (rows, cols, pairs, listed, replays))| {
        case(Logits { rows, cols, variant }, pairs, listed, replays)
    };
    all.into_iter().enumerate().map(case).collect()
}

pub fn random(seed: u64) -> Case {
    let rng = &mut crate::input::rng(seed);
    let (pairs, listed) = (size(rng, 100) - 1, size(rng, 100) - 1);
    case(Logits::random(rng), pairs, listed, 1)
}

/// Each row has `pairs` biases, and as many penalties.
fn case(logits: Logits, pairs: usize, listed: usize, replays: usize) -> Case {
    let name = logits.name("sample", format_args!("pairs={pairs} listed={listed}"));
    Case::new(name, SamplePath::ALL.len() * replays, move |device| {
        let matrix = logits.generate();
        let input = matrix.upload(device, 1)?;
        let step = |replay| {
            let requests = requests(logits, pairs, &matrix, replay);
            // The requests run twice below, so the outputs are those of each generator's second step.
            let answer = requests.answer(&matrix, listed, 1);
            (requests, answer)
        };
        let steps: Vec<_> = (0..replays).into_par_iter().map(step).collect();
        for &path in SamplePath::ALL {
            let call = steps[0].0.call(&input, listed, path, logits::settings())?;
            let may_have_scratch = path == SamplePath::Auto || device.backend == Backend::Cpu;
            ensure!(may_have_scratch || call.buffers.exec.scratch_size == 0, "{path} has scratch");
            let replay = call.capture(1, 1)?;
            for (n, (requests, answer)) in steps.iter().enumerate() {
                requests.set(&call).and_then(|()| call.launch(0)).and_then(|()| call.poison())?;
                replay()?;
                verify(&call, answer).with_context(|| format!("the {path} path, replay {n}"))?;
            }
        }
        Ok(())
    })
}

/// Some biases and penalties are whole numbers, so that they make new ties in `Few` and `Zeros` rows.
fn requests(logits: Logits, pairs: usize, matrix: &Matrix, replay: usize) -> Requests {
    let mut rng = crate::input::rng((logits.variant << 20 | replay) as u64);
    let mut requests = Requests::default();
    for row in 0..logits.rows {
        let mut p = SampleParams::default();
        (p.top_k, p.top_p, p.min_p, p.min_keep, p.temperature) =
            turn(&SETTINGS, logits.variant + row + replay);
        (p.repeat_penalty, p.frequency_penalty, p.presence_penalty) =
            if rng.random() { (2.0, 1.0, -2.0) } else { (1.1, 0.1, 0.3) };
        requests.params.push(p);

        // The ids mix tokens with high logits, random tokens, token 0, and ids outside the row.
        let cols = logits.cols;
        let ids = (0..2 * pairs).map(|_| match rng.random_range(0..8) {
            0 => [0, -1, cols as i32, i32::MIN][rng.random_range(0..4)],
            kind => {
                let tries = (0..if kind < 4 { 1 } else { 200 }).map(|_| rng.random_range(0..cols));
                tries.max_by(|&a, &b| matrix.get(row, a).total_cmp(&matrix.get(row, b))).unwrap_or(0) as i32
            }
        });
        let ids = ids.collect_vec();
        let biases = [1.0, -1.0, 2.5, f32::NEG_INFINITY].into_iter().cycle();
        requests.biases.extend(ids[..pairs].iter().zip(biases).map(|(&id, bias)| Bias { id, bias }));
        requests.penalties.extend(ids[pairs..].iter().zip(0..).map(|(&id, n)| Penalty { id, count: n % 4 }));
        if logits.variant.is_multiple_of(2) {
            requests.generators.push(Generator { seed: rng.random(), step: replay as u64 });
        } else {
            requests.uniforms.push([0.0, 0.25, 0.5, 1.0, rng.random()][rng.random_range(0..5)]);
        }
    }
    requests
}
