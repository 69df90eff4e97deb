//! Seeded calls, held to the reference.

use crate::random::{Random, seeds};
use crate::{Request, params, sample};
use ggml_topk::{Backend, Bias, Cell, Normalize, Penalty, SamplePath, Sampler, TopK};
use ggml_topk::{bf16, f16, reference};

impl Random {
    fn logits(&mut self, count: usize) -> Vec<f32> {
        let specials = [f32::NAN, f32::INFINITY, -f32::INFINITY, 0.0, -0.0, 1e-45, f32::MAX, f32::MIN, 1.0];
        let (kind, period, common) = (self.below(12), self.size(4096), self.pick(&specials));
        let spread = self.pick(&[1e-4, 1.0, 5.0, 30.0]);
        let cell = |i: usize| match kind {
            0 => i as f32 * spread / 1000.0,
            1 => common,
            2 => self.pick(&specials),
            3 => f32::from_bits(self.bits()),
            4 | 5 => (spread * self.bell()).round(),
            6 => (i % period) as f32 / 8.0,
            7 if self.below(period) > 0 => common,
            8 if self.below(period) == 0 => 14.0 + spread * self.bell(),
            _ => spread * self.bell(),
        };
        (0..count).map(cell).collect()
    }

    /// The pairs favour the row's best tokens, and repeat some.
    fn request<T: Cell>(&mut self, row: &[T], [biases, penalties]: [usize; 2], nan: f32) -> Request {
        let (top_k, min_keep) = (self.size(2 * row.len()) as i32, self.size(2000) as i32);
        let params = params(|p| {
            p.top_k = self.pick(&[0, 0, 0, -1, 1, 40, 40, 128, 256, 512, top_k, top_k]);
            p.top_p = self.pick(&[1.0, 1.0, 1.0, 0.95, 0.95, 0.5, 0.0, 0.999_999, nan]);
            p.min_p = self.pick(&[0.0, 0.0, 0.0, 0.05, 0.05, 0.5, 1.0, 1e-40, 3.0, nan]);
            p.min_keep = self.pick(&[0, 0, 1, -1, 5, min_keep]);
            p.temperature = self.pick(&[1.0, 1.0, 0.8, 0.8, 0.05, 4.0, 0.0, 1e-42, f32::INFINITY, nan]);
            p.repeat_penalty = self.pick(&[1.0, 1.1, 2.0, 0.5, 0.0, nan]);
            p.frequency_penalty = self.pick(&[0.0, 0.1, 1.0, -1.0]);
            p.presence_penalty = self.pick(&[0.0, 0.3, 1.0, -2.0]);
        });
        let best = reference::top_k(row, self.size(4 * (biases + penalties) + 1), ggml_topk::Order::Value);
        let favour = self.below(5);
        let id = |random: &mut Self| match random.below(4) < favour {
            true => random.pick(&best),
            false => random.below(row.len() + 4) as i32 - 2,
        };
        let terms =
            [1.0, -1.0, 0.1, 100.0, -100.0, -f32::INFINITY, self.pick(&[f32::NAN, f32::INFINITY, 2.0])];
        let uniform = self.unit();
        Request {
            params,
            biases: (0..biases).map(|_| Bias { id: id(self), bias: self.pick(&terms) }).collect(),
            penalties: (0..penalties)
                .map(|_| Penalty { id: id(self), count: self.below(6) as i32 - 1 })
                .collect(),
            uniform: self.pick(&[uniform, uniform, uniform, 0.0, 0.5, 1.0]),
        }
    }
}

fn assert_samples<T: Cell>(random: &mut Random, backend: Backend, input: &[T], cols: usize) {
    let pairs = [0, 1].map(|_| random.pick(&[0, 0, 8, 100, 100, 1500])).map(|most| random.size(most + 1) - 1);
    let nan = if backend == Backend::Cpu { 0.25 } else { f32::NAN };
    let requests: Vec<_> = input.chunks(cols).map(|row| random.request(row, pairs, nan)).collect();
    let listed = random.pick(&[0, 10, 100, 2000]);
    let listed = random.size(listed + 1) - 1;
    let path =
        random.pick(&[SamplePath::Auto, SamplePath::Auto, SamplePath::OneBlock, SamplePath::Reference]);
    let sampler = Sampler::new(requests.len(), cols).backend(backend).path(path).threads(3);
    let outcomes = sample(sampler, input, &requests, listed);
    for ((row, request), found) in input.chunks(cols).zip(&requests).zip(outcomes) {
        let expected = request.expected(row, listed);
        let context = format!("seed {}: {sampler:?} {pairs:?} {:?}", random.seed, request.params);
        assert_eq!((found.0, found.1), (expected.0, expected.1), "{context}");
        assert_eq!(found.2.iter().zip(&expected.2).find(|(a, b)| a != b), None, "{context}");
    }
}

