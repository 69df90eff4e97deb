//! Any size may be set after an init, and attention's init leaves open whether there are values.

#[path = "support/random.rs"]
mod random;

use ggml_topk::ffi::*;
use ggml_topk::reference::{self, Attended};
use ggml_topk::{Normalize, Order, f16};
use random::Random;

fn bell(count: usize) -> Vec<f32> {
    let mut random = Random::new(count as u64);
    (0..count).map(|_| random.bell()).collect()
}

#[track_caller]
fn succeeds(status: ggml_topk_status) {
    // SAFETY: the library's strings are terminated.
    assert_eq!(status, GGML_TOPK_OK, "{:?}", unsafe { std::ffi::CStr::from_ptr(ggml_topk_last_error()) });
}

macro_rules! init {
    ($init:ident, $($argument:expr),+) => {{
        // SAFETY: zeros are a valid descriptor, and it has the size that is stated.
        unsafe {
            let mut desc = std::mem::zeroed();
            let size = size_of_val(&desc);
            succeeds($init(&raw mut desc, size, $($argument),+));
            desc
        }
    }};
}

macro_rules! call {
    ($entry:ident, $desc:expr) => {{
        let mut scratch = vec![0u128; 1 << 17];
        let (scratch_size, scratch) = (size_of_val(&scratch[..]), scratch.as_mut_ptr().cast());
        // SAFETY: each test's arrays are packed, with the sizes that it sets.
        succeeds(unsafe { $entry(&$desc, &ggml_topk_exec { scratch, scratch_size, ..Default::default() }) })
    }};
}

#[test]
fn top_k_with_padded_rows() {
    let (input, mut indices, mut values) = (bell(6 * 50), [0; 6 * 7], [0.0; 6 * 7]);
    let mut desc = init!(ggml_topk_desc_init, GGML_TOPK_TYPE_F16, 1, 9, 2);
    (desc.input_type, desc.rows, desc.cols, desc.k) = (GGML_TOPK_TYPE_F32, [2, 1, 3], 47, 7);
    (desc.input, desc.input_strides[0], desc.order) = (input.as_ptr().cast(), 4 * 50, GGML_TOPK_ORDER_VALUE);
    (desc.indices, desc.values) = (indices.as_mut_ptr(), values.as_mut_ptr());
    call!(ggml_backend_topk, desc);
    for (row, cells) in input.chunks(50).enumerate() {
        assert_eq!(indices[7 * row..][..7], reference::top_k(&cells[..47], 7, Order::Value));
        assert_eq!(values[7 * row], cells[indices[7 * row] as usize]);
    }
}

#[test]
fn draft_and_sample() {
    let (input, mut ids, mut logprobs, mut tokens) = (bell(3 * 50), [0; 3 * 4], [0.0; 3 * 4], [0; 3]);
    let mut desc = init!(ggml_topk_draft_desc_init, GGML_TOPK_TYPE_F32, 1, 20, 9);
    (desc.rows, desc.cols, desc.k, desc.input) = (3, 50, 4, input.as_ptr().cast());
    (desc.ids, desc.logprobs) = (ids.as_mut_ptr(), logprobs.as_mut_ptr());
    call!(ggml_topk_draft, desc);

    let (params, uniforms) = ([SampleParams::default(); 3], [0.5; 3]);
    let mut desc = init!(ggml_topk_sample_desc_init, GGML_TOPK_TYPE_F32, 1, 20);
    (desc.rows, desc.cols, desc.input) = (3, 50, input.as_ptr().cast());
    (desc.params, desc.uniforms, desc.tokens) = (params.as_ptr(), uniforms.as_ptr(), tokens.as_mut_ptr());
    call!(ggml_topk_sample, desc);

    for (row, logits) in input.chunks(50).enumerate() {
        let (id, logprob) = reference::draft(logits, 4, 1.0, Normalize::Row)[3];
        assert!(ids[4 * row + 3] == id && (f64::from(logprobs[4 * row + 3]) - logprob).abs() < 1e-4);
        assert_eq!(tokens[row], reference::sample(logits, &params[0], &[], &[], 0.5).0);
    }
}

