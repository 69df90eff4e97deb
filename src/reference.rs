//! Each op written the plain way: too short to be wrong, and what every backend is tested against.

use crate::{Cell, Normalize, Order};
use std::cmp::Ordering;

pub use crate::ops::sample::reference::{Survivor, sample};

/// The `k` output slots of one row, shortened to its length by the caller. `Order::Any` gives index order.
pub fn top_k<T: Cell>(row: &[T], k: usize, order: Order) -> Vec<i32> {
    let mut cells: Vec<(f32, i32)> = row.iter().map(|&cell| cell.into()).zip(0..).collect();
    // The sort is stable, so equal values keep the lower index first.
    cells.sort_by(|a, b| better_first(a.0, b.0));
    let mut winners: Vec<i32> = cells.iter().take(k).map(|cell| cell.1).collect();
    if order != Order::Value {
        winners.sort_unstable();
    }
    winners.resize(k, -1);
    winners
}

fn better_first(a: f32, b: f32) -> Ordering {
    b.partial_cmp(&a).unwrap_or_else(|| a.is_nan().cmp(&b.is_nan()))
}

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

/// A cell that a head attends to.
#[derive(Clone, Copy, Debug)]
pub struct Attended<'a> {
    /// As long as the head.
    pub key: &'a [f32],
    /// As long as the result.
    pub value: &'a [f32],
    /// What its mask adds to its logit.
    pub term: f32,
}

/// The result of one head, of `value_size` numbers. A `sink` of -inf is none.
pub fn attend(q: &[f32], cells: &[Attended], value_size: usize, scale: f32, sink: f32) -> Vec<f64> {
    let dot = |key: &[f32]| q.iter().zip(key).map(|(&q, &key)| f64::from(q) * f64::from(key)).sum::<f64>();
    let logits: Vec<f64> =
        cells.iter().map(|cell| f64::from(scale) * dot(cell.key) + f64::from(cell.term)).collect();
    let top = logits.iter().fold(f64::from(sink), |top, &logit| top.max(logit));
    let sum: f64 = logits.iter().chain([&sink.into()]).map(|logit| (logit - top).exp()).sum();
    let mut result = vec![0.0; value_size];
    for (cell, logit) in cells.iter().zip(logits) {
        let weight = (logit - top).exp() / sum;
        result.iter_mut().zip(cell.value).for_each(|(total, &value)| *total += weight * f64::from(value));
    }
    result
}
