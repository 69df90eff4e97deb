//! Real cards, as the planner sees them, for the emulator to stand in for.

use ggml_topk::Backend;

#[derive(Clone, Copy, clap::ValueEnum)]
pub enum Card {
    /// Instinct MI50
    Gfx906,
    /// Instinct MI210
    Gfx90a,
    /// Instinct MI300X
    Gfx942,
    /// Radeon RX 7900 XTX
    Gfx1100,
    /// Radeon 8060S
    Gfx1151,
    /// Radeon RX 9070 XT
    Gfx1201,
    /// A MUSA card with warps of 32 lanes, and the least shared memory that any has
    Musa,
}

impl Card {
    /// The emulator that has the card's warp width.
    pub fn backend(self) -> Backend {
        match self {
            Self::Gfx906 | Self::Gfx90a | Self::Gfx942 => Backend::Emu64,
            _ => Backend::Emu32,
        }
    }

    #[cfg(feature = "emu")]
    fn machine(self) -> ggml_topk::emu::Machine {
        let mut machine = ggml_topk::emu::Machine::default();
        // On RDNA the runtime counts pairs of compute units.
        machine.multiprocessors = match self {
            Self::Gfx906 => 60,
            Self::Gfx90a => 104,
            Self::Gfx942 => 304,
            Self::Gfx1100 => 48,
            Self::Gfx1151 => 20,
            Self::Gfx1201 | Self::Musa => 32,
        };
        (machine.max_threads, machine.max_blocks, machine.shared_bytes) = match self {
            Self::Musa => (1024, i32::MAX as u32, 28 << 10),
            // HIP's votes take 256 bytes of LDS.
            _ => (512, u32::MAX / 512, (64 << 10) - 256),
        };
        machine
    }
}

/// Runs `calls` with `card`, if there is one, as this thread's emulated device.
pub fn emulating<T>(card: Option<Card>, calls: impl FnOnce() -> T) -> T {
    match card {
        #[cfg(feature = "emu")]
        Some(card) => run_on(card.machine(), calls),
        _ => calls(),
    }
}

/// Runs `calls`. The emulator that has tensor cores gets an H100's blocks meanwhile, which attention's tiles need.
pub fn with_room<T>(
    device: &dyn super::Device,
    #[allow(unused_variables)] sms: u32,
    calls: impl FnOnce() -> T,
) -> T {
    match device.backend() {
        #[cfg(feature = "emu")]
        Backend::Emu32 => {
            let mut machine = ggml_topk::emu::Machine::default();
            (machine.multiprocessors, machine.max_threads, machine.shared_bytes) = (sms, 1024, 227 << 10);
            run_on(machine, calls)
        }
        _ => calls(),
    }
}

#[cfg(feature = "emu")]
fn run_on<T>(machine: ggml_topk::emu::Machine, calls: impl FnOnce() -> T) -> T {
    let mut outcome = None;
    machine.run(|| outcome = Some(calls()));
    outcome.expect("the calls ran")
}
