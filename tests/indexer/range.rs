//! Numbers far outside the range of a half, and the subnormals of a float.

use super::{Problem, backends, hash};
use ggml_topk::{HEAD_SIZE, IndexerInputs, KeyType, Order, TopK, bf16, f16};

#[test]
fn one_huge_value_of_q_loses_no_pick() {
    let mut problem = Problem { mask: None, ..Problem::new(7, [32, 1, 1, 2000]) };
    // It is exact once it is scaled, and its weight keeps the sum exact too.
    (problem.q[5], problem.weights[0]) = (70_016.0, 1.0);
    for backend in backends() {
        let (mut indices, mut values) = (vec![0; 128], vec![0.0; 128]);
        problem
            .indexer(128, Order::Value, backend)
            .select(&problem.inputs(), &mut indices, Some(&mut values))
            .unwrap();
        assert!((indices, values) == problem.answer(128, Order::Value, false), "{backend}");
    }
}

#[test]
fn scaling_by_a_power_of_two_scales_the_scores_exactly() {
    let times = |value: f32, power: i32| (f64::from(value) * 2f64.powi(power)) as f32;
    type Encode = fn(f32) -> Vec<u8>;
    let types: [(_, Encode); 2] = [
        (KeyType::F32, |x| x.to_le_bytes().into()),
        (KeyType::Bf16, |x| bf16::from_f32(x).to_le_bytes().into()),
    ];
    // Of q, the keys and the weights.
    let powers = [
        [100, 0, 0],
        [-100, 0, 0],
        [0, 100, 0],
        [0, -133, 0],
        [-133, 0, 0],
        [0, 0, -133],
        [110, -110, 0],
        [-60, 90, -20],
    ];
    for (i, [q_power, key_power, weight_power]) in powers.into_iter().enumerate() {
        let problem = Problem {
            mask: None,
            ..Problem::with_head_size(i, [5, 1, 1, 40], [128, 64, 128, 128, 256][i % 5])
        };
        let q: Vec<f32> = problem.q.iter().map(|&value| times(value, q_power)).collect();
        let weights: Vec<f32> = problem.weights.iter().map(|&value| times(value, weight_power)).collect();
        let right: Vec<f32> =
            problem.scores(0).iter().map(|&score| times(score, q_power + key_power + weight_power)).collect();
        for ((key_type, encode), backend) in
            types.into_iter().flat_map(|kind| backends().map(move |backend| (kind, backend)))
        {
            let values = problem.keys.as_chunks().0.iter().map(|&half| f16::from_le_bytes(half).to_f32());
            let (keys, mut scores) =
                (values.flat_map(|value| encode(times(value, key_power))).collect::<Vec<_>>(), [0.0; 40]);
            let indexer = problem.typed_indexer(TopK::new(1, 40, 1).backend(backend), key_type);
            indexer.scores(&IndexerInputs::new(&q[..], &keys[..], &weights[..]), &mut scores).unwrap();
            assert_eq!(scores[..], right, "{:?}, {key_type} on {backend}", powers[i]);
        }
    }
}

#[test]
fn a_quantised_key_may_hold_more_than_a_half_can() {
    for (backend, head_size) in backends().flat_map(|backend| [HEAD_SIZE, 256].map(|size| (backend, size))) {
        // One block in five has a scale of 32,768, and every level is 100.
        let scales: Vec<f32> =
            (0..40 * head_size / 32).map(|i| if hash(1, i, 5) == 0 { 32768.0 } else { 64.0 }).collect();
        let keys: Vec<u8> = scales
            .iter()
            .flat_map(|&scale| f16::from_f32(scale).to_le_bytes().into_iter().chain([100; 32]))
            .collect();
        let (indexer, mut scores) =
            (TopK::new(1, 40, 1).backend(backend).indexer(1, KeyType::Q8_0), [0.0; 40]);
        indexer
            .head_size(head_size)
            .scores(&IndexerInputs::new(&vec![1.0; head_size][..], &keys[..], &[1.0][..]), &mut scores)
            .unwrap();
        let right: Vec<f32> =
            scales.chunks(head_size / 32).map(|key| 3200.0 * key.iter().sum::<f32>()).collect();
        assert_eq!(scores[..], right, "{backend}");
    }
}
