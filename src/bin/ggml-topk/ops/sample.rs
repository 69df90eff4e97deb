//! The sampler. In its cases each path is captured once, and replayed with other requests.

use super::logits::{self, Logits};
use super::{Op, Options};
use crate::call::{Buffers, Call, Settings};
use crate::input::{DeviceMatrix, Matrix};
use crate::op::{Case, Scope, Sweep, size, turn};
use anyhow::{Context, Result, ensure};
use ggml_topk::ffi::{self, GGML_TOPK_PACKED, ggml_topk_sample_desc};
use ggml_topk::reference::{self, Survivor};
use ggml_topk::{Backend, Bias, Generator, Order, Penalty, SampleParams, SamplePath};
use itertools::{Itertools, izip};
use rand::Rng;
use rayon::prelude::*;
use std::num::NonZeroU16;

pub const OP: Op = Op {
    name: "sample",
    cases,
    random_case,
    shapes: "1x248320x40,8x248320x40,64x248320x40,1x32000x40,1x151936x0",
    // Its k is top-k, and 0 turns that stage off.
    least_k: 0,
    columns: logits::COLUMNS,
    bench,
};

/// The sampler's inputs beside the logits. Each holds the same number of items for every row.
#[derive(Clone, Default)]
pub struct Requests {
    pub params: Vec<SampleParams>,
    pub biases: Vec<Bias>,
    pub penalties: Vec<Penalty>,
    /// One of these two is empty.
    pub uniforms: Vec<f32>,
    pub generators: Vec<Generator>,
}

const OUTPUTS: [&str; 5] = ["tokens", "counts", "ids", "logits", "probs"];
/// The sampler's `OUTPUTS`, with floats as their bits.
type Drawn = [Vec<i32>; 5];

impl Requests {
    /// What the reference draws, after each generator has advanced by `steps`.
    fn answer(&self, matrix: &Matrix, listed: usize, steps: u64) -> Drawn {
        fn part<T>(items: &[T], row: usize, rows: usize) -> &[T] {
            &items[row * (items.len() / rows)..][..items.len() / rows]
        }
        let rows = self.params.len();
        let answer = |row: usize| {
            let generated =
                self.generators.get(row).map(|g| Generator { step: g.step + steps, ..*g }.uniform());
            let uniform = generated.unwrap_or_else(|| self.uniforms[row].into());
            let (biases, penalties) = (part(&self.biases, row, rows), part(&self.penalties, row, rows));
            let cells = matrix.row(row, matrix.layout.cols);
            let (token, mut list) = reference::sample(&cells, &self.params[row], biases, penalties, uniform);
            let count = list.len() as i32;
            list.resize(listed, Survivor::NONE);
            let parts = list.iter().map(|s| (s.id, s.logit.to_bits() as i32, s.probability.to_bits() as i32));
            let (ids, logits, probs) = parts.collect();
            [vec![token], vec![count], ids, logits, probs]
        };
        let answers: Vec<Drawn> = (0..rows).into_par_iter().map(answer).collect();
        std::array::from_fn(|output| answers.iter().flat_map(|row| &row[output]).copied().collect())
    }

    fn inputs(&self) -> [(&'static str, &[u8]); 5] {
        /// Only for the C API's structs, which have no padding.
        fn bytes<T>(items: &[T]) -> &[u8] {
            // SAFETY: without padding, every byte is initialised.
            unsafe { std::slice::from_raw_parts(items.as_ptr().cast(), size_of_val(items)) }
        }
        [
            ("params", bytes(&self.params)),
            ("biases", bytes(&self.biases)),
            ("penalties", bytes(&self.penalties)),
            ("uniforms", bytes(&self.uniforms)),
            ("generators", bytes(&self.generators)),
        ]
    }

    /// Its results are the `OUTPUTS`.
    pub fn call<'a>(
        &self,
        input: &'a DeviceMatrix,
        listed: usize,
        path: SamplePath,
        settings: Settings,
    ) -> Result<Call<'a>> {
        let rows = input.layout.rows();
        let mut desc = ggml_topk_sample_desc::packed(input.format, rows as i64, input.layout.cols as i64);
        (desc.listed, desc.path, desc.input_stride) = (listed.try_into()?, path as u32, input.strides()[0]);
        [desc.bias_count, desc.penalty_count] =
            [self.biases.len(), self.penalties.len()].map(|n| (n / rows.max(1)) as i64);
        (desc.biases_stride, desc.penalties_stride) = (GGML_TOPK_PACKED, GGML_TOPK_PACKED);
        let mut buffers =
            Buffers::new(input.buffer.device, settings, ffi::ggml_topk_sample_scratch_size, &desc)?;

