//! How top-k's rows and scratch are dealt to workers, and what each does with its share.

use super::filter::WORD;
use super::guess::MAX_PIECES;
use super::key::Keyed;
use super::pool::{Pool, SLACK};
use super::row::Row;
use super::scan::{Paused, Scan};
use crate::Order;
use crate::cell::with_cell;
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::ops::topk::{Buffers, Shape};
use crate::workers::{ALIGNMENT, Threads, Workers};
use fearless_simd::{Level, Simd};
use std::ops::Range;
use std::slice;

/// The cells that pay for starting a thread.
const CELLS_PER_THREAD: u64 = 1 << 21;
/// The cells that pay for a part of a row, and for dealing one more run of rows.
const CELLS_PER_PART: u64 = 1 << 14;

pub(crate) struct CpuPlan {
    shape: Shape,
    /// The workers that share each row. If over 1, every row has workers of its own.
    parts: usize,
    workers: Workers,
    slots: usize,
    ranks: usize,
}

/// One worker's scratch.
struct Scratch<'a> {
    pool: Pool<'a>,
    /// What a worker leaves for the merge.
    paused: &'a mut Paused,
    /// Room to sort the winners by value.
    ranks: &'a mut [u64],
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Phase {
    /// Selects from whole rows, or pools a part of a shared one.
    Read,
    /// The first worker of a shared row selects among its parts' pools.
    Merge,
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
        let [parts, slots, ranks] = [parts, slots, ranks].map(|count| count as usize);
        Ok(Self { shape: *shape, parts, workers, slots, ranks })
    }

    #[inline(always)]
    fn rows(&self, worker: usize) -> impl Iterator<Item = u64> + use<> {
        let (Shape { rows, cols, .. }, workers) = (self.shape, self.workers.count as u64);
        let run =
            if workers == 1 { rows } else { (CELLS_PER_PART / u64::from(cols)).min(rows / workers).max(1) };
        self.workers.deal(worker / self.parts, rows, run).flatten()
    }

    /// # Safety
    /// `all` has `scratch_size` initialised bytes, and nothing else uses this worker's share during `'a`.
    unsafe fn scratch<'a>(&self, all: *mut u8, worker: usize) -> Scratch<'a> {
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
        // SAFETY: as below, with the type that the shape names.
        let work = |phase, worker| unsafe {
            with_cell!(level, self.shape.format, simd, T => self.work::<_, T>(simd, buffers, exec.scratch, phase, worker))
        };
        // SAFETY: the caller's promise. Each worker runs each phase once, and all reads end before a merge.
        unsafe {
            self.workers.run(exec.threads, &|worker| work(Phase::Read, worker));
            if self.parts > 1 {
                exec.threads.wait();
                // A merge is too short to start threads for.
                let threads = if let Threads::Own(_) = exec.threads { Threads::Own(1) } else { exec.threads };
                self.workers.run(threads, &|worker| {
                    if worker.is_multiple_of(self.parts) {
                        work(Phase::Merge, worker)
                    }
                });
                // Otherwise a quick worker's next call could overwrite a pool that is being merged.
                exec.threads.wait();
            }
        }
    }

    /// One worker's share of a phase.
    ///
    /// # Safety
    /// As for `run`, with cells of type `T`. Each worker runs a phase once, and `Merge` starts after every `Read` has ended.
    #[inline(always)]
    unsafe fn work<S: Simd, T: Keyed>(
        &self,
        simd: S,
        buffers: &Buffers,
        scratch: *mut u8,
        phase: Phase,
        worker: usize,
    ) {
        let (k, parts) = (self.shape.k as usize, self.parts);
        let writes = parts == 1 || phase == Phase::Merge;
        // SAFETY: only a merge uses another worker's scratch, when that worker is done with it.
        let scratch_of = |worker| unsafe { self.scratch(scratch, worker) };
        let Scratch { mut pool, paused, ranks } = scratch_of(worker);
        let mut rows = self.rows(worker).peekable();
        while let Some(row) = rows.next() {
            let to_next = |&next: &u64| ((next - row) as i64).wrapping_mul(buffers.input_strides[0]) as isize;
            let next_row = rows.peek().map(to_next);
            // SAFETY: a row's results are written by its only worker, or by the one that merges.
            let row = unsafe { Row::<T>::new(&self.shape, buffers, row) };
            let length = row.bits().len();
            if length <= k && self.shape.order != Order::Value {
                if writes {
                    row.write(0..length as i32);
                }
                continue;
            }

            let mut scan = Scan::<S, T>::new(simd, row.bits(), k, &mut pool, next_row);
            if phase == Phase::Read {
                scan.guess(simd, 0);
                scan.read(simd, part_of(length, worker, parts));
            } else {
                scan.resume(*paused);
                for other in worker + 1..worker + parts {
                    let other = scratch_of(other);
                    scan.absorb(&other.pool, *other.paused);
                }
            }
            if !writes {
                *paused = scan.pause();
                continue;
            }
            scan.finish();
            match self.shape.order {
                Order::Value => row.write_by_value(&pool, ranks),
                _ => row.write(pool.indices[..pool.len].iter().copied()),
            }
        }
    }
}

/// A worker's cells of a row that `parts` consecutive workers share.
#[inline(always)]
fn part_of(length: usize, worker: usize, parts: usize) -> Range<usize> {
    if parts == 1 {
        return 0..length;
    }
    let (size, part) = (length.div_ceil(parts).next_multiple_of(WORD), worker % parts);
    length.min(part * size)..length.min((part + 1) * size)
}

impl Plan<Buffers> for CpuPlan {
    fn describe(&self) -> String {
        "select".into()
    }

    fn scratch_size(&self) -> usize {
        self.workers.scratch_size()
    }

    unsafe fn run(&self, buffers: &Buffers, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe { self.run_with(Level::new(), buffers, exec) };
        Ok(())
    }
}
