//! A call of the indexer. Its scores are held to a reference, and its picks exactly to its scores.

use super::guarded::{Outputs, Scratch};
use super::verify::Answer;
use super::{Settings, succeed};
use crate::device::{Buffer, Copies, Device};
use crate::input::indexer::{Inputs, Mask, Spec};
use anyhow::{Context, Result, ensure};
use ggml_topk::Order;
use ggml_topk::ffi::{self, ggml_topk_indexer_desc};
use rayon::prelude::*;

/// About how many products of a head and a key the reference computes. A larger matrix is sampled.
const VERIFIED_DOTS: usize = 1 << 19;

/// Inputs on a device.
pub struct Workload<'d> {
    device: &'d dyn Device,
    inputs: Inputs,
    q: Buffer<'d>,
    keys: Copies<'d>,
    weights: Buffer<'d>,
    mask: Buffer<'d>,
    lengths: Option<(Vec<i32>, Buffer<'d>)>,
}

/// What to ask of a workload, beside the `Settings`.
#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub k: usize,
    pub options: u32,
    pub scratch_cap: u64,
}

pub struct IndexerCall<'w> {
    workload: &'w Workload<'w>,
    desc: ggml_topk_indexer_desc,
    order: Order,
    scratch: Scratch<'w>,
    outputs: Outputs<'w>,
    tensor_cores: bool,
}

impl<'d> Workload<'d> {
    pub fn new(
        device: &'d dyn Device,
        inputs: Inputs,
        lengths: Option<Vec<i32>>,
        copies: usize,
    ) -> Result<Self> {
        let keys = Copies::new(device, &inputs.keys, copies)?;
        let lengths =
            lengths.map(|lengths| Buffer::holding(device, &lengths).map(|buffer| (lengths, buffer)));
        let (q, weights) = (Buffer::holding(device, &inputs.q)?, Buffer::holding(device, &inputs.weights)?);
        let mask = Buffer::holding(device, &inputs.mask)?;
        Ok(Self { device, inputs, q, keys, weights, mask, lengths: lengths.transpose()? })
    }

    /// Runs `calls` while the device holds other lengths.
    pub fn with_lengths<T>(&self, length: i32, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some((lengths, buffer)) = &self.lengths else { return calls() };
        buffer.write(0, &vec![length; lengths.len()])?;
        let outcome = calls();
        buffer.write(0, lengths).and(outcome)
    }

    /// The cells of each row.
    fn ends(&self) -> Vec<usize> {
        let Spec { cols, .. } = self.inputs.spec;
        let end = |row: usize| {
            self.lengths.as_ref().map_or(cols, |lengths| cols.min(lengths.0[row].max(0) as usize))
        };
        (0..self.inputs.spec.rows()).map(end).collect()
    }

    pub fn call(&self, request: Request, settings: Settings) -> Result<IndexerCall<'_>> {
        let spec = self.inputs.spec;
        let [heads, queries, cols, k] = [spec.heads, spec.queries, spec.cols, request.k].map(|n| n as i64);
        let [head, key, weights, mask] = spec.pitches().map(|pitch| pitch as i64);
        let desc = ggml_topk_indexer_desc {
            order: settings.order as u32,
            options: request.options,
            streams: spec.streams as i64,
            scratch_cap: request.scratch_cap,
            q: self.q.at(0, 0).cast(),
            q_strides: [4 * head, 4 * head * heads, 4 * head * heads * queries],
            keys: self.keys.start(0).cast(),
            key_strides: [key, key * cols],
            weights: self.weights.at(0, 0).cast(),
            weight_strides: [4 * weights, 4 * weights * queries],
            mask: if spec.mask == Mask::Absent { std::ptr::null() } else { self.mask.at(0, 0).cast() },
            mask_strides: [2 * mask, 2 * mask * queries],
            mask_streams: spec.mask_streams as i64,
            lengths: self.lengths.as_ref().map_or(std::ptr::null(), |lengths| lengths.1.at(0, 0).cast()),
            ..ggml_topk_indexer_desc::packed(spec.key_type, heads, queries, cols, k)
        };
        let slots =
            if request.options & ffi::GGML_TOPK_INDEXER_ALL_SCORES == 0 { request.k } else { spec.cols };
        let mut tensor_cores = false;
        // SAFETY: references.
        let scratch = Scratch::new(self.device, settings, |exec, bytes| unsafe {
            succeed(ffi::ggml_topk_indexer_support(&desc, exec, &mut tensor_cores))?;
            succeed(ffi::ggml_topk_indexer_scratch_size(&desc, exec, bytes))
        })?;
        let (bytes, cap) = (scratch.exec.scratch_size as u64, request.scratch_cap);
        ensure!(bytes <= cap, "{bytes} bytes of scratch exceed the cap of {cap}");
        let outputs = Outputs::new(self.device, spec.rows(), slots, settings)?;
        Ok(IndexerCall { workload: self, desc, order: settings.order, scratch, outputs, tensor_cores })
    }

    /// A call for the matrix that a request selects from.
    pub fn scoring(&self, request: Request, settings: Settings) -> Result<IndexerCall<'_>> {
        let options = request.options | ffi::GGML_TOPK_INDEXER_ALL_SCORES;
        self.call(Request { options, ..request }, Settings { values: true, ..settings })
    }
}

