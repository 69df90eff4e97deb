//! What attention and gather share with their kernels.

use crate::Format;
use crate::ops::cache::abi::{Batch, Cache, RowFormat, Visibility};

/// The lists that a query may have.
pub const LISTS: usize = 2;
/// The threads that load a tile. They are the whole block of a kernel that attends with single warps.
pub const LOADER_THREADS: u32 = 256;
/// The cells of a tile in those kernels.
pub const WARP_TILE_CELLS: u32 = 32;
/// A block of one warp: the halves of a tile's keys, and how many such blocks an SM has the registers for.
pub const ONE_WARP_TILE_HALVES: u32 = 4096;
pub const ONE_WARP_BLOCKS: u32 = 8;
/// The block of `AttendHopper`: the QK warpgroup, and two PV warpgroups, which also load.
pub const HOPPER_THREADS: u32 = 384;
/// The cells of its tiles.
pub const HOPPER_TILE_CELLS: u32 = 48;
/// The most KV splits of a query's lists.
pub const MAX_KV_SPLITS: u32 = 32;
/// The most tiles whose loads are in flight.
pub const MOST_AHEAD: u32 = 4;
/// Room for the kernels' `ListState`.
pub const LIST_STATE_BYTES: u32 = 192;
/// The floats between two rows of accumulators on their way out, which keep them in different banks.
pub const OUTPUT_PADDING: u32 = 8;

/// The memory of one list and its cache. `ggml_topk_list` explains the fields.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ListBuffers {
    /// Null if the list names every cell in turn.
    pub picks: *const i32,
    pub pick_strides: [i64; 3],
    pub lengths: *const i32,
    pub block_cells: *const i32,
    pub cache: Cache,
    pub visibility: Visibility,
    /// A slot names nothing unless its cell is from the first of these to before the second.
    pub range: [u32; 2],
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

/// The sizes of the lists and their caches.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct CellsShape {
    pub lists: [ListShape; LISTS],
    /// The keys, and then the values.
    pub formats: [RowFormat; 2],
    /// 1 if the values are the start of the keys, and else 2.
    pub sides: u32,
    pub batch: Batch,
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
    /// Where the first buffer has its keys and its values, or its cells and their biases.
    pub offsets: [u32; 2],
}

/// How a block lays out its shared memory, and how far its loads run ahead.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Pipeline {
    /// Swizzled tiles of `f16` rows, as the MMAs read them.
    pub tiles: Ring,
    /// The staging buffers, to which rows of another type are copied before they are converted.
    pub staging: Ring,
    /// For keys and for values: the bytes of a staged row, and those from one to the next.
    pub staged_bytes: [u32; 2],
    pub staged_pitches: [u32; 2],
    /// Whether rows are converted. If not, they are copied straight to the tiles.
    pub converts: bool,
    /// Whether a staged row may start anywhere within sixteen bytes.
    pub skewed: bool,
    /// The tiles whose loads are in flight.
    pub ahead: u32,
    /// The live cells of the next tiles, and if `has_bias` their biases.
    pub roster: Ring,
    pub has_bias: bool,
    /// Whether any list has a page table.
    pub has_pages: bool,
    /// Where warps pass each other partial logits, or the factors that rescale the accumulators.
    pub exchange_offset: u32,
    pub state_offset: u32,
    /// Where `AttendHopper` keeps the 64 RoPE dimensions of each head.
    pub rope_offset: u32,
}

/// The online softmax of one head, over the cells so far.
#[repr(C, align(8))]
pub struct SoftmaxState {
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
    /// The KV splits: the blocks that share a head's lists.
    pub splits: u32,
    /// In scratch, for each split of each head from `first_row` on: its weighted values, and its softmax. `Combine` then
    /// follows. Null if blocks write the result.
    pub split_values: *mut f32,
    pub split_softmax: *mut SoftmaxState,
    pub first_row: u32,
    /// For attention in passes: each head's softmax over the cells that the result has, before this one and after it.
    pub earlier_softmax: *const SoftmaxState,
    pub later_softmax: *mut SoftmaxState,
    /// The blocks of the launches before this one.
    pub first_block: u32,
    pub pipeline: Pipeline,
}
