//! Answers that are known without the reference, on every backend and path.

use crate::{Request, backends, params, sample};
use ggml_topk::{Batch, Bias, Generator, Host, Normalize, Penalty, SampleParams, SamplePath, Sampler, TopK};

const INF: f32 = f32::INFINITY;
const NAN: f32 = f32::NAN;

/// The row as it is, and followed by enough -inf that a GPU splits it.
fn widths(row: &[f32]) -> [Vec<f32>; 2] {
    [row.to_vec(), row.iter().copied().chain(std::iter::repeat(-INF)).take(20_000).collect()]
}

#[track_caller]
fn assert_samples(row: &[f32], request: Request, token: i32, survivors: &[(i32, f32)]) {
    for (backend, row) in backends().flat_map(|backend| widths(row).map(|row| (backend, row))) {
        for &path in SamplePath::ALL {
            let sampler = Sampler::new(1, row.len()).backend(backend).path(path);
            let (drawn, count, list) = sample(sampler, &row, std::slice::from_ref(&request), 5).remove(0);
            assert_eq!((drawn, count as usize), (token, survivors.len()), "{sampler:?}");
            for (slot, (id, _, bits)) in list.into_iter().enumerate() {
                let (expected, probability) = survivors.get(slot).copied().unwrap_or((-1, 0.0));
                let found = f32::from_bits(bits);
                assert!(
                    id == expected && (found - probability).abs() < 1e-6,
                    "{sampler:?}: {id} has {found}"
                );
            }
        }
    }
}

fn draw(uniform: f32, change: impl FnOnce(&mut SampleParams)) -> Request {
    Request { params: params(change), uniform, ..Request::default() }
}

#[test]
fn filters_have_llama_cpps_meanings() {
    let row = [0.1f32, 0.2, 0.3, 0.4].map(f32::ln);
    let all = [(3, 0.4), (2, 0.3), (1, 0.2), (0, 0.1)];
    let two = [(3, 4.0 / 7.0), (2, 3.0 / 7.0)];
    assert_samples(&row, draw(0.25, |_| ()), 1, &all);
    assert_samples(&row, draw(0.25, |p| (p.top_k, p.top_p, p.min_p) = (-1, 1.5, -1.0)), 1, &all);
    assert_samples(&row, draw(0.25, |p| p.top_k = i32::MAX), 3, &all);
    assert_samples(&row, draw(0.6, |p| p.top_k = 2), 2, &two);
    assert_samples(&row, draw(0.6, |p| p.top_p = 0.5), 2, &two);
    assert_samples(&row, draw(0.6, |p| p.min_p = 0.6), 3, &two);
    assert_samples(&row, draw(0.6, |p| (p.top_p, p.min_keep) = (0.0, 2)), 2, &two);
    assert_samples(&row, draw(0.6, |p| (p.top_k, p.min_p, p.min_keep) = (2, 1.0, 3)), 2, &two);
    assert_samples(&row, draw(0.9, |p| p.min_p = 7.0), 3, &[(3, 1.0)]);
    assert_samples(&row, draw(0.9, |p| (p.temperature, p.min_keep) = (0.0, 3)), 3, &[(3, 1.0)]);
    // Top-p is normalised over top-k's survivors, and comes before the temperature.
    assert_samples(&row, draw(0.9, |p| (p.top_k, p.top_p) = (2, 0.5)), 3, &[(3, 1.0)]);
    assert_samples(&row, draw(0.6, |p| (p.top_p, p.temperature) = (0.5, 0.5)), 3, &[(3, 0.64), (2, 0.36)]);
}

#[test]
fn boundaries_are_inclusive() {
    let (row, halves) = ([0.0, -0.0, 0.0, -0.0], [(0, 0.5), (1, 0.5)]);
    assert_samples(&row, draw(0.5, |p| p.top_p = 0.5), 0, &halves);
    assert_samples(&row, draw(0.5f32.next_up(), |p| p.top_p = 0.5), 1, &halves);
    let (threshold, thirds) = (3.0 + 0.5f32.ln(), [(2, 2.0 / 3.0), (1, 1.0 / 3.0)]);
    for (uniform, token) in [(0.0, 1), (-1.0, 1), (NAN, 1), (1.0, 2), (INF, 2)] {
        let row = [threshold.next_down(), threshold, 3.0];
        assert_samples(&row, draw(uniform, |p| p.min_p = 0.5), token, &thirds);
    }
}

#[test]
fn only_tokens_above_minus_infinity_are_valid() {
    for top_k in [0, 3] {
        let request = || draw(0.7, |p| p.top_k = top_k);
        assert_samples(&[NAN, -NAN, NAN], request(), -1, &[]);
        assert_samples(&[-INF, -INF, NAN], request(), -1, &[]);
        assert_samples(&[f32::MIN, -INF, NAN], request(), 0, &[(0, 1.0)]);
        assert_samples(&[INF, f32::MAX, NAN, INF], request(), 3, &[(0, 0.5), (3, 0.5), (1, 0.0)]);
    }
}

