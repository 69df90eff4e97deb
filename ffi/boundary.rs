//! What every entry shares: no panic gets out, errors are kept for the thread, and structs may grow.

use super::{GGML_TOPK_OK, ggml_topk_exec, ggml_topk_status};
use crate::error::{Error, Result, Status, ensure};
use crate::exec::Exec;
use crate::ops::Op;
use libc::c_char;
use std::cell::RefCell;
use std::ffi::CString;
use std::mem::MaybeUninit;
use std::panic::{AssertUnwindSafe, catch_unwind};

thread_local!(static LAST_ERROR: RefCell<CString> = RefCell::default());

/// Runs the body of an entry.
pub(super) fn guard(body: impl FnOnce() -> Result<()>) -> ggml_topk_status {
    let outcome = catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|panic| {
        let cause =
            panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        Err(Error::new(Status::Internal, format!("internal error: {}", cause.unwrap_or("a panic"))))
    });
    let Err(error) = outcome else { return GGML_TOPK_OK };
    // A thread that is exiting has lost its storage, and still gets the status.
    let _ = LAST_ERROR.try_with(|last| last.replace(CString::new(error.to_string()).unwrap_or_default()));
    error.status() as ggml_topk_status
}

/// A struct that starts with its own size, and gains fields at its end only.
///
/// # Safety
/// The first field is a `u32`, and all zeros is a valid value.
pub(super) unsafe trait Growable: Sized {
    const NAME: &str;
    /// The size in the first release: the least that a caller may state.
    const FIRST_SIZE: usize;

    /// Refuses a pointer or a size that no version of the struct has.
    fn check(pointer: *const Self, size: impl FnOnce() -> usize) -> Result<usize> {
        const MAX_SIZE: usize = 4096;
        let name = Self::NAME;
        ensure!(!pointer.is_null(), NullPointer, "the {name} is null");
        ensure!(
            pointer.is_aligned(),
            Misaligned,
            "the {name} is not aligned to {} bytes",
            align_of::<Self>()
        );
        let size = size();
        // Any other size would cut a field in two.
        let whole_fields =
            size.is_multiple_of(align_of::<Self>()) || size == Self::FIRST_SIZE || size > size_of::<Self>();
        let known = (Self::FIRST_SIZE..=MAX_SIZE).contains(&size) && whole_fields;
        ensure!(
            known,
            InvalidArgument,
            "the size of the {name} is {size}: set it to sizeof({name}), or check the status of its init"
        );
        Ok(size)
    }

    /// Copies a caller's struct of any version. Fields that it lacks are zero.
    ///
    /// # Safety
    /// `pointer` is null, misaligned, or readable for the size that it states.
    #[inline(always)]
    unsafe fn read(pointer: *const Self) -> Result<Self> {
        // SAFETY: `check` asks for the size only once the pointer is known to be readable.
        let size = Self::check(pointer, || unsafe { pointer.cast::<u32>().read() } as usize)?;
        let known = size.min(size_of::<Self>());
        // SAFETY: the caller's struct has `size` bytes.
        let newer = unsafe { std::slice::from_raw_parts(pointer.cast::<u8>().add(known), size - known) };
        let unused = newer.iter().all(|&byte| byte == 0);
        ensure!(unused, Unsupported, "the {} sets fields that this version of the library lacks", Self::NAME);
        let mut copy = MaybeUninit::<Self>::zeroed();
        // SAFETY: both sides have `known` bytes, and zeros are valid for the rest.
        unsafe {
            copy.as_mut_ptr().cast::<u8>().copy_from_nonoverlapping(pointer.cast(), known);
            Ok(copy.assume_init())
        }
    }

    /// Fills a caller's struct of any version. Fields that this version lacks are zero.
    ///
    /// # Safety
    /// `pointer` is null, misaligned, or writable for `size` bytes.
    unsafe fn write(self, pointer: *mut Self, size: usize) -> Result<()> {
        Self::check(pointer, || size)?;
        // SAFETY: the caller's struct has `size` bytes, and starts with a `u32`.
        unsafe {
            pointer.cast::<u8>().write_bytes(0, size);
            pointer
                .cast::<u8>()
                .copy_from_nonoverlapping((&raw const self).cast(), size.min(size_of::<Self>()));
            pointer.cast::<u32>().write(size as u32);
        }
        Ok(())
    }
}

/// An op's arguments, as C states them. Each of its entries is one call of a function here.
pub(super) trait Descriptor: Growable {
    type Op: Op;

    fn shape(&self) -> Result<Self::Op>;
    fn buffers(&self) -> <Self::Op as Op>::Buffers;

    /// Fills a caller's descriptor. A failure sets its size to 0, so that no call runs what it held before.
    ///
    /// # Safety
    /// `desc` is null, misaligned, or writable for `size` bytes.
    unsafe fn init(desc: *mut Self, size: usize, packed: impl FnOnce() -> Result<Self>) -> ggml_topk_status {
        let status = guard(|| {
            let packed = packed()?;
            packed.shape()?;
            // SAFETY: the caller's promise.
            unsafe { packed.write(desc, size) }
        });
        if status != GGML_TOPK_OK && !desc.is_null() && desc.is_aligned() && size >= size_of::<u32>() {
            // SAFETY: the caller's promise, and the descriptor starts with its size.
            unsafe { desc.cast::<u32>().write(0) };
        }
        status
    }

    /// Stores what `question` says of a caller's descriptor.
    ///
    /// # Safety
    /// Each pointer is null, misaligned or valid.
    unsafe fn query<T>(
        desc: *const Self,
        exec: *const ggml_topk_exec,
        (name, to): (&str, *mut T),
        question: impl FnOnce(&Self, &Exec) -> Result<T>,
    ) -> ggml_topk_status {
        // SAFETY: the caller's promise.
        guard(|| unsafe {
            answer(name, to, question(&Self::read(desc)?, &ggml_topk_exec::read(exec)?.parse()?)?)
        })
    }

    /// # Safety
    /// As for `query`.
    unsafe fn scratch_size(
        desc: *const Self,
        exec: *const ggml_topk_exec,
        bytes: *mut usize,
    ) -> ggml_topk_status {
        // SAFETY: the caller's promise.
        unsafe { Self::query(desc, exec, ("bytes", bytes), |desc, exec| desc.shape()?.scratch_size(exec)) }
    }

    /// # Safety
    /// As for `query`, and for `Op::call`.
    #[inline(always)]
    unsafe fn call(desc: *const Self, exec: *const ggml_topk_exec) -> ggml_topk_status {
        // SAFETY: the caller's promise.
        guard(|| unsafe {
            let (desc, exec) = (Self::read(desc)?, ggml_topk_exec::read(exec)?.parse()?);
            desc.shape()?.call(&desc.buffers(), &exec)
        })
    }
}

/// Stores the answer of a query.
///
/// # Safety
/// `pointer` is null, misaligned or writable.
pub(super) unsafe fn answer<T>(name: &str, pointer: *mut T, value: T) -> Result<()> {
    ensure!(!pointer.is_null(), NullPointer, "{name} is null");
    ensure!(pointer.is_aligned(), Misaligned, "{name} is not aligned to {} bytes", align_of::<T>());
    // SAFETY: what is left of the caller's promise is that it is writable.
    unsafe { pointer.write(value) };
    Ok(())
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
    let other = if status == GGML_TOPK_OK { c"success" } else { c"unknown status" };
    let known = Status::MESSAGES.iter().find(|entry| entry.0 as ggml_topk_status == status);
    known.map_or(other, |entry| entry.1).as_ptr()
}
