//! How a KV cache is stored, for the indexer, attention and gather.

use crate::KeyType;
use crate::error::{Error, Result, Status};

/// The key types have ggml's numbers, so a tensor's `type` can be passed as it is.
pub const GGML_TOPK_KEY_F32: u32 = 0;
/// IEEE half precision.
pub const GGML_TOPK_KEY_F16: u32 = 1;
/// ggml's `block_q4_0`.
pub const GGML_TOPK_KEY_Q4_0: u32 = 2;
/// ggml's `block_q4_1`.
pub const GGML_TOPK_KEY_Q4_1: u32 = 3;
/// ggml's `block_q5_0`.
pub const GGML_TOPK_KEY_Q5_0: u32 = 6;
/// ggml's `block_q5_1`.
pub const GGML_TOPK_KEY_Q5_1: u32 = 7;
/// ggml's `block_q8_0`.
pub const GGML_TOPK_KEY_Q8_0: u32 = 8;
/// ggml's `block_iq4_nl`.
pub const GGML_TOPK_KEY_IQ4_NL: u32 = 20;
/// The upper half of a float.
pub const GGML_TOPK_KEY_BF16: u32 = 30;
/// Eight-bit floats, with four bits of exponent and no infinity.
pub const GGML_TOPK_KEY_F8_E4M3: u32 = 43;

/// ggml has more types, so an unknown one is declined and not called invalid.
pub(super) fn parse_key_type(code: u32) -> Result<KeyType> {
    KeyType::try_from(code).map_err(|error| Error::new(Status::Unsupported, error.to_string()))
}
