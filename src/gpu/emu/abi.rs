//! What the emulator shares with its C++ side.

use crate::gpu::abi::MmaKind;

/// A branch of a kernel that depends on the data. The emulator notes each, so tests can show that it ran.
#[derive(Clone, Copy)]
#[repr(u32)]
pub enum Arm {
    WholeRow,
    Resident,
    Scan,
    Merge,
    Refill,
    Retry,
    Trim,
    Repair,
    BelowWindow,
    TiedKeys,
    DirectCount,
    Shortcut,
    PackedTile,
    Rescue,
    WideRange,
    Eviction,
}

/// One buffer of the call that a launch belongs to.
#[derive(Clone, Copy)]
#[repr(C)]
pub struct Region {
    pub start: usize,
    pub end: usize,
    /// Whether the kernel may read it before its wait: an earlier launch of the call has waited, and it is
    /// not the scratch, through which launches pass their results on.
    pub settled: bool,
}

/// What one emulated launch is told, and what it reports.
#[repr(C)]
pub struct Emulation {
    pub seed: u64,
    pub mma: MmaKind,
    pub regions: *const Region,
    pub region_count: usize,
    /// A barrier to leave out: the end of its file's path, and its line.
    pub skipped_file: *const libc::c_char,
    pub skipped_line: u32,
    /// Receives a bit for each `Arm` that was taken.
    pub arms: u32,
}
