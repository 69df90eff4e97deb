//! The indexer.

use super::memory::{Host, Locate, Memory, Slices, distinct_masks, wide};
use crate::error::Result;
use crate::ffi::{self, Descriptor, ggml_topk_indexer_desc};
use crate::ops::indexer::{DEFAULT_SCRATCH_CAP, HEAD_SIZE};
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
    sequences: usize,
    page_size: usize,
    page_count: usize,
    pub(super) block_size: usize,
    candidates: [usize; 2],
    drop_masked: bool,
    portable: bool,
    scratch_cap: usize,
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
    /// For each row, the blocks of cells that it is kept to: see [`Indexer::candidates`].
    pub candidates: Option<&'a M::Array<i32>>,
}

impl<'a, M: Memory> IndexerInputs<'a, M> {
    /// With none of the optional arrays.
    pub fn new(q: &'a M::Array<f32>, keys: &'a M::Array<u8>, weights: &'a M::Array<f32>) -> Self {
        let (mask, lengths, starts, visible, sequences, pages, key_scales, candidates) = Default::default();
        Self { q, keys, weights, mask, lengths, starts, visible, sequences, pages, key_scales, candidates }
    }
}

impl TopK {
    /// Computes the rows, one for each query, in place of reading them. The row stride and the algorithm do not
    /// apply.
    pub fn indexer(self, heads: usize, key_type: KeyType) -> Indexer {
        Indexer {
            top: self,
            heads,
            head_size: HEAD_SIZE,
            key_type,
            streams: 1,
            mask_streams: 0,
            sequences: 0,
            page_size: 1,
            page_count: 0,
            block_size: 0,
            candidates: [0; 2],
            drop_masked: false,
            portable: false,
            scratch_cap: DEFAULT_SCRATCH_CAP as usize,
        }
    }
}

impl Indexer {
    setters! {
        /// The values of a head and of a key: 64, 128 or 256. The default is [`HEAD_SIZE`].
        head_size: usize,
        /// `visible` has this many rows for each stream, and `sequences` says which a query uses.
        sequences: usize,
        /// Divides the rows evenly among streams, each with keys of its own.
        streams: usize,
        /// Stream s uses the mask of stream s modulo this. By default each has its own.
        mask_streams: usize,
        /// [`scores`](Self::scores) gives only the best of each block of this many cells: a power of two from 4 to 128.
        block_size: usize,
        /// Whether a pick whose score is -inf gets the index -1.
        drop_masked: bool,
        /// Whether to round nothing to half precision, which is far slower on a GPU.
        portable: bool,
        /// The most bytes of scratch. The default is 32 MB.
        scratch_cap: usize,
    }

    /// The streams share `page_count` pages of `page_size` keys, a power of two, and find theirs through `pages`.
    pub fn pages(self, page_size: usize, page_count: usize) -> Self {
        Self { page_size, page_count, ..self }
    }

    /// Each row sees only the `count` blocks of `size` cells that `candidates` names.
    pub fn candidates(self, count: usize, size: usize) -> Self {
        Self { candidates: [count, size], ..self }
    }

    /// Picks from host memory. `values` receives the picks' scores.
    pub fn select(
        &self,
        inputs: &IndexerInputs,
        indices: &mut [i32],
        values: Option<&mut [f32]>,
    ) -> Result<()> {
        self.running(inputs, Some(indices), values, &mut Slices)
    }

    /// Writes every score, with -inf where a row sees no cell.
    pub fn scores(&self, inputs: &IndexerInputs, scores: &mut [f32]) -> Result<()> {
        self.running(inputs, None, Some(scores), &mut Slices)
    }

    /// The sizes and options, with no buffers yet. Unless it `picks`, the call gives all scores.
    pub(super) fn describe(&self, picks: bool) -> Result<ggml_topk_indexer_desc> {
        let (top, queries) = (self.top, self.top.rows_per_stream(self.streams)?);
        let [heads, queries, cols, k] = [self.heads, queries, top.cols, top.k].map(wide);
        let option = |on: bool, option: u32| if on { option } else { 0 };
        Ok(ggml_topk_indexer_desc {
            order: top.order as u32,
            options: option(!picks, ffi::GGML_TOPK_INDEXER_ALL_SCORES)
                | option(self.drop_masked, ffi::GGML_TOPK_INDEXER_DROP_MASKED)
                | option(self.portable, ffi::GGML_TOPK_INDEXER_PORTABLE),
            streams: wide(self.streams),
            head_size: wide(self.head_size),
            // To C, 0 is the default.
            scratch_cap: self.scratch_cap.max(1) as u64,
            mask_streams: wide(self.mask_streams),
            sequence_count: wide(self.sequences),
            page_size: wide(self.page_size),
            page_count: wide(self.page_count),
            block_size: wide(self.block_size),
            candidate_count: wide(self.candidates[0]),
            candidate_size: wide(self.candidates[1]),
            ..ggml_topk_indexer_desc::packed(self.key_type, heads, queries, cols, k)
        })
    }

    /// Runs the call, unless an array is too short for the sizes. Without `indices`, it gives all scores.
    pub(super) fn running<'a, M: Memory>(
        &self,
        inputs: &IndexerInputs<'a, M>,
        indices: Option<&'a mut M::Array<i32>>,
        values: Option<&'a mut M::Array<f32>>,
        memory: &mut impl Locate<'a, M>,
    ) -> Result<()> {
        let mut desc = self.describe(indices.is_some())?;
        let (TopK { rows, cols, .. }, slots) = (self.top, desc.parse()?.0.top.k as usize);
        let (queries, masks) = (desc.queries as usize, distinct_masks(self.streams, self.mask_streams));
        let bit_rows = if inputs.sequences.is_some() { self.sequences } else { queries };
        let (page_size, key_bytes) = (self.page_size.max(1), self.key_type.row_size(self.head_size));
        let mut stored = self.streams * cols;
        if inputs.pages.is_some() {
            (stored, desc.key_strides[1], desc.key_scale_strides[1]) = (self.page_count * page_size, 0, 0);
        }
        desc.q = memory.input("q", Some(inputs.q), [rows, self.heads * self.head_size])?;
        desc.keys = memory.input("keys", Some(inputs.keys), [stored, key_bytes])?.cast();
        desc.key_scales = memory.input("key_scales", inputs.key_scales, [stored, 1])?;
        desc.pages = memory.input("pages", inputs.pages, [self.streams, cols.div_ceil(page_size)])?;
        desc.weights = memory.input("weights", Some(inputs.weights), [rows, self.heads])?;
        desc.mask = memory.input("mask", inputs.mask, [queries * masks, cols])?.cast();
        desc.visible = memory.input("visible", inputs.visible, [bit_rows * masks, cols.div_ceil(32)])?;
        desc.sequences = memory.input("sequences", inputs.sequences, [rows, 1])?;
        desc.starts = memory.input("starts", inputs.starts, [rows, 1])?;
        desc.lengths = memory.input("lengths", inputs.lengths, [rows, 1])?;
        desc.candidates = memory.input("candidates", inputs.candidates, [rows, self.candidates[0]])?;
        desc.indices = memory.output("indices", indices, [rows, slots])?;
        desc.values = memory.output("values", values, [rows, slots])?;
        // SAFETY: `memory` found each array, and checked its size.
        unsafe { memory.run(&self.top, desc.parse()?) }
    }
}
