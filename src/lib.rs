//! Fast, exact, low-memory top-k for ggml and llama.cpp.
//!
//! Larger values rank first, equal values by lower index, and NaN last, on every backend. Start at [`TopK`];
//! [`ffi`] is the C API.

#![warn(missing_docs)]

mod api;
mod built;
mod cell;
mod error;
mod exec;
#[path = "../ffi/mod.rs"]
pub mod ffi;
#[cfg(any(test, feature = "glue"))]
#[path = "../ggml-patches/glue/mod.rs"]
mod glue;
mod gpu;
mod keys;
mod ops;
mod options;
#[cfg(test)]
#[path = "../tests/support/random.rs"]
mod random;
pub mod reference;
mod self_test;
mod span;
mod switch;
mod tuning;
mod workers;

#[cfg(topk_cuda)]
pub use api::Cuda;
pub use api::{
    Attention, Batch, Draft, Heads, Host, Indexer, IndexerInputs, List, Memory, NewRows, Sampler, Slots,
    TopK, WorkingSet,
};
pub use built::{build_info, is_built};
pub use cell::Cell;
pub use error::{Error, Result, Status};
pub use exec::SCRATCH_ALIGNMENT;
pub use ffi::{Bias, Generator, Penalty, SampleParams};
pub use gpu::abi::MmaKind;
#[cfg(feature = "emu")]
pub use gpu::emu;
pub use half::{bf16, f16};
pub use ops::indexer::HEAD_SIZE;
pub use ops::topk::MAX_COLS;
pub use options::{Algo, Backend, Flags, Format, KeyType, Normalize, Order, SamplePath};
