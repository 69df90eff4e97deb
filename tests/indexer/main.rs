//! The indexer, on small integers: no backend rounds them, so a plain loop gives the exact answer.
//! `ggml-topk check` adds ordinary numbers, padded strides, quantised keys and real GPUs.

#[cfg(all(feature = "emu", topk_radix))]
#[path = "../support/cards.rs"]
mod cards;
#[cfg(topk_cuda)]
mod cuda;
#[cfg(all(feature = "emu", topk_radix))]
mod emulated;
#[cfg(all(feature = "emu", topk_radix))]
#[path = "../support/machines.rs"]
mod machines;
mod meanings;
#[path = "../support/random.rs"]
mod random;
mod range;
mod refusals;

use ggml_topk::ffi::{self, ggml_topk_exec, ggml_topk_indexer_desc};
use ggml_topk::{
    Algo, Backend, Flags, HEAD_SIZE, Indexer, IndexerInputs, KeyType, Order, TopK, f16, reference,
};
use random::{Random, seeds};

fn backends() -> impl Iterator<Item = Backend> {
    let emulators = [Backend::Emu32, Backend::Emu64].into_iter();
    emulators.filter(|&backend| ggml_topk::is_built(backend, Algo::Radix)).chain([Backend::Cpu])
}

/// Scrambles two numbers into one below `end`.
fn hash(seed: usize, i: usize, end: usize) -> usize {
    let x = ((seed as u64) << 32 ^ i as u64).wrapping_add(1).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    ((x ^ x >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9) >> 32) as usize % end
}

/// Packed arrays, with keys in half precision.
struct Problem {
    heads: usize,
    head_size: usize,
    queries: usize,
    streams: usize,
    cols: usize,
    q: Vec<f32>,
    keys: Vec<u8>,
    weights: Vec<f32>,
    mask: Option<Vec<f16>>,
    lengths: Option<Vec<i32>>,
    starts: Option<Vec<i32>>,
    visible: Option<Vec<u32>>,
    /// Into `SEQUENCES` rows of `visible` for each stream.
    sequences: Option<Vec<i32>>,
    /// The keys of a page, and the table.
    pages: Option<(usize, Vec<i32>)>,
    key_scales: Option<Vec<f32>>,
    /// The cells of a block, and each row's blocks.
    candidates: Option<(usize, Vec<i32>)>,
}

const SEQUENCES: usize = 3;

impl Problem {
    /// Fifty distinct keys make many ties. The mask hides whole tiles, and single cells.
    fn new(seed: usize, sizes: [usize; 4]) -> Self {
        Self::with_head_size(seed, sizes, HEAD_SIZE)
    }

    fn with_head_size(seed: usize, [heads, queries, streams, cols]: [usize; 4], head_size: usize) -> Self {
        let (rows, small) = (queries * streams, |seed, i| hash(seed, i, 5) as f32 - 2.0);
        let key = |i| f16::from_f32(small(seed + hash(seed, i / head_size, 50), i % head_size)).to_le_bytes();
        let hidden = |i| hash(seed, i % cols / 300, 3) == 0 || hash(seed, i, 5) == 0;
        let term = |i| if hidden(i) { f16::NEG_INFINITY } else { f16::from_f32(small(seed + 1, i)) };
        Self {
            heads,
            head_size,
            queries,
            streams,
            cols,
            q: (0..rows * heads * head_size).map(|i| small(seed + 100, i)).collect(),
            keys: (0..streams * cols * head_size).flat_map(key).collect(),
            weights: (0..rows * heads).map(|i| small(seed + 101, i)).collect(),
            mask: Some((0..rows * cols).map(term).collect()),
            lengths: None,
            starts: None,
            visible: None,
            sequences: None,
            pages: None,
            key_scales: None,
            candidates: None,
        }
    }

    fn rows(&self) -> usize {
        self.queries * self.streams
    }

