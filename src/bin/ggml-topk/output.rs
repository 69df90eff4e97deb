//! Lines for the terminal. A closed stdout is an error, not a panic.

use anyhow::{Context, Result};
use std::io::Write;
use std::time::{Duration, Instant};

pub fn line(text: impl std::fmt::Display) -> Result<()> {
    writeln!(std::io::stdout(), "{text}").context("cannot write to stdout")
}

/// The word by which an option names `value`.
pub fn word(value: impl std::fmt::Debug) -> String {
    format!("{value:?}").to_lowercase()
}

/// Tells stderr every few seconds how far long work has come.
pub struct Progress {
    total: usize,
    unit: &'static str,
    last: Instant,
}

impl Progress {
    const INTERVAL: Duration = Duration::from_secs(2);

    pub fn new(total: usize, unit: &'static str) -> Self {
        Self { total, unit, last: Instant::now() }
    }

    pub fn reach(&mut self, done: usize) {
        if self.last.elapsed() >= Self::INTERVAL {
            self.last = Instant::now();
            // A closed stderr is no reason to stop the work.
            let _ = writeln!(std::io::stderr(), "... {done} of {} {}", self.total, self.unit);
        }
    }
}
