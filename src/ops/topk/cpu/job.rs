//! One worker's share of a call.

use super::filter::WORD;
use super::key::Keyed;
use super::plan::{CpuPlan, Scratch};
use super::row::Row;
use super::scan::Scan;
use crate::Order;
use crate::cell::with_cell;
use crate::ops::topk::Buffers;
use fearless_simd::{Level, Simd};
use std::ops::Range;

pub struct Job<'a> {
    pub level: Level,
    pub plan: &'a CpuPlan,
    pub buffers: &'a Buffers,
    pub scratch: *mut u8,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Phase {
    /// Selects from whole rows, or pools a part of a shared one.
    Read,
    /// The first worker of a shared row selects among its parts' pools.
    Merge,
}

impl Job<'_> {
    /// # Safety
    /// The buffers and the scratch are valid. Each worker runs a phase once, and `Merge` starts after every
    /// `Read` has ended.
    pub unsafe fn run(&self, phase: Phase, worker: usize) {
        if phase == Phase::Merge && !worker.is_multiple_of(self.plan.parts) {
            return;
        }
        // SAFETY: the caller's promise, with the type that the shape names.
        unsafe {
            with_cell!(self.level, self.plan.shape.format, simd, T => self.work::<_, T>(simd, phase, worker))
        }
    }

    /// # Safety
    /// As for `run`, with cells of type `T`.
    #[inline(always)]
    unsafe fn work<S: Simd, T: Keyed>(&self, simd: S, phase: Phase, worker: usize) {
        let (k, parts) = (self.plan.shape.k as usize, self.plan.parts);
        let writes = parts == 1 || phase == Phase::Merge;
        // SAFETY: only a merge uses another worker's scratch, when that worker is done with it.
        let scratch_of = |worker| unsafe { self.plan.scratch(self.scratch, worker) };
        let Scratch { mut pool, paused, ranks } = scratch_of(worker);
        let mut rows = self.plan.rows(worker).peekable();
        while let Some(row) = rows.next() {
            let to_next =
                |&next: &u64| ((next - row) as i64).wrapping_mul(self.buffers.input_strides[0]) as isize;
            let next_row = rows.peek().map(to_next);
            // SAFETY: a row's results are written by its only worker, or by the one that merges.
            let row = unsafe { Row::<T>::new(&self.plan.shape, self.buffers, row) };
            let length = row.bits().len();
            if length <= k && self.plan.shape.order != Order::Value {
                if writes {
                    row.write(0..length as i32);
                }
                continue;
            }

            let mut scan = Scan::<S, T>::new(simd, row.bits(), k, &mut pool, next_row);
            if phase == Phase::Read {
                scan.guess(0);
                scan.read(part_of(length, worker, parts));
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
            match self.plan.shape.order {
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
