//! The indexer.

use super::memory::{Host, Locate, Memory, Slices};
use crate::error::Result;
use crate::ops::indexer::{
    DEFAULT_SCRATCH_CAP, HEAD_SIZE, IndexerBuffers, IndexerShape, Operands, Picks, Sizes,
};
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
    head_size: usize,
    key_type: KeyType,
    streams: usize,
    mask_streams: usize,
    sequence_count: usize,
    page_size: usize,
    page_count: usize,
    drop_masked: bool,
    portable: bool,
    scratch_cap: u64,
}

/// What an [`Indexer`] reads. Each array is packed, with streams outermost.
#[non_exhaustive]
pub struct IndexerInputs<'a, M: Memory = Host> {
    /// Each head of each row. Except on the CPU, it is aligned to 16 bytes.
    pub q: &'a M::Array<f32>,
    /// [`KeyType::row_size`] bytes for each cell of each stream, or of each page, aligned as `q`.
    pub keys: &'a M::Array<u8>,
    /// One for each head of each row.
    pub weights: &'a M::Array<f32>,
    /// A term for each cell of each row. Where it is -inf, so is the score.
    pub mask: Option<&'a M::Array<f16>>,
    /// For each row, the cells that it sees from its start.
    pub lengths: Option<&'a M::Array<i32>>,
    /// For each row, the first cell that it sees.
    pub starts: Option<&'a M::Array<i32>>,
    /// Whole words for each row, or each sequence, with bit `cell % 32` of word `cell / 32` set if it sees the cell.
    pub visible: Option<&'a M::Array<u32>>,
    /// For each row, its row of `visible`: see [`Indexer::sequences`].
    pub sequences: Option<&'a M::Array<i32>>,
    /// For each stream, the pages of its cells: see [`Indexer::pages`].
    pub pages: Option<&'a M::Array<i32>>,
    /// One for each of `keys`, and not negative.
    pub key_scales: Option<&'a M::Array<f32>>,
}

impl<'a, M: Memory> IndexerInputs<'a, M> {
    /// With none of the optional arrays.
    pub fn new(q: &'a M::Array<f32>, keys: &'a M::Array<u8>, weights: &'a M::Array<f32>) -> Self {
        Self {
            q,
            keys,
            weights,
            mask: None,
            lengths: None,
            starts: None,
            visible: None,
            sequences: None,
            pages: None,
            key_scales: None,
        }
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
            head_size: HEAD_SIZE,
            key_type,
            streams,
            mask_streams,
            sequence_count: 0,
            page_size: 1,
            page_count: 0,
            drop_masked: false,
            portable: false,
            scratch_cap,
        }
    }
}

impl Indexer {
    /// The values of a head and of a key: 64, 128 or 256. The default is [`HEAD_SIZE`].
    pub fn head_size(self, head_size: usize) -> Self {
        Self { head_size, ..self }
    }

    /// `visible` has this many rows for each stream, and `sequences` says which a query uses.
    pub fn sequences(self, sequence_count: usize) -> Self {
        Self { sequence_count, ..self }
    }

    /// The streams share `page_count` pages of `page_size` keys, a power of two, and find theirs through `pages`.
    pub fn pages(self, page_size: usize, page_count: usize) -> Self {
        Self { page_size, page_count, ..self }
    }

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

    /// Writes every score, with -inf where a row sees no cell.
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
        let sizes = Sizes {
            queries: self.top.rows_per_stream(self.streams)? as i128,
            cols: self.top.cols as i128,
            heads: self.heads as i128,
            head_size: self.head_size as i128,
            streams: self.streams as i128,
            mask_streams: self.mask_streams as i128,
            sequence_count: self.sequence_count as i128,
            page_size: self.page_size as i128,
            page_count: self.page_count as i128,
        };
        IndexerShape::new(self.key_type, sizes, self.portable)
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
    let IndexerShape { top, form, queries, streams, .. } = *shape;
    let [rows, cols, k, heads] = [top.rows as usize, top.cols as usize, top.k as usize, form.heads as usize];
    let (masks, page_size) = (form.mask_streams.min(streams) as usize, 1usize << form.page_shift);
    let bit_rows = if inputs.sequences.is_some() { form.sequence_count } else { queries } as usize;
    let (words, table) = (cols.div_ceil(32), cols.div_ceil(page_size));
    let [runs, run] =
        if inputs.pages.is_some() { [form.page_count as usize, page_size] } else { [streams as usize, cols] };
    // A run of keys is a page, or else a stream's.
    let cache = |cell: i64| {
        if inputs.pages.is_some() { [cell, 0, cell * run as i64] } else { [cell, cell * run as i64, 0] }
    };
    let operands = Operands {
        q: memory.input("q", Some(inputs.q), [rows, heads * form.head_size as usize])?,
        keys: memory.input("keys", Some(inputs.keys), [runs, run.saturating_mul(form.key_bytes as usize)])?,
        key_strides: cache(form.key_bytes.into()),
        key_scales: memory.input("key_scales", inputs.key_scales, [runs, run])?,
        key_scale_strides: cache(4),
        pages: memory.input("pages", inputs.pages, [streams as usize, table])?,
        pages_stride: 4 * table as i64,
        weights: memory.input("weights", Some(inputs.weights), [rows, heads])?,
        mask: memory.input("mask", inputs.mask, [queries as usize * masks, cols])?.cast(),
        visible: memory.input("visible", inputs.visible, [bit_rows * masks, words])?,
        visible_strides: [4 * words as i64, 4 * words as i64 * bit_rows as i64],
        sequences: memory.input("sequences", inputs.sequences, [rows, 1])?,
        starts: memory.input("starts", inputs.starts, [rows, 1])?,
        lengths: memory.input("lengths", inputs.lengths, [rows, 1])?,
        ..Operands::packed(form.key_type, [form.heads, form.head_size, queries, top.cols].map(i64::from))
    };
    let indices = memory.output("indices", indices, [rows, k])?;
    let values = memory.output("values", values, [rows, k])?;
    Ok(IndexerBuffers { operands, outputs: Outputs::packed(indices, values, k) })
}
