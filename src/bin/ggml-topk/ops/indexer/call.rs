//! A call of the indexer. Its scores must be near the reference, and its picks exactly the best of those scores.

use super::inputs::Inputs;
use crate::call::{Buffers, Call, Settings, succeed};
use crate::device::Buffer;
use crate::ops::topk::answer::{Answer, compare_values};
use anyhow::{Context, Result, bail, ensure};
use ggml_topk::ffi::{self, ggml_topk_indexer_desc};
use rayon::prelude::*;

/// About how many products of a head and a key the reference computes. A larger matrix is sampled.
const VERIFIED_DOTS: usize = 1 << 19;

/// What to ask of some inputs, beside the `Settings`.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub k: usize,
    pub options: u32,
    pub scratch_cap: u64,
}

/// What a call gives.
#[derive(Clone, Copy, PartialEq)]
pub enum Output {
    Picks,
    /// All those that the request selects from.
    Scores,
    /// The best of them in each block of so many cells.
    Maxima(usize),
}

/// A request, with its keys on a device.
pub struct Workload<'a> {
    pub inputs: &'a Inputs,
    pub keys: Buffer<'a>,
    pub request: Request,
}

impl Workload<'_> {
    /// The sizes and strides, with no buffers yet.
    fn describe(&self) -> ggml_topk_indexer_desc {
        let (Inputs { spec, pages, sequences, .. }, Request { k, options, scratch_cap }) =
            (self.inputs, self.request);
        let [heads, queries, cols, k] = [spec.heads, spec.queries, spec.cols, k].map(|n| n as i64);
        let mut desc = ggml_topk_indexer_desc::packed(spec.key_type, heads, queries, cols, k);
        [desc.streams, desc.mask_streams, desc.head_size] =
            [spec.streams, spec.mask_streams, spec.head_size].map(|n| n as i64);
        desc.sequence_count = if sequences.is_empty() { 0 } else { spec.sequences.count as i64 };
        [desc.candidate_count, desc.candidate_size] = spec.candidates.map(|n| n as i64);
        [desc.page_size, desc.page_count, desc.key_strides[1]] = pages.describe();
        let [head, key, weights, mask] = spec.pitches().map(|pitch| pitch as i64);
        (desc.q_strides[0], desc.weight_strides[0], desc.mask_strides[0]) = (4 * head, 4 * weights, 2 * mask);
        (desc.key_strides[0], desc.key_scale_strides[1]) = (key, desc.key_strides[1]);
        ggml_topk_indexer_desc { options, scratch_cap, ..desc }
    }

    pub fn call(&self, output: Output, settings: Settings) -> Result<Call<'_>> {
        let (Self { inputs, keys, request, .. }, mut desc) = (self, self.describe());
        let (picks, cols) = (output == Output::Picks, inputs.spec.cols);
        let (slots, block_size) = match output {
            Output::Picks => (request.k, 0),
            Output::Scores => (cols, 0),
            Output::Maxima(size) => (cols.div_ceil(size), size),
        };
        desc.block_size = block_size as i64;
        desc.order = settings.order as u32;
        desc.options |= if picks { 0 } else { ffi::GGML_TOPK_INDEXER_ALL_SCORES };
        let settings = Settings { values: settings.values || !picks, ..settings };
        let mut buffers = Buffers::new(keys.device, settings, ffi::ggml_topk_indexer_scratch_size, &desc)?;
        let (bytes, cap) = (buffers.exec.scratch_size as u64, request.scratch_cap);
        ensure!(bytes <= cap, "{bytes} bytes of scratch exceed the cap of {cap}");

        desc.q = buffers.input("q", &inputs.q)?;
        desc.weights = buffers.input("weights", &inputs.weights)?;
        desc.key_scales = buffers.input("key_scales", &inputs.key_scales)?;
        desc.pages = buffers.input("pages", &inputs.pages.table)?;
        desc.mask = buffers.input("mask", &inputs.mask)?;
        desc.visible = buffers.input("visible", &inputs.visible)?;
        desc.sequences = buffers.input("sequences", &inputs.sequences)?;
        desc.candidates = buffers.input("candidates", &inputs.candidates)?;
        desc.starts = buffers.input("starts", &inputs.starts)?;
        desc.lengths = buffers.input("lengths", &inputs.lengths)?;
        let [indices, values] = buffers.winners(inputs.spec.rows(), slots)?;
        (desc.indices, desc.indices_stride) = (indices.start(0), indices.stride);
        (desc.values, desc.values_stride) = (values.start(0), values.stride);
        let describe = move |turn| ggml_topk_indexer_desc { keys: keys.start(turn).cast(), ..desc };
        // SAFETY: the keys are borrowed for as long as the call.
        Ok(unsafe { buffers.calling(ffi::ggml_topk_indexer, describe) })
    }

    /// Waits for a call that gives all scores, and compares them with the reference.
    pub fn verified_scores(&self, call: &Call) -> Result<Vec<f32>> {
        let (inputs, scores, mut in_halves) = (self.inputs, call.results::<f32>()?.remove(1), false);
        // SAFETY: all three pointers come from references.
        succeed(unsafe {
            ffi::ggml_topk_indexer_support(&self.describe(), &call.buffers.exec, &mut in_halves)
        })?;
        // Tiles are powers of two wide, so an odd step visits every position in a tile.
        let step = (scores.len() * inputs.spec.heads / VERIFIED_DOTS) | 1;
        scores.par_chunks(inputs.spec.cols).enumerate().try_for_each(|(row, scores)| {
            let sees = inputs.sees(row);
            let mut cols = (row % step..scores.len()).step_by(step);
            cols.try_for_each(|col| inputs.verify(row, col, sees(col), scores[col], in_halves))
        })?;
        Ok(scores)
    }

    /// The picks must be exactly the top k of the verified `scores`, and the maxima exactly the best of their blocks.
    pub fn verify(&self, output: Output, call: &Call, scores: &[f32]) -> Result<()> {
        if let Output::Maxima(size) = output {
            let blocks = scores.chunks(self.inputs.spec.cols).flat_map(|row| row.chunks(size));
            let right = blocks.map(|block| block.iter().copied().fold(f32::NEG_INFINITY, f32::max));
            let wrong = right.zip(&call.results::<f32>()?[1]).position(|(right, &given)| right != given);
            return wrong.map_or(Ok(()), |block| bail!("block {block} does not have its best score"));
        }
        let (Request { k, options, .. }, results) = (self.request, call.results::<i32>()?);
        let (order, drops) = (call.buffers.settings.order, options & ffi::GGML_TOPK_INDEXER_DROP_MASKED != 0);
        let rows = scores.par_chunks(self.inputs.spec.cols).zip(results[0].par_chunks(k));
        rows.enumerate().try_for_each(|(row, (scores, given))| {
            let sees = self.inputs.sees(row);
            let seen = scores.iter().copied().zip(0..).filter(|cell| sees(cell.1 as usize));
            let kept = |index| !drops || index >= 0 && scores[index as usize] != f32::NEG_INFINITY;
            let values = results.get(1).map_or(&[][..], |values| &values[row * k..]);
            let outcome = Answer::by_partition(seen, k).compare_kept(given, order, kept);
            let outcome = outcome.and_then(|()| compare_values(given, values, |col| scores[col]));
            outcome.with_context(|| format!("row {row}"))
        })
    }
}