    fn inputs(&self) -> IndexerInputs<'_> {
        let mut inputs: IndexerInputs = IndexerInputs::new(&self.q[..], &self.keys[..], &self.weights[..]);
        (inputs.mask, inputs.lengths) = (self.mask.as_deref(), self.lengths.as_deref());
        (inputs.starts, inputs.visible) = (self.starts.as_deref(), self.visible.as_deref());
        (inputs.sequences, inputs.key_scales) = (self.sequences.as_deref(), self.key_scales.as_deref());
        inputs.pages = self.pages.as_ref().map(|pages| &pages.1[..]);
        inputs.candidates = self.candidates.as_ref().map(|candidates| &candidates.1[..]);
        inputs
    }

    fn indexer(&self, k: usize, order: Order, backend: Backend) -> Indexer {
        self.typed_indexer(TopK::new(self.rows(), self.cols, k).order(order).backend(backend), KeyType::F16)
    }

    fn typed_indexer(&self, top: TopK, key_type: KeyType) -> Indexer {
        let indexer = top.indexer(self.heads, key_type).head_size(self.head_size).streams(self.streams);
        let indexer = indexer.sequences(if self.sequences.is_some() { SEQUENCES } else { 0 });
        let indexer = self
            .candidates
            .as_ref()
            .map_or(indexer, |(size, all)| indexer.candidates(all.len() / self.rows(), *size));
        self.pages.as_ref().map_or(indexer, |&(size, _)| indexer.pages(size, self.streams * self.cols / size))
    }

    /// In index order, for heads of `HEAD_SIZE` and keys with no table or scales.
    fn desc(&self, k: usize, indices: &mut [i32]) -> ggml_topk_indexer_desc {
        let [heads, queries, cols, k] = [self.heads, self.queries, self.cols, k].map(|size| size as i64);
        ggml_topk_indexer_desc {
            order: ffi::GGML_TOPK_ORDER_INDEX,
            streams: self.streams as i64,
            q: self.q.as_ptr(),
            keys: self.keys.as_ptr().cast(),
            weights: self.weights.as_ptr(),
            mask: self.mask.as_ref().map_or(std::ptr::null(), |mask| mask.as_ptr().cast()),
            lengths: self.lengths.as_ref().map_or(std::ptr::null(), |lengths| lengths.as_ptr()),
            starts: self.starts.as_ref().map_or(std::ptr::null(), |starts| starts.as_ptr()),
            indices: indices.as_mut_ptr(),
            ..ggml_topk_indexer_desc::packed(KeyType::F16, heads, queries, cols, k)
        }
    }

    /// The cells that a row sees.
    fn seen(&self, row: usize) -> Vec<usize> {
        let stated = |all: &Option<Vec<i32>>| all.as_ref().map(|all| all[row].max(0) as usize);
        let start = stated(&self.starts).unwrap_or(0);
        let bit_row = stated(&self.sequences)
            .map_or(row, |own| row / self.queries * SEQUENCES + own.min(SEQUENCES - 1));
        let shown = |col: &usize| {
            self.visible
                .as_ref()
                .is_none_or(|words| words[bit_row * self.cols.div_ceil(32) + col / 32] >> (col % 32) & 1 == 1)
        };
        let is_candidate = |col: &usize| {
            self.candidates.as_ref().is_none_or(|(size, all)| {
                all.chunks(all.len() / self.rows()).nth(row).unwrap().contains(&((col / size) as i32))
            })
        };
        let cells = (start..self.cols).take(stated(&self.lengths).unwrap_or(self.cols));
        cells.filter(shown).filter(is_candidate).collect()
    }

    /// Their scores.
    fn scores(&self, row: usize) -> Vec<f32> {
        let (stream, size) = (row / self.queries, self.head_size);
        let score = |col: usize| {
            let stored = self.pages.as_ref().map_or(stream * self.cols + col, |(page_size, table)| {
                let page = table[stream * self.cols.div_ceil(*page_size) + col / page_size].max(0) as usize;
                page.min(self.streams * self.cols / page_size - 1) * page_size + col % page_size
            });
            let mut key = vec![0.0; size];
            KeyType::F16.decode_row(&self.keys[2 * size * stored..][..2 * size], &mut key);
            let dot =
                |head: usize| self.q[head * size..].iter().zip(&key).map(|(q, key)| q * key).sum::<f32>();
            let sum: f32 = (row * self.heads..(row + 1) * self.heads)
                .map(|head| self.weights[head] * dot(head).max(0.0))
                .sum();
            let term = self.mask.as_ref().map_or(0.0, |mask| mask[row * self.cols + col].to_f32());
            sum * self.key_scales.as_ref().map_or(1.0, |scales| scales[stored]) + term
        };
        self.seen(row).into_iter().map(score).collect()
    }

    /// The indices and the values of every row.
    fn answer(&self, k: usize, order: Order, drop_masked: bool) -> (Vec<i32>, Vec<f32>) {
        let picks =
            (0..self.rows()).map(|row| (self.seen(row), self.scores(row))).flat_map(|(seen, scores)| {
                reference::top_k(&scores, k, order).into_iter().map(move |place| {
                    match usize::try_from(place) {
                        Ok(at) if !drop_masked || scores[at] != f32::NEG_INFINITY => {
                            (seen[at] as i32, scores[at])
                        }
                        _ => (-1, f32::NEG_INFINITY),
                    }
                })
            });
        picks.unzip()
    }

    /// Adds any of the optional arrays, with some entries out of range.
    fn vary(&mut self, random: &mut Random) {
        let (rows, cols, stored) = (self.rows(), self.cols, self.streams * self.cols);
        self.mask.take_if(|_| random.below(3) == 0);
        let mut entries = |one_in, count, end| {
            (random.below(one_in) == 0)
                .then(|| (0..count).map(|_| random.below(end + 3) as i32 - 2).collect::<Vec<_>>())
        };
        (self.lengths, self.starts) = (entries(3, rows, cols + cols / 4), entries(4, rows, cols));
        self.sequences = entries(6, rows, SEQUENCES);
        self.key_scales =
            entries(4, stored, 2).map(|scales| scales.iter().map(|scale| scale.abs() as f32).collect());
        let page_size = [1, 16][cols % 2].min(1 << cols.ilog2());
        self.pages = entries(4, self.streams * cols.div_ceil(page_size), stored / page_size)
            .map(|table| (page_size, table));
        if self.sequences.is_some() || random.below(4) == 0 {
            // Runs that all see or that none does, and others with a few cells for each.
            let (seed, words) = (random.seed as usize, cols.div_ceil(32));
            let word = |i| {
                [0, !0, 0x8000_0421 << hash(seed, i, 3) | 1 << hash(seed, i, 32)]
                    [hash(seed, i % words / 40, 3)]
            };
            self.visible = Some((0..rows.max(self.streams * SEQUENCES) * words).map(word).collect());
        }
    }
}

