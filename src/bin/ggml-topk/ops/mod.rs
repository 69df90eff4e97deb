//! The ops. To add one, give it an `Op` and list that in `ALL`.

mod attend;
pub mod draft;
mod indexer;
mod logits;
pub mod sample;
pub mod topk;

use crate::op::{Case, Scope, Sweep};
use anyhow::{Context, Result};
use ggml_topk::{KeyType, Normalize};
use itertools::Itertools;

pub struct Op {
    /// What `--op` calls it.
    pub name: &'static str,
    /// Its part of the conformance table.
    pub cases: fn(Scope) -> Vec<Case>,
    /// A seed's case for the soak. All of its buffers together must fit in the soak's `ARENA_BYTES`.
    pub random_case: fn(u64) -> Case,
    /// The shapes that `bench` times without `--shape`.
    pub shapes: &'static str,
    /// The least k that `bench` accepts.
    pub least_k: usize,
    /// The columns of the table that `bench` prints.
    pub columns: &'static str,
    /// Times and verifies each combination of the options, and gives it a row of the table.
    pub bench: fn(&Sweep, &Options) -> Result<()>,
}

pub const ALL: &[Op] = &[topk::OP, draft::OP, sample::OP, indexer::OP, attend::ATTEND, attend::GATHER];

pub fn named(name: &str) -> Result<&'static Op> {
    ALL.iter().find(|op| op.name == name).with_context(|| format!("use one of {}", names()))
}

pub fn names() -> String {
    ALL.iter().map(|op| op.name).join(", ")
}

// The options of `bench` that only some ops have.
#[derive(clap::Args)]
#[command(next_help_heading = "indexer, attend and gather, whose rows are queries")]
pub struct Options {
    /// The heads of each query [default: 64,32,4 for the indexer, or else the model's]
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = clap::value_parser!(u16).range(1..))]
    heads: Vec<u16>,
    /// The cache's type: f16, bf16, f32, q8_0, q5_1, q5_0, q4_1, q4_0, iq4_nl or f8_e4m3
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "f16")]
    keys: Vec<KeyType>,
    /// Find the cells through a shuffled table, with this many to a page; 0 for none
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0")]
    page_size: Vec<u16>,
    #[command(flatten, next_help_heading = "indexer")]
    indexer: indexer::IndexerOptions,
    #[command(flatten, next_help_heading = "attend and gather")]
    attend: attend::AttendOptions,
    /// Divides the logits
    #[arg(long, value_name = "T", default_value_t = 0.8, help_heading = "draft and sample")]
    temperature: f32,
    /// row or winners
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "row", help_heading = "draft")]
    normalize: Vec<Normalize>,
    #[command(flatten, next_help_heading = "sample")]
    sample: sample::SampleOptions,
}
