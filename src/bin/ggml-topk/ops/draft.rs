//! Draft: the top k of each row of logits, with their log-probabilities.

use super::Op;
use super::logits::{self, Kind, Logits};
use crate::bench::{Sweep, Table};
use crate::call::{Buffers, Call, Output, Settings, succeed};
use crate::check::{Case, Run, Scope, soak};
use crate::device::Device;
use crate::input::matrix::{DeviceMatrix, Matrix};
use anyhow::{Context, Result, ensure};
use ggml_topk::ffi::{self, ggml_topk_draft_desc};
use ggml_topk::{Normalize, reference};
use itertools::izip;
use rayon::prelude::*;

pub struct Draft;

#[derive(clap::Args)]
pub struct Options {
    /// Divides the logits of draft and sample
    #[arg(long, value_name = "T", default_value_t = 0.8)]
    temperature: f32,
    /// row or winners
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "row")]
    normalize: Vec<Normalize>,
}

impl Op for Draft {
    const NAME: &str = "draft";
    const SHAPES: &str = "1x151936x8,15x151936x8,1x248320x10,256x151936x8";
    const COLUMNS: &str = logits::COLUMNS;
    type Options = Options;

    fn cases(scope: Scope) -> Vec<Box<dyn Case>> {
        let case = |(logits, kind)| match kind {
            Kind::Draft { k } => Some(Box::new(DraftCase { logits, k }) as _),
            Kind::Sample { .. } => None,
        };
        logits::table(scope).into_iter().filter_map(case).collect()
    }

    fn random_case(seed: u64) -> Box<dyn Case> {
        let rng = &mut soak::rng(seed);
        let logits = Logits::random(rng);
        Box::new(DraftCase { logits, k: soak::size(rng, logits.cols.min(2048)) })
    }

    fn bench(options: &Options, sweep: &Sweep, table: &mut Table) -> Result<()> {
        logits::bench(sweep, table, &options.normalize, |matrix, input, k, normalize| {
            let call = DraftCall::new(input, k, options.temperature, normalize, sweep.settings)?;
            let timing = logits::time(&call, input, call.output)?;
            call.verify(matrix).map(|()| timing)
        })
    }
}

pub struct DraftCall<'a> {
    input: &'a DeviceMatrix<'a>,
    desc: ggml_topk_draft_desc,
    buffers: Buffers<'a>,
    /// All the ids, then all the log-probabilities, so that one copy fetches both.
    output: Output<i32>,
}

impl<'a> DraftCall<'a> {
    pub fn new(
        input: &'a DeviceMatrix,
        k: usize,
        temperature: f32,
        normalize: Normalize,
        settings: Settings,
    ) -> Result<Self> {
        let (rows, cols, wide_k) = (input.layout.rows(), input.layout.cols, k.try_into().unwrap_or(i64::MAX));
        let mut desc = ggml_topk_draft_desc::packed(input.format, rows as i64, cols as i64, wide_k);
        (desc.temperature, desc.normalize) = (temperature, normalize as u32);
        // SAFETY: all three pointers come from references.
        let query =
            |exec: &_, bytes: &mut _| unsafe { ffi::ggml_topk_draft_scratch_size(&desc, exec, bytes) };
        let mut buffers = Buffers::new(input.device, settings, query)?;
        let output = buffers.output::<i32>("outputs", 1, 2 * rows * k)?;
        (desc.ids, desc.logprobs) = (output.start(0), output.start(0).wrapping_add(rows * k).cast());
        desc.input_stride = input.strides()[0];
        Ok(Self { input, desc, buffers, output })
    }

    /// The ids, and the bits of the log-probabilities.
    pub fn read(&self) -> Result<[Vec<i32>; 2]> {
        let mut ids = self.buffers.read(self.output)?;
        let logprobs = ids.split_off(ids.len() / 2);
        Ok([ids, logprobs])
    }
}

impl Call for DraftCall<'_> {
    /// The logits, from which the reference computes the answer.
    type Expected = Matrix;

    fn buffers(&self) -> &Buffers<'_> {
        &self.buffers
    }

    fn launch(&self, turn: usize) -> Result<()> {
        let desc = ggml_topk_draft_desc { input: self.input.first_row(turn), ..self.desc };
        // SAFETY: `self` owns or borrows every buffer that the descriptor names.
        succeed(unsafe { ffi::ggml_topk_draft(&desc, &self.buffers.exec) })
    }

    fn compare(&self, logits: &Matrix) -> Result<()> {
        let (k, temperature) = (self.desc.k as usize, self.desc.temperature);
        let normalize = self.desc.normalize.try_into()?;
        let answer = |row| reference::draft(&logits.row(row, logits.layout.cols), k, temperature, normalize);
        let answers: Vec<_> = (0..logits.layout.rows()).into_par_iter().map(answer).collect();
        let [ids, logprobs] = self.read()?;
        let logprobs: Vec<f32> = bytemuck::cast_vec(logprobs);
        for (n, id, logprob, (right, exact)) in izip!(0.., ids, logprobs, answers.concat()) {
            let error = (f64::from(logprob) - exact).abs();
            let near = logprob == exact as f32 || exact.is_finite() && error <= 2e-5 - 1e-6 * exact;
            let (row, slot) = (n / k, n % k);
            ensure!(id == right && near, "row {row}, slot {slot}: {id} at {logprob}, not {right} at {exact}");
        }
        Ok(())
    }
}

struct DraftCase {
    logits: Logits,
    k: usize,
}

impl Case for DraftCase {
    fn name(&self) -> String {
        self.logits.name("draft", format_args!("k{}", self.k))
    }

    fn calls(&self) -> usize {
        2 * Normalize::ALL.len()
    }

    /// Runs each normalisation from a graph, and again without one, which must give the same bits.
    fn prepare(&self) -> Run<'_> {
        Box::new(|device: &dyn Device| {
            let (matrix, temperature) = (self.logits.generate(), [1.0, 0.6, 3.0][self.logits.variant % 3]);
            let input = matrix.upload(device, 1)?;
            for &normalize in Normalize::ALL {
                let call = DraftCall::new(&input, self.k, temperature, normalize, logits::settings())?;
                call.capture(1, 1)?()?;
                call.verify(&matrix).with_context(|| format!("over the {normalize}"))?;
                let first = call.read()?;
                call.poison().and_then(|()| call.run())?;
                ensure!(call.read()? == first, "a second run differs");
            }
            Ok(())
        })
    }
}
