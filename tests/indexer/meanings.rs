//! What the documentation promises, case by case.

use super::{Problem, backends, provide};
use ggml_topk::ffi::{self, ggml_topk_exec, ggml_topk_indexer_desc};
use ggml_topk::{Backend, HEAD_SIZE, IndexerInputs, KeyType, Order, TopK, bf16, f16};
use std::ffi::c_void;
use std::sync::Barrier;

#[test]
fn keys_have_ggmls_layouts() {
    // A scale of 0.5, a minimum of 3, fifth bits for values 1 and 31, and the levels 0x21, 0x43, then zeros.
    let (scale, minimum, fifths): (&[u8], &[u8], &[u8]) = (&[0, 0x38], &[0, 0x42], &[2, 0, 0, 0x80]);
    let nibbles = &[[0x21, 0x43].as_slice(), &[0; 14]].concat();
    let bytes = &[[1, 0x80].as_slice(), &[0; 14], &[127], &[0; 15]].concat();
    let plain = |encode: fn(f32) -> Vec<u8>| (0..32).flat_map(|i| encode(i as f32 - 1.5)).collect();
    // Values 0, 1, 16 and 31 of a block.
    let blocks = [
        (KeyType::F32, plain(|x| x.to_le_bytes().into()), [-1.5, -0.5, 14.5, 29.5]),
        (KeyType::F16, plain(|x| f16::from_f32(x).to_le_bytes().into()), [-1.5, -0.5, 14.5, 29.5]),
        (KeyType::Bf16, plain(|x| bf16::from_f32(x).to_le_bytes().into()), [-1.5, -0.5, 14.5, 29.5]),
        (KeyType::Q4_0, [scale, nibbles].concat(), [-3.5, -2.5, -3.0, -4.0]),
        (KeyType::Q4_1, [scale, minimum, nibbles].concat(), [3.5, 4.5, 4.0, 3.0]),
        (KeyType::Q5_0, [scale, fifths, nibbles].concat(), [-7.5, 1.5, -7.0, 0.0]),
        (KeyType::Q5_1, [scale, minimum, fifths, nibbles].concat(), [3.5, 12.5, 4.0, 11.0]),
        (KeyType::Q8_0, [scale, bytes].concat(), [0.5, -64.0, 63.5, 0.0]),
        (KeyType::Iq4Nl, [scale, &[0x91, 0x4f], &[0; 14]].concat(), [-52.0, 56.5, 6.5, -63.5]),
        (KeyType::F8E4m3, [&[1, 0xfe][..], &[0x38; 29], &[0xc4]].concat(), [0.001953125, -448.0, 1.0, -3.0]),
    ];
    // Each query reads one value out, with a head for each sign.
    let head = |at: usize, sign: f32| (0..HEAD_SIZE).map(move |i| if i == at { sign } else { 0.0 });
    let q: Vec<f32> =
        [0, 33, 80, 127].into_iter().flat_map(|at| head(at, 1.0).chain(head(at, -1.0))).collect();
    for (key_type, block, values) in blocks {
        let (keys, weights) = (block.repeat(4), [1.0, -1.0].repeat(4));
        for backend in backends() {
            let (indexer, mut scores) = (TopK::new(4, 1, 1).backend(backend).indexer(2, key_type), [0.0; 4]);
            indexer.scores(&IndexerInputs::new(&q[..], &keys[..], &weights[..]), &mut scores).unwrap();
            assert_eq!(scores, values, "{key_type} on {backend}");
        }
    }
}

