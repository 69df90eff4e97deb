//! Status codes, and errors that name their cause.

use std::fmt;

macro_rules! statuses {
    ($($name:ident = $code:literal: $message:literal,)+) => {
        /// The kind of a failure. The numbers are those of the C API and never change.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[non_exhaustive]
        #[repr(i32)]
        pub enum Status { $(#[doc = $message] $name = $code,)+ }

        /// What `ggml_topk_status_message` says of each code, with a terminator.
        pub(crate) const MESSAGES: &[(i32, &str)] = &[(0, "success\0"), $(($code, concat!($message, "\0"))),+];
    };
}

statuses! {
    InvalidArgument = 1: "an argument is out of range",
    NullPointer = 2: "a required pointer is null",
    Misaligned = 3: "a pointer or stride is misaligned",
    Overflow = 4: "a size overflows",
    Overlap = 5: "buffers overlap",
    ScratchTooSmall = 6: "the scratch is too small",
    NotBuilt = 7: "the backend or algorithm was not built",
    Unsupported = 8: "the request is not supported",
    NoDevice = 9: "there is no usable GPU",
    Device = 10: "the GPU runtime reported an error",
    Internal = 11: "internal error in ggml-topk",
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
pub(crate) fn count(name: &str, count: impl Into<i128>, most: u32) -> Result<u32> {
    let count = count.into();
    ensure!((0..=most.into()).contains(&count), InvalidArgument, "{name} is {count}, not from 0 to {most}");
    Ok(count as u32)
}

/// Refuses any bit that is not among the `known` ones.
pub(crate) fn ensure_known(name: &str, bits: u64, known: u64) -> Result<()> {
    ensure!(bits & !known == 0, InvalidArgument, "unknown {name} {:#x}", bits & !known);
    Ok(())
}
