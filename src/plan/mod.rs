//! Decides what runs: a pure function from a shape and a device to plain data.

pub(crate) mod abi;
mod block;
pub(crate) mod indexer;
mod radix;
pub(crate) mod sample;
mod sorting;
#[cfg(test)]
mod tests;

use crate::problem::Shape;
use crate::{Algo, Flags};
use abi::{Device, Kernel, Layout};
use std::fmt;

impl Device {
    /// Whether a kernel may start before the stream's previous one has ended.
    fn launches_early(&self, flags: Flags) -> bool {
        self.dependent_launch != 0 && !flags.contains(Flags::NO_DEPENDENT_LAUNCH)
    }
}

/// One kernel of a plan.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Step {
    pub kernel: Kernel,
    pub threads: u32,
    pub shared_bytes: u32,
    pub layout: Layout,
}

#[derive(Clone, Debug)]
pub(crate) struct Plan {
    steps: Vec<Step>,
    /// The steps are repeated for each batch of this many rows.
    pub batch: u64,
    pub scratch_size: usize,
    pub dependent_launch: bool,
    warp: u32,
}

impl Plan {
    /// `algo` is one that was built, and not `Auto`.
    pub fn new(shape: &Shape, algo: Algo, flags: Flags, device: &Device) -> Self {
        let plan = match algo {
            Algo::Argsort => sorting::argsort(shape, device),
            Algo::Cub => sorting::cub(shape, device),
            _ => radix::plan(shape, flags, device),
        };
        plan.settled(shape, flags, device)
    }

    /// Adds what every op's plan shares.
    fn settled(self, shape: &Shape, flags: Flags, device: &Device) -> Self {
        let dependent_launch = device.launches_early(flags);
        Self { dependent_launch, scratch_size: if shape.rows == 0 { 0 } else { self.scratch_size }, ..self }
    }

    /// With no scratch.
    fn of(steps: impl Into<Vec<Step>>, device: &Device) -> Self {
        let batch = device.max_blocks.into();
        Self { steps: steps.into(), batch, scratch_size: 0, dependent_launch: false, warp: device.warp }
    }

    pub fn steps(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter()
    }

    /// The grid of a step, for a batch of `rows`.
    pub fn blocks(&self, step: &Step, rows: u64) -> u32 {
        (match step.kernel {
            Kernel::Lanes => rows.div_ceil((step.threads / self.warp).into()),
            Kernel::Split | Kernel::DraftSplit | Kernel::Count | Kernel::Write => {
                rows * u64::from(step.layout.parts)
            }
            Kernel::Merge => rows * u64::from(step.layout.mergers),
            _ => rows,
        }) as u32
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for Step { kernel, threads, shared_bytes, layout } in self.steps() {
            let name = format!("{kernel:?}").to_lowercase();
            let parts = if layout.parts > 0 { format!("parts={},", layout.parts) } else { String::new() };
            write!(f, "{name}({parts}threads={threads},shared={shared_bytes}) ")?;
        }
        write!(f, "scratch={}", self.scratch_size)
    }
}
