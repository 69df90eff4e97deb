//! Each op written the plain way: too short to be wrong, and what every backend is tested against.

pub use crate::ops::attend::reference::{Attended, attend};
pub use crate::ops::draft::reference::draft;
pub use crate::ops::sample::reference::{Survivor, sample};
pub use crate::ops::topk::reference::top_k;
