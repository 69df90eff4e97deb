//! A call of the indexer. Its scores must be near the reference, and its picks exactly the best of those scores.

use super::inputs::Inputs;
use crate::call::{Buffers, Call, Output, Settings, succeed};
use crate::device::{Buffer, Copies, Device};
use crate::ops::topk::answer::Answer;
use anyhow::{Context, Result, ensure};
use ggml_topk::ffi::{self, ggml_topk_indexer_desc};
use itertools::Itertools;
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
    key_scales: Option<Buffer<'d>>,
    pages: Option<Buffer<'d>>,
    mask: Option<Buffer<'d>>,
    visible: Option<Buffer<'d>>,
    sequences: Option<Buffer<'d>>,
    starts: Option<Buffer<'d>>,
    lengths: Option<Buffer<'d>>,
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

fn unless_empty<'d, T: bytemuck::Pod>(device: &'d dyn Device, items: &[T]) -> Result<Option<Buffer<'d>>> {
    (!items.is_empty()).then(|| Buffer::holding(device, items)).transpose()
}

fn start<T>(buffer: &Option<Buffer>) -> *const T {
    buffer.as_ref().map_or(std::ptr::null(), |buffer| buffer.at(0, 0).cast())
}

impl<'d> Workload<'d> {
    pub fn new(device: &'d dyn Device, inputs: Inputs, copies: usize) -> Result<Self> {
        Ok(Self {
            device,
            q: Buffer::holding(device, &inputs.q)?,
            keys: Copies::new(device, &inputs.keys, copies)?,
            weights: Buffer::holding(device, &inputs.weights)?,
            key_scales: unless_empty(device, &inputs.key_scales)?,
            pages: unless_empty(device, &inputs.pages)?,
            mask: unless_empty(device, &inputs.mask)?,
            visible: unless_empty(device, &inputs.visible)?,
            sequences: unless_empty(device, &inputs.sequences)?,
            starts: unless_empty(device, &inputs.starts)?,
            lengths: unless_empty(device, &inputs.lengths)?,
            inputs,
        })
    }

    /// Runs `calls` with every length on the device set to `length`, then restores the lengths.
    pub fn with_lengths<T>(&self, length: i32, calls: impl FnOnce() -> Result<T>) -> Result<T> {
        let Some(buffer) = &self.lengths else { return calls() };
        buffer.write(0, &vec![length; self.inputs.lengths.len()])?;
        let outcome = calls();
        buffer.write(0, &self.inputs.lengths).and(outcome)
    }

    pub fn call(&self, request: Request, settings: Settings) -> Result<IndexerCall<'_>> {
        let spec = self.inputs.spec;
        let [heads, queries, cols, k] = [spec.heads, spec.queries, spec.cols, request.k].map(|n| n as i64);
        let [head, key, weights, mask] = spec.pitches().map(|pitch| pitch as i64);
        let (words, page_count) = (4 * spec.cols.div_ceil(32) as i64, self.inputs.pages.len() as i64);
        let keys_of_stream = if page_count > 0 { 0 } else { cols };
        let desc = ggml_topk_indexer_desc {
            order: settings.order as u32,
            options: request.options,
            streams: spec.streams as i64,
            scratch_cap: request.scratch_cap,
            q: self.q.at(0, 0).cast(),
            q_strides: [4 * head, 4 * head * heads, 4 * head * heads * queries],
            keys: self.keys.start(0).cast(),
            key_strides: [key, key * keys_of_stream],
            weights: self.weights.at(0, 0).cast(),
            weight_strides: [4 * weights, 4 * weights * queries],
            mask: start(&self.mask),
            mask_strides: [2 * mask, 2 * mask * queries],
            mask_streams: spec.mask_streams as i64,
            head_size: spec.head_size as i64,
            starts: start(&self.starts),
            lengths: start(&self.lengths),
            visible: start(&self.visible),
            visible_strides: [words, words * spec.bit_rows() as i64],
            sequences: start(&self.sequences),
            sequence_count: if self.sequences.is_some() { spec.sequences.count as i64 } else { 0 },
            pages: start(&self.pages),
            pages_stride: 4 * page_count / spec.streams as i64,
            page_size: spec.page_size as i64,
            page_count,
            key_scales: start(&self.key_scales),
            key_scale_strides: [4, 4 * keys_of_stream, 0],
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
        let tensor_cores = self.tensor_cores;
        // Tiles are powers of two wide, so an odd step visits every position in a tile.
        let step = (scores.len() * inputs.spec.heads / VERIFIED_DOTS) | 1;
        scores.par_iter().enumerate().step_by(step).try_for_each(|(cell, &score)| {
            inputs.verify(cell / inputs.spec.cols, cell % inputs.spec.cols, score, tensor_cores)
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
        let (inputs, order) = (&self.workload.inputs, self.buffers.settings.order);
        let drops = self.desc.options & ffi::GGML_TOPK_INDEXER_DROP_MASKED != 0;
        let rows = scores.par_chunks(inputs.spec.cols).zip(indices.par_chunks(k));
        rows.enumerate().try_for_each(|(row, (scores, given))| {
            let score = |index: i32| usize::try_from(index).map_or(f32::NEG_INFINITY, |col| scores[col]);
            let sees = inputs.sees(row);
            let seen = (0..scores.len() as i32).filter(|&col| sees(col as usize)).collect_vec();
            let answer =
                Answer::by_partition(&seen.iter().map(|&col| score(col)).collect_vec(), k).among(&seen);
            let kept = |index| !drops || score(index) != f32::NEG_INFINITY;
            answer.compare_kept(given, order, kept).with_context(|| format!("row {row}"))?;
            let values = values.iter().flat_map(|values| &values[row * k..][..k]);
            let same = given.iter().zip(values).all(|(&index, value)| {
                score(index).to_bits() == value.to_bits() || value.is_nan() && score(index).is_nan()
            });
            ensure!(same, "row {row}: the values are not the picks' scores");
            Ok(())
        })
    }
}
