//! Statuses.

use crate::error::{Error, MESSAGES, Result, Status};
use libc::c_char;
use std::cell::RefCell;
use std::ffi::{CStr, CString};
use std::panic::{AssertUnwindSafe, catch_unwind};

/// `GGML_TOPK_OK` or a `GGML_TOPK_ERROR_*`.
pub type ggml_topk_status = i32;

/// The call succeeded.
pub const GGML_TOPK_OK: ggml_topk_status = 0;
/// A size, stride, enumerator or flag is out of range.
pub const GGML_TOPK_ERROR_INVALID_ARGUMENT: ggml_topk_status = 1;
/// A required pointer is null.
pub const GGML_TOPK_ERROR_NULL_POINTER: ggml_topk_status = 2;
/// A pointer or stride is not a multiple of its element's alignment.
pub const GGML_TOPK_ERROR_MISALIGNED: ggml_topk_status = 3;
/// A buffer's extent does not fit the address space.
pub const GGML_TOPK_ERROR_OVERFLOW: ggml_topk_status = 4;
/// A buffer that is written shares bytes with another.
pub const GGML_TOPK_ERROR_OVERLAP: ggml_topk_status = 5;
/// The scratch is smaller than the query's answer.
pub const GGML_TOPK_ERROR_SCRATCH_TOO_SMALL: ggml_topk_status = 6;
/// The backend or algorithm was not compiled in.
pub const GGML_TOPK_ERROR_NOT_BUILT: ggml_topk_status = 7;
/// The request is valid, but this version or this device cannot serve it.
pub const GGML_TOPK_ERROR_UNSUPPORTED: ggml_topk_status = 8;
/// There is no usable GPU or driver.
pub const GGML_TOPK_ERROR_NO_DEVICE: ggml_topk_status = 9;
/// The GPU runtime reported an error.
pub const GGML_TOPK_ERROR_DEVICE: ggml_topk_status = 10;
/// A fault in this library.
pub const GGML_TOPK_ERROR_INTERNAL: ggml_topk_status = 11;

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Runs the body of an entry. No panic gets out.
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> ggml_topk_status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let cause =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(Status::Internal, format!("internal error: {}", cause.unwrap_or("a panic"))))
    });
    let Err(error) = outcome else { return GGML_TOPK_OK };
    remember(CString::new(error.to_string()).unwrap_or_default());
    error.status() as ggml_topk_status
}

fn remember(cause: CString) {
    // A thread that is exiting has lost its storage, and still gets the status.
    let _ = LAST_ERROR.try_with(|last| last.replace(cause));
}

/// Names the cause of this thread's last failed call; empty if none has failed. The string lives until the
/// thread's next failure.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_last_error() -> *const c_char {
    LAST_ERROR.try_with(|last| last.borrow().as_ptr()).unwrap_or(c"".as_ptr())
}

/// A static description of a status.
#[unsafe(no_mangle)]
pub extern "C" fn ggml_topk_status_message(status: ggml_topk_status) -> *const c_char {
    let found = MESSAGES.iter().find(|entry| entry.0 == status);
    found.map_or("unknown status\0", |entry| entry.1).as_ptr().cast()
}

/// For inline code, such as that of ggml-topk-tensor.h: returns `status`, with a copy of `cause` as the last error.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_refuse(
    status: ggml_topk_status,
    cause: *const c_char,
) -> ggml_topk_status {
    // SAFETY: the caller's promise that it is a string, unless it is null.
    remember(if cause.is_null() { c"" } else { unsafe { CStr::from_ptr(cause) } }.into());
    status
}
