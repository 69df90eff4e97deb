//! Top-k as a sort.

use crate::{Cell, Order};
use std::cmp::Ordering;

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
