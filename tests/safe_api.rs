//! Small calls of every op through the safe API, for Miri, which rejects any read of uninitialised memory.

#[path = "support/random.rs"]
mod random;

use ggml_topk::{
    Attention, Batch, HEAD_SIZE, Heads, Host, IndexerInputs, KeyType, List, Normalize, Order, Penalty,
    SampleParams, Sampler, TopK, f16, reference,
};
use random::Random;

fn bell(count: usize) -> Vec<f32> {
    let mut random = Random::new(count as u64);
    (0..count).map(|_| random.bell()).collect()
}

/// On a new thread, whose scratch no earlier call has written.
fn afresh(call: impl FnOnce() + Send) {
    std::thread::scope(|scope| scope.spawn(call).join().unwrap());
}

#[test]
fn top_k() {
    for (cols, k, order) in [(13, 3, Order::Index), (301, 4, Order::Value), (2101, 40, Order::Value)] {
        let (row, mut indices) = (bell(cols), vec![0; k]);
        afresh(|| TopK::new(1, cols, k).order(order).select(&row, None, &mut indices, None).unwrap());
        assert_eq!(indices, reference::top_k(&row, k, order));
    }
}

#[test]
fn draft() {
    let row: Vec<f16> = bell(203).into_iter().map(f16::from_f32).collect();
    let (mut ids, mut logprobs) = ([0; 5], [0.0; 5]);
    afresh(|| TopK::new(1, row.len(), 5).draft(0.7).select(&row, &mut ids, &mut logprobs).unwrap());
    for (slot, (id, logprob)) in reference::draft(&row, 5, 0.7, Normalize::Row).into_iter().enumerate() {
        assert!(ids[slot] == id && (f64::from(logprobs[slot]) - logprob).abs() < 1e-4);
    }
}

#[test]
fn sample() {
    let (row, penalties) = (bell(157), [Penalty { id: 3, count: 2 }, Penalty { id: -1, count: 0 }]);
    for top_k in [0, 9] {
        let (mut params, mut tokens) = ([SampleParams::default()], [0]);
        (params[0].top_k, params[0].top_p, params[0].repeat_penalty) = (top_k, 0.9, 1.3);
        afresh(|| {
            let mut batch = Batch::<Host>::new(&params, &mut tokens);
            (batch.penalties, batch.uniforms) = (Some(&penalties[..]), Some(&[0.625][..]));
            Sampler::new(1, row.len()).penalties(2).sample(&row, batch).unwrap();
        });
        assert_eq!(tokens[0], reference::sample(&row, &params[0], &[], &penalties, 0.625).0);
    }
}

#[test]
fn indexer() {
    let (cols, k, q) = (37, 5, bell(2 * HEAD_SIZE));
    let keys: Vec<u8> = bell(cols * HEAD_SIZE).into_iter().flat_map(f32::to_le_bytes).collect();
    let inputs = IndexerInputs::<Host>::new(&q, &keys, &[1.0, 0.5]);
    let indexer = TopK::new(1, cols, k).order(Order::Index).indexer(2, KeyType::F32).drop_masked(true);
    let (mut scores, mut indices) = (vec![0.0; cols], vec![0; k]);
    indexer.scores(&inputs, &mut scores).unwrap();
    afresh(|| indexer.select(&inputs, &mut indices, None).unwrap());
    assert_eq!(indices, reference::top_k(&scores, k, Order::Index));
}

#[test]
fn attend() {
    let (q, numbers, mut result) = (bell(3 * 64), bell(2 * 64), [0.0f32; 3 * 32]);
    let keys: Vec<u8> = numbers.iter().flat_map(|number| number.to_le_bytes()).collect();
    let (lists, heads) = ([List::<Host>::new(&[-1, 1], 2, &keys, 2)], Heads::<f32>::new(&q, 3, 0.5));
    afresh(|| Attention::new(1, KeyType::F32, 64, 32).attend(&lists, &heads, &mut result).unwrap());
    assert!(result.iter().enumerate().all(|(i, given)| (given - numbers[64 + i % 32]).abs() < 1e-5));
}
