//! Attention and gather through the safe API. `ggml-topk check` adds padded strides, every type and real GPUs.

#[cfg(all(feature = "emu", topk_radix))]
#[path = "../support/cards.rs"]
mod cards;
#[cfg(topk_cuda)]
mod cuda;
#[cfg(all(feature = "emu", topk_radix))]
mod emulated;
mod host_cache;
#[cfg(all(feature = "emu", topk_radix))]
#[path = "../support/machines.rs"]
mod machines;
mod meanings;
mod pages;
#[path = "../support/random.rs"]
mod random;
mod range;
mod refusals;

use ggml_topk::reference::{self, Attended};
use ggml_topk::{Attention, Backend, Heads, KeyType, List, Slots, bf16, f16};
use random::{Random, seeds};

/// Runs `test` on each backend that attends.
fn on_every_backend(test: impl Fn(Backend)) {
    test(Backend::Cpu);
    #[cfg(all(feature = "emu", topk_radix))]
    machines::machine(0, 4, 512, 227).run(|| test(Backend::Emu32));
}

/// Eighths, which every type here holds exactly.
fn encode(kind: KeyType, numbers: &[f32]) -> Vec<u8> {
    let block = |block: &[f32]| {
        let eighths = block.iter().map(|number| (8.0 * number) as i8 as u8);
        f16::from_f32(0.125).to_le_bytes().into_iter().chain(eighths).collect::<Vec<_>>()
    };
    match kind {
        KeyType::F32 => numbers.iter().flat_map(|number| number.to_le_bytes()).collect(),
        KeyType::Bf16 => numbers.iter().flat_map(|&number| bf16::from_f32(number).to_le_bytes()).collect(),
        KeyType::Q8_0 => numbers.chunks(32).flat_map(block).collect(),
        _ => numbers.iter().flat_map(|&number| f16::from_f32(number).to_le_bytes()).collect(),
    }
}

/// One list of picks, with one KV head. Values that are shorter than 512 are an array of their own.
struct Problem {
    kind: KeyType,
    sizes: [usize; 2],
    rows: usize,
    heads: usize,
    cols: usize,
    k: usize,
    q: Vec<f32>,
    picks: Vec<i32>,
    mask: Vec<f16>,
    /// The keys, and perhaps the values.
    numbers: Vec<Vec<f32>>,
    caches: Vec<Vec<u8>>,
}

impl Problem {
    const SCALE: f32 = 0.25;

    fn new(random: &mut Random, kind: KeyType, sizes: [usize; 2], [rows, heads, k]: [usize; 3]) -> Self {
        let cols = k + 9;
        let mut eighths =
            |count| (0..count).map(|_| (random.below(17) as f32 - 8.0) / 8.0).collect::<Vec<_>>();
        let sides = &sizes[..if sizes[1] < 512 { 2 } else { 1 }];
        let numbers: Vec<_> = sides.iter().map(|size| eighths(cols * size)).collect();
        let term = |term: f32| if term < -0.8 { f16::NEG_INFINITY } else { f16::from_f32(term) };
        let (q, mask) =
            (eighths(rows * heads * sizes[0]), eighths(rows * cols).into_iter().map(term).collect());
        let picks = (0..rows * k).map(|_| random.below(cols + 4) as i32 - 2).collect();
        let caches = numbers.iter().map(|numbers| encode(kind, numbers)).collect();
        Self { kind, sizes, rows, heads, cols, k, q, picks, mask, numbers, caches }
    }

    fn attention(&self, backend: Backend) -> Attention {
        let attention = Attention::new(self.rows, self.kind, self.sizes[0], self.sizes[1]).backend(backend);
        if self.caches.len() == 2 { attention.values(self.kind) } else { attention }
    }

