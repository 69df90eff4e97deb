//! A KV cache, and what each query sees of it, as the indexer, attention and gather tell their kernels.

use crate::KeyType;

/// The queries of a call. Each stream has its own queries and its own cache.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct Batch {
    pub kv_heads: u32,
    pub queries: u32,
    pub streams: u32,
    /// Stream s has the mask and the bits of stream s modulo this.
    pub mask_streams: u32,
}

/// How a key or a value is stored.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RowFormat {
    pub kind: KeyType,
    /// The numbers in a row.
    pub size: u32,
    pub bytes: u32,
}

/// An array with a row for each cell.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[repr(C)]
pub struct CacheRows {
    pub start: *const u8,
    /// Between the cells of a page, KV heads, streams and pages.
    pub strides: [i64; 4],
}

/// The page that holds each run of 2^`shift` cells. Without `entries`, a stream is one page of 2^31.
#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct PageTable {
    pub entries: *const i32,
    /// Between streams.
    pub stride: i64,
    pub shift: u32,
    /// Entries are clamped to this many pages.
    pub count: u32,
    /// The entries of a run: one, or in a working set one for each KV head.
    pub heads: u32,
}

#[derive(Clone, Copy, Debug, PartialEq)]
#[repr(C)]
pub struct Cache {
    /// The two sides of a cell: its key, and then its value, or for the indexer its key's scale.
    pub sides: [CacheRows; 2],
    pub pages: PageTable,
}

/// Which cells each query sees, and their bias. Any array may be null. `ggml_topk_indexer_desc` explains them.
#[derive(Clone, Copy, Debug, Default)]
#[repr(C)]
pub struct Visibility {
    pub mask: *const u16,
    pub mask_strides: [i64; 2],
    pub visible: *const u32,
    pub visible_strides: [i64; 2],
    pub sequences: *const i32,
    pub sequence_count: u32,
    pub starts: *const i32,
    pub lengths: *const i32,
}
