//! The sampler.

use super::memory::{Host, Locate, Located, Memory, Slices};
use crate::error::{Result, ensure};
use crate::ops::sample::{SampleBuffers, SampleShape};
use crate::{Backend, Bias, Cell, Flags, Generator, Penalty, SampleParams, SamplePath, TopK};

/// What a [`Sampler`] reads and writes beside the logits. Each array has its rows packed.
#[non_exhaustive]
pub struct Batch<'a, M: Memory = Host> {
    /// One for each row, or one for all.
    pub params: &'a M::Array<SampleParams>,
    /// [`Sampler::biases`] a row.
    pub biases: Option<&'a M::Array<Bias>>,
    /// [`Sampler::penalties`] a row.
    pub penalties: Option<&'a M::Array<Penalty>>,
    /// A number from 0 to 1 for each row's draw. Set either this or `generators`.
    pub uniforms: Option<&'a M::Array<f32>>,
    /// One for each row, which the call advances.
    pub generators: Option<&'a mut M::Array<Generator>>,
    /// Receives each row's token, or -1 if no logit is above -inf.
    pub tokens: &'a mut M::Array<i32>,
    /// Receives the number of each row's survivors.
    pub counts: Option<&'a mut M::Array<i32>>,
    /// Receives the first [`Sampler::listed`] survivors, best first, padded with -1.
    pub ids: Option<&'a mut M::Array<i32>>,
    /// Receives their logits, after the temperature, padded with -inf.
    pub logits: Option<&'a mut M::Array<f32>>,
    /// Receives their probabilities, padded with 0.
    pub probs: Option<&'a mut M::Array<f32>>,
}

impl<'a, M: Memory> Batch<'a, M> {
    /// With none of the optional arrays.
    pub fn new(params: &'a M::Array<SampleParams>, tokens: &'a mut M::Array<i32>) -> Self {
        let (biases, penalties, uniforms, generators, counts, ids, logits, probs) = Default::default();
        Self { params, biases, penalties, uniforms, generators, tokens, counts, ids, logits, probs }
    }
}

/// Draws a token from each row: biases, penalties, top-k, top-p, min-p, temperature, draw.
///
/// ```
/// use ggml_topk::{Batch, Host, SampleParams, Sampler};
///
/// let mut params = [SampleParams::default()];
/// params[0].top_k = 2;
/// let mut tokens = [0];
/// let mut batch = Batch::<Host>::new(&params, &mut tokens);
/// batch.uniforms = Some(&[0.9]);
/// Sampler::new(1, 4).sample(&[0.1f32, 0.9, 0.4, 0.9], batch)?;
/// assert_eq!(tokens, [3]);
/// # Ok::<(), ggml_topk::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Sampler {
    pub(super) top: TopK,
    biases: usize,
    penalties: usize,
    listed: usize,
    path: SamplePath,
}

impl Sampler {
    /// Packed rows, with no biases, penalties or list, on the calling thread.
    pub fn new(rows: usize, cols: usize) -> Self {
        Self { top: TopK::new(rows, cols, 1), biases: 0, penalties: 0, listed: 0, path: SamplePath::Auto }
    }

    setters! {
        /// The length of each row's biases.
        biases: usize,
        /// The length of each row's penalties.
        penalties: usize,
        /// The survivors to list for each row.
        listed: usize,
        /// Forces a path.
        path: SamplePath,
    }

    settings_of_top!(row_stride: usize, flags: Flags, backend: Backend, threads: usize);

    /// Samples from host memory.
    pub fn sample<T: Cell>(&self, input: &[T], batch: Batch) -> Result<()> {
        // SAFETY: `locate` checks the slices' sizes.
        unsafe { Slices.run(&self.top, self.locate(input, batch, &mut Slices)?) }
    }

    pub(super) fn shape<T: Cell>(&self) -> Result<SampleShape> {
        let sizes = [self.top.rows, self.top.cols, self.biases, self.penalties, self.listed];
        SampleShape::new(T::FORMAT, sizes.map(|size| size as i128), self.path)
    }

    /// Refuses arrays that are too short for the shape.
    pub(super) fn locate<'a, T: Cell, M: Memory>(
        &self,
        input: *const [T],
        batch: Batch<'a, M>,
        memory: &mut impl Locate<'a, M>,
    ) -> Result<Located<SampleShape>> {
        let (rows, shape, logits) = (self.top.rows, self.shape::<T>()?, self.top.reading(input)?);
        let params = memory.read("params", batch.params)?;
        let given = params.len();
        ensure!(given == 1 || given >= rows, InvalidArgument, "params has {given} elements for {rows} rows");
        let buffers = SampleBuffers {
            input: logits.input,
            input_stride: logits.input_strides[0],
            params: params.cast(),
            params_stride: if given == 1 { 0 } else { size_of::<SampleParams>() as i64 },
            biases: memory.input("biases", batch.biases, [rows, self.biases])?,
            biases_stride: (self.biases * size_of::<Bias>()) as i64,
            penalties: memory.input("penalties", batch.penalties, [rows, self.penalties])?,
            penalties_stride: (self.penalties * size_of::<Penalty>()) as i64,
            uniforms: memory.input("uniforms", batch.uniforms, [rows, 1])?,
            generators: memory.output("generators", batch.generators, [rows, 1])?,
            tokens: memory.output("tokens", Some(batch.tokens), [rows, 1])?,
            counts: memory.output("counts", batch.counts, [rows, 1])?,
            ids: memory.output("ids", batch.ids, [rows, self.listed])?,
            logits: memory.output("logits", batch.logits, [rows, self.listed])?,
            probs: memory.output("probs", batch.probs, [rows, self.listed])?,
        };
        Ok((shape, buffers))
    }
}
