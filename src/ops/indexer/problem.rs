//! One indexer call: its shape, which is all that planning needs, and its buffers.

use super::abi::{Form, Operands, RowSlice, ScorePass, Scoring, Shortlists, Tiling};
use crate::error::{Result, count, ensure};
use crate::ops::topk::{Outputs, Shape};
use crate::span::Span;
use crate::{Algo, Backend, Format, KeyType, Order};
use std::fmt;
use std::ptr::null_mut;

/// The values of a head, and of a key, unless the caller says otherwise.
pub const HEAD_SIZE: usize = 128;
pub(super) const MAX_HEAD_SIZE: usize = 256;
const MAX_HEADS: usize = 64;
pub(crate) const DEFAULT_SCRATCH_CAP: u64 = 32_000_000;

#[derive(Clone, Copy, Debug)]
pub(crate) struct IndexerShape {
    /// The selection from the matrix of scores. Its rows are the queries of each stream.
    pub top: Shape,
    pub form: Form,
    pub queries: u32,
    pub streams: u32,
    pub portable: bool,
    /// Whether the matrix itself is the result.
    pub all_scores: bool,
    pub drop_masked: bool,
    pub scratch_cap: u64,
}

/// A caller's sizes, wide so that none is truncated before it is checked.
pub(crate) struct Sizes {
    pub heads: i128,
    pub head_size: i128,
    pub queries: i128,
    pub streams: i128,
    pub mask_streams: i128,
    pub cols: i128,
    pub sequence_count: i128,
    pub page_size: i128,
    pub page_count: i128,
}

pub(crate) struct Picks {
    pub k: i128,
    pub order: Order,
    pub drop_masked: bool,
    pub scratch_cap: u64,
}

