//! Real cards, as the planner sees them, for the emulator to stand in for.

use ggml_topk::{Backend, MmaKind};

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Card {
    /// Instinct MI50
    Gfx906,
    /// Instinct MI210
    Gfx90a,
    /// Instinct MI300X
    Gfx942,
    /// Radeon RX 6800
    Gfx1030,
    /// Radeon RX 7900 XTX
    Gfx1100,
    /// Radeon 8060S
    Gfx1151,
    /// Radeon RX 9070 XT
    Gfx1201,
    /// GeForce GTX 1080 Ti
    Sm61,
    /// GeForce RTX 2080 Ti
    Sm75,
    /// A MUSA card with warps of 32 lanes, and the least shared memory that any has
    Musa,
}

impl Card {
    /// The emulator that has the card's warp width, and the card's instructions and limits.
    pub fn stand_in(self) -> (Backend, Limits) {
        // HIP's votes take 256 bytes of LDS. On RDNA the runtime counts pairs of compute units.
        let amd = |mma, multiprocessors| (mma, [multiprocessors, 512, u32::MAX / 512, (64 << 10) - 256]);
        let other = |mma, multiprocessors, kilobytes: u32| {
            (mma, [multiprocessors, 1024, i32::MAX as u32, kilobytes << 10])
        };
        match self {
            Self::Gfx906 => (Backend::Emu64, amd(MmaKind::None, 60)),
            Self::Gfx90a => (Backend::Emu64, amd(MmaKind::Cdna, 104)),
            Self::Gfx942 => (Backend::Emu64, amd(MmaKind::Cdna, 304)),
            Self::Gfx1030 => (Backend::Emu32, amd(MmaKind::None, 30)),
            Self::Gfx1100 => (Backend::Emu32, amd(MmaKind::Rdna3, 48)),
            Self::Gfx1151 => (Backend::Emu32, amd(MmaKind::Rdna3, 20)),
            Self::Gfx1201 => (Backend::Emu32, amd(MmaKind::Rdna4, 32)),
            Self::Sm61 => (Backend::Emu32, other(MmaKind::None, 28, 48)),
            Self::Sm75 => (Backend::Emu32, other(MmaKind::Turing, 68, 64)),
            Self::Musa => (Backend::Emu32, other(MmaKind::None, 32, 28)),
        }
    }
}

/// The instructions; the multiprocessors, and the most threads of a block, blocks of a grid and bytes of shared memory.
pub type Limits = (MmaKind, [u32; 4]);

/// Runs `calls` with `limits`, if there are any, as those of this thread's emulated device.
pub fn emulating<T>(limits: Option<Limits>, calls: impl FnOnce() -> T) -> T {
    match limits {
        #[cfg(feature = "emu")]
        Some((mma, limits)) => {
            let (mut machine, mut outcome) = (ggml_topk::emu::Machine::default(), None);
            [machine.multiprocessors, machine.max_threads, machine.max_blocks, machine.shared_bytes] = limits;
            machine.mma = Some(mma);
            machine.run(|| outcome = Some(calls()));
            outcome.expect("the calls ran")
        }
        _ => calls(),
    }
}
