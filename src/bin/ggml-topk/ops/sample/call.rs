//! A call of the sampler.

use crate::call::{Buffers, Call, Settings};
use crate::input::{DeviceMatrix, Matrix};
use anyhow::{Result, ensure};
use ggml_topk::ffi::{self, GGML_TOPK_PACKED, ggml_topk_sample_desc};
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

const OUTPUTS: [&str; 5] = ["tokens", "counts", "ids", "logits", "probs"];
/// The sampler's `OUTPUTS`, with floats as their bits.
pub type Drawn = [Vec<i32>; 5];

impl Requests {
    /// What the reference draws, after each generator has advanced by `steps`.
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
    pub fn set(&self, call: &Call) -> Result<()> {
        self.inputs().into_iter().try_for_each(|(name, bytes)| call.buffers.write(name, bytes))
    }
}

pub fn verify(call: &Call, expected: &Drawn) -> Result<()> {
    for (name, given, right) in izip!(OUTPUTS, call.results::<i32>()?, expected) {
        for (n, given, &right) in izip!(0.., given, right) {
            ensure!(given == right, "{name}[{n}] is {given}, not {right}, read as integers");
        }
    }
    Ok(())
}
