//! The ops. To add one, give it an `Op` and list that in `ALL`.

mod attend;
pub mod draft;
mod indexer;
mod logits;
pub mod sample;
pub mod topk;

use crate::op::Op;
use anyhow::{Context, Result};
use itertools::Itertools;

pub const ALL: &[Op] = &[topk::OP, draft::OP, sample::OP, indexer::OP, attend::ATTEND, attend::GATHER];

pub fn named(name: &str) -> Result<&'static Op> {
    ALL.iter().find(|op| op.name == name).with_context(|| format!("use one of {}", names()))
}

pub fn names() -> String {
    ALL.iter().map(|op| op.name).join(", ")
}