#[test]
fn the_indexer() {
    let (heads, queries, streams, cols, k) = (3, 2, 2, 72, 5);
    for (size, paged) in [(64, false), (256, false), (64, true)] {
        // Small integers, whose scores are exact.
        let integers = |count| bell(count).into_iter().map(f32::round).collect::<Vec<_>>();
        let (rows, stored) = (queries * streams, streams * cols);
        let (q, keys, weights) =
            (integers(rows * heads * size), integers(stored * size), integers(rows * heads));
        let mask: Vec<_> = integers(rows * cols).into_iter().map(f16::from_f32).collect();
        let scales: Vec<_> = (0..stored).map(|key| (key % 5) as f32).collect();
        let visible: Vec<_> =
            (0..rows as u32 * 3).map(|word| !(0x0101_0101 << (word % 8))).collect::<Vec<u32>>();
        let pages: Vec<_> = (0..stored as i32 / 8).rev().collect();
        let mut indices = vec![0; rows * k];

        let mut desc = init!(ggml_topk_indexer_desc_init, GGML_TOPK_KEY_F16, 1, 1, 9, 2);
        [desc.heads, desc.queries, desc.streams, desc.cols, desc.k, desc.head_size] =
            [heads, queries, streams, cols, k, size].map(|size| size as i64);
        (desc.key_type, desc.order, desc.indices) =
            (GGML_TOPK_KEY_F32, GGML_TOPK_ORDER_VALUE, indices.as_mut_ptr());
        (desc.q, desc.keys, desc.weights) = (q.as_ptr(), keys.as_ptr().cast(), weights.as_ptr());
        (desc.mask, desc.visible, desc.key_scales) =
            (mask.as_ptr().cast(), visible.as_ptr(), scales.as_ptr());
        if paged {
            (desc.pages, desc.page_size, desc.page_count) = (pages.as_ptr(), 8, pages.len() as i64);
            (desc.key_strides[1], desc.key_scale_strides[1]) = (0, 0);
        }
        call!(ggml_topk_indexer, desc);

        for row in 0..rows {
            let score = |col: usize| {
                let cell = row / queries * cols + col;
                let key = if paged { 8 * pages[cell / 8] as usize + cell % 8 } else { cell };
                let dot =
                    |head: usize| (0..size).map(|i| q[head * size + i] * keys[key * size + i]).sum::<f32>();
                let sum: f32 =
                    (row * heads..(row + 1) * heads).map(|head| weights[head] * dot(head).max(0.0)).sum();
                let seen = visible[3 * row + col / 32] >> (col % 32) & 1 == 1;
                if seen { scales[key] * sum + mask[row * cols + col].to_f32() } else { f32::NEG_INFINITY }
            };
            let scores: Vec<_> = (0..cols).map(score).collect();
            assert_eq!(
                indices[row * k..][..k],
                reference::top_k(&scores, k, Order::Value),
                "{size}, row {row}"
            );
        }
    }
}

