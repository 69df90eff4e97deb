//! Inputs in host memory.

pub mod data;
pub mod indexer;
pub mod matrix;
