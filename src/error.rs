//! Status codes, and errors that name their cause.

use std::ffi::CStr;
use std::fmt;

/// The kind of a failure. The numbers are those of the C API and never change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[repr(i32)]
pub enum Status {
    /// A size, stride, enumerator or flag is out of range.
    InvalidArgument = 1,
    /// A required pointer is null.
    NullPointer = 2,
    /// A pointer or stride is not a multiple of its element's alignment.
    Misaligned = 3,
    /// A buffer's extent does not fit the address space.
    Overflow = 4,
    /// A buffer that is written shares bytes with another.
    Overlap = 5,
    /// The scratch is smaller than the query's answer.
    ScratchTooSmall = 6,
    /// The backend or algorithm was not compiled in.
    NotBuilt = 7,
    /// The request is valid, but this version or this device cannot serve it.
    Unsupported = 8,
    /// There is no usable GPU or driver.
    NoDevice = 9,
    /// The GPU runtime reported an error.
    Device = 10,
    /// A fault in this library.
    Internal = 11,
}

impl Status {
    pub(crate) const MESSAGES: [(Status, &CStr); 11] = [
        (Status::InvalidArgument, c"an argument is out of range"),
        (Status::NullPointer, c"a required pointer is null"),
        (Status::Misaligned, c"a pointer or stride is misaligned"),
        (Status::Overflow, c"a size overflows"),
        (Status::Overlap, c"buffers overlap"),
        (Status::ScratchTooSmall, c"the scratch is too small"),
        (Status::NotBuilt, c"the backend or algorithm was not built"),
        (Status::Unsupported, c"the request is not supported"),
        (Status::NoDevice, c"there is no usable GPU"),
        (Status::Device, c"the GPU runtime reported an error"),
        (Status::Internal, c"internal error in ggml-topk"),
    ];
}

/// A refused or failed call.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    status: Status,
    message: String,
}

impl Error {
    pub(crate) fn new(status: Status, message: impl Into<String>) -> Self {
        Self { status, message: message.into() }
    }

    /// The kind of failure.
    pub fn status(&self) -> Status {
        self.status
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

/// The result of any call of this crate.
pub type Result<T> = std::result::Result<T, Error>;

/// Returns an error of the given status unless the condition holds.
macro_rules! ensure {
    ($condition:expr, $status:ident, $($message:tt)+) => {
        if !$condition {
            return Err($crate::Error::new($crate::Status::$status, format!($($message)+)));
        }
    };
}
pub(crate) use ensure;

/// Refuses a count that is negative or over `most`. It comes wide, so that no caller truncates it first.
pub(crate) fn count(name: &str, count: i128, most: u32) -> Result<u32> {
    ensure!((0..=most.into()).contains(&count), InvalidArgument, "{name} is {count}, not from 0 to {most}");
    Ok(count as u32)
}