/// Gives `exec` the scratch that `desc` needs, which lives as long as the vector.
fn provide(desc: &ggml_topk_indexer_desc, exec: &mut ggml_topk_exec) -> Vec<u128> {
    let mut bytes = 0;
    // SAFETY: three references.
    assert_eq!(unsafe { ffi::ggml_topk_indexer_scratch_size(desc, exec, &mut bytes) }, ffi::GGML_TOPK_OK);
    let mut scratch = vec![u128::MAX; bytes.div_ceil(16)];
    (exec.scratch, exec.scratch_size) = (scratch.as_mut_ptr().cast(), bytes);
    scratch
}

/// Panics unless a seeded call gets the exact answer.
fn random_call(random: &mut Random, backend: Backend) {
    let (heads, streams) = (random.pick(&[1, 4, 4, 4, 7, 32, 64]), random.pick(&[1, 1, 1, 3]));
    let (most_heads, most_k) = (random.pick(&[1usize, 64, 320]), random.pick(&[8, 300, 1500]));
    let queries = 1 + random.below(most_heads.div_ceil(heads.max(4) * streams));
    let cols = 1 + random.below(1 + 100_000 / (heads.max(16) * queries * streams));
    let cols = cols.next_multiple_of(random.pick(&[1, 8]));
    let k = (1 + random.below(most_k)).min(cols);
    let cap = (7000 + 40 * k) * random.pick(&[1, 1, 4, 1000]);
    let head_size = random.pick(&[64, 128, 128, 128, 256]);
    call_with(random, backend, [heads, queries, streams, cols], head_size, k, cap);
}

fn call_with(
    random: &mut Random,
    backend: Backend,
    sizes: [usize; 4],
    head_size: usize,
    k: usize,
    cap: usize,
) {
    let mut problem = Problem::with_head_size(random.seed as usize, sizes, head_size);
    problem.vary(random);
    let (order, drop_masked) = (random.pick(&[Order::Value, Order::Index]), random.below(3) == 0);
    // The same keys in single precision must be converted on their way to tensor cores.
    let (mut inputs, widened) = (problem.inputs(), random.below(3) == 0);
    let values = problem.keys.as_chunks().0.iter().map(|&half| f16::from_le_bytes(half).to_f32());
    // Powers of two that cancel change no score, but leave q and those keys outside the range of a half.
    let factor = if widened { random.pick(&[1.0, 65536.0]) } else { 1.0 };
    let wide: Vec<u8> = values.flat_map(|value| (value * factor).to_le_bytes()).collect();
    let weighting = [1.0, 1048576.0][random.seed as usize % 2];
    let q: Vec<f32> = problem.q.iter().map(|value| value / factor / weighting).collect();
    let weights: Vec<f32> = problem.weights.iter().map(|value| value * weighting).collect();
    (inputs.q, inputs.weights) = (&q, &weights);
    let key_type;
    (inputs.keys, key_type) = if widened { (&wide[..], KeyType::F32) } else { (inputs.keys, KeyType::F16) };
    let top = TopK::new(problem.rows(), problem.cols, k)
        .order(order)
        .flags(random.pick(&[Flags::NONE, Flags::NO_WARPGROUPS]));
    let indexer =
        problem.typed_indexer(top.backend(backend), key_type).drop_masked(drop_masked).scratch_cap(cap);
    let mut given = (vec![-7; problem.rows() * k], vec![f32::NAN; problem.rows() * k]);
    let (seed, valued, right) = (random.seed, random.below(3) > 0, problem.answer(k, order, drop_masked));
    indexer
        .select(&inputs, &mut given.0, valued.then_some(&mut given.1))
        .unwrap_or_else(|e| panic!("seed {seed}: {e}"));
    assert!(given.0 == right.0 && (given.1 == right.1 || !valued), "seed {seed}: {indexer:?}");
}

