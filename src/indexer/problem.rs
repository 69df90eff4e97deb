//! One indexer call: its shape, which is all that planning needs, and its buffers.

use crate::error::{Result, ensure};
use crate::problem::Shape;
use crate::span::Span;
use crate::{Algo, Backend, Format, KeyType, Order, f16};
use std::ptr::null;

/// The values of a head, and of a key.
pub const HEAD_SIZE: usize = 128;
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
        let counts = [("queries", queries), ("streams", streams), ("mask_streams", mask_streams)];
        for (name, count) in counts {
            let fits = (0..=i32::MAX.into()).contains(&count);
            ensure!(fits, InvalidArgument, "{name} is {count}, and must be from 0 to {}", i32::MAX);
        }
        ensure!(heads >= 1, InvalidArgument, "heads is {heads}, and must be at least 1");
        ensure!(heads <= MAX_HEADS as i128, Unsupported, "heads is {heads}, over the limit of {MAX_HEADS}");
        let mask_streams = if mask_streams == 0 { streams.max(1) } else { mask_streams };
        let divides = streams % mask_streams == 0;
        ensure!(
            divides,
            InvalidArgument,
            "mask_streams is {mask_streams}, and must divide {streams} streams"
        );
        Ok(Self {
            top: Shape::new(Format::F32, [queries, streams, 1], cols, cols, Order::Index, Algo::Auto)?,
            key_type,
            heads: heads as u32,
            queries: queries as u32,
            streams: streams as u32,
            mask_streams: mask_streams as u32,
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

/// What is read. `ggml_topk_indexer_desc` explains the fields.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Operands {
    pub q: *const f32,
    pub q_strides: [i64; 3],
    pub keys: *const u8,
    pub key_strides: [i64; 2],
    pub weights: *const f32,
    pub weight_strides: [i64; 2],
    pub mask: *const f16,
    pub mask_strides: [i64; 2],
    pub lengths: *const i32,
}

/// What is written. Strides are in bytes, and `values` may be null.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub(crate) struct Outputs {
    pub indices: *mut i32,
    pub indices_stride: i64,
    pub values: *mut f32,
    pub values_stride: i64,
}

impl Operands {
    /// The strides of packed arrays, and no buffers.
    pub fn packed(key_type: KeyType, heads: i64, queries: i64, cols: i64) -> Self {
        let strides = |first: i64, count: i64| [first, first.saturating_mul(count)];
        let [head, query] = strides(4 * HEAD_SIZE as i64, heads);
        Self {
            q: null(),
            q_strides: [head, query, query.saturating_mul(queries)],
            keys: null(),
            key_strides: strides(key_type.size() as i64, cols),
            weights: null(),
            weight_strides: strides(heads.saturating_mul(4), queries),
            mask: null(),
            mask_strides: strides(cols.saturating_mul(2), queries),
            lengths: null(),
        }
    }

    /// Refuses strides that no buffers could make right.
    pub fn check_strides(&self, shape: &IndexerShape, backend: Backend) -> Result<()> {
        let anywhere = std::ptr::without_provenance::<u8>(1 << (usize::BITS - 2));
        let (q, weights, mask) = (anywhere.cast(), anywhere.cast(), anywhere.cast());
        Self { q, keys: anywhere, weights, mask, lengths: null(), ..*self }.spans(shape, backend).map(drop)
    }

    /// Refuses null, misaligned, overflowing and overlapping buffers.
    pub fn check(&self, shape: &IndexerShape, out: &Outputs, backend: Backend, scratch: Span) -> Result<()> {
        let Shape { rows, k, .. } = shape.top;
        let rows_unless = |absent: bool| if absent { 0 } else { rows };
        let (indexed, valued) =
            (rows_unless(shape.all_scores), rows_unless(out.values.is_null() && !shape.all_scores));
        let indices = Span::output("indices", out.indices.cast(), k, indexed, out.indices_stride)?;
        let values = Span::output("values", out.values.cast(), k, valued, out.values_stride)?;
        Span::ensure_apart(&[indices, values, scratch], &self.spans(shape, backend)?)
    }

    fn spans(&self, shape: &IndexerShape, backend: Backend) -> Result<[Span; 5]> {
        let Self { q_strides: q, key_strides: key, weight_strides: weight, mask_strides: mask, .. } = *self;
        let [heads, queries, cols] = [shape.heads, shape.queries, shape.top.cols].map(u64::from);
        let streams = if queries == 0 { 0 } else { shape.streams.into() };
        let masks = if self.mask.is_null() { 0 } else { streams.min(shape.mask_streams.into()) };
        let lengths = if self.lengths.is_null() { 0 } else { shape.top.rows };
        let (q_alignment, key_alignment) =
            if backend == Backend::Cpu { (4, 1) } else { (16, shape.key_type.alignment()) };
        let q_axes = [(heads, q[0]), (queries, q[1]), (streams, q[2])];
        let key_axes = [(cols, key[0]), (streams, key[1])];
        let weight_axes = [(queries, weight[0]), (streams, weight[1])];
        let mask_axes = [(queries, mask[0]), (masks, mask[1])];
        Ok([
            Span::new("q", self.q.cast(), q_alignment, 4 * HEAD_SIZE as i128, &q_axes)?,
            Span::new("keys", self.keys.cast(), key_alignment, shape.key_type.size() as i128, &key_axes)?,
            Span::new("weights", self.weights.cast(), 4, 4 * heads as i128, &weight_axes)?,
            Span::new("mask", self.mask.cast(), 2, 2 * cols as i128, &mask_axes)?,
            Span::new("lengths", self.lengths.cast(), 4, 4, &[(lengths, 4)])?,
        ])
    }
}
