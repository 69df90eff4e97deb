//! `draft` and `sample` on the CPU: each row goes to one thread, which starts with the CPU backend's top-k.

pub(crate) mod draft;
pub(crate) mod sample;

use crate::error::{Error, Result, Status};
use crate::exec::{Exec, Threads};
use crate::problem::{Buffers, Shape};
use crate::{Backend, cpu};

/// The cells that pay for starting a thread.
const CELLS_PER_THREAD: u64 = 1 << 19;
/// Keeps each worker's scratch off its neighbours' cache lines.
const ALIGNMENT: u64 = 128;

/// How a call's rows and its scratch are dealt to threads.
struct Crew {
    rows: u64,
    workers: usize,
    worker_bytes: usize,
}

/// Lets the workers share a call's pointers.
struct Shared<T>(T);

// SAFETY: workers write only their own rows and their own scratch.
unsafe impl<T> Sync for Shared<T> {}

impl Crew {
    fn new(shape: &Shape, threads: Threads, worker_bytes: u64) -> Result<Self> {
        let cells = shape.rows.saturating_mul(shape.cols.into());
        let workers = shape.rows.min(match threads {
            Threads::Own(most) => (most as u64).min(cells / CELLS_PER_THREAD).max(1),
            Threads::Team { count, .. } => count as u64,
        });
        let worker_bytes = worker_bytes.next_multiple_of(ALIGNMENT);
        if worker_bytes.checked_mul(workers.max(1)).is_none_or(|bytes| bytes > isize::MAX as u64) {
            return Err(Error::new(Status::Overflow, format!("the scratch of {workers} workers overflows")));
        }
        Ok(Self { rows: shape.rows, workers: workers as usize, worker_bytes: worker_bytes as usize })
    }

    fn scratch_size(&self) -> usize {
        self.workers * self.worker_bytes
    }

    /// Calls `work(row, scratch)` for the rows that are this caller's. It is `dyn` so that it is compiled once.
    fn each_row(&self, exec: &Exec, work: &dyn Fn(u64, *mut u8)) {
        let shared = &Shared((work, exec.scratch));
        let run = move |worker: usize| {
            let Shared((work, scratch)) = shared;
            let scratch = scratch.wrapping_add(worker * self.worker_bytes);
            (worker as u64..self.rows).step_by(self.workers.max(1)).for_each(|row| work(row, scratch));
        };
        match exec.threads {
            Threads::Team { index, .. } => run(index),
            Threads::Own(_) => cpu::side_by_side(self.workers, run),
        }
    }
}

fn one_row(shape: &Shape, k: u32) -> Shape {
    Shape { extents: [1; 3], rows: 1, k, ..*shape }
}

fn select_scratch_size(shape: &Shape, k: u32) -> Result<u64> {
    Ok(cpu::scratch_size(&one_row(shape, k), Threads::Own(1))? as u64)
}

/// Writes the ids of a row's best `k`, best first.
///
/// # Safety
/// `cells` is a row of `shape`, and `scratch` has `select_scratch_size` bytes for as many ids or more.
unsafe fn select(shape: &Shape, cells: *const u8, ids: &mut [i32], scratch: *mut u8) {
    let buffers = Buffers { indices: ids.as_mut_ptr(), ..Buffers::reading(cells, 0) };
    let exec = Exec { scratch, ..Exec::new(Backend::Cpu) };
    // SAFETY: the caller's promise.
    unsafe { cpu::top_k(&one_row(shape, ids.len() as u32), &buffers, &exec) }.expect("the scratch was sized");
}

/// Runs `$body` with `$cell` as the type that `$format` names, compiled for the machine's instruction set.
macro_rules! with_cell {
    ($format:expr, $simd:pat, $cell:ident => $body:expr) => {
        with_cell!($format, $simd, $cell => $body, F32: f32, F16: crate::f16, Bf16: crate::bf16)
    };
    ($format:expr, $simd:pat, $cell:ident => $body:expr, $($name:ident: $type:ty),+) => {
        match $format {
            $(crate::Format::$name => {
                type $cell = $type;
                fearless_simd::dispatch!(fearless_simd::Level::new(), $simd => $body)
            })+
        }
    };
}
use with_cell;
