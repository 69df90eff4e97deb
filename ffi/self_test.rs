//! A test of an op on a card that may never have run it.

use super::boundary::read;
use super::status::guard;
use super::{ggml_topk_exec, ggml_topk_status};

/// `ggml_backend_topk`.
pub const GGML_TOPK_OP_TOP_K: u32 = 0;
/// `ggml_topk_draft`.
pub const GGML_TOPK_OP_DRAFT: u32 = 1;
/// `ggml_topk_sample`.
pub const GGML_TOPK_OP_SAMPLE: u32 = 2;
/// `ggml_topk_indexer`.
pub const GGML_TOPK_OP_INDEXER: u32 = 3;
/// `ggml_topk_attend`.
pub const GGML_TOPK_OP_ATTEND: u32 = 4;
/// `ggml_topk_gather`.
pub const GGML_TOPK_OP_GATHER: u32 = 5;
/// `ggml_topk_store`, and fetching into a working set.
pub const GGML_TOPK_OP_HOST_CACHE: u32 = 6;

/// The scratch of `ggml_topk_self_test`.
pub const GGML_TOPK_SELF_TEST_BYTES: u32 = 8_000_000;

/// Runs a few small calls of a `GGML_TOPK_OP_*` on a GPU, and compares them with the CPU's. It fails with
/// `GGML_TOPK_ERROR_DEVICE` if one cannot launch or is wrong. Unlike an op it waits for the stream, so it cannot be captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn ggml_topk_self_test(op: u32, exec: *const ggml_topk_exec) -> ggml_topk_status {
    // SAFETY: the caller's promise.
    guard(|| unsafe { crate::self_test::run(op, &read(exec)?.parse()?) })
}