impl IndexerCall<'_> {
    pub fn scratch_size(&self) -> usize {
        self.scratch.exec.scratch_size
    }

    pub fn poison(&self) -> Result<()> {
        self.outputs.poison()
    }

    /// Queues the call, on one of the copies of the keys.
    pub fn launch(&self, copy: usize) -> Result<()> {
        let (indices, values, stride) = self.outputs.place(0);
        let keys = self.workload.keys.start(copy).cast();
        let (indices_stride, values_stride) = (stride, stride);
        let desc =
            ggml_topk_indexer_desc { keys, indices, indices_stride, values, values_stride, ..self.desc };
        // SAFETY: the workload holds the inputs, and the rest is ours.
        succeed(unsafe { ffi::ggml_topk_indexer(&desc, &self.scratch.exec) })
    }

    /// Waits for the matrix, and checks it.
    pub fn verified_scores(&self) -> Result<Vec<f32>> {
        let (inputs, scores) = (&self.workload.inputs, self.outputs.values()?.context("no scores")?);
        let (ends, tensor_cores) = (self.workload.ends(), self.tensor_cores);
        // An odd step meets every place in a tile.
        let step = (scores.len() * inputs.spec.heads / VERIFIED_DOTS) | 1;
        scores.par_iter().enumerate().step_by(step).try_for_each(|(cell, &score)| {
            let (row, col) = (cell / inputs.spec.cols, cell % inputs.spec.cols);
            if col < ends[row] {
                return inputs.verify(row, col, score, tensor_cores);
            }
            ensure!(score == f32::NEG_INFINITY, "row {row}, column {col}: {score} lies past the length");
            Ok(())
        })?;
        Ok(scores)
    }

    /// Waits for the picks, and checks that they are the top k of `scores`.
    pub fn verify(&self, scores: &[f32]) -> Result<()> {
        self.scratch.check()?;
        let (k, picks) = (self.desc.k as usize, self.outputs.finish()?);
        let (ends, order) = (self.workload.ends(), self.order);
        let drops = self.desc.options & ffi::GGML_TOPK_INDEXER_DROP_MASKED != 0;
        let rows = scores.par_chunks(self.workload.inputs.spec.cols).zip(picks.indices.par_chunks(k));
        rows.enumerate().try_for_each(|(row, (scores, given))| {
            let score = |index: i32| usize::try_from(index).map_or(f32::NEG_INFINITY, |col| scores[col]);
            let answer = Answer::by_partition(&scores[..ends[row]], k);
            let kept = |index| !drops || score(index) != f32::NEG_INFINITY;
            answer.compare_kept(given, order, kept).with_context(|| format!("row {row}"))?;
            let values = picks.values.iter().flat_map(|values| &values[row * k..][..k]);
            let same =
                given.iter().zip(values).all(|(&index, value)| score(index).to_bits() == value.to_bits());
            ensure!(same, "row {row}: the values are not the picks' scores");
            Ok(())
        })
    }
}
