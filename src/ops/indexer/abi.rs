//! What the indexer shares with its kernels.

use crate::KeyType;
use crate::ops::topk::Outputs;

/// The values of a head, and of a key.
pub const KEY_VALUES: u32 = 128;
/// The block of the tensor kernel.
pub const SCORE_THREADS: u32 = 256;
/// The heads that each of its warps keeps in registers.
pub const WARP_HEADS: u32 = 64;

/// What is read. `ggml_topk_indexer_desc` explains the fields.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Operands {
    pub q: *const f32,
    pub q_strides: [i64; 3],
    pub keys: *const u8,
    pub key_strides: [i64; 2],
    pub weights: *const f32,
    pub weight_strides: [i64; 2],
    pub mask: *const u16,
    pub mask_strides: [i64; 2],
    pub lengths: *const i32,
}

/// How the blocks of a launch share a piece, and how each lays out its shared memory.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Tiling {
    /// The queries of one block.
    pub queries: u32,
    /// The groups of that many queries in a stream.
    pub groups: u32,
    /// The cells of one tile: a power of two.
    pub cells: u32,
    /// The blocks that take a group's tiles in turn.
    pub parts: u32,
    /// Where the next tile's keys land. This tile's come first.
    pub landing_offset: u32,
    /// Where the mask's terms lie for this tile and the next two.
    pub terms_offsets: [u32; 3],
    /// The bytes from one query's terms to the next's.
    pub terms_pitch: u32,
    /// Whether Hopper's warpgroup products may be used.
    pub warpgroups: bool,
}

/// Scores a piece: `cols` columns from `first_col`, for `queries` queries in each of `streams` streams.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Scoring {
    /// All but the keys start at the piece's first query.
    pub operands: Operands,
    /// Receives the piece's scores.
    pub scores: *mut f32,
    pub scores_stride: i64,
    pub key_type: KeyType,
    pub key_bytes: u32,
    pub heads: u32,
    pub queries: u32,
    pub streams: u32,
    pub first_stream: u32,
    pub mask_streams: u32,
    pub first_col: u32,
    pub cols: u32,
    pub tiling: Tiling,
}

/// Passes on what was selected from the columns before `next_col`. Lists have k slots a row.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Carry {
    /// The winners' positions among the earlier picks, which the columns from `first_col` follow.
    pub positions: *const i32,
    /// The scores at those positions.
    pub scores: *const f32,
    pub scores_stride: i64,
    /// The indices of the earlier picks; null in the first chunk.
    pub earlier: *const i32,
    pub lengths: *const i32,
    /// If there are lengths, receives the length of each row in the next selection.
    pub next_lengths: *mut i32,
    pub to: Outputs,
    pub rows: u32,
    pub k: u32,
    pub first_col: u32,
    pub next_col: u32,
    pub drop_masked: bool,
}