    fn list(&self) -> List<'_> {
        let mut list: List = List::new(&self.picks[..], self.k, &self.caches[0][..], self.cols);
        (list.values, list.mask) = (self.caches.get(1).map(|values| &values[..]), Some(&self.mask[..]));
        list
    }

    fn slots(&self, row: usize) -> impl Iterator<Item = Option<Attended<'_>>> {
        self.picks[row * self.k..][..self.k].iter().map(move |&pick| {
            let cell = usize::try_from(pick).ok().filter(|&cell| cell < self.cols)?;
            let side = |side: usize| &self.numbers[side][cell * self.sizes[side]..][..self.sizes[side]];
            let (value, term) =
                (&side(self.numbers.len() - 1)[..self.sizes[1]], self.mask[row * self.cols + cell]);
            term.is_finite().then(|| Attended { key: side(0), value, term: term.into() })
        })
    }

    fn is_result(&self, given: &[f32]) -> bool {
        self.q.chunks(self.sizes[0]).zip(given.chunks(self.sizes[1])).enumerate().all(|(head, (q, given))| {
            let cells: Vec<_> = self.slots(head / self.heads).flatten().collect();
            let exact = reference::attend(q, &cells, self.sizes[1], Self::SCALE, f32::NEG_INFINITY);
            given.iter().zip(exact).all(|(&given, exact)| (f64::from(given) - exact).abs() < 5e-4)
        })
    }

    /// The keys and the mask that gather must write.
    fn gathered(&self) -> (Vec<f16>, Vec<f16>) {
        let (slots, zeros) = (|| (0..self.rows).flat_map(|row| self.slots(row)), vec![0.0; self.sizes[0]]);
        let keys =
            slots().flat_map(|cell| cell.map_or(&zeros[..], |cell| cell.key)).map(|&key| f16::from_f32(key));
        let terms = slots().map(|cell| cell.map_or(f16::NEG_INFINITY, |cell| f16::from_f32(cell.term)));
        (keys.collect(), terms.collect())
    }

    fn attend(&self, attention: Attention) -> Vec<f32> {
        let mut result = vec![f32::NAN; self.rows * self.heads * self.sizes[1]];
        let heads = Heads::<f32>::new(&self.q[..], self.heads, Self::SCALE);
        attention.attend(&[self.list()], &heads, &mut result).unwrap();
        result
    }

    fn assert_attends(&self, attention: Attention) {
        assert!(
            self.is_result(&self.attend(attention)),
            "{} heads, k = {}: {attention:?}",
            self.heads,
            self.k
        );
    }

    fn assert_gathers(&self, attention: Attention) {
        let [mut keys, mut values, mut mask] =
            [self.sizes[0], self.sizes[1], 1].map(|size| vec![f16::NAN; self.rows * self.k * size]);
        let values = (self.caches.len() == 2).then_some(&mut values[..]);
        attention
            .gather(&[self.list()], Slots { slots: self.k, keys: &mut keys, values, mask: &mut mask })
            .unwrap();
        assert!((keys, mask) == self.gathered(), "k = {}: {attention:?}", self.k);
    }
}

fn random_problem(random: &mut Random) -> Problem {
    let kind = random.pick(&[KeyType::F16, KeyType::Q8_0, KeyType::F32]);
    let sizes = random.pick(&[[576, 512], [512, 512], [256, 256], [128, 128]]);
    let counts = [random.size(3), random.size(40), random.size(200)];
    Problem::new(random, kind, sizes, counts)
}

#[test]
fn random_calls_are_right_on_the_cpu() {
    for seed in seeds(100) {
        let problem = random_problem(&mut Random::new(seed));
        let attention = problem.attention(Backend::Cpu).threads(1 + seed as usize % 3);
        problem.assert_attends(attention);
        problem.assert_gathers(attention);
    }
}

#[test]
fn threads_share_the_picks_of_one_query() {
    for (heads, threads) in [(3, 4), (20, 7)] {
        let problem = Problem::new(&mut Random::new(1), KeyType::F16, [576, 512], [1, heads, 2100]);
        problem.assert_attends(problem.attention(Backend::Cpu).threads(threads));
    }
}
