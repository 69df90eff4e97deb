//! The enumerations of the API. Each has a stable number, for C, and a name, for people.

use crate::error::{Error, Result, Status, ensure_known};
use std::{fmt, str::FromStr};

/// Gives an enumeration its list, its names, and conversions from its numbers and its names.
macro_rules! names {
    ($name:ident, $noun:literal: $($variant:ident $text:literal),+) => {
        impl $name {
            /// Every variant.
            pub const ALL: &[Self] = &[$(Self::$variant),+];

            /// The name that the command line and messages use.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ }
            }
        }

        impl TryFrom<u32> for $name {
            type Error = Error;

            fn try_from(code: u32) -> Result<Self> {
                let found = Self::ALL.iter().copied().find(|&variant| variant as u32 == code);
                found.ok_or_else(|| Error::new(Status::InvalidArgument, format!("unknown {} {code}", $noun)))
            }
        }

        impl FromStr for $name {
            type Err = Error;

            fn from_str(text: &str) -> Result<Self> {
                Self::ALL.iter().copied().find(|variant| variant.name() == text).ok_or_else(|| {
                    let message = format!("unknown {} `{text}`: use {}", $noun, [$($text),+].join(", "));
                    Error::new(Status::InvalidArgument, message)
                })
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.name())
            }
        }
    };
}

/// Where a call runs.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Backend {
    /// The host's processor.
    Cpu = 0,
    /// The calling thread's current NVIDIA device.
    Cuda = 1,
    /// The calling thread's current AMD device.
    Hip = 2,
    /// The calling thread's current Moore Threads device.
    Musa = 3,
    /// The GPU kernels on host memory, with 32 lanes a warp.
    Emu32 = 4,
    /// The GPU kernels on host memory, with 64 lanes a warp.
    Emu64 = 5,
}
names! { Backend, "backend": Cpu "cpu", Cuda "cuda", Hip "hip", Musa "musa", Emu32 "emu32", Emu64 "emu64" }

/// The type of the input's cells.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Format {
    /// IEEE single precision.
    #[default]
    F32 = 0,
    /// IEEE half precision.
    F16 = 1,
    /// The upper half of an `f32`.
    Bf16 = 2,
}
names! { Format, "type": F32 "f32", F16 "f16", Bf16 "bf16" }

/// The order of a row's winners in the output.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Order {
    /// Whichever is fastest. It may change from run to run.
    Any = 0,
    /// The ranking: best first.
    Value = 1,
    /// Ascending index.
    Index = 2,
}
names! { Order, "order": Any "any", Value "value", Index "index" }

/// The algorithm of a GPU or emulated call. The CPU backend has only `Auto`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Algo {
    /// The fastest that was built.
    Auto = 0,
    /// The tuned selection.
    Radix = 1,
    /// A portable sort.
    Argsort = 2,
    /// CUB's `DeviceTopK`, a row at a time.
    Cub = 3,
}
names! { Algo, "algorithm": Auto "auto", Radix "radix", Argsort "argsort", Cub "cub" }

/// What a draft's probabilities sum to 1 over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum Normalize {
    /// The whole row.
    Row = 0,
    /// The k winners, as in llama.cpp's drafting.
    Winners = 1,
}
names! { Normalize, "normalisation": Row "row", Winners "winners" }

/// How the sampler runs. Every path gives the same bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum SamplePath {
    /// The fastest.
    Auto = 0,
    /// GPU: a block for each row, with no scratch. CPU: as `Auto`.
    OneBlock = 1,
    /// No shortcuts and no scratch. GPU: passes over the row by one block. CPU: a sort, which allocates.
    Reference = 2,
}
names! { SamplePath, "path": Auto "auto", OneBlock "one-block", Reference "reference" }

/// How the rows of a KV cache are stored. The numbers and the layouts are ggml's.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[repr(u32)]
pub enum KeyType {
    /// IEEE single precision.
    F32 = 0,
    /// IEEE half precision.
    F16 = 1,
    /// Blocks of 32 four-bit levels, with a scale.
    Q4_0 = 2,
    /// The same, with a minimum too.
    Q4_1 = 3,
    /// Blocks of 32 five-bit levels, with a scale.
    Q5_0 = 6,
    /// The same, with a minimum too.
    Q5_1 = 7,
    /// Blocks of 32 signed bytes, with a scale.
    Q8_0 = 8,
    /// Blocks of 32 four-bit levels that are spaced unevenly, with a scale.
    Iq4Nl = 20,
    /// The upper half of an `f32`.
    Bf16 = 30,
    /// Eight-bit floats, with four bits of exponent and no infinity.
    F8E4m3 = 43,
}
names! { KeyType, "key type": F32 "f32", F16 "f16", Q4_0 "q4_0", Q4_1 "q4_1", Q5_0 "q5_0", Q5_1 "q5_1", Q8_0 "q8_0", Bf16 "bf16", Iq4Nl "iq4_nl", F8E4m3 "f8_e4m3" }

impl Format {
    /// The bytes of one cell.
    pub const fn size(self) -> usize {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }
}

bitflags::bitflags! {
    /// Restrictions on how a GPU call runs. None changes its result, beyond attention's rounding. The C API takes
    /// their `bits`.
    #[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
    pub struct Flags: u32 {
        /// No restriction.
        const NONE = 0;
        /// Never launch thread block clusters, whose sizes a graph update leaves stale.
        const NO_CLUSTERS = 1;
        /// Never use programmatic dependent launch.
        const NO_DEPENDENT_LAUNCH = 2;
        /// Run the code for the capacity, however short a row's length is.
        const PLAIN_ROUTE = 4;
        /// Never use Hopper's warpgroup products.
        const NO_WARPGROUPS = 8;
        /// Use no more shared memory than a consumer card with the same MMA: 99 KB a block, 64 with Turing's and 48 with none.
        const SMALL_SHARED_MEMORY = 16;
    }
}

impl TryFrom<u32> for Flags {
    type Error = Error;

    fn try_from(bits: u32) -> Result<Self> {
        ensure_known("flags", bits.into(), Self::all().bits().into()).map(|()| Self::from_bits_retain(bits))
    }
}
