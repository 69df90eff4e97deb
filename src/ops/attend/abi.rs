//! What attention and gather share with their kernels.

use crate::{Format, KeyType};

/// The lists that a query may have.
pub const LISTS: usize = 2;
/// The threads that load a tile. They are the whole block of a kernel that attends with single warps.
pub const LOADER_THREADS: u32 = 256;
/// The cells of a tile in those kernels.
pub const WARP_TILE_CELLS: u32 = 32;
/// The block of `AttendHopper`: a warpgroup that scores, and two that load and sum the values.
pub const HOPPER_THREADS: u32 = 384;
/// The cells of its tiles.
pub const HOPPER_TILE_CELLS: u32 = 48;
/// The most parts that a query's lists are split into.
pub const ATTEND_PARTS: u32 = 32;
/// The most tiles whose loads are in flight.
pub const MOST_AHEAD: u32 = 4;
/// Room for the kernels' `Census`.
pub const CENSUS_BYTES: u32 = 160;
/// The floats between two rows of totals on their way out, which keep them in different banks.
pub const TOTALS_PADDING: u32 = 8;

/// The keys or the values of a cache.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct CacheRows {
    pub start: *const u8,
    /// Between cells, KV heads and streams.
    pub strides: [i64; 3],
}

/// The memory of one list and its cache. `ggml_topk_list` explains the fields.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ListBuffers {
    /// Null if the list names every cell in turn.
    pub picks: *const i32,
    pub pick_strides: [i64; 3],
    pub lengths: *const i32,
    pub block_cells: *const i32,
    /// The keys, and then the values.
    pub rows: [CacheRows; 2],
    pub mask: *const u16,
    pub mask_strides: [i64; 2],
    pub visible: *const u32,
    pub visible_strides: [i64; 2],
}

/// The sizes of one list. It has `k` times `block_size` slots, and each slot names a cell or none.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct ListShape {
    pub k: u32,
    pub block_size: u32,
    /// The picks below this name a block.
    pub blocks: u32,
    pub cols: u32,
    pub every_cell: bool,
    pub has_table: bool,
}

/// How the keys or the values are stored.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RowFormat {
    pub kind: KeyType,
    /// The numbers in a row.
    pub size: u32,
    pub bytes: u32,
}

/// The sizes of the lists and their caches.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CellsShape {
    pub lists: [ListShape; LISTS],
    /// The keys, and then the values.
    pub formats: [RowFormat; 2],
    /// 1 if the values are the start of the keys, and else 2.
    pub sides: u32,
    pub kv_heads: u32,
    pub queries: u32,
    pub streams: u32,
    pub mask_streams: u32,
}

/// The cells that each query reads.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct PickedCells {
    pub shape: CellsShape,
    pub lists: [ListBuffers; LISTS],
}

/// What attention reads and writes beside the lists. `ggml_topk_attend_desc` explains the fields.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct HeadBuffers {
    pub q: *const u8,
    pub q_strides: [i64; 3],
    pub sinks: *const f32,
    pub result: *mut u8,
    pub result_strides: [i64; 3],
}

/// Buffers in shared memory that tiles take in turn.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Ring {
    pub count: u32,
    /// 2^32 / count, rounded up.
    pub reciprocal: u32,
    /// The bytes from one buffer to the next, or 0 if there is only one.
    pub pitch: u32,
    /// Where the first buffer has its keys and its values, or its cells and their terms.
    pub offsets: [u32; 2],
}

/// How a block lays out its shared memory, and how far its loads run ahead.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Staging {
    /// Tiles of rows in half precision, as the tensor cores read them.
    pub tiles: Ring,
    /// Where rows of another type land before they are converted.
    pub landings: Ring,
    /// For keys and for values: the bytes of a row that land, and those from one landed row to the next.
    pub landed_bytes: [u32; 2],
    pub landed_pitches: [u32; 2],
    /// Whether rows are converted. If not, they land in the tiles.
    pub converts: bool,
    /// The tiles whose loads are in flight.
    pub ahead: u32,
    /// The live cells of the next tiles, and if `masked` their terms.
    pub roster: Ring,
    pub masked: bool,
    /// Where warps pass each other partial products, or factors.
    pub exchange_offset: u32,
    pub census_offset: u32,
    /// Where `AttendHopper` keeps the last 64 numbers of each head.
    pub tails_offset: u32,
}

/// The softmax of one head over one part of its lists.
#[repr(C, align(8))]
pub struct PartSum {
    /// The logit, in bits, whose weight is 1.
    pub base: f32,
    pub sum: f32,
}

/// The argument of attention's kernels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct AttendCall {
    pub cells: PickedCells,
    pub buffers: HeadBuffers,
    pub q_format: Format,
    pub result_format: Format,
    /// The heads that share a KV head, those of a block, and the blocks that it takes to hold them.
    pub group_heads: u32,
    pub block_heads: u32,
    pub head_blocks: u32,
    /// What turns a product into a logit in bits.
    pub scale: f32,
    /// The blocks that share a head's lists. If over 1, they write to scratch and `Combine` follows.
    pub parts: u32,
    /// In scratch, for each part of each head: its weighted values, and the sum of its weights.
    pub part_values: *mut f32,
    pub part_sums: *mut PartSum,
    /// The blocks of the launches before this one.
    pub first_block: u32,
    /// The blocks that run at once, or 0 if all do.
    pub resident_blocks: u32,
    pub staging: Staging,
}
