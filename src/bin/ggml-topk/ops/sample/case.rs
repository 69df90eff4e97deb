//! A case of the sampler. Each path is captured once, and replayed with other requests.

use super::call::{Requests, SampleCall};
use crate::call::Call;
use crate::check::{Case, Run};
use crate::device::Device;
use crate::input::matrix::Matrix;
use crate::ops::logits::{self, Logits};
use anyhow::{Context, Result, ensure};
use ggml_topk::{Backend, Bias, Generator, Penalty, SampleParams, SamplePath};
use itertools::Itertools;
use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};
use rayon::prelude::*;

/// Top-k, top-p, min-p, min-keep and temperature, which rows and replays take in turn.
pub const SETTINGS: [(i32, f32, f32, i32, f32); 11] = [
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

pub struct SampleCase {
    pub logits: Logits,
    /// The biases of each row, and also its penalties.
    pub pairs: usize,
    pub listed: usize,
    pub replays: usize,
}

impl Case for SampleCase {
    fn name(&self) -> String {
        self.logits.name("sample", format_args!("pairs={} listed={}", self.pairs, self.listed))
    }

    fn calls(&self) -> usize {
        SamplePath::ALL.len() * self.replays
    }

    fn prepare(&self) -> Run<'_> {
        Box::new(|device| self.run(device))
    }
}

impl SampleCase {
    fn run(&self, device: &dyn Device) -> Result<()> {
        let matrix = self.logits.generate();
        let input = matrix.upload(device, 1)?;
        let step = |replay| {
            let requests = self.requests(&matrix, replay);
            // The requests run twice below, so the outputs are those of each generator's second step.
            let answer = requests.answer(&matrix, self.listed, 1);
            (requests, answer)
        };
        let steps: Vec<_> = (0..self.replays).into_par_iter().map(step).collect();
        for &path in SamplePath::ALL {
            let call = SampleCall::new(&input, &steps[0].0, self.listed, path, logits::settings())?;
            let may_have_scratch = path == SamplePath::Auto || device.backend() == Backend::Cpu;
            ensure!(may_have_scratch || call.buffers().exec.scratch_size == 0, "{path} has scratch");
            let replay = call.capture(1, 1)?;
            for (n, (requests, answer)) in steps.iter().enumerate() {
                call.set(requests).and_then(|()| call.launch(0)).and_then(|()| call.poison())?;
                replay()?;
                call.verify(answer).with_context(|| format!("the {path} path, replay {n}"))?;
            }
        }
        Ok(())
    }

    /// Some biases and penalties are whole numbers, so that they make new ties in `Few` and `Zeros` rows.
    fn requests(&self, matrix: &Matrix, replay: usize) -> Requests {
        let pairs = self.pairs;
        let mut rng = SmallRng::seed_from_u64((self.logits.variant << 20 | replay) as u64);
        let mut requests = Requests::default();
        for row in 0..self.logits.rows {
            let mut p = SampleParams::default();
            (p.top_k, p.top_p, p.min_p, p.min_keep, p.temperature) =
                SETTINGS[(self.logits.variant + row + replay) % SETTINGS.len()];
            (p.repeat_penalty, p.frequency_penalty, p.presence_penalty) =
                if rng.random() { (2.0, 1.0, -2.0) } else { (1.1, 0.1, 0.3) };
            requests.params.push(p);

            // The ids mix tokens with high logits, random tokens, token 0, and ids outside the row.
            let cols = self.logits.cols;
            let ids = (0..2 * pairs).map(|_| match rng.random_range(0..8) {
                0 => [0, -1, cols as i32, i32::MIN][rng.random_range(0..4)],
                kind => {
                    let tries = (0..if kind < 4 { 1 } else { 200 }).map(|_| rng.random_range(0..cols));
                    tries.max_by(|&a, &b| matrix.get(row, a).total_cmp(&matrix.get(row, b))).unwrap_or(0)
                        as i32
                }
            });
            let ids = ids.collect_vec();
            let biases = [1.0, -1.0, 2.5, f32::NEG_INFINITY].into_iter().cycle();
            requests.biases.extend(ids[..pairs].iter().zip(biases).map(|(&id, bias)| Bias { id, bias }));
            requests
                .penalties
                .extend(ids[pairs..].iter().zip(0..).map(|(&id, n)| Penalty { id, count: n % 4 }));
            if self.logits.variant.is_multiple_of(2) {
                requests.generators.push(Generator { seed: rng.random(), step: replay as u64 });
            } else {
                requests.uniforms.push([0.0, 0.25, 0.5, 1.0, rng.random()][rng.random_range(0..5)]);
            }
        }
        requests
    }
}
