//! Draft: the top k of each row of logits, with their log-probabilities.

use super::logits::{self, Logits};
use super::{Op, Options};
use crate::call::{Buffers, Call, Settings};
use crate::input::{DeviceMatrix, Matrix};
use crate::op::{Case, Scope, Sweep, size, turn};
use anyhow::{Context, Result, ensure};
use ggml_topk::ffi::{self, ggml_topk_draft_desc};
use ggml_topk::{Normalize, reference};
use itertools::izip;
use rayon::prelude::*;

pub const OP: Op = Op {
    name: "draft",
    cases,
    random_case,
    shapes: "1x151936x8,15x151936x8,1x248320x10,256x151936x8",
    least_k: 1,
    columns: logits::COLUMNS,
    bench,
};

#[derive(Clone, Copy)]
pub struct Draft {
    pub k: usize,
    pub temperature: f32,
    pub normalize: Normalize,
}

impl Draft {
    pub fn call<'a>(self, input: &'a DeviceMatrix, settings: Settings) -> Result<Call<'a>> {
        let (rows, cols, k) = (input.layout.rows(), input.layout.cols, self.k.try_into().unwrap_or(i64::MAX));
        let mut desc = ggml_topk_draft_desc::packed(input.format, rows as i64, cols as i64, k);
        (desc.temperature, desc.normalize, desc.input_stride) =
            (self.temperature, self.normalize as u32, input.strides()[0]);
        let mut buffers =
            Buffers::new(input.buffer.device, settings, ffi::ggml_topk_draft_scratch_size, &desc)?;
        // All the ids, then all the log-probabilities, so that one copy fetches both.
        desc.ids = buffers.output::<i32>("outputs", 1, 2 * rows * self.k)?.start(0);
        desc.logprobs = desc.ids.wrapping_add(rows * self.k).cast();
        let describe = move |turn| ggml_topk_draft_desc { input: input.first_row(turn), ..desc };
        // SAFETY: the input is borrowed for as long as the call.
        Ok(unsafe { buffers.calling(ffi::ggml_topk_draft, describe) })
    }

    fn verify(self, call: &Call, logits: &Matrix) -> Result<()> {
        let (Self { k, temperature, normalize }, results) = (self, results(call)?);
        let answer = |row| reference::draft(&logits.row(row, logits.layout.cols), k, temperature, normalize);
        let answers: Vec<_> = (0..logits.layout.rows()).into_par_iter().map(answer).collect();
        let logprobs: &[f32] = bytemuck::cast_slice(&results[1]);
        for (n, &id, &logprob, (right, exact)) in izip!(0.., &results[0], logprobs, answers.concat()) {
            let error = (f64::from(logprob) - exact).abs();
            let near = logprob == exact as f32 || exact.is_finite() && error <= 2e-5 - 1e-6 * exact;
            let (row, slot) = (n / k, n % k);
            ensure!(id == right && near, "row {row}, slot {slot}: {id} at {logprob}, not {right} at {exact}");
        }
        Ok(())
    }
}

/// The ids, and the bits of the log-probabilities.
pub fn results(call: &Call) -> Result<Vec<Vec<i32>>> {
    let mut ids = call.results()?.remove(0);
    let logprobs = ids.split_off(ids.len() / 2);
    Ok(vec![ids, logprobs])
}

fn case(logits: Logits, k: usize) -> Case {
    Case::new(logits.name("draft", format_args!("k{k}")), 2 * Normalize::ALL.len(), move |device| {
        let (matrix, temperature) = (logits.generate(), turn(&[1.0, 0.6, 3.0], logits.variant));
        let input = matrix.upload(device, 1)?;
        Normalize::ALL.iter().try_for_each(|&normalize| {
            let draft = Draft { k, temperature, normalize };
            let call = draft.call(&input, logits::settings())?;
            call.run_twice()
                .and_then(|()| draft.verify(&call, &matrix))
                .with_context(|| format!("over the {normalize}"))
        })
    })
}

fn cases(scope: Scope) -> Vec<Case> {
    let (shapes, (many, cols)) = logits::shapes(scope);
    let others =
        [(15, cols, 8), (many, 32_000, 10), (1, cols, 1), (2, cols, 2048), (2, 20_011, 20_011), (3, 7, 7)];
    let all = shapes.into_iter().map(|(rows, cols)| (rows, cols, 8)).chain(others).chain(others);
    all.enumerate().map(|(variant, (rows, cols, k))| case(Logits { rows, cols, variant }, k)).collect()
}

fn random_case(seed: u64) -> Case {
    let rng = &mut crate::input::rng(seed);
    let logits = Logits::random(rng);
    case(logits, size(rng, logits.cols.min(2048)))
}

fn bench(sweep: &Sweep, options: &Options) -> Result<()> {
    logits::bench(sweep, &options.normalize, |matrix, input, k, normalize| {
        let draft = Draft { k, temperature: options.temperature, normalize };
        Ok((draft.call(input, sweep.settings)?, Box::new(move |call, _| draft.verify(call, matrix))))
    })
}