impl IndexerShape {
    /// A call for all the scores.
    pub fn new(key_type: KeyType, sizes: Sizes, portable: bool) -> Result<Self> {
        let Sizes { heads, head_size, cols, .. } = sizes;
        let count = |name, size| count(name, size, i32::MAX as u32);
        let (queries, streams) = (count("queries", sizes.queries)?, count("streams", sizes.streams)?);
        let mask_streams = count("mask_streams", sizes.mask_streams)?;
        let page_size = count("page_size", sizes.page_size)?.max(1);
        ensure!(heads >= 1, InvalidArgument, "heads is {heads}, and must be at least 1");
        ensure!(heads <= MAX_HEADS as i128, Unsupported, "heads is {heads}, over the limit of {MAX_HEADS}");
        ensure!(
            matches!(head_size, 64 | 128 | 256),
            Unsupported,
            "head_size is {head_size}: use 64, 128 or 256"
        );
        ensure!(page_size.is_power_of_two(), Unsupported, "page_size is {page_size}: use a power of two");
        let top = Shape::new(
            Format::F32,
            [queries.into(), streams.into(), 1],
            cols,
            cols,
            Order::Index,
            Algo::Auto,
        )?;
        let form = Form {
            key_type,
            key_bytes: key_type.row_size(head_size as usize) as u32,
            head_size: head_size as u32,
            heads: heads as u32,
            cols: top.cols,
            mask_streams: if mask_streams == 0 { streams.max(1) } else { mask_streams },
            sequence_count: count("sequence_count", sizes.sequence_count)?,
            page_shift: page_size.ilog2(),
            page_count: count("page_count", sizes.page_count)?,
        };
        Ok(Self {
            top,
            form,
            queries,
            streams,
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

    /// The first slice of at most `rows`.
    pub(super) fn slice_of(&self, rows: u32) -> RowSlice {
        let queries = self.queries.clamp(1, rows);
        let streams = (rows / queries).min(self.streams).max(1);
        RowSlice { first_row: 0, first_stream: 0, streams, first_query: 0, queries }
    }

    /// All the rows, in slices like `first`.
    pub(super) fn slices(&self, first: RowSlice) -> impl Iterator<Item = RowSlice> + use<> {
        let (all_streams, all_queries) = (if self.queries == 0 { 0 } else { self.streams }, self.queries);
        (0..all_streams).step_by(first.streams as usize).flat_map(move |first_stream| {
            (0..all_queries).step_by(first.queries as usize).map(move |first_query| RowSlice {
                first_row: u64::from(first_stream) * u64::from(all_queries) + u64::from(first_query),
                first_stream,
                streams: first.streams.min(all_streams - first_stream),
                first_query,
                queries: first.queries.min(all_queries - first_query),
            })
        })
    }

    /// Each of those slices has one of these numbers of rows.
    pub(super) fn slice_rows(&self, first: RowSlice) -> [u32; 2] {
        let last = |all: u32, each: u32| (all - 1) % each + 1;
        [first.rows(), last(self.streams, first.streams) * last(self.queries, first.queries)]
    }

    /// The whole rows of a slice, with nowhere to go yet.
    pub(super) fn scoring(&self, operands: &Operands, slice: RowSlice, pass: ScorePass) -> Scoring {
        Scoring {
            operands: *operands,
            form: self.form,
            slice,
            pass,
            floor: if operands.visible.is_null() { f32::NAN } else { f32::NEG_INFINITY },
            first_col: 0,
            end_col: self.top.cols,
            scores: null_mut(),
            scores_stride: 0,
            lists: Shortlists::default(),
            tiling: Tiling::default(),
        }
    }
}

impl RowSlice {
    pub fn rows(&self) -> u32 {
        self.streams * self.queries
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
    /// Refuses strides that no buffers could make right.
    pub fn check_strides(&self, shape: &IndexerShape, backend: Backend) -> Result<()> {
        fn anywhere<T>(present: bool) -> *const T {
            std::ptr::without_provenance(usize::from(present) << (usize::BITS - 2))
        }
        let placed = Self {
            q: anywhere(true),
            keys: anywhere(true),
            key_scales: anywhere(true),
            pages: anywhere(shape.form.page_count > 0),
            weights: anywhere(true),
            mask: anywhere(true),
            visible: anywhere(true),
            sequences: anywhere(shape.form.sequence_count > 0),
            starts: anywhere(false),
            lengths: anywhere(false),
            ..*self
        };
        placed.spans(shape, backend).map(drop)
    }

    pub(super) fn spans(&self, shape: &IndexerShape, backend: Backend) -> Result<[Span; 10]> {
        let Form {
            key_type, key_bytes, head_size, heads, cols, sequence_count, page_shift, page_count, ..
        } = shape.form;
        let (paged, shared) = (!self.pages.is_null(), !self.sequences.is_null());
        ensure!(!paged || page_count > 0, InvalidArgument, "there are pages, but page_count is 0");
        ensure!(paged || page_count == 0, NullPointer, "pages is null, but page_count is {page_count}");
        ensure!(
            !shared || sequence_count > 0,
            InvalidArgument,
            "there are sequences, but sequence_count is 0"
        );
        ensure!(
            shared || sequence_count == 0,
            NullPointer,
            "sequences is null, but sequence_count is {sequence_count}"
        );
        ensure!(!shared || !self.visible.is_null(), NullPointer, "visible is null, but there are sequences");

        let (queries, rows) = (u64::from(shape.queries), shape.top.rows);
        let streams = if queries == 0 { 0 } else { u64::from(shape.streams) };
        let masks = streams.min(shape.form.mask_streams.into());
        let unless = |absent: bool, count: u64| if absent { 0 } else { count };
        let (page_size, pages) = if paged { (cols.min(1 << page_shift), page_count) } else { (cols, 1) };
        let cache = |[cell, stream, page]: [i64; 3], streams| {
            [(page_size.into(), cell), (streams, stream), (pages.into(), page)]
        };
        let by_query = |[query, stream]: [i64; 2], queries, streams| [(queries, query), (streams, stream)];
        let (q_alignment, key_alignment) = match backend {
            Backend::Cpu => (4, 1),
            _ => (16, key_type.alignment().min(1 << key_bytes.trailing_zeros())),
        };
        let q_axes =
            [(heads.into(), self.q_strides[0]), (queries, self.q_strides[1]), (streams, self.q_strides[2])];
        let scale_axes = cache(self.key_scale_strides, unless(self.key_scales.is_null(), streams));
        let bit_rows = if shared { sequence_count.into() } else { queries };
        let bit_axes = by_query(self.visible_strides, bit_rows, unless(self.visible.is_null(), masks));
        Ok([
            Span::new("q", self.q.cast(), q_alignment, 4 * i128::from(head_size), &q_axes)?,
            Span::new("keys", self.keys, key_alignment, key_bytes.into(), &cache(self.key_strides, streams))?,
            Span::of("key_scales", self.key_scales, 1, &scale_axes)?,
            Span::of(
                "pages",
                self.pages,
                cols.div_ceil(page_size),
                &[(unless(!paged, streams), self.pages_stride)],
            )?,
            Span::of("weights", self.weights, heads, &by_query(self.weight_strides, queries, streams))?,
            Span::of(
                "mask",
                self.mask,
                cols,
                &by_query(self.mask_strides, queries, unless(self.mask.is_null(), masks)),
            )?,
            Span::of("visible", self.visible, cols.div_ceil(32), &bit_axes)?,
            Span::optional("sequences", self.sequences, 1, rows)?,
            Span::optional("starts", self.starts, 1, rows)?,
            Span::optional("lengths", self.lengths, 1, rows)?,
        ])
    }
}