#[test]
fn a_masked_cell_stays_masked_whatever_its_key_and_nan_ranks_last() {
    let mut problem = Problem::new(0, [4, 1, 1, 5]);
    (problem.q, problem.weights) = (vec![1.0; 4 * HEAD_SIZE], vec![1.0; 4]);
    let keys = [f32::INFINITY, 1.0, f32::NAN, f32::INFINITY, 1.0];
    problem.keys = keys.iter().flat_map(|&key| f16::from_f32(key).to_le_bytes().repeat(HEAD_SIZE)).collect();
    problem.mask = Some([f32::NEG_INFINITY, f32::NAN, 0.0, 0.0, 0.0].map(f16::from_f32).into());
    for backend in backends() {
        let (mut indices, mut values) = ([0; 5], [0.0; 5]);
        let indexer = problem.indexer(5, Order::Value, backend);
        indexer.select(&problem.inputs(), &mut indices, Some(&mut values)).unwrap();
        assert_eq!(
            (indices, &values[..4]),
            ([3, 4, 2, 0, 1], &[f32::INFINITY, 512.0, 0.0, f32::NEG_INFINITY][..])
        );
        indexer.drop_masked(true).select(&problem.inputs(), &mut indices, None).unwrap();
        assert_eq!(indices, [3, 4, 2, -1, 1], "{backend}");
    }
}

#[test]
fn a_short_request_among_packed_ones_gets_its_own_cells_and_then_padding() {
    let requests = [0..4000, 4000..4100, 4100..9000];
    let mut by_starts = Problem { mask: None, ..Problem::new(4, [4, 3, 1, 9000]) };
    by_starts.starts = Some(requests.iter().map(|cells| cells.start).collect());
    by_starts.lengths = Some(requests.iter().map(|cells| cells.len() as i32).collect());
    let word = |cells: &std::ops::Range<i32>, word: i32| {
        (0..32).map(|bit| u32::from(cells.contains(&(32 * word + bit))) << bit).sum()
    };
    let visible = Some(requests.iter().flat_map(|cells| (0..282).map(|at| word(cells, at))).collect());
    let by_bits = Problem { mask: None, visible, ..Problem::new(4, [4, 3, 1, 9000]) };
    for (backend, cap) in backends().flat_map(|backend| [20_000, 1 << 20].map(|cap| (backend, cap))) {
        for problem in [&by_starts, &by_bits] {
            let mut indices = vec![-7; 3 * 256];
            let indexer = problem.indexer(256, Order::Index, backend).scratch_cap(cap);
            indexer.select(&problem.inputs(), &mut indices, None).unwrap();
            assert_eq!(indices[256..512], Vec::from_iter((4000..4100).chain([-1; 156])), "{backend}");
            assert_eq!(indices, by_starts.answer(256, Order::Index, false).0, "{backend}");
        }
    }
}

#[test]
fn a_hidden_cell_is_not_picked_even_before_one_that_scores_nan() {
    let mut problem = Problem { visible: Some(vec![0b11010]), ..Problem::new(0, [4, 1, 1, 5]) };
    problem.mask = Some([0.0, 0.0, 0.0, f32::NAN, f32::NEG_INFINITY].map(f16::from_f32).into());
    for backend in backends() {
        let mut indices = [0; 4];
        problem.indexer(4, Order::Value, backend).select(&problem.inputs(), &mut indices, None).unwrap();
        assert_eq!(indices, [1, 3, 4, -1], "{backend}");
    }
}

/// Every cell has the same key, as the stride is 0. A call that visited them all would take a minute.
#[test]
fn the_cpu_finds_three_cells_in_the_largest_capacity() {
    for start in [0, 1 << 30, i32::MAX - 3] {
        let problem = Problem {
            mask: None,
            starts: Some(vec![start]),
            lengths: Some(vec![3]),
            ..Problem::new(0, [4, 1, 1, 1])
        };
        let mut indices = [-7; 4];
        let desc = ggml_topk_indexer_desc {
            cols: i32::MAX.into(),
            key_strides: [0, 0],
            ..problem.desc(4, &mut indices)
        };
        let mut exec = ggml_topk_exec::default();
        let scratch = provide(&desc, &mut exec);
        // SAFETY: the one key serves every cell.
        assert_eq!(unsafe { ffi::ggml_topk_indexer(&desc, &exec) }, ffi::GGML_TOPK_OK);
        assert_eq!(indices, [start, start + 1, start + 2, -1]);
        assert!(scratch.iter().filter(|&&word| word != u128::MAX).count() < 100, "unseen cells were scored");
    }
}

