//! A call of the indexer. Its scores must be near the reference, and its picks exactly the best of those scores.

use super::inputs::{Inputs, Mask, Spec};
use crate::call::{Buffers, Call, Output, Settings, succeed};
use crate::device::{Buffer, Copies, Device};
use crate::ops::topk::answer::Answer;
use anyhow::{Context, Result, ensure};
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
    buffers: Buffers<'w>,
    indices: Output<i32>,
    values: Option<Output<f32>>,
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

    /// Runs `calls` with every length on the device set to `length`, then restores the lengths.
    pub fn with_lengths<T>(&self, length: i32, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some((lengths, buffer)) = &self.lengths else { return calls() };
        buffer.write(0, &vec![length; lengths.len()])?;
        let outcome = calls();
        buffer.write(0, lengths).and(outcome)
    }

    /// Each row's length, clamped to the columns.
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
        // SAFETY: all three pointers come from references.
        let query =
            |exec: &_, bytes: &mut _| unsafe { ffi::ggml_topk_indexer_scratch_size(&desc, exec, bytes) };
        let (mut buffers, mut tensor_cores) = (Buffers::new(self.device, settings, query)?, false);
        // SAFETY: as above.
        succeed(unsafe { ffi::ggml_topk_indexer_support(&desc, &buffers.exec, &mut tensor_cores) })?;
        let (bytes, cap) = (buffers.exec.scratch_size as u64, request.scratch_cap);
        ensure!(bytes <= cap, "{bytes} bytes of scratch exceed the cap of {cap}");
        let indices = buffers.output("indices", spec.rows(), slots)?;
        let values = settings.values.then(|| buffers.output("values", spec.rows(), slots)).transpose()?;
        let desc = ggml_topk_indexer_desc {
            indices: indices.start(0),
            indices_stride: indices.stride(),
            values: values.map_or(std::ptr::null_mut(), |values| values.start(0)),
            values_stride: indices.stride(),
            ..desc
        };
        Ok(IndexerCall { workload: self, desc, buffers, indices, values, tensor_cores })
    }

    /// A call that gives all the scores which `request` selects from.
    pub fn scoring(&self, request: Request, settings: Settings) -> Result<IndexerCall<'_>> {
        let options = request.options | ffi::GGML_TOPK_INDEXER_ALL_SCORES;
        self.call(Request { options, ..request }, Settings { values: true, ..settings })
    }
}

impl IndexerCall<'_> {
    /// Waits for the scores of a `scoring` call, and compares them with the reference.
    pub fn verified_scores(&self) -> Result<Vec<f32>> {
        self.buffers.check_guards()?;
        let (inputs, scores) = (&self.workload.inputs, self.buffers.read(self.values.context("no scores")?)?);
        let (ends, tensor_cores) = (self.workload.ends(), self.tensor_cores);
        // Tiles are powers of two wide, so an odd step visits every position in a tile.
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
}

impl Call for IndexerCall<'_> {
    /// The verified scores. The picks must be exactly their top k.
    type Expected = [f32];

    fn buffers(&self) -> &Buffers<'_> {
        &self.buffers
    }

    fn launch(&self, turn: usize) -> Result<()> {
        let desc = ggml_topk_indexer_desc { keys: self.workload.keys.start(turn).cast(), ..self.desc };
        // SAFETY: `self` owns or borrows every buffer that the descriptor names.
        succeed(unsafe { ffi::ggml_topk_indexer(&desc, &self.buffers.exec) })
    }

    fn compare(&self, scores: &[f32]) -> Result<()> {
        let (k, indices) = (self.desc.k as usize, self.buffers.read(self.indices)?);
        let values = self.values.map(|values| self.buffers.read(values)).transpose()?;
        let (ends, order) = (self.workload.ends(), self.buffers.settings.order);
        let drops = self.desc.options & ffi::GGML_TOPK_INDEXER_DROP_MASKED != 0;
        let rows = scores.par_chunks(self.workload.inputs.spec.cols).zip(indices.par_chunks(k));
        rows.enumerate().try_for_each(|(row, (scores, given))| {
            let score = |index: i32| usize::try_from(index).map_or(f32::NEG_INFINITY, |col| scores[col]);
            let answer = Answer::by_partition(&scores[..ends[row]], k);
            let kept = |index| !drops || score(index) != f32::NEG_INFINITY;
            answer.compare_kept(given, order, kept).with_context(|| format!("row {row}"))?;
            let values = values.iter().flat_map(|values| &values[row * k..][..k]);
            let same =
                given.iter().zip(values).all(|(&index, value)| score(index).to_bits() == value.to_bits());
            ensure!(same, "row {row}: the values are not the picks' scores");
            Ok(())
        })
    }
}