#[test]
fn attention_and_gather_with_values_or_without() {
    let (heads, kv_heads, queries, streams, cols, k) = (4, 2, 2, 2, 11, 3);
    let forms = [(512, 512, false), (576, 512, false), (192, 128, true), (128, 128, true), (64, 96, true)];
    for ((key_size, value_size, has_values), resized) in
        forms.into_iter().flat_map(|form| [(form, false), (form, true)])
    {
        let (rows, stored) = (queries * streams, streams * cols * kv_heads);
        let (q, keys, values) =
            (bell(rows * heads * key_size), bell(stored * key_size), bell(stored * value_size + 1));
        let picks: Vec<_> = (0..rows * k).map(|slot| (slot * 7 % cols) as i32).collect();
        let mask: Vec<_> = bell(rows * cols).into_iter().map(f16::from_f32).collect();
        let mut result = vec![0.0f32; rows * heads * value_size];

        let sizes = [key_size, value_size, heads, kv_heads, queries, cols, k].map(|size| size as i64);
        let [a, b, c, d, e, f, g] = if resized { [32, 32, 1, 1, 1, 5, 9] } else { sizes };
        let mut desc = init!(ggml_topk_attend_desc_init, GGML_TOPK_KEY_F32, a, b, c, d, e, f, g, 0.1);
        let mut gather = init!(ggml_topk_gather_desc_init, GGML_TOPK_KEY_F32, a, b, d, e, f, g);
        for cells in [&mut desc.cells, &mut gather.cells] {
            let list = &mut cells.lists[0];
            [
                cells.key_size,
                cells.value_size,
                desc.heads,
                cells.kv_heads,
                cells.queries,
                list.cols,
                list.k,
            ] = sizes;
            (list.picks, list.keys, list.mask) = (picks.as_ptr(), keys.as_ptr().cast(), mask.as_ptr().cast());
            list.values = if has_values { values.as_ptr().cast() } else { std::ptr::null() };
            cells.streams = streams as i64;
        }
        (desc.q, desc.result) = (q.as_ptr().cast(), result.as_mut_ptr().cast());
        call!(ggml_topk_attend, desc);
        let mut gathered = [key_size, value_size, 1].map(|size| vec![f16::ZERO; rows * kv_heads * k * size]);
        [gather.gathered_keys, gather.gathered_values, gather.gathered_mask] =
            gathered.each_mut().map(|rows| rows.as_mut_ptr().cast());
        gather.gathered_values = if has_values { gather.gathered_values } else { std::ptr::null_mut() };
        call!(ggml_topk_gather, gather);

        for (head, given) in result.chunks(value_size).enumerate() {
            let (row, kv_head) = (head / heads, head % heads / (heads / kv_heads));
            let attended = |&pick: &i32| {
                let at = (row / queries * cols + pick as usize) * kv_heads + kv_head;
                let key = &keys[at * key_size..][..key_size];
                let value = &if has_values { &values[at * value_size..] } else { key }[..value_size];
                Attended { key, value, term: mask[row * cols + pick as usize].to_f32() }
            };
            let cells: Vec<_> = picks[row * k..][..k].iter().map(attended).collect();
            let right = reference::attend(
                &q[head * key_size..][..key_size],
                &cells,
                value_size,
                0.1,
                f32::NEG_INFINITY,
            );
            assert!(given.iter().zip(right).all(|(&given, right)| (f64::from(given) - right).abs() < 1e-3));
            let slot = (row * kv_heads + kv_head) * k;
            assert_eq!(gathered[0][slot * key_size], f16::from_f32(cells[0].key[0]));
            assert!(!has_values || gathered[1][slot * value_size] == f16::from_f32(cells[0].value[0]));
        }
    }
}

/// A GPU has kernels for 512 only without values, and for 128 either way.
#[test]
#[cfg(all(feature = "emu", topk_radix))]
fn the_support_query_answers_for_either_case_until_the_keys_are_set() {
    let mut machine = ggml_topk::emu::Machine::default();
    (machine.max_threads, machine.shared_bytes) = (1024, 227 << 10);
    machine.run(|| {
        let exec = ggml_topk_exec { backend: GGML_TOPK_BACKEND_EMU32, ..Default::default() };
        // SAFETY: two references, and the query follows no pointer.
        let served = |desc: &_| unsafe { ggml_topk_attend_support(desc, &exec) } == GGML_TOPK_OK;
        for size in [128, 512] {
            let mut desc =
                init!(ggml_topk_attend_desc_init, GGML_TOPK_KEY_F16, size, size, 8, 1, 1, 99, 9, 0.1);
            assert!(served(&desc));
            desc.cells.lists[0].keys = std::ptr::dangling();
            assert!(served(&desc));
            desc.cells.lists[0].values = std::ptr::dangling();
            assert_eq!(served(&desc), size == 128);
        }
    });
}