/// With k = cols and bits, the picks are the seen cells.
fn unscored_call(random: &mut Random, backend: Backend) {
    let cols = random.pick(&[1, 31, 700, 1300]);
    let mut problem =
        Problem::new(random.seed as usize, [4, random.pick(&[1, 5]), random.pick(&[1, 2]), cols]);
    while problem.visible.is_none() {
        problem.vary(random);
    }
    let mut indices = vec![-7; problem.rows() * cols];
    let indexer = problem.indexer(cols, Order::Index, backend).scratch_cap(random.pick(&[20_000, 1 << 20]));
    indexer.select(&problem.inputs(), &mut indices, None).unwrap();
    assert_eq!(indices, problem.answer(cols, Order::Index, false).0, "seed {}", random.seed);
}

/// No cell is picked outside a row's candidates, of which some repeat or are out of range. A small cap takes several parts.
fn candidates_call(random: &mut Random, backend: Backend) {
    let (cols, size, count) =
        (random.pick(&[1, 130, 20_001]), random.pick(&[1, 8, 45]), random.pick(&[1, 9, 40]));
    let mut problem = Problem::with_head_size(
        random.seed as usize,
        [2, random.pick(&[1, 7]), random.pick(&[1, 2]), cols],
        64,
    );
    problem.vary(random);
    let block = |_| {
        [random.below(cols / size + 3) as i32 - 1, i32::MAX, i32::MIN][random.below(30).saturating_sub(27)]
    };
    problem.candidates = Some((size, (0..problem.rows() * count).map(block).collect()));
    let k = cols.min(20);
    let mut given = (vec![-7; problem.rows() * k], vec![f32::NAN; problem.rows() * k]);
    let indexer = problem.indexer(k, Order::Index, backend).scratch_cap(random.pick(&[16_000, 1 << 20]));
    indexer.select(&problem.inputs(), &mut given.0, Some(&mut given.1)).unwrap();
    assert_eq!(given, problem.answer(k, Order::Index, false), "seed {}", random.seed);
}

/// With a block size, each score is the best of its block's.
fn maxima_call(random: &mut Random, backend: Backend) {
    let (cols, block_size) = (random.pick(&[1, 130, 1024, 1301]), random.pick(&[4, 8, 32, 128]));
    let mut problem =
        Problem::new(random.seed as usize, [2, random.pick(&[1, 9]), random.pick(&[1, 2]), cols]);
    problem.vary(random);
    problem.mask.iter_mut().flatten().step_by(7).for_each(|term| *term = f16::NAN);
    let blocks = cols.div_ceil(block_size);
    let (mut given, mut right) =
        (vec![7.0; problem.rows() * blocks], vec![f32::NEG_INFINITY; problem.rows() * blocks]);
    for (row, maxima) in right.chunks_mut(blocks).enumerate() {
        for (col, score) in problem.seen(row).into_iter().zip(problem.scores(row)) {
            maxima[col / block_size] = score.max(maxima[col / block_size]);
        }
    }
    let indexer = problem.indexer(1, Order::Any, backend).block_size(block_size);
    indexer.scratch_cap(random.pick(&[1024, 20_000, 1 << 20])).scores(&problem.inputs(), &mut given).unwrap();
    assert_eq!(given, right, "seed {}", random.seed);
}

#[test]
fn random_calls_are_exact_on_the_cpu() {
    seeds(150).for_each(|seed| random_call(&mut Random::new(seed), Backend::Cpu));
    seeds(30).for_each(|seed| unscored_call(&mut Random::new(seed), Backend::Cpu));
    seeds(60).for_each(|seed| candidates_call(&mut Random::new(seed), Backend::Cpu));
    seeds(40).for_each(|seed| maxima_call(&mut Random::new(seed), Backend::Cpu));
}
