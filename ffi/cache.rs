//! How a KV cache is stored, for the indexer, attention and gather.

use super::strides::{resolve, resolve_row};
use crate::KeyType;
use crate::error::{Error, Result, Status};
use crate::ops::cache::abi::{Batch, Cache, CacheRows, PageTable, Visibility};
use libc::c_void;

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

/// A descriptor's cache of `cols` cells a stream, with its strides worked out. Each side has a start, the bytes of a
/// row, and its strides between cells, KV heads, streams and pages.
pub(super) fn cache(
    batch: Batch,
    cols: i64,
    pages: PageTable,
    sides: [(*const c_void, u32, [i64; 4]); 2],
) -> Cache {
    let (heads, page_size) =
        (batch.kv_heads.into(), if pages.count > 0 { 1 << pages.shift } else { cols.max(1) });
    let counts = [heads, page_size, pages.count.into(), batch.streams.into()];
    let sides = sides.map(|(start, bytes, [cell, head, stream, page])| {
        let [head, cell] = resolve(bytes.into(), [heads, page_size], [head, cell]);
        let page = if page == 0 { cell.saturating_mul(page_size) } else { page };
        let [.., page, stream] = resolve(bytes.into(), counts, [head, cell, page, stream]);
        CacheRows { start: start.cast(), strides: [cell, head, stream, page] }
    });
    let stride = resolve_row((cols + page_size - 1) / page_size * 4, pages.stride);
    Cache { sides, pages: PageTable { stride, ..pages } }
}

/// What a descriptor's queries see of `cols` cells, with its strides worked out.
pub(super) fn visibility(batch: Batch, cols: i64, stated: Visibility) -> Visibility {
    let [queries, streams, sequences] = [batch.queries, batch.streams, stated.sequence_count].map(i64::from);
    let bit_rows = if sequences > 0 { sequences } else { queries };
    Visibility {
        mask_strides: resolve(2 * cols, [queries, streams], stated.mask_strides),
        visible_strides: resolve((cols + 31) / 32 * 4, [bit_rows, streams], stated.visible_strides),
        ..stated
    }
}
