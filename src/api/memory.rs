//! Where a caller's arrays lie, and whether they are long enough.

use crate::cell::sealed::Sealed;
use crate::error::{Result, ensure};
use crate::exec::Exec;
use crate::ops::Op;
use crate::{Backend, SCRATCH_ALIGNMENT, TopK};
use std::cell::Cell;
use std::ptr::{null, null_mut};

/// Where a call's arrays lie: in slices, or in a device's buffers.
pub trait Memory: Sealed {
    /// A run of items there.
    type Array<T>: ?Sized;
}

/// Slices.
pub enum Host {}

impl Sealed for Host {}
impl Memory for Host {
    type Array<T> = [T];
}

/// A call's shape, and buffers that are long enough for it.
pub(super) type Located<O> = (O, <O as Op>::Buffers);

/// Finds the arrays of one kind of memory, and runs a call on them.
pub(super) trait Locate<'a, M: Memory> {
    fn read<T>(&mut self, name: &str, array: &'a M::Array<T>) -> Result<*const [T]>;
    fn write<T>(&mut self, name: &str, array: &'a mut M::Array<T>) -> Result<*mut [T]>;

    /// # Safety
    /// Every buffer is an array of this memory that is long enough, and is still borrowed.
    unsafe fn run<O: Op>(&mut self, settings: &TopK, call: Located<O>) -> Result<()>;

    /// The start of so many packed rows of so many elements, or null.
    fn input<T>(&mut self, name: &str, array: Option<&'a M::Array<T>>, size: [usize; 2]) -> Result<*const T> {
        let Some(array) = array else { return Ok(null()) };
        holding(name, self.read(name, array)?, size, size[1]).map(<*mut T>::cast_const)
    }

    fn output<T>(
        &mut self,
        name: &str,
        array: Option<&'a mut M::Array<T>>,
        size: [usize; 2],
    ) -> Result<*mut T> {
        let Some(array) = array else { return Ok(null_mut()) };
        holding(name, self.write(name, array)?, size, size[1])
    }
}

pub(super) struct Slices;

impl<'a> Locate<'a, Host> for Slices {
    fn read<T>(&mut self, _: &str, array: &'a [T]) -> Result<*const [T]> {
        Ok(array)
    }

    fn write<T>(&mut self, _: &str, array: &'a mut [T]) -> Result<*mut [T]> {
        Ok(array)
    }

    /// On the CPU or an emulator, with the scratch that the call asks for.
    unsafe fn run<O: Op>(&mut self, settings: &TopK, (op, buffers): Located<O>) -> Result<()> {
        let backend = settings.backend;
        let on_host = matches!(backend, Backend::Cpu | Backend::Emu32 | Backend::Emu64);
        ensure!(on_host, InvalidArgument, "slices are host memory, which the {backend} backend cannot read");

        let exec = settings.exec(backend);
        let scratch_size = op.scratch_size(&exec)?;
        // SAFETY: the caller's promise, and host backends finish before they return.
        with_scratch(scratch_size, |scratch| unsafe {
            op.call(&buffers, &Exec { scratch, scratch_size, ..exec })
        })
    }
}

/// A size as the C API takes it. One that is cut short here is still refused.
pub(super) fn wide(size: usize) -> i64 {
    (size as u64).min(1 << 62) as i64
}

/// The streams that a mask must hold.
pub(super) fn distinct_masks(streams: usize, mask_streams: usize) -> usize {
    if mask_streams == 0 { streams } else { mask_streams.min(streams) }
}

/// The start of an array, unless it is too short for so many rows of so many elements, `stride` apart.
pub(super) fn holding<T>(name: &str, array: *const [T], size: [usize; 2], stride: usize) -> Result<*mut T> {
    let ([rows, width], given) = (size, array.len());
    let needed = rows.checked_sub(1).map_or(0, |last| last as u128 * stride as u128 + width as u128);
    ensure!(given as u128 >= needed, InvalidArgument, "{name} has {given} elements, and needs {needed}");
    Ok(array as *mut T)
}

/// Calls `call` with `bytes` of aligned, initialised scratch. The thread keeps a small scratch for its next call,
/// as zeroing it again would take longer than sampling a token.
pub(crate) fn with_scratch<T>(bytes: usize, call: impl FnOnce(*mut u8) -> T) -> T {
    const MOST_KEPT: usize = 4 << 20;
    thread_local!(static KEPT: Cell<Vec<u8>> = Cell::default());

    let mut scratch = KEPT.try_with(Cell::take).unwrap_or_default();
    if scratch.len() < bytes + SCRATCH_ALIGNMENT {
        scratch = vec![0; bytes + SCRATCH_ALIGNMENT];
    }
    let start = scratch.as_mut_ptr();
    let outcome = call(start.wrapping_add(start.addr().wrapping_neg() % SCRATCH_ALIGNMENT));
    if scratch.len() <= MOST_KEPT {
        // A thread that is exiting keeps nothing.
        let _ = KEPT.try_with(|kept| kept.set(scratch));
    }
    outcome
}