/// A copy of `bytes` that ends where a page that cannot be read begins.
#[cfg(unix)]
fn before_a_hole(bytes: &[u8]) -> *const c_void {
    const HALF: usize = 1 << 20;
    let (access, kind) = (libc::PROT_READ | libc::PROT_WRITE, libc::MAP_PRIVATE | libc::MAP_ANONYMOUS);
    // SAFETY: a new mapping, of which the copy takes the end of the first half.
    unsafe {
        let hole = libc::mmap(std::ptr::null_mut(), 2 * HALF, access, kind, -1, 0).byte_add(HALF);
        assert_eq!(libc::mprotect(hole, HALF, libc::PROT_NONE), 0);
        let start = hole.byte_sub(bytes.len());
        start.copy_from(bytes.as_ptr().cast(), bytes.len());
        start
    }
}

#[test]
#[cfg(unix)]
fn nothing_is_read_past_a_length() {
    for (backend, length) in backends().flat_map(|backend| [0, 296, 777].map(|length| (backend, length))) {
        let mut problem = Problem::new(1, [4, 1, 1, 2000]);
        problem.lengths = Some(vec![length as i32]);
        let mask: Vec<u8> = problem.mask.iter().flatten().flat_map(|term| term.to_le_bytes()).collect();
        let mut indices = [0; 40];
        let desc = ggml_topk_indexer_desc {
            keys: before_a_hole(&problem.keys[..length * KeyType::F16.row_size(HEAD_SIZE)]),
            mask: before_a_hole(&mask[..2 * length]),
            scratch_cap: 6500,
            ..problem.desc(40, &mut indices)
        };
        let mut exec = ggml_topk_exec { backend: backend as u32, ..Default::default() };
        let _scratch = provide(&desc, &mut exec);
        // SAFETY: everything below the length is there.
        assert_eq!(unsafe { ffi::ggml_topk_indexer(&desc, &exec) }, ffi::GGML_TOPK_OK);
        assert_eq!(indices[..], problem.answer(40, Order::Index, false).0, "{backend}");
    }
}

#[test]
fn workers_share_a_call_with_or_without_a_barrier() {
    unsafe extern "C" fn wait(barrier: *mut c_void) {
        // SAFETY: the test passes its barrier.
        unsafe { &*barrier.cast::<Barrier>() }.wait();
    }
    struct Shared(ggml_topk_indexer_desc, ggml_topk_exec);
    // SAFETY: the library keeps its workers apart.
    unsafe impl Sync for Shared {}

    for (queries, cols, scratch_cap) in [(1, 70_000, 200_000), (7, 3000, 40_000), (40, 500, 0)] {
        let problem = Problem::new(2, [2, queries, 1, cols]);
        for (workers, meets) in [(3, true), (4, true), (3, false)] {
            let (barrier, mut indices) = (Barrier::new(workers as usize), vec![0; queries * 100]);
            let picking = ggml_topk_indexer_desc { scratch_cap, ..problem.desc(100, &mut indices) };
            let mut maxima = vec![0.0; queries * cols / 4];
            let (options, values) = (ffi::GGML_TOPK_INDEXER_ALL_SCORES, maxima.as_mut_ptr());
            for desc in [picking, ggml_topk_indexer_desc { options, values, block_size: 4, ..picking }] {
                let barrier_argument = (&raw const barrier).cast_mut().cast();
                let mut exec = ggml_topk_exec {
                    workers,
                    barrier: meets.then_some(wait),
                    barrier_argument,
                    ..Default::default()
                };
                let _scratch = provide(&desc, &mut exec);
                let shared = &Shared(desc, exec);
                let work = |worker| {
                    let Shared(desc, exec) = shared;
                    // SAFETY: the problem, the outputs and the scratch outlive the workers.
                    let status = unsafe { ffi::ggml_topk_indexer(desc, &ggml_topk_exec { worker, ..*exec }) };
                    assert_eq!(status, 0);
                };
                std::thread::scope(|scope| {
                    (0..workers).for_each(|worker| drop(scope.spawn(move || work(worker))))
                });
            }
            let scores: Vec<f32> = (0..queries).flat_map(|row| problem.scores(row)).collect();
            assert!(scores.chunks(4).map(|block| block.iter().copied().reduce(f32::max).unwrap()).eq(maxima));
            assert_eq!(
                indices,
                problem.answer(100, Order::Index, false).0,
                "{workers} workers, {queries} queries"
            );
        }
    }
}

