//! Where a call runs, as C states it.

use super::boundary::Growable;
use crate::error::{Result, ensure};
use crate::exec::Exec;
use crate::workers::{Barrier, Threads};
use libc::{c_void, size_t};

/// Where a call runs, and with what. Zero it and set `size`: that alone means the calling CPU thread.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ggml_topk_exec {
    /// `sizeof(ggml_topk_exec)`. Later versions add fields at the end, with zero as their default.
    pub size: u32,
    /// A `GGML_TOPK_BACKEND_*`. Every buffer of the call is that backend's memory.
    pub backend: u32,
    /// Any of `GGML_TOPK_FLAG_*`.
    pub flags: u32,
    /// CPU, without workers: the most threads that the call may use. 0 means 1.
    pub threads: u32,
    /// CPU: which of the `workers` is calling; ggml's `ith`.
    pub worker: u32,
    /// CPU: if not 0, this many threads of the caller's make the same call, and share its work and its
    /// scratch; ggml's `nth`. The output is whole when all have returned.
    pub workers: u32,
    /// CPU, optional: returns once all workers have called it. With it, they can share a single row.
    pub barrier: Option<unsafe extern "C" fn(argument: *mut c_void)>,
    /// What `barrier` is given.
    pub barrier_argument: *mut c_void,
    /// GPU: a stream of the current device, or null for the default stream.
    pub stream: *mut c_void,
    /// Working memory, aligned to `GGML_TOPK_SCRATCH_ALIGNMENT`. It may hold garbage, and keeps no state.
    /// From Rust, a host backend's scratch and outputs must be initialised.
    pub scratch: *mut c_void,
    /// The bytes of `scratch`: at least what the scratch query answers.
    pub scratch_size: size_t,
}

// SAFETY: it starts with its size, and every field may be zero.
unsafe impl Growable for ggml_topk_exec {
    const NAME: &str = "ggml_topk_exec";
    const FIRST_SIZE: usize = std::mem::offset_of!(Self, scratch_size) + size_of::<size_t>();
}

impl Default for ggml_topk_exec {
    fn default() -> Self {
        // SAFETY: every field may be zero.
        Self { size: size_of::<Self>() as u32, ..unsafe { std::mem::zeroed() } }
    }
}

impl ggml_topk_exec {
    #[inline(always)]
    pub(super) fn parse(&self) -> Result<Exec> {
        let (index, count) = (self.worker as usize, self.workers as usize);
        ensure!(index < count.max(1), InvalidArgument, "worker is {index}, but there are {count} workers");
        let barrier = self.barrier.map(|wait| Barrier { wait, argument: self.barrier_argument });
        Ok(Exec {
            backend: self.backend.try_into()?,
            flags: self.flags.try_into()?,
            stream: self.stream,
            scratch: self.scratch.cast(),
            scratch_size: self.scratch_size,
            threads: match count {
                0 => Threads::Own(self.threads.max(1) as usize),
                _ => Threads::Team { index, count, barrier },
            },
        })
    }
}
