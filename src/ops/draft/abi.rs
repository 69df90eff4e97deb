//! What draft shares with its kernels.

use crate::ops::topk::abi::Call;

/// A sum of e^(logit / T), as `sum` times the term of the logit `base`.
#[repr(C, align(8))]
pub struct Partial {
    pub base: f32,
    pub sum: f32,
}

/// The argument of draft's kernels.
#[repr(C)]
pub struct DraftCall {
    /// The selection, whose values become log-probabilities.
    pub select: Call,
    /// In scratch: one for each part of each row.
    pub partials: *mut Partial,
    pub two_over_temperature: f32,
    /// Whether probabilities sum to 1 over the row, and not over the winners.
    pub whole_row: bool,
}
