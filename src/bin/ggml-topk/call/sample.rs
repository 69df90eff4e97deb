//! A call of the sampler.

use super::guarded::{Guarded, Scratch};
use super::logits::{Launch, Logits};
use super::succeed;
use crate::input::matrix::Matrix;
use anyhow::{Result, ensure};
use ggml_topk::ffi::{self, ggml_topk_sample_desc};
use ggml_topk::reference::{self, Survivor};
use ggml_topk::{Bias, Generator, Penalty, SampleParams, SamplePath};
use itertools::izip;
use rayon::prelude::*;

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

/// The sampler's outputs, with floats as their bits.
#[derive(Default)]
pub struct Drawn {
    pub tokens: Vec<i32>,
    pub counts: Vec<i32>,
    pub ids: Vec<i32>,
    pub logits: Vec<i32>,
    pub probs: Vec<i32>,
}

impl Requests {
    /// What the reference draws, once the generators have taken `steps` more.
    pub fn answer(&self, matrix: &Matrix, listed: usize, steps: u64) -> Drawn {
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
            (token, count, list)
        };
        let mut drawn = Drawn::default();
        for (token, count, list) in (0..rows).into_par_iter().map(answer).collect::<Vec<_>>() {
            drawn.tokens.push(token);
            drawn.counts.push(count);
            drawn.ids.extend(list.iter().map(|survivor| survivor.id));
            drawn.logits.extend(list.iter().map(|survivor| survivor.logit.to_bits() as i32));
            drawn.probs.extend(list.iter().map(|survivor| survivor.probability.to_bits() as i32));
        }
        drawn
    }
}

impl Drawn {
    pub fn verify(&self, right: &Self) -> Result<()> {
        for (name, given, right) in [
            ("counts", &self.counts, &right.counts),
            ("tokens", &self.tokens, &right.tokens),
            ("ids", &self.ids, &right.ids),
            ("the bits of logits", &self.logits, &right.logits),
            ("the bits of probs", &self.probs, &right.probs),
        ] {
            for (n, given, right) in izip!(0.., given, right) {
                ensure!(given == right, "{name}[{n}] is {given}, not {right}");
            }
        }
        Ok(())
    }
}

pub struct SampleCall<'a> {
    logits: &'a Logits<'a>,
    desc: ggml_topk_sample_desc,
    /// In the order of `Requests`, and of `Drawn`.
    inputs: [Guarded<'a>; 5],
    outputs: [Guarded<'a>; 5],
    scratch: Scratch<'a>,
}

impl<'a> SampleCall<'a> {
    pub fn new(logits: &'a Logits, requests: &Requests, listed: usize, path: SamplePath) -> Result<Self> {
        let (device, [rows, cols]) = (logits.device, logits.sizes());
        let mut desc = ggml_topk_sample_desc::packed(logits.matrix.format, rows as i64, cols as i64);
        (desc.listed, desc.path) = (listed.try_into()?, path as u32);
        let Requests { params, biases, penalties, uniforms, generators } = requests;
        [desc.bias_count, desc.penalty_count] =
            [biases.len(), penalties.len()].map(|n| (n / rows.max(1)) as i64);
        (desc.biases_stride, desc.penalties_stride) = (8 * desc.bias_count, 8 * desc.penalty_count);
        let scratch = logits.scratch(|exec, bytes| {
            // SAFETY: three references.
            succeed(unsafe { ffi::ggml_topk_sample_scratch_size(&desc, exec, bytes) })
        })?;

        let buffers = |sizes: [usize; 5]| {
            let [a, b, c, d, e] = sizes.map(|bytes| Guarded::new(device, bytes));
            anyhow::Ok([a?, b?, c?, d?, e?])
        };
        let (params, randomness) = (size_of_val(&params[..]), [4 * uniforms.len(), 16 * generators.len()]);
        let inputs = buffers([params, 8 * biases.len(), 8 * penalties.len(), randomness[0], randomness[1]])?;
        let outputs = buffers([1, 1, listed, listed, listed].map(|slots| 4 * rows * slots))?;
        (desc.params, desc.biases, desc.penalties) =
            (inputs[0].start(), inputs[1].start(), inputs[2].start());
        if generators.is_empty() {
            desc.uniforms = inputs[3].start();
        } else {
            desc.generators = inputs[4].start();
        }
        [desc.tokens, desc.counts, desc.ids] = [0, 1, 2].map(|n| outputs[n].start());
        [desc.logits, desc.probs] = [3, 4].map(|n| outputs[n].start());
        let call = Self { logits, desc, inputs, outputs, scratch };
        call.set(requests).map(|()| call)
    }

    /// Replaces the requests by others of the same sizes.
    pub fn set(&self, requests: &Requests) -> Result<()> {
        // SAFETY: the C API's structs have no padding.
        unsafe {
            self.inputs[0].write(&requests.params)?;
            self.inputs[1].write(&requests.biases)?;
            self.inputs[2].write(&requests.penalties)?;
            self.inputs[3].write(&requests.uniforms)?;
            self.inputs[4].write(&requests.generators)
        }
    }

    pub fn finish(&self) -> Result<Drawn> {
        self.outputs.iter().try_for_each(|output| output.check("outputs"))?;
        self.inputs[4].check("generators").and(self.scratch.check())?;
        let [tokens, counts, ids, logits, probs] = self.outputs.each_ref().map(Guarded::read);
        Ok(Drawn { tokens: tokens?, counts: counts?, ids: ids?, logits: logits?, probs: probs? })
    }
}

impl Launch for SampleCall<'_> {
    fn launch(&self, copy: usize) -> Result<()> {
        let (input, input_stride) = self.logits.input(copy);
        let desc = ggml_topk_sample_desc { input, input_stride, ..self.desc };
        // SAFETY: every buffer is ours or the logits'.
        succeed(unsafe { ffi::ggml_topk_sample(&desc, &self.scratch.exec) })
    }

    fn fetch(&self) -> Result<()> {
        self.outputs[0].read::<i32>().map(drop)
    }

    fn scratch_size(&self) -> usize {
        self.scratch.exec.scratch_size
    }

    fn poison(&self) -> Result<()> {
        self.outputs.iter().try_for_each(Guarded::poison)
    }
}
