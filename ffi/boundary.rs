//! Reading and writing what a caller points to.

use crate::error::{Result, ensure};

/// The name that the header gives a struct.
pub(super) fn name_of<T>() -> &'static str {
    std::any::type_name::<T>().rsplit("::").next().unwrap_or_default()
}

fn check_pointer<T>(name: impl Fn() -> &'static str, pointer: *const T) -> Result<()> {
    ensure!(!pointer.is_null(), NullPointer, "{} is null", name());
    ensure!(pointer.is_aligned(), Misaligned, "{} is not aligned to {} bytes", name(), align_of::<T>());
    Ok(())
}

/// Refuses a struct that was compiled from another version of the header.
pub(super) fn check_size<T>(size: usize) -> Result<()> {
    ensure!(
        size == size_of::<T>(),
        InvalidArgument,
        "the size of the {0} is {size}, not {1}: set it to sizeof({0}), check the status of its init, or recompile \
         with this library's ggml-topk.h",
        name_of::<T>(),
        size_of::<T>()
    );
    Ok(())
}

/// Copies a caller's struct, which starts with its size as a `u32`.
///
/// # Safety
/// `pointer` is null, misaligned, or readable for the size that it states.
#[inline(always)]
pub(super) unsafe fn read<T: Copy>(pointer: *const T) -> Result<T> {
    check_pointer(name_of::<T>, pointer)?;
    // SAFETY: the caller's promise, and the rest is read only if the size is that of a `T`.
    unsafe { check_size::<T>(pointer.cast::<u32>().read() as usize).map(|()| pointer.read()) }
}

/// # Safety
/// `pointer` is null, misaligned or writable.
pub(super) unsafe fn write<T>(name: &'static str, pointer: *mut T, value: T) -> Result<()> {
    check_pointer(|| name, pointer)?;
    // SAFETY: what is left of the caller's promise is that it is writable.
    unsafe { pointer.write(value) };
    Ok(())
}
