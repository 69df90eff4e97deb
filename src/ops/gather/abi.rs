//! What gather shares with its kernel.

use crate::Format;
use crate::ops::attend::abi::PickedCells;

/// The lanes that copy one slot's rows.
pub const GATHER_LANES: u32 = 8;

/// What gather writes. `ggml_topk_gather_desc` explains the fields.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Gathered {
    /// The keys, and then the values.
    pub rows: [*mut u8; 2],
    pub mask: *mut u16,
}

/// The argument of gather's kernel.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct GatherCall {
    pub cells: PickedCells,
    pub to: Gathered,
    /// That of the keys and values. The mask is `f16`.
    pub format: Format,
    /// The slots that are written for each KV head of each query, and the blocks that write them.
    pub slots: u32,
    pub slot_blocks: u32,
    /// The blocks of the launches before this one.
    pub first_block: u64,
}
