//! The Rust types that a row may hold.

use crate::Format;
use half::{bf16, f16};

pub(crate) mod sealed {
    pub trait Sealed {}
}

/// A cell of the input: `f32`, [`f16`](struct@f16) or [`bf16`].
pub trait Cell: sealed::Sealed + Copy + Send + Sync + Into<f32> + 'static {
    /// The same type, as a value.
    const FORMAT: Format;
}

macro_rules! cell {
    ($($type:ty: $format:ident),+) => {$(
        impl sealed::Sealed for $type {}
        impl Cell for $type {
            const FORMAT: Format = Format::$format;
        }
    )+};
}
cell!(f32: F32, f16: F16, bf16: Bf16);

/// Runs `$body` with `$cell` as the type that `$format` names, compiled for the instruction set of `$level`.
macro_rules! with_cell {
    ($level:expr, $format:expr, $simd:pat, $cell:ident => $body:expr) => {
        with_cell!($level, $format, $simd, $cell => $body, F32: f32, F16: crate::f16, Bf16: crate::bf16)
    };
    ($level:expr, $format:expr, $simd:pat, $cell:ident => $body:expr, $($name:ident: $type:ty),+) => {
        match $format {
            $(crate::Format::$name => {
                type $cell = $type;
                fearless_simd::dispatch!($level, $simd => $body)
            })+
        }
    };
}
pub(crate) use with_cell;
