//! Inputs that several ops share.

pub mod cache;
pub mod data;
pub mod matrix;
