//! Where a call runs, and with what: the half of its arguments that every op shares.

use crate::error::{Result, ensure};
use crate::span::Span;
use crate::workers::Threads;
use crate::{Backend, Flags};
use libc::c_void;
use std::ptr::null_mut;

/// The alignment that scratch must have. ggml's pools and work buffers give at least this.
pub const SCRATCH_ALIGNMENT: usize = 16;

#[derive(Clone, Copy, Debug)]
pub(crate) struct Exec {
    pub backend: Backend,
    pub flags: Flags,
    #[cfg_attr(not(topk_gpu), expect(dead_code, reason = "only a real GPU has streams"))]
    pub stream: *mut c_void,
    pub scratch: *mut u8,
    pub scratch_size: usize,
    pub threads: Threads,
}

impl Exec {
    pub fn new(backend: Backend) -> Self {
        let (stream, scratch) = (null_mut(), null_mut());
        Self { backend, flags: Flags::NONE, stream, scratch, scratch_size: 0, threads: Threads::Own(1) }
    }

    /// The part of the scratch that a call needing `needed` bytes will write.
    pub fn scratch_span(&self, needed: usize) -> Result<Span> {
        let (given, enough) = (self.scratch_size, self.scratch_size >= needed);
        ensure!(enough, ScratchTooSmall, "the scratch has {given} bytes, and this call needs {needed}");
        Span::new("scratch", self.scratch, SCRATCH_ALIGNMENT, needed as i128, &[])
    }
}