        let [params, biases, penalties, uniforms, generators] =
            self.inputs().map(|(name, bytes)| buffers.input::<u8>(name, bytes));
        (desc.params, desc.biases, desc.penalties) = (params?.cast(), biases?.cast(), penalties?.cast());
        (desc.uniforms, desc.generators) = (uniforms?.cast(), generators?.cast());
        let mut output = |n: usize, width| buffers.output::<i32>(OUTPUTS[n], rows, width);
        (desc.tokens, desc.counts) = (output(0, 1)?.start(0), output(1, 1)?.start(0));
        desc.ids = output(2, listed)?.start(0);
        (desc.logits, desc.probs) = (output(3, listed)?.start(0), output(4, listed)?.start(0));
        let describe = move |turn| ggml_topk_sample_desc { input: input.first_row(turn), ..desc };
        // SAFETY: the input is borrowed for as long as the call.
        Ok(unsafe { buffers.calling(ffi::ggml_topk_sample, describe) })
    }

    /// Replaces a call's requests, which have the same sizes.
    fn set(&self, call: &Call) -> Result<()> {
        self.inputs().into_iter().try_for_each(|(name, bytes)| call.buffers.write(name, bytes))
    }
}

fn verify(call: &Call, expected: &Drawn) -> Result<()> {
    for (name, given, right) in izip!(OUTPUTS, call.results::<i32>()?, expected) {
        for (n, given, &right) in izip!(0.., given, right) {
            ensure!(given == right, "{name}[{n}] is {given}, not {right}, read as integers");
        }
    }
    Ok(())
}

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

fn cases(scope: Scope) -> Vec<Case> {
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

fn random_case(seed: u64) -> Case {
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

// The defaults are llama.cpp's, with penalties on.
#[derive(clap::Args)]
pub struct SampleOptions {
    /// 1 is off
    #[arg(long, value_name = "P", default_value_t = 0.95)]
    top_p: f32,
    /// 0 is off
    #[arg(long, value_name = "P", default_value_t = 0.05)]
    min_p: f32,
    /// The tokens that top-p and min-p must leave
    #[arg(long, value_name = "N", default_value_t = 0)]
    min_keep: u16,
    /// The penalised tokens of a row, half of them among its best
    #[arg(long, value_name = "N", default_value_t = 64)]
    penalties: u16,
    /// Name each penalised token this many times
    #[arg(long, value_name = "N", default_value = "1")]
    repeats: NonZeroU16,
    /// Also list this many survivors of each row
    #[arg(long, value_name = "N", default_value_t = 0)]
    listed: u16,
    /// auto, one-block or reference
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "auto")]
    path: Vec<SamplePath>,
}

fn bench(sweep: &Sweep, &Options { temperature, sample: ref options, .. }: &Options) -> Result<()> {
    logits::bench(sweep, &options.path, |matrix, input, k, path| {
        let (requests, listed) = (options.requests(matrix, k, temperature)?, options.listed.into());
        let call = requests.call(input, listed, path, sweep.settings)?;
        let answer = move |runs: usize| requests.answer(matrix, listed, runs as u64 - 1);
        Ok((call, Box::new(move |call, runs| verify(call, &answer(runs)))))
    })
}

impl SampleOptions {
    fn requests(&self, matrix: &Matrix, k: usize, temperature: f32) -> Result<Requests> {
        let mut params = SampleParams::default();
        (params.top_k, params.top_p, params.min_p) = (k as i32, self.top_p, self.min_p);
        (params.temperature, params.repeat_penalty, params.min_keep) =
            (temperature, 1.1, self.min_keep.into());
        (params.frequency_penalty, params.presence_penalty) = (0.1, 0.1);
        params.check()?;
        let (rows, cols, count) = (matrix.layout.rows(), matrix.layout.cols, usize::from(self.penalties));
        let penalties = (0..rows).flat_map(|row| {
            let best = reference::top_k(&matrix.row(row, cols), count, Order::Value).into_iter().step_by(2);
            let others = (1..).map(move |n| ((row + n * 7919) % cols) as i32);
            let distinct = count.div_ceil(self.repeats.get().into());
            best.chain(others).take(distinct).cycle().take(count).map(|id| Penalty { id, count: 1 + id % 3 })
        });
        let generators = (0..rows as u64).map(|seed| Generator { seed, step: 0 }).collect();
        let (params, penalties) = (vec![params; rows], penalties.collect());
        Ok(Requests { params, penalties, generators, ..Requests::default() })
    }
}