#[test]
fn biases_come_before_penalties_and_stray_ids_do_nothing() {
    let biases = [(0, 1.0), (-1, 9.0), (0, 3.0), (3, -INF), (20_000, 9.0), (i32::MIN, 9.0)];
    let penalties = [(0, 2), (2, 1), (1, 0), (1, -1), (i32::MAX, 1)];
    let request = Request {
        biases: biases.map(|(id, bias)| Bias { id, bias }).into(),
        penalties: penalties.map(|(id, count)| Penalty { id, count }).into(),
        ..draw(0.5, |p| {
            (p.top_k, p.repeat_penalty, p.frequency_penalty, p.presence_penalty) = (3, 2.0, 1.0, 2.0)
        })
    };
    // (-4 + 1 + 3) * 2 - 4 and -0.5 * 2 - 3 both land on token 1's value.
    assert_samples(&[-4.0, -4.0, -0.5, 9.0], request.clone(), 1, &[0, 1, 2].map(|id| (id, 1.0 / 3.0)));
    assert_samples(&[0.0, -2.0, 2.0, 9.0], request, 1, &[0, 1, 2].map(|id| (id, 1.0 / 3.0)));
}

fn generate(sampler: Sampler, row: &[f32], params: SampleParams, generators: &mut [Generator]) -> Vec<i32> {
    let (params, mut tokens) = ([params], vec![-7; generators.len()]);
    let mut batch = Batch::<Host>::new(&params, &mut tokens);
    batch.generators = Some(generators);
    sampler.row_stride(0).sample(row, batch).unwrap();
    tokens
}

#[test]
fn each_row_has_its_own_stream_and_each_call_its_own_step() {
    for backend in backends() {
        let run = |seeds: [u64; 4]| {
            let mut generators = seeds.map(|seed| Generator { seed, step: u64::MAX });
            let sampler = Sampler::new(4, 1000).backend(backend);
            let steps = (0..20).map(|_| generate(sampler, &[0.0; 1000], params(|_| ()), &mut generators));
            let tokens: Vec<_> = steps.collect();
            assert_eq!(generators, seeds.map(|seed| Generator { seed, step: 19 }));
            tokens
        };
        let (tokens, swapped) = (run([0, 1, 2, 3]), run([1, 0, 2, 3]));
        assert!(tokens.iter().zip(&swapped).all(|(a, b)| [a[1], a[0], a[2], a[3]] == b[..]));
        assert_eq!(tokens[1][2], (1000.0 * Generator { seed: 2, step: 0 }.uniform()) as i32);
        assert!(tokens.concat().into_iter().collect::<std::collections::HashSet<_>>().len() > 70);
    }
}

#[test]
fn frequencies_follow_the_softmax() {
    let row: Vec<f32> = (0..40).map(|id| (id * 7 % 40) as f32 / 16.0).collect();
    for (backend, top_k) in backends().flat_map(|backend| [(backend, 0), (backend, 20)]) {
        let (rows, steps) = if backend == ggml_topk::Backend::Cpu { (500, 400) } else { (50, 40) };
        let mut generators: Vec<_> = (0..rows).map(|seed| Generator { seed, step: 0 }).collect();
        let sampler = Sampler::new(rows as usize, 40).backend(backend);
        let params = params(|p| (p.top_k, p.temperature) = (top_k, 0.8));
        let mut seen = [0.0; 40];
        for token in (0..steps).flat_map(|_| generate(sampler, &row, params, &mut generators)) {
            seen[token as usize] += 1.0;
        }
        let weight =
            |logit: f32| if top_k == 0 || logit >= 1.25 { f64::from(logit / 0.8).exp() } else { 0.0 };
        let unit = (rows * steps) as f64 / row.iter().map(|&logit| weight(logit)).sum::<f64>();
        let terms = row.iter().zip(seen).map(|(&logit, seen)| (weight(logit) * unit, seen));
        let chi_squared: f64 = terms.map(|(mean, seen)| (seen - mean).powi(2) / mean.max(1e-9)).sum();
        // Its mean is 39 or 19, and these are its quantiles at one in 10^4.
        let bounds = if top_k == 0 { 14.0..81.0 } else { 4.0..51.0 };
        assert!(bounds.contains(&chi_squared), "{backend}, top-k {top_k}: {chi_squared}");
    }
}