fn assert_drafts<T: Cell>(random: &mut Random, backend: Backend, input: &[T], cols: usize) {
    let (rows, most) = (input.len() / cols, random.pick(&[16, 16, 5000]));
    let (k, normalize) = (random.size(cols.min(most)), random.pick(Normalize::ALL));
    let temperature = random.pick(&[1.0, 1.0, 0.7, 0.01, 50.0, f32::MIN_POSITIVE, f32::MAX]);
    let draft = TopK::new(rows, cols, k).backend(backend).threads(3).draft(temperature).normalize(normalize);
    let run = || {
        let (mut ids, mut logprobs) = (vec![-7; rows * k], vec![7.0; rows * k]);
        draft.select(input, &mut ids, &mut logprobs).unwrap_or_else(|error| panic!("{draft:?}: {error}"));
        ids.into_iter().zip(logprobs.into_iter().map(f32::to_bits)).collect::<Vec<_>>()
    };
    let found = run();
    let expected = input.chunks(cols).flat_map(|row| reference::draft(row, k, temperature, normalize));
    for (&(id, bits), (expected, exact)) in found.iter().zip(expected) {
        let logprob = f32::from_bits(bits);
        let near = logprob == exact as f32 || (f64::from(logprob) - exact).abs() <= 2e-5 - 1e-6 * exact;
        let near = near && logprob <= 0.0 && (exact.is_finite() || logprob == exact as f32);
        assert!(
            id == expected && near,
            "seed {}: {draft:?}: {id} {logprob}, not {expected} {exact}",
            random.seed
        );
    }
    assert!(found == run(), "{draft:?} does not repeat");
}

pub fn call(random: &mut Random, backend: Backend, rows: usize, cols: usize) {
    fn either<T: Cell>(
        random: &mut Random,
        backend: Backend,
        cells: &[f32],
        cols: usize,
        narrow: fn(f32) -> T,
    ) {
        let skew = random.below(8);
        let cells: Vec<T> = std::iter::repeat_n(0.0, skew).chain(cells.iter().copied()).map(narrow).collect();
        let op = if random.below(3) == 0 { assert_drafts } else { assert_samples };
        op(random, backend, &cells[skew..], cols);
    }
    let cells: Vec<f32> = (0..rows).flat_map(|_| random.logits(cols)).collect();
    match random.below(5) {
        0 => either(random, backend, &cells, cols, f16::from_f32),
        1 => either(random, backend, &cells, cols, bf16::from_f32),
        _ => either(random, backend, &cells, cols, |cell| cell),
    }
}

pub fn small_call(random: &mut Random, backend: Backend) {
    let cols = if random.below(3) == 0 { random.size(4096) } else { 1 + random.below(24_000) };
    let rows = random.pick(&[1, 1, 1, 2, 5]);
    call(random, backend, rows, cols);
}

/// Stages that all end far down a row of ordinary logits, some of them rounded into ties, with nothing listed.
pub fn long_nucleus(random: &mut Random, backend: Backend) {
    let (cols, steps) = (3000 + random.below(9000), random.pick(&[8.0, 200.0, 1e6, 1e6]));
    let spread = random.pick(&[0.01, 1.0, 1.0, 3.0]);
    let row: Vec<f32> = (0..cols).map(|_| spread * (steps * random.bell()).round() / steps).collect();
    let params = params(|p| {
        p.top_k = random.pick(&[0, 0, 600, 1023, 2500, i32::MAX]);
        p.top_p = random.pick(&[1.0, 0.95, 0.95, 0.5]);
        p.min_p = random.pick(&[0.0, 0.05, 0.3]);
        p.min_keep = random.pick(&[0, 0, 0, 300]);
        p.temperature = random.pick(&[1.0, 0.7]);
    });
    let request = Request { params, uniform: random.unit(), ..Request::default() };
    let found = sample(Sampler::new(1, cols).backend(backend), &row, std::slice::from_ref(&request), 0);
    assert_eq!(found, [request.expected(&row, 0)], "seed {}", random.seed);
}

#[test]
fn the_cpu_equals_the_reference() {
    seeds(1000).for_each(|seed| small_call(&mut Random::new(seed), Backend::Cpu));
    seeds(1000).for_each(|seed| long_nucleus(&mut Random::new(seed), Backend::Cpu));
    (0..6).for_each(|seed| call(&mut Random::new(seed), Backend::Cpu, 7, 262_145));
}

/// There a token's mass is less than the rounding of all the others' to integers.
#[test]
fn a_nucleus_that_ends_among_the_lightest_tokens_is_exact() {
    for seed in seeds(1000).step_by(25) {
        let random = &mut Random::new(seed);
        let (cols, spread) = (random.pick(&[50_257, 262_143]), random.pick(&[3.0, 4.0, 6.0]));
        let step = random.pick(&[1e-6, 1e-6, 0.125]);
        let mut row: Vec<f32> = (0..cols).map(|_| (spread * random.bell() / step).round() * step).collect();
        row[random.below(cols)] = spread * random.pick(&[3.0, 6.0, 8.0]);
        let params = params(|p| p.top_p = 1.0 - random.pick(&[1e-3, 1e-4, 1e-5, 1e-6, 1e-7]));
        let request = Request { params, uniform: random.unit(), ..Request::default() };
        let found = sample(Sampler::new(1, cols), &row, std::slice::from_ref(&request), 0);
        assert_eq!(found, [request.expected(&row, 0)], "seed {seed}");
    }
}
