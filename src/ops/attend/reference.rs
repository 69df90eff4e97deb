//! Attention in double precision.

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
