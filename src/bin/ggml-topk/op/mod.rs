//! What an op gives `check`, `bench` and the soak, and what it gets from them.

mod case;
mod sweep;
mod table;
pub mod timing;

pub use case::{Case, Run, Scope, pick, size, turn};
pub use sweep::{Source, Sweep};
pub use table::Table;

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
    /// Adds its own options of `bench`. Two ops may each have an option of the same name.
    pub add_options: fn(clap::Command) -> clap::Command,
    /// Times and verifies each combination of the options, and gives it a row of the table.
    pub bench: fn(&Sweep, &mut Table) -> anyhow::Result<()>,
}
