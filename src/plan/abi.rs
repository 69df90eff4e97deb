//! What the planner hands to the kernels. `kernels/launch.h` has the same structs, and explains their fields.

use crate::problem::Buffers;
use crate::sampling::problem::SampleBuffers;
use crate::{Format, Order};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Kernel {
    Lanes,
    Resident,
    Rows,
    Split,
    Merge,
    Count,
    Write,
    Order,
    Argsort,
    Cub,
    DraftRows,
    DraftSplit,
    DraftMerge,
    DraftFinish,
    SampleRows,
    SampleMerge,
    Score4,
    Score32,
    Score64,
    ScorePortable,
    Carry,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Layout {
    pub resident: u32,
    pub bins: u32,
    pub capacity: u32,
    pub window_words: u32,
    pub mergers: u32,
    pub parts: u32,
    pub parts_reciprocal: u32,
    pub piece_shift: u32,
    pub keep: u32,
    pub slot: u32,
    pub round: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Drafting {
    pub scratch_offset: u64,
    pub twice_coldness: f32,
    pub whole_row: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Sampling {
    pub buffers: SampleBuffers,
    pub biases: u32,
    pub penalties: u32,
    pub listed: u32,
    pub most_wanted: u32,
    pub few_wanted: u32,
    pub filter_words: u32,
    pub shared_offset: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Extra {
    pub drafting: Drafting,
    pub sampling: Sampling,
}

#[repr(C)]
pub(crate) struct Call {
    pub buffers: Buffers,
    pub extents: [u64; 2],
    pub first_row: u64,
    pub rows: u64,
    pub scratch: *mut u8,
    pub scratch_size: u64,
    pub cols: u32,
    pub k: u32,
    pub order: Order,
    pub layout: Layout,
    pub extra: Extra,
}

#[repr(C)]
pub(crate) struct Launch {
    pub kernel: Kernel,
    pub format: Format,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    pub dependent: u32,
}

#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub(crate) struct Device {
    pub warp: u32,
    pub multiprocessors: u32,
    pub max_threads: u32,
    pub max_blocks: u32,
    pub shared_per_block: u32,
    pub dependent_launch: u32,
    pub tensor_cores: u32,
}

#[cfg(target_pointer_width = "64")]
const _: () = assert!(size_of::<Call>() == 344 && size_of::<Launch>() == 24 && size_of::<Device>() == 28);
