//! The cards without cp.async, for which the indexer and attention have other code.

use ggml_topk::{Backend, MmaKind};

/// Their instructions, the emulator with their warps, and their shared memory in KB.
pub const OTHER_CARDS: [(MmaKind, Backend, u32); 6] = [
    (MmaKind::Turing, Backend::Emu32, 64),
    (MmaKind::Rdna3, Backend::Emu32, 63),
    (MmaKind::Rdna4, Backend::Emu32, 63),
    (MmaKind::Cdna, Backend::Emu64, 63),
    (MmaKind::None, Backend::Emu32, 48),
    (MmaKind::None, Backend::Emu64, 63),
];
