//! The cases of `check` and of the soak.

use crate::device::{Device, Limits};
use crate::output;
use anyhow::Result;
use ggml_topk::Backend;
use rand::Rng;
use rand::rngs::SmallRng;
use rand::seq::IndexedRandom;

pub type Run = Box<dyn FnOnce(&Device) -> Result<()> + Send>;

/// Calls of an op on one seeded input, and the check of their results.
pub struct Case {
    /// What `--filter` matches and a failure prints.
    pub name: String,
    /// How many results it verifies, for the soak's count.
    pub calls: usize,
    /// Does any work that needs no device, beside other cases on other threads, and returns the rest.
    pub prepare: Box<dyn FnOnce() -> Run + Send>,
    /// If it has a value, the case is skipped except on a GPU with that much memory free.
    pub gpu_gibibytes: Option<usize>,
}

impl Case {
    /// With nothing to prepare.
    pub fn new(name: String, calls: usize, run: impl FnOnce(&Device) -> Result<()> + Send + 'static) -> Self {
        Self { name, calls, prepare: Box::new(|| Box::new(run)), gpu_gibibytes: None }
    }

    /// Whether the device is too small for it. If so, it prints a line that says so.
    pub fn is_skipped(&self, device: &Device) -> Result<bool> {
        let Some(needed) = self.gpu_gibibytes else { return Ok(false) };
        let skipped = device.queue.free_bytes()?.is_none_or(|free| free <= needed << 30);
        if skipped {
            output::line(format_args!("skipped {}: it needs a GPU with {needed} GiB free", self.name))?;
        }
        Ok(skipped)
    }
}

/// Which cases an op should list.
#[derive(Clone, Copy)]
pub struct Scope {
    pub backend: Backend,
    /// Only a few from each regime.
    pub quick: bool,
    /// Sizes for a GPU, which take long on the host.
    pub full_size: bool,
    /// Those of the card that the emulator imitates.
    pub limits: Option<Limits>,
}

/// A random size from 1 to `most`, with every magnitude about as likely.
pub fn size(rng: &mut SmallRng, most: usize) -> usize {
    ((most as f64 + 1.0).powf(rng.random()) as usize).clamp(1, most)
}

pub fn pick<T: Copy>(rng: &mut SmallRng, choices: &[T]) -> T {
    *choices.choose(rng).expect("there are choices")
}

/// The `n`th choice, starting again after the last.
pub fn turn<T: Copy>(choices: &[T], n: usize) -> T {
    choices[n % choices.len()]
}
