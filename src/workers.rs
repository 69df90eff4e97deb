//! The one way to deal a CPU call's work and scratch to threads.

use crate::error::{Result, ensure};
use crate::exec::Exec;
use libc::c_void;
use std::ops::Range;

/// Keeps each worker's scratch off its neighbours' cache lines, and its vectors within lines.
pub(crate) const ALIGNMENT: usize = 128;

/// The threads that a caller offers.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Threads {
    /// The calling thread, and threads that it starts: at most this many in all.
    Own(usize),
    /// The caller is one of `count` threads that all make the same call.
    Team { index: usize, count: usize, barrier: Option<Barrier> },
}

/// Returns once every thread of a team has called it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Barrier {
    pub wait: unsafe extern "C" fn(*mut c_void),
    pub argument: *mut c_void,
}

impl Threads {
    /// The threads to use, for work that pays for starting `worthwhile`. A team's are running already.
    #[inline(always)]
    pub fn available(self, worthwhile: u64) -> u64 {
        match self {
            Self::Own(most) => worthwhile.min(most as u64).max(1),
            Self::Team { count, .. } => count as u64,
        }
    }

    /// Whether `wait` works, so that one step of a call can read what other workers wrote in the step before.
    pub fn can_wait(self) -> bool {
        !matches!(self, Self::Team { barrier: None, .. })
    }

    /// Whether the calling thread is the only caller, or the first of its team.
    pub fn leads(self) -> bool {
        !matches!(self, Self::Team { index: 1.., .. })
    }

    /// Returns once every worker has finished its last `Workers::run`.
    pub fn wait(self) {
        if let Self::Team { barrier: Some(barrier), .. } = self {
            // SAFETY: the caller's own function and argument.
            unsafe { (barrier.wait)(barrier.argument) };
        }
    }
}

/// The workers of a call. They follow from its shape, so the threads of a team agree without talking.
#[derive(Clone, Copy)]
pub(crate) struct Workers {
    pub count: usize,
    bytes_each: usize,
}

impl Workers {
    /// `count` workers, each with `bytes` of scratch.
    #[inline(always)]
    pub fn new(count: u64, bytes: u64) -> Result<Self> {
        let bytes = bytes.next_multiple_of(ALIGNMENT as u64);
        let fits = bytes.checked_mul(count + 1).is_some_and(|all| all <= isize::MAX as u64);
        ensure!(fits, Overflow, "the scratch of {count} workers overflows");
        Ok(Self { count: count as usize, bytes_each: bytes as usize })
    }

    pub fn scratch_size(&self) -> usize {
        let bytes = self.count * self.bytes_each;
        if bytes == 0 { 0 } else { ALIGNMENT + bytes }
    }

    /// A worker's share of a call's scratch.
    #[inline(always)]
    pub fn scratch(&self, all: *mut u8, worker: usize) -> *mut u8 {
        all.wrapping_add(all.addr().wrapping_neg() % ALIGNMENT + worker * self.bytes_each)
    }

    /// A worker's share of `items`. They are dealt round, `run` at a time, which evens out costs that grow with
    /// the item.
    #[inline(always)]
    pub fn deal(&self, worker: usize, items: u64, run: u64) -> impl Iterator<Item = Range<u64>> + use<> {
        let round = self.count as u64 * run;
        let starts = std::iter::successors(Some(worker as u64 * run), move |start| start.checked_add(round));
        starts.take_while(move |&start| start < items).map(move |start| start..items.min(start + run))
    }

    /// Calls `job(item, scratch)` for each of `items`, with the scratch of the worker that it is dealt to.
    ///
    /// # Safety
    /// No item's job touches what another's writes, beyond its worker's scratch.
    pub unsafe fn each(&self, exec: &Exec, items: u64, job: impl Fn(u64, *mut u8)) {
        let work = |worker| {
            let scratch = self.scratch(exec.scratch, worker);
            self.deal(worker, items, 1).flatten().for_each(|item| job(item, scratch));
        };
        // SAFETY: the caller's promise.
        unsafe { self.run(exec.threads, &work) }
    }

    /// Calls `work(worker)` for the workers that are this caller's, side by side. It is `dyn` so that the vector
    /// code behind it is compiled once.
    ///
    /// # Safety
    /// `work` may be called from several threads at once: no worker touches what another writes.
    pub unsafe fn run(&self, threads: Threads, work: &dyn Fn(usize)) {
        struct Shared<'a>(&'a dyn Fn(usize));
        // SAFETY: the caller's promise.
        unsafe impl Sync for Shared<'_> {}

        let shared = &Shared(work);
        match threads {
            Threads::Team { index, .. } if index < self.count => work(index),
            Threads::Team { .. } => {}
            Threads::Own(most) if most.min(self.count) <= 1 => (0..self.count).for_each(work),
            Threads::Own(_) => std::thread::scope(|scope| {
                for worker in 1..self.count {
                    let start = move || {
                        let Shared(work) = shared;
                        work(worker);
                    };
                    // A host that is out of threads still gets its answer.
                    if std::thread::Builder::new().spawn_scoped(scope, start).is_err() {
                        work(worker);
                    }
                }
                work(0);
            }),
        }
    }
}

/// Runs `job` once for each row, and waits for all. It is for work that is too little to start threads for.
///
/// # Safety
/// No row's job touches what another's writes.
pub(crate) unsafe fn share_rows(rows: u32, exec: &Exec, job: impl Fn(u64)) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { Workers::new(exec.threads.available(1), 0)?.each(exec, rows.into(), |row, _| job(row)) };
    exec.threads.wait();
    Ok(())
}
