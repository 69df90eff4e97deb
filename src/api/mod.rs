//! The safe Rust API: a builder for each op, over slices. `cuda.rs` adds the same over cudarc's buffers.

mod attention;
#[cfg(topk_cuda)]
mod cuda;
mod draft;
mod indexer;
mod memory;
mod sampler;
mod topk;

pub use attention::{Attention, Heads, List, Slots};
#[cfg(topk_cuda)]
pub use cuda::Cuda;
pub use draft::Draft;
pub use indexer::{Indexer, IndexerInputs};
pub use memory::{Host, Memory};
pub use sampler::{Batch, Sampler};
pub use topk::TopK;
