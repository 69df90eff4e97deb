//! The sampler as a sort.

use super::math::{Scale, share};
use crate::reference::top_k;
use crate::{Bias, Cell, Order, Penalty, SampleParams};

/// A token that the draw may pick.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub struct Survivor {
    /// Its column.
    pub id: i32,
    /// After the biases, the penalties and the temperature.
    pub logit: f32,
    /// Its chance in the draw.
    pub probability: f32,
}

impl Survivor {
    /// What fills a list's spare slots.
    pub const NONE: Self = Self { id: -1, logit: f32::NEG_INFINITY, probability: 0.0 };

    pub(super) fn new(id: i32, logit: f32, params: &SampleParams, scale: &Scale, total: u64) -> Self {
        // Adding zero makes every zero positive, since a rank does not hold its sign.
        Self { id, logit: logit / params.divisor() + 0.0, probability: scale.probability(logit, total) }
    }
}

/// The token of one row, and its survivors, best first.
pub fn sample<T: Cell>(
    row: &[T],
    params: &SampleParams,
    biases: &[Bias],
    penalties: &[Penalty],
    uniform: f64,
) -> (i32, Vec<Survivor>) {
    let mut logits: Vec<f32> = row.iter().map(|&cell| cell.into()).collect();
    adjust(&mut logits, params, biases, penalties);
    let logit = |id: i32| logits[id as usize];

    let limit = params.limit(row.len() as u32);
    let mut ids = top_k(&logits, limit as usize, Order::Value);
    ids.retain(|&id| logit(id) > f32::NEG_INFINITY);
    let Some(top) = ids.first().map(|&id| logit(id)) else { return (-1, Vec::new()) };

    let total = |ids: &[i32], scale: &Scale| ids.iter().map(|&id| scale.mass(logit(id))).sum::<u64>();
    let reach = |ids: &[i32], scale: &Scale, fraction: f64| {
        let (target, mut sum) = (share(total(ids, scale), fraction), 0);
        ids.iter().take_while(|&&id| (sum += scale.mass(logit(id)), sum < target).1).count()
    };
    if params.has_top_p() {
        let last = reach(&ids, &Scale::new(top, 1.0, limit), params.top_p.into());
        ids.truncate(params.least_kept().max(last + 1));
    }
    let min_logit = params.min_logit(top);
    ids.truncate(params.least_kept().max(ids.partition_point(|&id| logit(id) >= min_logit)));

    let scale = Scale::new(top, params.divisor(), limit);
    let sum = total(&ids, &scale);
    let survivors = ids.iter().map(|&id| Survivor::new(id, logit(id), params, &scale, sum)).collect();
    if params.draws_by_id() {
        ids.sort_unstable();
    }
    (ids[reach(&ids, &scale, uniform)], survivors)
}

/// A negative id becomes one past any row.
pub(super) fn adjust(logits: &mut [f32], params: &SampleParams, biases: &[Bias], penalties: &[Penalty]) {
    for &Bias { id, bias } in biases {
        logits.get_mut(id as usize).into_iter().for_each(|logit| *logit += bias);
    }
    for &Penalty { id, count } in penalties {
        logits.get_mut(id as usize).into_iter().for_each(|logit| *logit = params.penalised(*logit, count));
    }
}