/// AMD's maximum, and so the emulator's, forgets all that came before a signalling NaN, which is what a key's NaN is.
#[test]
fn no_nan_hides_the_best_logits_not_even_a_signalling_one() {
    let nans = [NAN, f32::from_bits(0x7f80_0001), f32::from_bits(0xffa0_0000)];
    for (backend, nan) in backends().flat_map(|backend| nans.map(|nan| (backend, nan))) {
        for (cols, first_nan) in [(1003, 1000), (1003, 2), (20_003, 20_000), (20_003, 2), (20_003, 3)] {
            let mut row = vec![0.0; cols];
            row[..2].fill(200.0);
            row[first_nan..][..3].fill(nan);
            let (mut ids, mut logprobs) = ([-7; 2], [7.0; 2]);
            TopK::new(1, cols, 2).backend(backend).draft(1.0).select(&row, &mut ids, &mut logprobs).unwrap();
            let near = logprobs.iter().all(|logprob| (logprob - 0.5f32.ln()).abs() < 1e-6);
            assert!(ids == [0, 1] && near, "{backend}, NaN from {first_nan} of {cols}: {ids:?} {logprobs:?}");
        }
    }
}

#[test]
fn drafts_of_rows_that_are_not_finite_are_defined() {
    let half = 0.5f32.ln();
    let cases: [(&[f32], _, _); 5] = [
        (&[1.0, NAN, 1.0, -INF], [0, 2, 3], [half, half, -INF]),
        (&[INF, f32::MAX, NAN, INF], [0, 3, 1], [half, half, -INF]),
        (&[-INF, NAN, -INF, -INF], [0, 2, 3], [-INF; 3]),
        (&[NAN; 20_000], [0, 1, 2], [-INF; 3]),
        (&[f32::MIN, -INF, -INF], [0, 1, 2], [0.0, -INF, -INF]),
    ];
    for (backend, (row, expected, close)) in backends().flat_map(|backend| cases.map(|case| (backend, case)))
    {
        for (row, &normalize) in
            widths(row).iter().flat_map(|row| Normalize::ALL.iter().map(move |n| (row, n)))
        {
            let draft = TopK::new(1, row.len(), 3).backend(backend).draft(0.7).normalize(normalize);
            let (mut ids, mut logprobs) = ([-7; 3], [7.0; 3]);
            draft.select(row, &mut ids, &mut logprobs).unwrap();
            let near = logprobs.iter().zip(close).all(|(&a, b)| a == b || (a - b).abs() < 1e-6);
            assert!(ids == expected && near, "{draft:?}: {ids:?} {logprobs:?}");
        }
    }
}

#[test]
fn a_callers_workers_share_the_rows() {
    use ggml_topk::ffi::*;
    let (rows, params) = ([0f32, 1.0, 1.0, 0.0, 0.0, 1.0], params(|p| p.temperature = 0.0));
    for workers in [2, 5] {
        let (mut tokens, mut generators) = ([7; 3], [Generator { seed: 0, step: 0 }; 3]);
        let mut desc = ggml_topk_sample_desc::packed(ggml_topk::Format::F32, 3, 2);
        (desc.input, desc.params, desc.params_stride) = (rows.as_ptr().cast(), &params, 0);
        (desc.tokens, desc.generators) = (tokens.as_mut_ptr(), generators.as_mut_ptr());
        let mut scratch = vec![0u128; 1 << 12];
        let (scratch_size, scratch) = (size_of_val(&scratch[..]), scratch.as_mut_ptr().cast());
        for worker in 0..workers {
            let exec = ggml_topk_exec { worker, workers, scratch, scratch_size, ..Default::default() };
            // SAFETY: the buffers above.
            assert_eq!(unsafe { ggml_topk_sample(&desc, &exec) }, GGML_TOPK_OK);
        }
        assert_eq!((tokens, generators.map(|generator| generator.step)), ([1, 0, 1], [1; 3]));
    }
}

#[test]
fn a_uniform_outside_its_range_counts_as_the_nearer_end() {
    for uniform in [1.0, 1.5, INF, 0.0, -2.0, -INF, NAN] {
        assert_samples(&[0.0, -38.5], draw(uniform, |_| ()), 0, &[(0, 1.0), (1, 0.0)]);
        assert_samples(&[0.0, 0.0], draw(uniform, |_| ()), (uniform >= 1.0).into(), &[(0, 0.5), (1, 0.5)]);
    }
}

#[test]
fn a_repeat_penalty_of_zero_is_off() {
    for zero in [0.0, -0.0] {
        let penalties = vec![Penalty { id: 0, count: 1 }, Penalty { id: 2, count: 1 }];
        let request = Request { penalties, ..draw(0.5, |p| (p.top_k, p.repeat_penalty) = (2, zero)) };
        assert_samples(&[1.0, 40.0, -1.0, 0.5], request, 1, &[(1, 1.0), (0, 0.0)]);
    }
}

#[test]
fn a_logit_that_underflows_is_listed_as_positive_zero() {
    for (backend, row) in backends().flat_map(|backend| widths(&[-1e-30]).map(|row| (backend, row))) {
        for &path in SamplePath::ALL {
            let sampler = Sampler::new(1, row.len()).backend(backend).path(path);
            let list = sample(sampler, &row, &[draw(0.5, |p| p.temperature = 1e30)], 1).remove(0).2;
            assert_eq!(list[0].1, 0, "{sampler:?}");
        }
    }
}
