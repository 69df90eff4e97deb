//! Draft as a sort.

use crate::reference::top_k;
use crate::{Cell, Normalize, Order};

/// The best `k` tokens of one row, with their log-probabilities in double precision.
pub fn draft<T: Cell>(row: &[T], k: usize, temperature: f32, normalize: Normalize) -> Vec<(i32, f64)> {
    let ranking = top_k(row, row.len(), Order::Value);
    let logit = |id: i32| f64::from(row[id as usize].into());
    let top = logit(ranking[0]);
    let gap = |id: i32| match logit(id) {
        x if x.is_nan() || x == f64::NEG_INFINITY => f64::NEG_INFINITY,
        x if x == top => 0.0,
        x => (x - top) / f64::from(temperature),
    };
    let summed = if normalize == Normalize::Row { &ranking } else { &ranking[..k] };
    let log_sum = summed.iter().map(|&id| gap(id).exp()).sum::<f64>().max(1.0).ln();
    ranking[..k].iter().map(|&id| (id, gap(id) - log_sum)).collect()
}
