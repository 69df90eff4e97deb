//! What every launch shares with the kernels. `scripts/header` writes `kernels/abi.h` from each `abi.rs`.

use crate::Format;

/// The largest block of any device.
#[cfg_attr(not(feature = "emu"), expect(dead_code, reason = "then only the kernels use it"))]
pub const MAX_THREADS: u32 = 1024;

/// A kernel, which `kernels/kernels.h` finds by this name.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u32)]
pub enum Kernel {
    Lanes,
    Resident,
    Rows,
    Split,
    Merge,
    Count,
    Write,
    Order,
    Interleave,
    Shift,
    Argsort,
    Cub,
    DraftRows,
    DraftSplit,
    DraftMerge,
    DraftFinish,
    SampleRows,
    SampleSurvey,
    SampleDraw,
    ScoreDecode,
    ScoreMany,
    SiftMany,
    ScorePortable,
    Carry,
    PickListed,
    PickSeen,
    BlockMaxima,
    MarkCandidates,
    AttendHopper,
    AttendWide,
    Attend512,
    Attend256,
    Attend128,
    OneWarp256,
    OneWarp128,
    Combine,
    Gather,
    Forget,
    Claim,
    Fill,
    Store,
}

#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Launch {
    pub kernel: Kernel,
    /// The type of the cells, for a kernel that is compiled for each.
    pub format: Format,
    pub blocks: u32,
    pub threads: u32,
    pub shared_bytes: u32,
    /// Whether it may start before the stream's previous kernel ends.
    pub dependent: bool,
}

/// The matrix instructions of a card's code.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(u32)]
pub enum MmaKind {
    /// Packed dot products or plain FMA: Pascal, Volta, Vega, RDNA2 and MUSA.
    #[default]
    None,
    /// NVIDIA's m16n8k8.
    Turing,
    /// NVIDIA's m16n8k16, with cp.async: any card from sm_80.
    Ampere,
    /// That, and wgmma.
    Hopper,
    /// AMD's WMMA, whose operands are in both halves of a wave.
    Rdna3,
    /// AMD's later WMMA.
    Rdna4,
    /// AMD's MFMA, in waves of 64.
    Cdna,
}

impl MmaKind {
    pub(crate) fn has_cp_async(self) -> bool {
        matches!(self, Self::Ampere | Self::Hopper)
    }
}

/// What the planners know of a device.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Device {
    /// The lanes of a warp.
    pub warp: u32,
    pub sms: u32,
    pub max_threads: u32,
    pub max_blocks: u32,
    pub shared_per_block: u32,
    pub dependent_launch: bool,
    pub mma: MmaKind,
}
