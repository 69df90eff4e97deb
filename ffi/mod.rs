//! The C API. `include/ggml-topk.h` is generated from this folder.

#![allow(non_camel_case_types)]

mod attend;
mod boundary;
mod cells;
mod constants;
mod draft;
mod exec;
mod gather;
#[cfg(feature = "ggml")]
mod ggml;
mod indexer;
mod info;
mod request;
mod sample;
mod topk;

pub use attend::*;
pub use boundary::{ggml_topk_last_error, ggml_topk_status_message};
pub use cells::*;
pub use constants::*;
pub use draft::*;
pub use exec::ggml_topk_exec;
pub use gather::*;
#[cfg(feature = "ggml")]
pub use ggml::*;
pub use indexer::*;
pub use info::*;
pub use request::*;
pub use sample::*;
pub use topk::*;
