//! The safe Rust API: a builder for each op, over slices. `cuda.rs` adds the same over cudarc's buffers.

/// Gives a builder a method that sets each of these fields.
macro_rules! setters {
    ($($(#[$doc:meta])+ $name:ident: $type:ty,)+) => {$(
        $(#[$doc])+
        pub fn $name(self, $name: $type) -> Self {
            Self { $name, ..self }
        }
    )+};
}

/// Gives a builder these settings of the `TopK` that it holds as `top`.
macro_rules! settings_of_top {
    ($($name:ident: $type:ty),+) => {$(
        #[doc = concat!("As [`TopK::", stringify!($name), "`].")]
        pub fn $name(self, $name: $type) -> Self {
            Self { top: self.top.$name($name), ..self }
        }
    )+};
}

mod attention;
#[cfg(topk_cuda)]
mod cuda;
mod draft;
mod host_cache;
mod indexer;
mod memory;
mod sampler;
mod topk;

pub use attention::{Attention, Heads, List, Slots};
#[cfg(topk_cuda)]
pub use cuda::Cuda;
pub use draft::Draft;
pub use host_cache::{NewRows, WorkingSet};
pub use indexer::{Indexer, IndexerInputs};
pub(crate) use memory::with_scratch;
pub use memory::{Host, Memory};
pub use sampler::{Batch, Sampler};
pub use topk::TopK;
