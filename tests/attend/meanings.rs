//! What each option means, on cells whose logits are all 0: a result is then the mean of the cells that count.

use super::{encode, on_every_backend};
use ggml_topk::{Attention, Backend, Heads, KeyType, List, bf16, f16};

const SIZE: usize = 512;

/// Every number of row r is r + `first`.
fn cache(first: f32, rows: usize) -> Vec<u8> {
    encode(KeyType::F16, &(0..rows * SIZE).map(|i| first + (i / SIZE) as f32).collect::<Vec<_>>())
}

fn attention(rows: usize, backend: Backend) -> Attention {
    Attention::new(rows, KeyType::F16, SIZE, SIZE).backend(backend)
}

/// `right` has a mean for each head of each row.
#[track_caller]
fn assert_means(attention: Attention, lists: &[List], heads: usize, sinks: Option<&[f32]>, right: &[f32]) {
    let (q, mut result) = (vec![0.0; right.len() * SIZE], vec![f32::NAN; right.len() * SIZE]);
    let mut heads = Heads::<f32>::new(&q, heads, 1.0);
    heads.sinks = sinks;
    attention.attend(lists, &heads, &mut result).unwrap();
    let close = result.iter().enumerate().all(|(i, given)| (given - right[i / SIZE]).abs() < 1e-3);
    assert!(close, "{:?}", result.iter().step_by(SIZE).collect::<Vec<_>>());
}

#[test]
fn a_wrong_pick_names_nothing_and_no_cell_gives_zeros() {
    let (keys, picks) = (cache(1.0, 9), [-1, 2, i32::MAX, 4, 9, i32::MIN, -1, -1, 0, 0, 0, 8]);
    on_every_backend(|on| {
        assert_means(attention(3, on), &[List::new(&picks[..], 4, &keys[..], 9)], 1, None, &[4.0, 0.0, 3.0])
    });
}

#[test]
fn a_length_is_clamped_to_its_list() {
    let (keys, picks) = (cache(1.0, 9), [0, 2, 7].repeat(3));
    on_every_backend(|on| {
        let mut list: List = List::new(&picks[..], 3, &keys[..], 9);
        list.lengths = Some(&[2, -5, 99]);
        assert_means(attention(3, on), &[list], 1, None, &[2.0, 0.0, 4.0]);
    });
}

#[test]
fn a_pick_stands_for_a_block() {
    let keys = cache(0.0, 10);
    on_every_backend(|on| {
        for (table, right) in [(None, [5.5, 8.5]), (Some((&[0, 0, 0, 0, 1, -1, 2, 9][..], 2)), [4.0, 0.0])] {
            let mut list: List = List::new(&[1, 2][..], 1, &keys[..], 10);
            (list.block_size, list.block_cells) = (4, table);
            assert_means(attention(2, on), &[list], 1, None, &right);
        }
    });
}

#[test]
fn hidden_cells_are_never_read() {
    let mut keys = cache(0.0, 4);
    keys[..4 * SIZE].fill(0xff);
    let mask = [f32::NEG_INFINITY, 0.0, 0.0, 3f32.ln()].map(f16::from_f32);
    on_every_backend(|on| {
        let mut list: List = List::every_cell(&keys[..], 4);
        (list.mask, list.visible) = (Some(&mask[..]), Some(&[0b1101][..]));
        assert_means(attention(1, on), &[list], 1, None, &[2.75]);
    });
}

#[test]
fn two_caches_and_a_sink_share_one_softmax() {
    let (picked, window, sinks) = (cache(0.0, 5), cache(10.0, 2), [0.0, f32::NEG_INFINITY, 200.0]);
    on_every_backend(|on| {
        let lists = [List::new(&[3][..], 1, &picked[..], 5), List::every_cell(&window[..], 2)];
        assert_means(attention(1, on), &lists, 3, Some(&sinks), &[6.0, 8.0, 0.0]);
    });
}

#[test]
fn each_kv_head_of_each_stream_has_its_rows_and_may_have_its_picks() {
    let keys = cache(0.0, 12);
    on_every_backend(|on| {
        let mut list: List = List::new(&[0, 1, 2, 0][..], 1, &keys[..], 3);
        list.picks_by_kv_head = true;
        let right = [0.0, 0.0, 3.0, 3.0, 10.0, 10.0, 7.0, 7.0];
        assert_means(attention(2, on).streams(2).kv_heads(2), &[list], 4, None, &right);
    });
}

#[test]
fn huge_logits_pick_the_best_cell_in_sixteen_bits() {
    let (keys, q) = (cache(0.0, 100), [f16::from_f32(1000.0); SIZE]);
    on_every_backend(|on| {
        let (mut result, heads) = ([bf16::NAN; SIZE], Heads::<f16>::new(&q, 1, 1e6));
        attention(1, on).attend(&[List::every_cell(&keys[..], 100)], &heads, &mut result).unwrap();
        assert_eq!(result, [bf16::from_f32(99.0); SIZE]);
    });
}
