//! The commands that read and write NumPy files.

pub mod draft;
pub mod npy;
pub mod sample;
pub mod select;