#[test]
fn scratch_stays_under_the_cap_at_any_size() {
    let sizes = [1, 2047, 2048, 2049, 200_000, 1 << 20, 1 << 30, i32::MAX.into()];
    for (backend, cols) in backends().flat_map(|backend| sizes.map(|cols| (backend, cols))) {
        for (queries, streams) in [(1, 1), (1, 100), (513, 3), (i32::MAX.into(), i32::MAX.into())] {
            for (k, scratch_cap) in [(1, 10_000), (2048, 200_000), (2048, 0), (100_000, 0), (2048, u64::MAX)]
            {
                let packed = ggml_topk_indexer_desc::packed(KeyType::F16, 64, queries, cols, k.min(cols));
                let desc = ggml_topk_indexer_desc { streams, scratch_cap, ..packed };
                let (exec, mut bytes) = (ggml_topk_exec { backend: backend as u32, ..Default::default() }, 0);
                // SAFETY: three references.
                let status = unsafe { ffi::ggml_topk_indexer_scratch_size(&desc, &exec, &mut bytes) };
                let cap = if scratch_cap == 0 { 32_000_000 } else { scratch_cap };
                assert!(
                    status == ffi::GGML_TOPK_OK && bytes as u64 <= cap,
                    "{status}, {bytes}: {backend} {desc:?}"
                );
            }
        }
    }
}

#[test]
fn support_says_whether_halves_are_multiplied() {
    for (backend, options) in
        backends().flat_map(|backend| [(backend, 0), (backend, ffi::GGML_TOPK_INDEXER_PORTABLE)])
    {
        let desc = ggml_topk_indexer_desc {
            options,
            ..ggml_topk_indexer_desc::packed(KeyType::Q8_0, 32, 9, 999, 9)
        };
        let exec = ggml_topk_exec { backend: backend as u32, ..Default::default() };
        let expected = backend != Backend::Cpu && options == 0;
        let mut used = !expected;
        // SAFETY: three references.
        assert_eq!(unsafe { ffi::ggml_topk_indexer_support(&desc, &exec, &mut used) }, ffi::GGML_TOPK_OK);
        assert_eq!(used, expected, "{backend}");
    }
}

#[test]
fn masks_need_not_divide_the_streams() {
    let (queries, streams, cols, k) = (2, 3, 70, 9);
    for (backend, masks) in backends().flat_map(|backend| [(backend, 2), (backend, 5)]) {
        let mut problem = Problem::new(3, [4, queries, streams, cols]);
        let given = problem.mask.clone().unwrap()[..masks.min(streams) * queries * cols].to_vec();
        problem.mask = Some(given.iter().copied().cycle().take(streams * queries * cols).collect());
        let (mut inputs, mut indices) = (problem.inputs(), vec![-7; problem.rows() * k]);
        inputs.mask = Some(&given);
        problem
            .indexer(k, Order::Index, backend)
            .mask_streams(masks)
            .select(&inputs, &mut indices, None)
            .unwrap();
        assert_eq!(indices, problem.answer(k, Order::Index, false).0, "{backend}");
    }
}
