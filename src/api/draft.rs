//! Top-k with log-probabilities.

use super::memory::{Locate, Located, Slices, holding};
use crate::error::Result;
use crate::ops::draft::DraftShape;
use crate::ops::topk::{Buffers, Outputs};
use crate::{Cell, Normalize, TopK};

/// The top k of each row, best first, with log-probabilities.
///
/// ```
/// use ggml_topk::TopK;
///
/// let (mut ids, mut logprobs) = ([0; 2], [0.0; 2]);
/// TopK::new(1, 4, 2).draft(1.0).select(&[0.0f32, 0.0, 0.0, 0.0], &mut ids, &mut logprobs)?;
/// assert_eq!((ids, logprobs), ([0, 1], [0.25f32.ln(); 2]));
/// # Ok::<(), ggml_topk::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Draft {
    pub(super) top: TopK,
    temperature: f32,
    normalize: Normalize,
}

impl TopK {
    /// Drafts from the same rows, in the same place, at a positive temperature. The order and the algorithm
    /// do not apply.
    pub fn draft(self, temperature: f32) -> Draft {
        Draft { top: self, temperature, normalize: Normalize::Row }
    }
}

impl Draft {
    setters! {
        /// What the probabilities sum to 1 over.
        normalize: Normalize,
    }

    /// Drafts from host memory.
    pub fn select<T: Cell>(&self, input: &[T], ids: &mut [i32], logprobs: &mut [f32]) -> Result<()> {
        // SAFETY: `locate` checks the slices' sizes.
        unsafe { Slices.run(&self.top, self.locate(input, ids, logprobs)?) }
    }

    pub(super) fn shape<T: Cell>(&self) -> Result<DraftShape> {
        let sizes = [self.top.rows, self.top.cols, self.top.k].map(|size| size as i128);
        DraftShape::new(T::FORMAT, sizes, self.temperature, self.normalize)
    }

    /// Refuses buffers that are too short for the shape.
    pub(super) fn locate<T: Cell>(
        &self,
        input: *const [T],
        ids: *mut [i32],
        logprobs: *mut [f32],
    ) -> Result<Located<DraftShape>> {
        let (TopK { rows, k, .. }, shape, reading) = (self.top, self.shape::<T>()?, self.top.reading(input)?);
        let ids = holding("ids", ids, [rows, k], k)?;
        let logprobs = holding("logprobs", logprobs, [rows, k], k)?;
        Ok((shape, Buffers { outputs: Outputs::packed(ids, logprobs, k), ..reading }))
    }
}
