//! What the indexer shares with its kernels.

use crate::ops::cache::abi::{Batch, Cache, RowFormat, Visibility};
use crate::ops::topk::Outputs;
use crate::ops::topk::abi::Call;

/// The largest block of `score_many` and `score_decode`: three warpgroups.
pub const MANY_THREADS: u32 = 384;
/// The heads that are multiplied with a tile of keys at once, and the bytes of 128 halves of each.
pub const PANEL_HEADS: u32 = 64;
pub const PANEL_BYTES: u32 = PANEL_HEADS * 256;
/// Room for `score_many`'s `Query`.
pub const QUERY_BYTES: u32 = 48;
/// Room for its `Bounds`.
pub const BOUNDS_BYTES: u32 = 32;
/// For each lane, the candidates that a warp collects before it adds them to their rows' lists, and their bytes.
pub const QUEUE_LANE_PLACES: u32 = 3;
pub const QUEUE_LANE_BYTES: u32 = QUEUE_LANE_PLACES * 12;
/// For each lane, the cells among which `score_many` looks for visible ones to pack into tiles: a word of bits.
pub const PACKED_LANE_CELLS: u32 = 32;
/// The runs of 32 cells that a warp of `score_decode` looks at in one go.
pub const LOOKED_RUNS: u32 = 4;
/// Room for that warp's roster: those runs and what is left of the last, at 16 bytes a cell.
pub const ROSTER_BYTES: u32 = (LOOKED_RUNS + 1) * 32 * 16;
/// The sample takes one cell in 2^this.
pub const SAMPLE_SHIFT: u32 = 6;
/// The words from one list's count to the next. With a line of cache each, additions do not queue.
pub const COUNT_PITCH: u32 = 32;
/// The cells of a block whose best score is asked for.
pub const LEAST_BLOCK_CELLS: u32 = 4;
pub const MOST_BLOCK_CELLS: u32 = 128;

/// The blocks of cells that each row is kept to.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Candidates {
    pub blocks: *const i32,
    pub count: u32,
    /// The cells of each. 0 if the call has no candidates.
    pub size: u32,
}

/// What is read. `ggml_topk_indexer_desc` explains the fields.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Operands {
    pub q: *const f32,
    pub q_strides: [i64; 3],
    pub weights: *const f32,
    pub weight_strides: [i64; 2],
    pub cache: Cache,
    pub visibility: Visibility,
    pub candidates: Candidates,
}

/// The checked types and sizes of the operands.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Form {
    pub batch: Batch,
    pub keys: RowFormat,
    pub heads: u32,
    pub cols: u32,
}

/// Consecutive rows: either some queries of one stream, or all the queries of some.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RowSlice {
    pub first_row: u64,
    pub first_stream: u32,
    pub streams: u32,
    pub first_query: u32,
    pub queries: u32,
}

/// The columns that need a score.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Columns {
    /// Every one. A cell that a row does not see gets -inf.
    All,
    /// Those between each row's start and end. A hidden one gets NaN, which ranks last.
    Seen,
    /// One cell of every 2^`SAMPLE_SHIFT`, with NaN as above.
    Sampled,
}

/// How the blocks of a launch share their work.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Grid {
    /// The queries of one block.
    pub queries: u32,
    /// The groups of that many queries in a stream.
    pub groups: u32,
    /// The cells that a block takes at once: a power of two.
    pub span: u32,
    /// The blocks that take a group's spans in turn.
    pub parts: u32,
}

/// Each row's list of the cells that passed its threshold, as ranks in no order.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Shortlists {
    pub ranks: *mut u64,
    /// The places that were asked for, which may be more than a list has.
    pub counts: *mut u32,
    /// The best `depth` of each row's sample, best first. The last is the threshold.
    pub sample_places: *const i32,
    pub sample_scores: *const f32,
    pub depth: u32,
    pub capacity: u32,
    pub k: u32,
}

/// Scores the columns from `first_col` to `end_col` for a slice of the rows.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Scoring {
    pub operands: Operands,
    pub form: Form,
    pub slice: RowSlice,
    pub columns: Columns,
    /// What a seen cell scores in place of NaN: -inf if there is `visible`, and else NaN.
    pub floor: f32,
    pub first_col: u32,
    pub end_col: u32,
    /// The score of the slice's first row at `first_col`.
    pub scores: *mut f32,
    pub scores_stride: i64,
    pub grid: Grid,
}

/// A group's heads in shared memory, which starts with their panels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct PanelLayout {
    /// A query's heads are padded to 2^this.
    pub head_shift: u32,
    pub weights_offset: u32,
    /// Whether Hopper's warpgroup MMA may be used.
    pub wgmma: bool,
}

/// The argument of `score_many` and `sift_many`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ManyCall {
    pub scoring: Scoring,
    pub panels: PanelLayout,
    pub lists: Shortlists,
    pub queries_offset: u32,
    pub bounds_offset: u32,
    pub queues_offset: u32,
    /// Whether to sift only the rows whose sampled threshold failed.
    pub rescues: bool,
}

/// The argument of `score_decode`.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct DecodeCall {
    pub scoring: Scoring,
    pub panels: PanelLayout,
    pub rosters_offset: u32,
    /// The staging buffer for the next tile's keys, and the bytes from one key there to the next.
    pub staging_offset: u32,
    pub staging_pitch: u32,
    /// The bytes of one `cp.async`.
    pub copy_bytes: u32,
    /// 2^32 / a key's bytes, rounded up.
    pub key_reciprocal: u32,
}

/// Selects each row's picks from its list.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ListedCall {
    /// It has no input.
    pub call: Call,
    pub lists: Shortlists,
    pub drop_masked: bool,
}

/// Picks every cell that each row sees, when k is the number of columns.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct SeenCall {
    /// It has no scores.
    pub scoring: Scoring,
    pub to: Outputs,
}

/// Sets a bit for each cell of a row's candidates, up to its end, unless `visible` hides it.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct CandidateCall {
    /// It has no scores.
    pub scoring: Scoring,
    /// Packed rows of whole words.
    pub bits: *mut u32,
}

/// Writes the best of each 2^`shift` scores of a piece.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct MaximaCall {
    pub scores: *const f32,
    pub maxima: *mut f32,
    pub maxima_stride: i64,
    pub rows: u32,
    /// From one row of scores to the next, in vectors of `LEAST_BLOCK_CELLS`.
    pub row_vectors: u32,
    pub cols: u32,
    pub shift: u32,
    /// Of the whole launch.
    pub threads: u32,
}

/// Passes on what was selected from the columns before `next_col`. Lists have k slots a row.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Carry {
    /// The winners' positions among the earlier picks, which the columns from `first_col` follow.
    pub positions: *const i32,
    pub positions_stride: i64,
    /// The scores at those positions.
    pub scores: *const f32,
    pub scores_stride: i64,
    /// The indices of the earlier picks; null in the first chunk.
    pub earlier: *const i32,
    /// The caller's. Either may be null.
    pub starts: *const i32,
    pub lengths: *const i32,
    /// If not null, they receive the start and the length of each row in the next selection.
    pub next_starts: *mut i32,
    pub next_lengths: *mut i32,
    pub to: Outputs,
    pub rows: u32,
    pub cols: u32,
    pub k: u32,
    pub first_col: u32,
    pub next_col: u32,
    pub drop_masked: bool,
    /// Whether to leave out the picks that score NaN, which are hidden cells, and close the gaps.
    pub drop_hidden: bool,
}
