//! What the ops get from `check`, `bench` and the soak.

mod case;
mod sweep;
pub mod timing;

pub use case::{Case, Run, Scope, pick, size, turn};
pub use sweep::{Lists, Source, Sweep};
