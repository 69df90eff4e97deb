//! Drafting and sampling: top-k over a vocabulary, and what follows it.

pub(crate) mod cpu;
mod math;
pub(crate) mod problem;
pub(crate) mod reference;
mod rules;
