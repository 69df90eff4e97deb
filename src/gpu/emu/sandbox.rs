//! Runs a call whose kernels were broken on purpose in a child process, where their stray writes harm nothing.

use crate::error::{Error, Result, Status, ensure};
use crate::span::Span;
use std::io::{self, Read, Write};
use std::slice::from_raw_parts_mut;

const MOST_SECONDS: u32 = 120;

/// Copies back the outputs that `call` wrote. A crash becomes an error.
///
/// # Safety
/// The outputs are initialised host memory that nothing else uses.
pub(super) unsafe fn run(outputs: &[Span], call: &dyn Fn() -> Result<()>) -> Result<()> {
    let failed = |error: io::Error| Error::new(Status::Internal, format!("the sandbox failed: {error}"));
    // SAFETY: the caller's promise, and no empty span is followed.
    let bytes = |span: &Span| unsafe { from_raw_parts_mut(span.bytes.start as *mut u8, span.bytes.len()) };
    let mut outputs = outputs.iter().filter(|span| !span.bytes.is_empty()).map(bytes);
    let (mut from_child, mut to_parent) = io::pipe().map_err(failed)?;
    // SAFETY: the child needs no lock but the allocator's, which `fork` keeps whole, and it never returns.
    let child = unsafe { libc::fork() };
    if child == 0 {
        // SAFETY: it only sets this process's timer.
        unsafe { libc::alarm(MOST_SECONDS) };
        let message = std::panic::catch_unwind(std::panic::AssertUnwindSafe(call))
            .map_or("a panic".into(), |outcome| outcome.err().map_or(String::new(), |e| e.to_string()));
        let sent = outputs.try_for_each(|bytes| to_parent.write_all(bytes));
        let sent = sent.and_then(|()| to_parent.write_all(message.as_bytes()));
        // SAFETY: it ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(sent.is_err().into()) };
    }
    if child < 0 {
        return Err(failed(io::Error::last_os_error()));
    }

    drop(to_parent);
    let (mut message, mut status) = (String::new(), 0);
    let received = outputs.try_for_each(|bytes| from_child.read_exact(bytes));
    let received = received.and_then(|()| from_child.read_to_string(&mut message));
    // SAFETY: a reference.
    unsafe { libc::waitpid(child, &mut status, 0) };
    ensure!(status != libc::SIGALRM, Internal, "the sandbox timed out");
    ensure!(received.is_ok() && status == 0, Device, "the kernel crashed without its barrier");
    ensure!(message.is_empty(), Device, "{message}");
    Ok(())
}
