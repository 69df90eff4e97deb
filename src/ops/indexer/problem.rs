//! One indexer call: its shape, which is all that planning needs, and its buffers.

use super::abi::{KEY_VALUES, Operands};
use crate::error::{Result, count, ensure};
use crate::ops::topk::{Outputs, Shape};
use crate::span::Span;
use crate::{Algo, Backend, Format, KeyType, Order};
use std::fmt;
use std::ptr::null;

/// The values of a head, and of a key.
pub const HEAD_SIZE: usize = KEY_VALUES as usize;
pub(crate) const MAX_HEADS: usize = 64;
pub(crate) const DEFAULT_SCRATCH_CAP: u64 = 32_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexerShape {
    /// The selection from the matrix of scores. Its rows are the queries of each stream.
    pub top: Shape,
    pub key_type: KeyType,
    pub heads: u32,
    pub queries: u32,
    pub streams: u32,
    pub mask_streams: u32,
    pub portable: bool,
    /// Whether the matrix itself is the result.
    pub all_scores: bool,
    pub drop_masked: bool,
    pub scratch_cap: u64,
}

pub(crate) struct Picks {
    pub k: i128,
    pub order: Order,
    pub drop_masked: bool,
    pub scratch_cap: u64,
}

impl IndexerShape {
    /// A call for all the scores.
    pub fn new(key_type: KeyType, sizes: [i128; 5], portable: bool) -> Result<Self> {
        let [heads, queries, streams, mask_streams, cols] = sizes;
        let most = i32::MAX as u32;
        let (queries, streams) = (count("queries", queries, most)?, count("streams", streams, most)?);
        let mask_streams = count("mask_streams", mask_streams, most)?;
        ensure!(heads >= 1, InvalidArgument, "heads is {heads}, and must be at least 1");
        ensure!(heads <= MAX_HEADS as i128, Unsupported, "heads is {heads}, over the limit of {MAX_HEADS}");
        let mask_streams = if mask_streams == 0 { streams.max(1) } else { mask_streams };
        Ok(Self {
            top: Shape::new(
                Format::F32,
                [queries.into(), streams.into(), 1],
                cols,
                cols,
                Order::Index,
                Algo::Auto,
            )?,
            key_type,
            heads: heads as u32,
            queries,
            streams,
            mask_streams,
            portable,
            all_scores: true,
            drop_masked: false,
            scratch_cap: 0,
        })
    }

    pub fn picking(self, Picks { k, order, drop_masked, scratch_cap }: Picks) -> Result<Self> {
        let Shape { format, extents, cols, algo, .. } = self.top;
        let top = Shape::new(format, extents.map(i128::from), cols.into(), k, order, algo)?;
        Ok(Self { top, all_scores: false, drop_masked, scratch_cap, ..self })
    }
}

impl fmt::Display for IndexerShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.top.fmt(f)
    }
}

pub(crate) struct IndexerBuffers {
    pub operands: Operands,
    pub outputs: Outputs,
}

impl Operands {
    /// The strides of packed arrays, and no buffers.
    pub fn packed(key_type: KeyType, heads: i64, queries: i64, cols: i64) -> Self {
        let strides = |first: i64, count: i64| [first, first.saturating_mul(count)];
        let [head, query] = strides(4 * HEAD_SIZE as i64, heads);
        Self {
            q_strides: [head, query, query.saturating_mul(queries)],
            key_strides: strides(key_type.size() as i64, cols),
            weight_strides: strides(heads.saturating_mul(4), queries),
            mask_strides: strides(cols.saturating_mul(2), queries),
            ..Self::default()
        }
    }

    /// Refuses strides that no buffers could make right.
    pub fn check_strides(&self, shape: &IndexerShape, backend: Backend) -> Result<()> {
        let anywhere = std::ptr::without_provenance::<u8>(1 << (usize::BITS - 2));
        let (q, weights, mask) = (anywhere.cast(), anywhere.cast(), anywhere.cast());
        Self { q, keys: anywhere, weights, mask, lengths: null(), ..*self }.spans(shape, backend).map(drop)
    }

    pub(super) fn spans(&self, shape: &IndexerShape, backend: Backend) -> Result<[Span; 5]> {
        let Self { q_strides: q, key_strides: key, weight_strides: weight, mask_strides: mask, .. } = *self;
        let [heads, queries, cols] = [shape.heads, shape.queries, shape.top.cols].map(u64::from);
        let streams = if queries == 0 { 0 } else { shape.streams.into() };
        let masks = if self.mask.is_null() { 0 } else { streams.min(shape.mask_streams.into()) };
        let (q_alignment, key_alignment) =
            if backend == Backend::Cpu { (4, 1) } else { (16, shape.key_type.alignment()) };
        let q_axes = [(heads, q[0]), (queries, q[1]), (streams, q[2])];
        let key_axes = [(cols, key[0]), (streams, key[1])];
        let weight_axes = [(queries, weight[0]), (streams, weight[1])];
        let mask_axes = [(queries, mask[0]), (masks, mask[1])];
        Ok([
            Span::new("q", self.q.cast(), q_alignment, 4 * HEAD_SIZE as i128, &q_axes)?,
            Span::new("keys", self.keys, key_alignment, shape.key_type.size() as i128, &key_axes)?,
            Span::of("weights", self.weights, shape.heads, &weight_axes)?,
            Span::of("mask", self.mask, shape.top.cols, &mask_axes)?,
            Span::optional("lengths", self.lengths, 1, shape.top.rows)?,
        ])
    }
}
