//! Runs plans on a GPU or in the emulator.

#[cfg(feature = "emu")]
pub mod emu;
#[cfg(topk_gpu)]
mod runtime;

use crate::error::{Error, Result};
use crate::exec::Exec;
use crate::indexer::abi::{Carry, Scoring};
use crate::plan::Plan;
use crate::plan::abi::{Call, Device, Extra, Launch};
use crate::problem::{Buffers, Shape};
use crate::{Algo, Backend, built};
use libc::c_void;
use std::ptr::from_ref;

/// What a kernel takes.
#[derive(Clone, Copy)]
pub(crate) enum Argument<'a> {
    Call(&'a Call),
    Scoring(&'a Scoring),
    Carry(&'a Carry),
}

impl Argument<'_> {
    #[cfg_attr(not(any(topk_gpu, feature = "emu")), expect(dead_code, reason = "nothing runs kernels"))]
    fn address(self) -> *const c_void {
        match self {
            Self::Call(call) => from_ref(call).cast(),
            Self::Scoring(scoring) => from_ref(scoring).cast(),
            Self::Carry(carry) => from_ref(carry).cast(),
        }
    }
}

/// What runs kernels.
trait Target {
    fn device(&self) -> Result<Device>;

    /// # Safety
    /// As for the function `launch`.
    unsafe fn launch(&self, launch: &Launch, argument: Argument, exec: &Exec) -> Result<()>;

    /// Comes before each batch, which must expect garbage in its scratch.
    ///
    /// # Safety
    /// The scratch has that many bytes.
    unsafe fn soil(&self, _scratch: *mut u8, _bytes: usize) {}
}

/// `backend` was built.
fn target(backend: Backend) -> &'static dyn Target {
    match backend {
        #[cfg(topk_gpu)]
        Backend::Cuda | Backend::Hip | Backend::Musa => &runtime::Runtime,
        #[cfg(feature = "emu")]
        Backend::Emu32 => &emu::WIDTH_32,
        #[cfg(feature = "emu")]
        Backend::Emu64 => &emu::WIDTH_64,
        _ => unreachable!("the {backend} backend has no kernels"),
    }
}

pub(crate) fn plan(shape: &Shape, exec: &Exec) -> Result<Plan> {
    let algo = built::resolve(exec.backend, shape.algo)?;
    Ok(Plan::new(shape, algo, exec.flags, &target(exec.backend).device()?))
}

/// The device of an op that has only radix kernels.
pub(crate) fn radix_device(op: &str, exec: &Exec) -> Result<Device> {
    built::resolve(exec.backend, Algo::Radix)
        .map_err(|error| Error::new(error.status(), format!("{op} cannot run: {error}")))?;
    target(exec.backend).device()
}

/// # Safety
/// The launch was planned for the backend's device, its kernel takes this argument, and the argument's memory
/// is the backend's.
pub(crate) unsafe fn launch(launch: &Launch, argument: Argument, exec: &Exec) -> Result<()> {
    // SAFETY: the caller's promise.
    unsafe { target(exec.backend).launch(launch, argument, exec) }
}

/// # Safety
/// As for `dispatch::top_k`, with checked buffers and the scratch that `plan` needs.
pub(crate) unsafe fn run(
    plan: &Plan,
    shape: &Shape,
    buffers: &Buffers,
    extra: Extra,
    exec: &Exec,
) -> Result<()> {
    let Shape { format, order, extents: [inner, middle, _], cols, k, .. } = *shape;
    for first_row in (0..shape.rows).step_by(plan.batch as usize) {
        let rows = plan.batch.min(shape.rows - first_row);
        // SAFETY: the caller's promise.
        unsafe { target(exec.backend).soil(exec.scratch, plan.scratch_size) };
        for step in plan.steps() {
            let launch = Launch {
                kernel: step.kernel,
                format,
                blocks: plan.blocks(step, rows),
                threads: step.threads,
                shared_bytes: step.shared_bytes,
                dependent: plan.dependent_launch.into(),
            };
            let call = Call {
                buffers: *buffers,
                extents: [inner, middle],
                first_row,
                rows,
                scratch: exec.scratch,
                scratch_size: plan.scratch_size as u64,
                cols,
                k,
                order,
                layout: step.layout,
                extra,
            };
            // SAFETY: the caller's promise.
            unsafe { self::launch(&launch, Argument::Call(&call), exec)? };
        }
    }
    Ok(())
}
