//! How top-k's rows and scratch are dealt to workers.

use super::guess::MAX_PIECES;
use super::job::{Job, Phase};
use super::pool::{Pool, SLACK};
use super::scan::Paused;
use crate::Order;
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::ops::topk::{Buffers, Shape};
use crate::workers::{ALIGNMENT, Threads, Workers};
use fearless_simd::Level;
use std::{fmt, slice};

/// The cells that pay for starting a thread.
const CELLS_PER_THREAD: u64 = 1 << 21;
/// The cells that pay for a part of a row, and for dealing one more run of rows.
const CELLS_PER_PART: u64 = 1 << 14;

pub(crate) struct CpuPlan {
    pub(super) shape: Shape,
    /// The workers that share each row. If over 1, every row has workers of its own.
    pub(super) parts: usize,
    workers: Workers,
    slots: usize,
    ranks: usize,
}

/// One worker's scratch.
pub(super) struct Scratch<'a> {
    pub pool: Pool<'a>,
    /// What a worker leaves for the merge.
    pub paused: &'a mut Paused,
    /// Room to sort the winners by value.
    pub ranks: &'a mut [u64],
}

impl CpuPlan {
    #[inline(always)]
    pub fn new(shape: &Shape, threads: Threads) -> Result<Self> {
        let (rows, cols, k) = (shape.rows, u64::from(shape.cols), u64::from(shape.k));
        // A winner takes as long as some dozens of cells, and a row as long as a thousand.
        let available = threads.available(rows.saturating_mul(cols + 32 * k + 1024) / CELLS_PER_THREAD);
        // Sharing a row pays only while the merge is small beside the read.
        let shares = threads.can_wait() && rows > 0 && rows <= available / 2 && cols >= 16 * k;
        let parts = if shares { (available / rows).min(cols / CELLS_PER_PART).max(1) } else { 1 };

        let line = ALIGNMENT as u64;
        let slots = (cols.min(2 * k + MAX_PIECES as u64) + SLACK as u64).next_multiple_of(line / 4);
        let ranks = if shape.order == Order::Value { k } else { 0 };
        let workers = Workers::new(available.min(rows.saturating_mul(parts)), line + 8 * slots + 8 * ranks)?;
        Ok(Self {
            shape: *shape,
            parts: parts as usize,
            workers,
            slots: slots as usize,
            ranks: ranks as usize,
        })
    }

    #[inline(always)]
    pub(super) fn rows(&self, worker: usize) -> impl Iterator<Item = u64> + use<> {
        let (Shape { rows, cols, .. }, workers) = (self.shape, self.workers.count as u64);
        let run =
            if workers == 1 { rows } else { (CELLS_PER_PART / u64::from(cols)).min(rows / workers).max(1) };
        self.workers.deal(worker / self.parts, rows, run).flatten()
    }

    /// # Safety
    /// `all` has `scratch_size` initialised bytes, and nothing else uses this worker's share during `'a`.
    pub(super) unsafe fn scratch<'a>(&self, all: *mut u8, worker: usize) -> Scratch<'a> {
        // SAFETY: the arrays follow each other within the worker's share, and any bits are valid in them.
        unsafe {
            let start = self.workers.scratch(all, worker);
            let keys = start.add(ALIGNMENT).cast::<i32>();
            let indices = keys.add(self.slots);
            let ranks = slice::from_raw_parts_mut(indices.add(self.slots).cast(), self.ranks);
            let [keys, indices] = [keys, indices].map(|start| slice::from_raw_parts_mut(start, self.slots));
            Scratch { pool: Pool { keys, indices, len: 0 }, paused: &mut *start.cast(), ranks }
        }
    }

    /// # Safety
    /// As for `run`.
    pub(super) unsafe fn run_with(&self, level: Level, buffers: &Buffers, exec: &Exec) {
        let job = Job { level, plan: self, buffers, scratch: exec.scratch };
        // SAFETY: the caller's promise. Each worker runs each phase once, and all reads end before a merge.
        unsafe {
            self.workers.run(exec.threads, &|worker| job.run(Phase::Read, worker));
            if self.parts > 1 {
                exec.threads.wait();
                // A merge is too short to start threads for.
                let threads = if let Threads::Own(_) = exec.threads { Threads::Own(1) } else { exec.threads };
                self.workers.run(threads, &|worker| job.run(Phase::Merge, worker));
                // Otherwise a quick worker's next call could overwrite a pool that is being merged.
                exec.threads.wait();
            }
        }
    }
}

impl Plan<Buffers> for CpuPlan {
    fn scratch_size(&self) -> usize {
        self.workers.scratch_size()
    }

    unsafe fn run(&self, buffers: &Buffers, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(Level::new(), buffers, exec) };
        Ok(())
    }
}

impl fmt::Display for CpuPlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("select")
    }
}
