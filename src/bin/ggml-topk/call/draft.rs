//! A call of `draft`.

use super::guarded::{Guarded, Scratch};
use super::logits::{Launch, Logits};
use super::succeed;
use anyhow::{Result, ensure};
use ggml_topk::ffi::{self, ggml_topk_draft_desc};
use ggml_topk::{Normalize, reference};
use itertools::izip;
use rayon::prelude::*;

pub struct DraftCall<'a> {
    logits: &'a Logits<'a>,
    desc: ggml_topk_draft_desc,
    /// The ids, then the log-probabilities.
    output: Guarded<'a>,
    scratch: Scratch<'a>,
}

impl<'a> DraftCall<'a> {
    pub fn new(logits: &'a Logits, k: usize, temperature: f32, normalize: Normalize) -> Result<Self> {
        let [rows, cols] = logits.sizes();
        let wide_k = k.try_into().unwrap_or(i64::MAX);
        let mut desc = ggml_topk_draft_desc::packed(logits.matrix.format, rows as i64, cols as i64, wide_k);
        (desc.temperature, desc.normalize) = (temperature, normalize as u32);
        let scratch = logits.scratch(|exec, bytes| {
            // SAFETY: three references.
            succeed(unsafe { ffi::ggml_topk_draft_scratch_size(&desc, exec, bytes) })
        })?;
        let output = Guarded::new(logits.device, 8 * rows * k)?;
        (desc.ids, desc.logprobs) = (output.start(), output.start::<f32>().wrapping_add(rows * k));
        Ok(Self { logits, desc, output, scratch })
    }

    pub fn finish(&self) -> Result<(Vec<i32>, Vec<f32>)> {
        self.output.check("outputs").and(self.scratch.check())?;
        let mut ids = self.output.read::<i32>()?;
        let logprobs = bytemuck::cast_vec(ids.split_off(ids.len() / 2));
        Ok((ids, logprobs))
    }

    /// Holds the results to the reference, and returns the log-probabilities' bits.
    pub fn verify(&self) -> Result<Vec<u32>> {
        let (k, temperature, normalize) = (self.desc.k as usize, self.desc.temperature, self.desc.normalize);
        let normalize = normalize.try_into()?;
        let (matrix, [rows, cols]) = (&self.logits.matrix, self.logits.sizes());
        let answer = |row| reference::draft(&matrix.row(row, cols), k, temperature, normalize);
        let answers: Vec<_> = (0..rows).into_par_iter().map(answer).collect();
        let (ids, logprobs) = self.finish()?;
        for (n, id, &logprob, (right, exact)) in izip!(0.., ids, &logprobs, answers.concat()) {
            let error = (f64::from(logprob) - exact).abs();
            let near = logprob == exact as f32 || exact.is_finite() && error <= 2e-5 - 1e-6 * exact;
            let (row, slot) = (n / k, n % k);
            ensure!(id == right && near, "row {row}, slot {slot}: {id} at {logprob}, not {right} at {exact}");
        }
        Ok(bytemuck::cast_vec(logprobs))
    }
}

impl Launch for DraftCall<'_> {
    fn launch(&self, copy: usize) -> Result<()> {
        let (input, input_stride) = self.logits.input(copy);
        let desc = ggml_topk_draft_desc { input, input_stride, ..self.desc };
        // SAFETY: every buffer is ours or the logits'.
        succeed(unsafe { ffi::ggml_topk_draft(&desc, &self.scratch.exec) })
    }

    fn fetch(&self) -> Result<()> {
        self.output.read::<u32>().map(drop)
    }

    fn scratch_size(&self) -> usize {
        self.scratch.exec.scratch_size
    }

    fn poison(&self) -> Result<()> {
        self.output.poison()
    }
}
