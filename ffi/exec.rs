//! Where a call runs.

use crate::error::{Result, ensure};
use crate::exec::Exec;
use crate::workers::{Barrier, Threads};
use libc::{c_void, size_t};

/// The host's processor.
pub const GGML_TOPK_BACKEND_CPU: u32 = 0;
/// The calling thread's current NVIDIA device.
pub const GGML_TOPK_BACKEND_CUDA: u32 = 1;
/// The calling thread's current AMD device.
pub const GGML_TOPK_BACKEND_HIP: u32 = 2;
/// The calling thread's current Moore Threads device.
pub const GGML_TOPK_BACKEND_MUSA: u32 = 3;
/// The GPU kernels on host memory, with 32 lanes a warp.
pub const GGML_TOPK_BACKEND_EMU32: u32 = 4;
/// The GPU kernels on host memory, with 64 lanes a warp.
pub const GGML_TOPK_BACKEND_EMU64: u32 = 5;

/// Never launch thread block clusters, whose sizes a graph update leaves stale.
pub const GGML_TOPK_FLAG_NO_CLUSTERS: u32 = 1;
/// Never use programmatic dependent launch.
pub const GGML_TOPK_FLAG_NO_DEPENDENT_LAUNCH: u32 = 2;
/// Run the code for the capacity, however short a row's length is.
pub const GGML_TOPK_FLAG_PLAIN_ROUTE: u32 = 4;
/// Never use Hopper's warpgroup products.
pub const GGML_TOPK_FLAG_NO_WARPGROUPS: u32 = 8;
/// Use no more shared memory than a consumer card with the same MMA: 99 KB a block, 64 with Turing's and 48 with none.
pub const GGML_TOPK_FLAG_SMALL_SHARED_MEMORY: u32 = 16;

/// The alignment that scratch must have.
pub const GGML_TOPK_SCRATCH_ALIGNMENT: u32 = 16;

/// Where a call runs, and with what. Zero it and set `size`: that alone means the calling CPU thread.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct ggml_topk_exec {
    /// `sizeof(ggml_topk_exec)`.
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
