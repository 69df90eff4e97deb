//! The sampler: biases, penalties, top-k, top-p, min-p, temperature and the draw.

mod abi;
mod cpu;
mod math;
pub(crate) mod plan;
pub(crate) mod reference;
mod rules;

pub(crate) use abi::SampleBuffers;

use super::topk::Shape;
use super::{Op, Plan};
use crate::error::{Result, count, ensure};
use crate::gpu::Gpu;
use crate::span::{Span, Spans};
use crate::workers::Threads;
use crate::{Backend, Format, MAX_COLS, SamplePath};

/// The longest list of biases or of penalties.
const MAX_PAIRS: u32 = 1 << 30;

#[derive(Clone, Copy, Debug)]
pub(crate) struct SampleShape {
    logits: Shape,
    biases: u32,
    penalties: u32,
    listed: u32,
    path: SamplePath,
}

impl SampleShape {
    pub fn new(format: Format, sizes: [i128; 5], path: SamplePath) -> Result<Self> {
        let [rows, cols, biases, penalties, listed] = sizes;
        Ok(Self {
            logits: Shape::of_logits(format, [rows, cols, cols])?,
            biases: count("bias_count", biases, MAX_PAIRS)?,
            penalties: count("penalty_count", penalties, MAX_PAIRS)?,
            listed: count("listed", listed, MAX_COLS as u32)?,
            path,
        })
    }

    /// The most tokens of a row whose logits change.
    fn pairs(&self) -> u32 {
        self.biases + self.penalties
    }
}

impl Op for SampleShape {
    type Buffers = SampleBuffers;

    fn describe(&self) -> String {
        let Shape { rows, cols, format, .. } = self.logits;
        format!("{rows}x{cols} {format} pairs={} listed={}", self.pairs(), self.listed)
    }

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<SampleBuffers>> {
        cpu::plan(self, threads)
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<SampleBuffers>> {
        gpu.ensure_radix("sample")?;
        Ok(plan::plan(self, gpu))
    }

    fn spans(&self, all: &SampleBuffers, _: Backend) -> Result<(impl Spans, impl Spans)> {
        let Shape { rows, cols, format, .. } = self.logits;
        let (given, generated) = (!all.uniforms.is_null(), !all.generators.is_null());
        ensure!(given || generated || rows == 0, NullPointer, "uniforms and generators are both null");
        ensure!(!(given && generated), InvalidArgument, "uniforms and generators are both set");
        let row_bytes = i128::from(cols) * format.size() as i128;
        let read = [
            Span::new("input", all.input, format.size(), row_bytes, &[(rows, all.input_stride)])?,
            Span::of("params", all.params, 1, &[(rows, all.params_stride)])?,
            Span::of("biases", all.biases, self.biases, &[(rows, all.biases_stride)])?,
            Span::of("penalties", all.penalties, self.penalties, &[(rows, all.penalties_stride)])?,
            Span::optional("uniforms", all.uniforms, 1, rows)?,
        ];
        let written = [
            Span::of("tokens", all.tokens, 1, &[(rows, 4)])?,
            Span::optional("generators", all.generators, 1, rows)?,
            Span::optional("counts", all.counts, 1, rows)?,
            Span::optional("ids", all.ids, self.listed, rows)?,
            Span::optional("logits", all.logits, self.listed, rows)?,
            Span::optional("probs", all.probs, self.listed, rows)?,
        ];
        Ok((written, read))
    }
}
