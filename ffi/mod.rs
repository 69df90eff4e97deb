//! The C API. Every op is called in the same four steps:
//!
//! 1. Its `_desc_init` fills a descriptor of `size` bytes for packed arrays, and leaves the buffers null. If it fails,
//!    it sets `desc->size` to 0, and every call refuses the descriptor.
//! 2. You set the buffers, and any size, stride or option that differs.
//! 3. Its `_scratch_size` stores in `bytes` the scratch that the call needs on the device that a `ggml_topk_exec`
//!    names. It needs no buffers, strides, stream or scratch yet.
//! 4. You give the `ggml_topk_exec` that scratch, and call the op.
//!
//! A GPU call only queues work on the stream: it never allocates or synchronises, and may be captured in a graph. A
//! refused call writes nothing, and `ggml_topk_last_error` names the cause. Enumerators are plain integers, so that a
//! stray one is refused and not trusted.
//!
//! # Safety
//! Each pointer that a function takes is null or valid. The buffers and the scratch of a call have the stated extents,
//! in the backend's memory, until the work is done.

#![allow(non_camel_case_types)]
#![allow(clippy::missing_safety_doc, reason = "every entry has the conditions above")]

mod attend;
mod boundary;
mod cache;
mod cells;
mod descriptor;
mod draft;
mod exec;
mod gather;
mod host_cache;
mod indexer;
mod info;
mod request;
mod sample;
mod self_test;
mod status;
mod strides;
mod topk;
mod working_set;

pub(crate) use descriptor::Descriptor;
pub use {
    attend::*, cache::*, cells::*, draft::*, exec::*, gather::*, host_cache::*, indexer::*, info::*,
    request::*, sample::*, self_test::*, status::*, strides::*, topk::*, working_set::*,
};
