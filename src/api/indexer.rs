//! The indexer.

use super::memory::{Host, Locate, Memory, Slices};
use crate::error::{Result, ensure};
use crate::ops::indexer::{DEFAULT_SCRATCH_CAP, HEAD_SIZE, IndexerBuffers, IndexerShape, Operands, Picks};
use crate::ops::topk::Outputs;
use crate::{KeyType, TopK, f16};

/// Scores each cell by the sum over heads of weight x max(q . key, 0), plus a mask, and picks each query's best.
///
/// ```
/// use ggml_topk::{HEAD_SIZE, Host, IndexerInputs, KeyType, Order, TopK};
///
/// let keys: Vec<u8> = [1.0f32, 3.0, 2.0].iter().flat_map(|key| key.to_le_bytes().repeat(HEAD_SIZE)).collect();
/// let inputs = IndexerInputs::<Host>::new(&[1.0; HEAD_SIZE], &keys, &[0.5]);
/// let (mut indices, mut scores) = ([0; 2], [0.0; 2]);
/// let indexer = TopK::new(1, 3, 2).order(Order::Value).indexer(1, KeyType::F32);
/// indexer.select(&inputs, &mut indices, Some(&mut scores))?;
/// assert_eq!((indices, scores), ([1, 2], [192.0, 128.0]));
/// # Ok::<(), ggml_topk::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Indexer {
    pub(super) top: TopK,
    heads: usize,
    key_type: KeyType,
    streams: usize,
    mask_streams: usize,
    drop_masked: bool,
    portable: bool,
    scratch_cap: u64,
}

/// What an [`Indexer`] reads. Each array is packed, with streams outermost.
#[non_exhaustive]
pub struct IndexerInputs<'a, M: Memory = Host> {
    /// [`HEAD_SIZE`] values for each head of each row. Except on the CPU, it is aligned to 16 bytes.
    pub q: &'a M::Array<f32>,
    /// [`KeyType::size`] bytes for each cell of each stream, aligned as `q`.
    pub keys: &'a M::Array<u8>,
    /// One for each head of each row.
    pub weights: &'a M::Array<f32>,
    /// A term for each cell of each row. Where it is -inf, so is the score.
    pub mask: Option<&'a M::Array<f16>>,
    /// One for each row.
    pub lengths: Option<&'a M::Array<i32>>,
}

impl<'a, M: Memory> IndexerInputs<'a, M> {
    /// With no mask and no lengths.
    pub fn new(q: &'a M::Array<f32>, keys: &'a M::Array<u8>, weights: &'a M::Array<f32>) -> Self {
        Self { q, keys, weights, mask: None, lengths: None }
    }
}

impl TopK {
    /// Computes the rows, one for each query, in place of reading them. The row stride and the algorithm do not
    /// apply.
    pub fn indexer(self, heads: usize, key_type: KeyType) -> Indexer {
        let (streams, mask_streams, scratch_cap) = (1, 0, DEFAULT_SCRATCH_CAP);
        Indexer {
            top: self,
            heads,
            key_type,
            streams,
            mask_streams,
            drop_masked: false,
            portable: false,
            scratch_cap,
        }
    }
}

impl Indexer {
    /// Divides the rows evenly among streams, each with keys of its own.
    pub fn streams(self, streams: usize) -> Self {
        Self { streams, ..self }
    }

    /// Stream s uses the mask of stream s modulo this. By default each has its own.
    pub fn mask_streams(self, mask_streams: usize) -> Self {
        Self { mask_streams, ..self }
    }

    /// Whether a pick whose score is -inf gets the index -1.
    pub fn drop_masked(self, drop_masked: bool) -> Self {
        Self { drop_masked, ..self }
    }

    /// Whether to do without tensor cores, and their rounding.
    pub fn portable(self, portable: bool) -> Self {
        Self { portable, ..self }
    }

    /// The most bytes of scratch. The default is 32 MB.
    pub fn scratch_cap(self, bytes: usize) -> Self {
        Self { scratch_cap: bytes as u64, ..self }
    }

    /// Picks from host memory. `values` receives the picks' scores.
    pub fn select(
        &self,
        inputs: &IndexerInputs,
        indices: &mut [i32],
        values: Option<&mut [f32]>,
    ) -> Result<()> {
        self.on_host(&self.picking()?, inputs, Some(indices), values)
    }

    /// Writes every score, with -inf past each row's length.
    pub fn scores(&self, inputs: &IndexerInputs, scores: &mut [f32]) -> Result<()> {
        self.on_host(&self.scoring()?, inputs, None, Some(scores))
    }

    fn on_host<'a>(
        &self,
        shape: &IndexerShape,
        inputs: &IndexerInputs<'a>,
        indices: Option<&'a mut [i32]>,
        values: Option<&'a mut [f32]>,
    ) -> Result<()> {
        let buffers = buffers(shape, inputs, indices, values, &mut Slices)?;
        // SAFETY: `buffers` checked the slices' sizes.
        unsafe { self.top.on_host(shape, &buffers) }
    }

    pub(super) fn scoring(&self) -> Result<IndexerShape> {
        let (rows, streams) = (self.top.rows, self.streams);
        ensure!(
            rows.is_multiple_of(streams),
            InvalidArgument,
            "{streams} streams cannot share {rows} rows evenly"
        );
        let sizes = [self.heads, rows / streams.max(1), streams, self.mask_streams, self.top.cols];
        IndexerShape::new(self.key_type, sizes.map(|size| size as i128), self.portable)
    }

    pub(super) fn picking(&self) -> Result<IndexerShape> {
        let Self { top, drop_masked, scratch_cap, .. } = *self;
        self.scoring()?.picking(Picks { k: top.k as i128, order: top.order, drop_masked, scratch_cap })
    }
}

/// Refuses arrays that are too short for the shape.
pub(super) fn buffers<'a, M: Memory>(
    shape: &IndexerShape,
    inputs: &IndexerInputs<'a, M>,
    indices: Option<&'a mut M::Array<i32>>,
    values: Option<&'a mut M::Array<f32>>,
    memory: &mut impl Locate<'a, M>,
) -> Result<IndexerBuffers> {
    let IndexerShape { top, key_type, heads, queries, streams, mask_streams, .. } = *shape;
    let [rows, cols, k] = [top.rows as usize, top.cols as usize, top.k as usize];
    let (key_bytes, mask_rows) =
        (cols.saturating_mul(key_type.size()), queries as usize * mask_streams.min(streams) as usize);
    let operands = Operands {
        q: memory.input("q", Some(inputs.q), [rows, heads as usize * HEAD_SIZE])?,
        keys: memory.input("keys", Some(inputs.keys), [streams as usize, key_bytes])?,
        weights: memory.input("weights", Some(inputs.weights), [rows, heads as usize])?,
        mask: memory.input("mask", inputs.mask, [mask_rows, cols])?.cast(),
        lengths: memory.input("lengths", inputs.lengths, [rows, 1])?,
        ..Operands::packed(key_type, heads.into(), queries.into(), top.cols.into())
    };
    let indices = memory.output("indices", indices, [rows, k])?;
    let values = memory.output("values", values, [rows, k])?;
    Ok(IndexerBuffers { operands, outputs: Outputs::packed(indices, values, k) })
}
