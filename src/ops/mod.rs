//! The ops, and the one way into them: plan the call, check its buffers, then run the plan.

pub(crate) mod attend;
pub(crate) mod cache;
pub(crate) mod draft;
mod exp2;
pub(crate) mod gather;
pub(crate) mod host_cache;
pub(crate) mod indexer;
pub(crate) mod sample;
#[cfg(test)]
mod tests;
pub(crate) mod topk;

use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::Gpu;
use crate::span::{Span, Spans};
use crate::workers::Threads;
use crate::{Backend, switch};
use once_cell::sync::Lazy;
use std::io::Write;

/// The shape of one call: its checked sizes, types and options. A plan follows from the shape alone, so a
/// scratch query and the call agree.
pub(crate) trait Op {
    /// The caller's pointers and strides.
    type Buffers;

    /// For the log and for messages.
    fn describe(&self) -> String;
    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<Self::Buffers>>;
    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<Self::Buffers>>;

    /// The bytes that the call writes, and those that it reads. Refuses null, misaligned and overflowing buffers.
    fn spans(&self, buffers: &Self::Buffers, backend: Backend) -> Result<(impl Spans, impl Spans)>;

    fn scratch_size(&self, exec: &Exec) -> Result<usize> {
        Ok(match exec.backend {
            Backend::Cpu => self.plan_cpu(exec.threads)?.scratch_size(),
            _ => self.plan_gpu(Gpu::open(exec)?)?.scratch_size(),
        })
    }

    /// # Safety
    /// The buffers and the scratch are initialised memory of `exec.backend` with the stated extents, and stay so
    /// until the work is done.
    unsafe fn call(&self, buffers: &Self::Buffers, exec: &Exec) -> Result<()> {
        // SAFETY: the caller's promise.
        unsafe {
            match exec.backend {
                Backend::Cpu => check_and_run(self, &self.plan_cpu(exec.threads)?, buffers, exec, *LOGGING),
                _ => check_and_run(self, &self.plan_gpu(Gpu::open(exec)?)?, buffers, exec, *LOGGING),
            }
        }
    }
}

/// How one call will run on one backend.
pub(crate) trait Plan<Buffers> {
    /// For the log.
    fn describe(&self) -> String;
    fn scratch_size(&self) -> usize;

    /// # Safety
    /// As for `Op::call`, with buffers that were checked and at least `scratch_size` bytes of scratch.
    unsafe fn run(&self, buffers: &Buffers, exec: &Exec) -> Result<()>;
}

/// A plan that is one function. Only `Plan::run` calls that, so it may rely on the promise made there.
pub(crate) fn plan_of<B>(
    name: impl ToString,
    scratch: usize,
    run: impl Fn(&B, &Exec) -> Result<()>,
) -> impl Plan<B> {
    struct Function<N, R>(N, usize, R);
    impl<B, N: ToString, R: Fn(&B, &Exec) -> Result<()>> Plan<B> for Function<N, R> {
        fn describe(&self) -> String {
            self.0.to_string()
        }

        fn scratch_size(&self) -> usize {
            self.1
        }

        unsafe fn run(&self, buffers: &B, exec: &Exec) -> Result<()> {
            self.2(buffers, exec)
        }
    }
    Function(name, scratch, run)
}

/// With `GGML_TOPK_LOG=1` each of a host's own calls prints a line, which shows its users that they reach the library.
static LOGGING: Lazy<bool> =
    Lazy::new(|| std::env::var("GGML_TOPK_LOG").is_ok_and(|value| switch::is_on(&value)));

/// A plan's name, which is worked out only if the log wants it.
pub(crate) fn for_log(name: impl FnOnce() -> String) -> String {
    if *LOGGING { name() } else { String::new() }
}

/// # Safety
/// As for `Op::call`.
#[inline(always)]
pub(crate) unsafe fn check_and_run<O: Op + ?Sized>(
    op: &O,
    plan: &impl Plan<O::Buffers>,
    buffers: &O::Buffers,
    exec: &Exec,
    logged: bool,
) -> Result<()> {
    let scratch = exec.scratch_span(plan.scratch_size())?;
    let (written, read) = op.spans(buffers, exec.backend)?;
    let (written, read) = (written.as_ref(), read.as_ref());
    Span::ensure_apart(written, &scratch, read)?;
    if logged && exec.threads.leads() {
        let line = format!("ggml-topk: {} {} {}\n", exec.backend, op.describe(), plan.describe());
        // A closed stderr must not fail the call.
        let _ = std::io::stderr().write_all(line.as_bytes());
    }
    // SAFETY: the caller's promise, and the buffers were just checked.
    let run = || unsafe { plan.run(buffers, exec) };
    #[cfg(feature = "emu")]
    if matches!(exec.backend, Backend::Emu32 | Backend::Emu64) {
        // SAFETY: the caller's promise; an emulator's memory is the host's.
        return unsafe { crate::emu::watch(written, &scratch, read, &run) };
    }
    run()
}
