//! What the entries of every op do.

use super::boundary::{check_size, name_of, read, write};
use super::status::guard;
use super::{GGML_TOPK_OK, ggml_topk_exec, ggml_topk_status};
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Op;

/// An op's arguments, as C states them. Each of its entries is one call of a function here.
///
/// # Safety
/// The struct starts with its size, as a `u32`.
pub(crate) unsafe trait Descriptor: Copy {
    type Op: Op;

    /// The checked sizes, and the buffers with every stride worked out.
    fn parse(&self) -> Result<(Self::Op, <Self::Op as Op>::Buffers)>;

    fn scratch_size(&self, exec: &Exec) -> Result<usize> {
        self.parse()?.0.scratch_size(exec)
    }
}

/// Fills a caller's descriptor. A failure sets its size to 0, so that no call runs what it held before.
///
/// # Safety
/// `desc` is null, misaligned, or writable for `size` bytes.
pub(super) unsafe fn init<D: Descriptor>(
    desc: *mut D,
    size: usize,
    packed: impl FnOnce() -> Result<D>,
) -> ggml_topk_status {
    let status = guard(|| {
        check_size::<D>(size)?;
        let packed = packed()?;
        packed.parse()?;
        // SAFETY: the caller's promise, and `size` is that of a `D`.
        unsafe { write(name_of::<D>(), desc, packed) }
    });
    if status != GGML_TOPK_OK && size >= size_of::<u32>() {
        // SAFETY: the caller's promise, and the descriptor starts with its size.
        let _ = unsafe { write("size", desc.cast::<u32>(), 0) };
    }
    status
}

/// Runs `body` on copies of a caller's structs.
///
/// # Safety
/// Each pointer is null, misaligned or valid.
#[inline(always)]
pub(super) unsafe fn enter<D: Descriptor>(
    desc: *const D,
    exec: *const ggml_topk_exec,
    body: impl FnOnce(&D, &Exec) -> Result<()>,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    guard(|| unsafe { body(&read(desc)?, &read(exec)?.parse()?) })
}

/// # Safety
/// As for `enter`.
pub(super) unsafe fn scratch_size<D: Descriptor>(
    desc: *const D,
    exec: *const ggml_topk_exec,
    bytes: *mut usize,
) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { enter(desc, exec, |desc, exec| write("bytes", bytes, desc.scratch_size(exec)?)) }
}

/// # Safety
/// As for `enter`, and for `Op::call`.
#[inline(always)]
pub(super) unsafe fn call<D: Descriptor>(desc: *const D, exec: *const ggml_topk_exec) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    unsafe { enter(desc, exec, |desc, exec| desc.parse().and_then(|(op, buffers)| op.call(&buffers, exec))) }
}
