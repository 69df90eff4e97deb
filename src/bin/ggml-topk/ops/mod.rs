//! The ops, as `check`, `bench` and the soak see them. To add one, implement `Op` and list it in `ALL`.

mod attend;
pub mod draft;
mod indexer;
mod logits;
pub mod sample;
pub mod topk;

use crate::bench::{Sweep, Table};
use crate::check::{Case, Scope};
use anyhow::{Context, Result};
use clap::{ArgMatches, Args, Command, FromArgMatches};
use itertools::Itertools;

pub const ALL: &[AnyOp] = &[
    AnyOp::of::<topk::TopK>(),
    AnyOp::of::<draft::Draft>(),
    AnyOp::of::<sample::Sample>(),
    AnyOp::of::<indexer::Indexer>(),
    AnyOp::of::<attend::Picked<true>>(),
    AnyOp::of::<attend::Picked<false>>(),
];

/// An op's cases and its benchmark. Both run it through its own implementation of `call::Call`.
pub trait Op {
    /// What `--op` calls it.
    const NAME: &str;
    /// The shapes that `bench` times without `--shape`.
    const SHAPES: &str;
    /// The columns of the table that `bench` prints.
    const COLUMNS: &str;
    /// The least k that `bench` accepts.
    const LEAST_K: usize = 1;
    /// Its own options of `bench`. Two ops may each have an option of the same name.
    type Options: Args;

    /// Its part of the conformance table.
    fn cases(scope: Scope) -> Vec<Box<dyn Case>>;
    /// A case for the soak. All of its buffers together must fit in `check::soak::ARENA_BYTES`.
    fn random_case(seed: u64) -> Box<dyn Case>;
    /// Times and verifies each combination of the options, and gives it a row of the table.
    fn bench(options: &Self::Options, sweep: &Sweep, table: &mut Table) -> Result<()>;
}

/// An `Op` as a value, so that one list can hold them all.
pub struct AnyOp {
    pub name: &'static str,
    pub shapes: &'static str,
    pub columns: &'static str,
    pub least_k: usize,
    pub add_options: fn(Command) -> Command,
    pub cases: fn(Scope) -> Vec<Box<dyn Case>>,
    pub random_case: fn(u64) -> Box<dyn Case>,
    pub bench: fn(&ArgMatches, &Sweep, &mut Table) -> Result<()>,
}

impl AnyOp {
    const fn of<O: Op>() -> Self {
        Self {
            name: O::NAME,
            shapes: O::SHAPES,
            columns: O::COLUMNS,
            least_k: O::LEAST_K,
            add_options: O::Options::augment_args,
            cases: O::cases,
            random_case: O::random_case,
            bench: |matches, sweep, table| O::bench(&O::Options::from_arg_matches(matches)?, sweep, table),
        }
    }
}

pub fn named(name: &str) -> Result<&'static AnyOp> {
    ALL.iter().find(|op| op.name == name).with_context(|| format!("use one of {}", names()))
}

pub fn names() -> String {
    ALL.iter().map(|op| op.name).join(", ")
}
