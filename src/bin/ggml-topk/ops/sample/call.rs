//! A call of the sampler.

use crate::call::{Buffers, Call, Guarded, Output, Settings, succeed};
use crate::input::matrix::{DeviceMatrix, Matrix};
use anyhow::{Result, ensure};
use ggml_topk::ffi::{self, ggml_topk_sample_desc};
use ggml_topk::reference::{self, Survivor};
use ggml_topk::{Bias, Generator, Penalty, SampleParams, SamplePath};
use itertools::{Itertools, izip};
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
            (token, count, list)
        };
        let [mut tokens, mut counts, mut ids, mut logits, mut probs] = Drawn::default();
        for (token, count, list) in (0..rows).into_par_iter().map(answer).collect::<Vec<_>>() {
            tokens.push(token);
            counts.push(count);
            ids.extend(list.iter().map(|survivor| survivor.id));
            logits.extend(list.iter().map(|survivor| survivor.logit.to_bits() as i32));
            probs.extend(list.iter().map(|survivor| survivor.probability.to_bits() as i32));
        }
        [tokens, counts, ids, logits, probs]
    }
}

pub struct SampleCall<'a> {
    input: &'a DeviceMatrix<'a>,
    desc: ggml_topk_sample_desc,
    buffers: Buffers<'a>,
    /// In the order of the fields of `Requests`.
    requests: Vec<Guarded<'a>>,
    /// In the order of `OUTPUTS`.
    pub outputs: Vec<Output<i32>>,
}

impl<'a> SampleCall<'a> {
    pub fn new(
        input: &'a DeviceMatrix,
        requests: &Requests,
        listed: usize,
        path: SamplePath,
        settings: Settings,
    ) -> Result<Self> {
        let (device, rows) = (input.device, input.layout.rows());
        let mut desc = ggml_topk_sample_desc::packed(input.format, rows as i64, input.layout.cols as i64);
        (desc.listed, desc.path) = (listed.try_into()?, path as u32);
        let Requests { params, biases, penalties, uniforms, generators } = requests;
        [desc.bias_count, desc.penalty_count] =
            [biases.len(), penalties.len()].map(|n| (n / rows.max(1)) as i64);
        (desc.biases_stride, desc.penalties_stride) = (8 * desc.bias_count, 8 * desc.penalty_count);
        // SAFETY: all three pointers come from references.
        let query =
            |exec: &_, bytes: &mut _| unsafe { ffi::ggml_topk_sample_scratch_size(&desc, exec, bytes) };
        let mut buffers = Buffers::new(device, settings, query)?;

        let sizes = [
            size_of_val(&params[..]),
            8 * biases.len(),
            8 * penalties.len(),
            4 * uniforms.len(),
            16 * generators.len(),
        ];
        let lists: Vec<_> =
            sizes.iter().map(|&bytes| Guarded::new(device, "requests", bytes)).try_collect()?;
        (desc.params, desc.biases, desc.penalties) = (lists[0].start(), lists[1].start(), lists[2].start());
        if generators.is_empty() {
            desc.uniforms = lists[3].start();
        } else {
            desc.generators = lists[4].start();
        }
        let outputs = izip!(OUTPUTS, [1, 1, listed, listed, listed])
            .map(|(name, width)| buffers.output(name, rows, width));
        let outputs: Vec<Output<i32>> = outputs.try_collect()?;
        [desc.tokens, desc.counts, desc.ids] = [0, 1, 2].map(|n| outputs[n].start(0));
        [desc.logits, desc.probs] = [3, 4].map(|n| outputs[n].start(0).cast());
        desc.input_stride = input.strides()[0];
        let call = Self { input, desc, buffers, requests: lists, outputs };
        call.set(requests).map(|()| call)
    }

    /// Replaces the requests by others of the same sizes.
    pub fn set(&self, requests: &Requests) -> Result<()> {
        // SAFETY: the C API's structs have no padding.
        unsafe {
            self.requests[0].write(&requests.params)?;
            self.requests[1].write(&requests.biases)?;
            self.requests[2].write(&requests.penalties)?;
            self.requests[3].write(&requests.uniforms)?;
            self.requests[4].write(&requests.generators)
        }
    }

    pub fn read(&self) -> Result<Drawn> {
        let [tokens, counts, ids, logits, probs] =
            [0, 1, 2, 3, 4].map(|n| self.buffers.read(self.outputs[n]));
        Ok([tokens?, counts?, ids?, logits?, probs?])
    }
}

impl Call for SampleCall<'_> {
    type Expected = Drawn;

    fn buffers(&self) -> &Buffers<'_> {
        &self.buffers
    }

    fn launch(&self, turn: usize) -> Result<()> {
        let desc = ggml_topk_sample_desc { input: self.input.first_row(turn), ..self.desc };
        // SAFETY: `self` owns or borrows every buffer that the descriptor names.
        succeed(unsafe { ffi::ggml_topk_sample(&desc, &self.buffers.exec) })
    }

    fn compare(&self, expected: &Drawn) -> Result<()> {
        // The generators are the one input that a call writes.
        self.requests[4].check_guards()?;
        for (name, given, right) in izip!(OUTPUTS, self.read()?, expected) {
            for (n, given, &right) in izip!(0.., given, right) {
                ensure!(given == right, "{name}[{n}] is {given}, not {right}, read as integers");
            }
        }
        Ok(())
    }
}
