//! Numbers beyond the range of a half, which is what tensor cores take.

use super::random::Random;
use super::{Problem, encode};
use ggml_topk::{Backend, KeyType, reference};

/// Far over 65,504. As a power of two, it leaves every number exact.
const LARGE: f32 = (1u64 << 40) as f32;
/// The sizes of a key and a value, and the queries, heads and picks: each kernel, with and without KV splits.
const SHAPES: [([usize; 2], [usize; 3]); 6] = [
    ([576, 512], [2, 64, 30]),
    ([512, 512], [1, 9, 150]),
    ([256, 256], [1, 12, 200]),
    ([256, 256], [4, 12, 20]),
    ([128, 128], [1, 3, 20]),
    ([128, 128], [5, 3, 20]),
];

type Change = fn(&mut Problem);

/// The first cell that the first query attends to.
fn live_cell(problem: &Problem) -> usize {
    problem.picks[problem.slots(0).position(|cell| cell.is_some()).unwrap()] as usize
}

/// Runs each shape with that change, against double precision. Each number of a result is held to the size of the
/// values that it sums, so an outlier in one column excuses nothing in another.
fn assert_right(attend: impl Fn(&Problem) -> Vec<f32>, kind: KeyType, change: Change) {
    for (seed, (sizes, counts)) in (0..).zip(SHAPES) {
        let mut problem = Problem::new(&mut Random::new(seed), kind, sizes, counts);
        change(&mut problem);
        problem.caches = problem.numbers.iter().map(|numbers| encode(kind, numbers)).collect();
        let result = attend(&problem);
        for (head, (q, given)) in problem.q.chunks(sizes[0]).zip(result.chunks(sizes[1])).enumerate() {
            let cells: Vec<_> = problem.slots(head / problem.heads).flatten().collect();
            let exact = reference::attend(q, &cells, sizes[1], Problem::SCALE, f32::NEG_INFINITY);
            for (at, (&given, exact)) in given.iter().zip(exact).enumerate() {
                let largest = cells.iter().map(|cell| cell.value[at].abs()).fold(0.0, f32::max);
                let close = (f64::from(given) - exact).abs() <= 1e-3 * f64::from(largest);
                assert!(close, "{kind} {sizes:?}, head {head}, number {at}: {given}, not {exact}");
            }
        }
    }
}

/// Each of these gives NaN, or silently loses a cell, if operands are only rounded to halves.
pub fn assert_range_is_kept(attend: impl Fn(&Problem) -> Vec<f32>) {
    let large_keys: Change = |problem| {
        problem.numbers.iter_mut().flatten().for_each(|number| *number *= LARGE);
        problem.q.iter_mut().for_each(|number| *number /= LARGE);
    };
    // Only one warp of those that share a head reads that column.
    let one_large_value: Change = |problem| {
        let (cell, side) = (live_cell(problem), problem.numbers.len() - 1);
        problem.numbers[side][cell * problem.sizes[side] + 70] = LARGE;
        problem.q.chunks_mut(problem.sizes[0]).for_each(|head| head[70] = 0.0);
    };
    // As a half it would make a logit of -inf, and not of about -1.
    let one_large_key: Change = |problem| {
        let (cell, size) = (live_cell(problem), problem.sizes[0]);
        problem.numbers[0][(cell + 1) * size - 1] = -65536.0;
        problem.q.chunks_mut(size).for_each(|head| head[size - 1] = 1.0 / 16384.0);
    };
    // As a half it would make every logit of that head -inf.
    let one_large_query: Change = |problem| {
        problem.q[0] = 131_072.0;
        problem.numbers[0].chunks_mut(problem.sizes[0]).for_each(|key| key[0] = -1.0 / 16384.0);
    };
    for (kind, change) in [
        (KeyType::Bf16, large_keys),
        (KeyType::F32, one_large_value),
        (KeyType::Bf16, one_large_key),
        (KeyType::F32, one_large_key),
        (KeyType::F16, one_large_query),
    ] {
        assert_right(&attend, kind, change);
    }
}

#[test]
fn the_cpu_keeps_the_range_of_large_operands() {
    assert_range_is_kept(|problem| problem.attend(problem.attention(Backend::Cpu)));
}
