//! What top-k shares with its kernels.

use crate::Order;

/// The ranks that are quicker to compare pairwise than to bin or sort.
pub const FEW: u32 = 64;
/// The most winners that the shortcut finds without a histogram.
pub const HANDFUL: u32 = 16;
/// The largest block that takes the shortcut.
pub const SMALL_BLOCK: u32 = 256;
/// The most cells that a lane of `Lanes` holds.
pub const LANE_CELLS: u32 = 16;
/// The most cells that a thread of `Resident` holds.
pub const MOST_STRIPES: u32 = 24;
/// The same for a kernel that also scans, and so has fewer registers to spare.
pub const GUARD_STRIPES: u32 = 16;
/// The vectors that a lane of a scan has in flight.
pub const DEPTH: u32 = 4;
/// The most cells of a row that lie outside its aligned vectors.
pub const EDGES: u32 = 16;
pub const CANDIDATES_PER_THREAD: u32 = 12;
/// The most blocks that share a row in `Split`.
pub const MAX_PARTS: u32 = 128;
/// The entries of a table that the wide path probes at once, in each of its two levels.
pub const PROBES: u32 = 64;
/// The most winners that a thread of `Order` holds.
pub const RUN_STRIPES: u32 = 8;
/// Room for the kernels' `Control`, which starts a block's shared memory. The histogram follows it.
pub const CONTROL_BYTES: u32 = 2304;

/// The caller's memory. Strides are in bytes; `starts`, `lengths` and `values` may be null.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Buffers {
    pub input: *const u8,
    pub input_strides: [i64; 3],
    pub starts: *const i32,
    pub lengths: *const i32,
    pub outputs: Outputs,
}

/// Where each row's winners go. Strides are in bytes, and `values` may be null.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Outputs {
    pub indices: *mut i32,
    pub indices_stride: i64,
    pub values: *mut f32,
    pub values_stride: i64,
}

/// How one launch divides its work and its memory. A kernel ignores the fields that it has no use for.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Layout {
    /// The longest row that is held in registers.
    pub resident: u32,
    /// The bins of the histogram: a power of two, and at most four a thread.
    pub bins: u32,
    /// The candidates that the buffer holds.
    pub capacity: u32,
    /// Where the buffer starts in shared memory.
    pub buffer_offset: u32,
    pub window: WindowLayout,
    /// The blocks that merge a row.
    pub mergers: u32,
    /// The blocks that share a row.
    pub parts: u32,
    /// 2^32 / parts, rounded up.
    pub parts_reciprocal: u32,
    /// The parts are dealt pieces of 2^piece_shift vectors.
    pub piece_shift: u32,
    /// The candidates that a part looks for.
    pub keep: u32,
    /// The most candidates that a part may report.
    pub slot: u32,
    /// The ranks that a row's parts report in all. Their thresholds follow in scratch.
    pub reported: u32,
    /// The bytes of scratch of one row in `Split`, or of one table in the wide path.
    pub scratch_pitch: u32,
    /// Which round of the wide path this launch is.
    pub round: u32,
}

/// The bitmap that puts winners in index order. It starts where the buffer does.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct WindowLayout {
    /// 0 if the winners are sorted instead.
    pub words: u32,
    /// Where the count of marks before each word starts in shared memory.
    pub counts_offset: u32,
    /// Where the winners wait, in order, to be written.
    pub staged_offset: u32,
}

/// The argument of top-k's kernels.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Call {
    pub buffers: Buffers,
    /// The two inner dimensions of the rows.
    pub extents: [u64; 2],
    /// The batch of rows that this launch serves.
    pub first_row: u64,
    pub rows: u64,
    pub scratch: *mut u8,
    pub scratch_size: u64,
    pub cols: u32,
    pub k: u32,
    pub order: Order,
    pub layout: Layout,
}
