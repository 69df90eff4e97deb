//! Inputs that several ops share.

pub mod data;
pub mod matrix;
