//! What a working set, fetch and store share with their kernels.

use crate::ops::attend::abi::{LISTS, PickedCells};

/// In a working set's table: a cell that this call has missed, and that has no line yet.
pub const CLAIMED: u32 = 0xffff_ffff;
/// The classes of age by which lines are evicted.
pub const AGES: u32 = 32;

/// The start of a working set's state.
#[repr(C)]
pub struct WorkingSetHeader {
    /// The cells that have crossed the link since it was last empty.
    pub fetched: u64,
    /// Counts the calls.
    pub clock: u32,
    /// The lines that hold a cell.
    pub held: u32,
    /// Where an empty line was last found.
    pub hand: u32,
    /// The blocks that have finished their lookups, and the cells that they missed. Both are 0 between calls.
    pub arrived: u32,
    pub missed: u32,
    /// The lines that the last call had to fill.
    pub fills: u32,
}

/// What a line holds.
#[derive(Clone, Copy)]
#[repr(C, align(8))]
pub struct Tag {
    /// Its cell plus one, or 0 if it is empty.
    pub cell: u32,
    /// The clock when it was last picked.
    pub used: u32,
}

/// A fully associative cache of a KV cache's rows. Its cells count through all streams. With several `heads`, it takes
/// head h of the cache's cell c for a cell of its own: c x `heads` + h.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct WorkingSet {
    pub header: *mut WorkingSetHeader,
    /// One for each line.
    pub tags: *mut Tag,
    /// The cells that a call missed, and then the lines that they were given.
    pub misses: *mut u32,
    /// Each cell's line, which counts only if that line's tag agrees. So eviction need not touch it.
    pub table: *mut u32,
    /// The keys and the values of each line.
    pub rows: [*mut u8; 2],
    pub capacity: u32,
    pub cols: u32,
    pub cells: u32,
    pub heads: u32,
    /// The stream that is the call's first.
    pub first_stream: u32,
}

/// The argument of the kernel that empties a working set.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct ForgetCall {
    pub set: WorkingSet,
    /// The first lines, which are left holding the first cells of `first_stream`.
    pub preloaded: u32,
    pub blocks: u32,
}

/// The argument of fetch's kernels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct FetchCall {
    pub cells: PickedCells,
    /// Whether each list's cache is the one in host memory.
    pub on_host: [bool; LISTS],
    /// The KV heads that share their picks.
    pub shared_heads: u32,
    pub set: WorkingSet,
    /// Receives each slot's line. It may be null.
    pub lines: *mut i32,
    pub blocks: u32,
}

/// The argument of store's kernel. `ggml_topk_store_desc` explains the fields.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct StoreCall {
    pub count: u32,
    pub row_bytes: u32,
    pub cells: *const i64,
    pub rows: *const u8,
    pub cache: *mut u8,
    pub cache_stride: i64,
    pub set: WorkingSet,
    pub blocks: u32,
}
