//! The indexer, on small integers: no backend rounds them, so a plain loop gives the exact answer.
//! `ggml-topk check` adds ordinary numbers, padded strides, quantised keys and real GPUs.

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
mod refusals;

use ggml_topk::ffi::{self, ggml_topk_exec, ggml_topk_indexer_desc};
use ggml_topk::{Algo, Backend, HEAD_SIZE, Indexer, IndexerInputs, KeyType, Order, TopK, f16, reference};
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
    queries: usize,
    streams: usize,
    cols: usize,
    q: Vec<f32>,
    keys: Vec<u8>,
    weights: Vec<f32>,
    mask: Option<Vec<f16>>,
    lengths: Option<Vec<i32>>,
}

impl Problem {
    /// Fifty distinct keys make many ties. The mask hides whole tiles, and single cells.
    fn new(seed: usize, [heads, queries, streams, cols]: [usize; 4]) -> Self {
        let (rows, small) = (queries * streams, |seed, i| hash(seed, i, 5) as f32 - 2.0);
        let key = |i| f16::from_f32(small(seed + hash(seed, i / HEAD_SIZE, 50), i % HEAD_SIZE)).to_le_bytes();
        let hidden = |i| hash(seed, i % cols / 300, 3) == 0 || hash(seed, i, 5) == 0;
        let term = |i| if hidden(i) { f16::NEG_INFINITY } else { f16::from_f32(small(seed + 1, i)) };
        Self {
            heads,
            queries,
            streams,
            cols,
            q: (0..rows * heads * HEAD_SIZE).map(|i| small(seed + 100, i)).collect(),
            keys: (0..streams * cols * HEAD_SIZE).flat_map(key).collect(),
            weights: (0..rows * heads).map(|i| small(seed + 101, i)).collect(),
            mask: Some((0..rows * cols).map(term).collect()),
            lengths: None,
        }
    }

    fn rows(&self) -> usize {
        self.queries * self.streams
    }

    fn inputs(&self) -> IndexerInputs<'_> {
        let mut inputs: IndexerInputs = IndexerInputs::new(&self.q[..], &self.keys[..], &self.weights[..]);
        (inputs.mask, inputs.lengths) = (self.mask.as_deref(), self.lengths.as_deref());
        inputs
    }

    fn indexer(&self, k: usize, order: Order, backend: Backend) -> Indexer {
        let top = TopK::new(self.rows(), self.cols, k).order(order).backend(backend);
        top.indexer(self.heads, KeyType::F16).streams(self.streams)
    }

    /// In index order.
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
            indices: indices.as_mut_ptr(),
            ..ggml_topk_indexer_desc::packed(KeyType::F16, heads, queries, cols, k)
        }
    }

    /// A row's scores, up to its length.
    fn scores(&self, row: usize) -> Vec<f32> {
        let length = self.lengths.as_ref().map_or(self.cols, |lengths| lengths[row].max(0) as usize);
        let keys = self.keys.chunks(2 * HEAD_SIZE).skip(row / self.queries * self.cols);
        let score = |(col, key): (usize, &[u8])| {
            let (key, heads) = (KeyType::F16.decode(key), row * self.heads..(row + 1) * self.heads);
            let dot =
                |head: usize| self.q[head * HEAD_SIZE..].iter().zip(key).map(|(q, key)| q * key).sum::<f32>();
            let sum: f32 = heads.map(|head| self.weights[head] * dot(head).max(0.0)).sum();
            sum + self.mask.as_ref().map_or(0.0, |mask| mask[row * self.cols + col].to_f32())
        };
        keys.take(length.min(self.cols)).enumerate().map(score).collect()
    }

    /// The indices and the values of every row.
    fn answer(&self, k: usize, order: Order, drop_masked: bool) -> (Vec<i32>, Vec<f32>) {
        let picks = (0..self.rows()).map(|row| self.scores(row)).flat_map(|scores| {
            reference::top_k(&scores, k, order).into_iter().map(move |index| {
                let score = usize::try_from(index).map_or(f32::NEG_INFINITY, |col| scores[col]);
                (if drop_masked && score == f32::NEG_INFINITY { -1 } else { index }, score)
            })
        });
        picks.unzip()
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
    let cols = 1 + random.below(1 + 150_000 / (heads.max(16) * queries * streams));
    let cols = cols.next_multiple_of(random.pick(&[1, 8]));
    let k = (1 + random.below(most_k)).min(cols);
    let mut problem = Problem::new(random.seed as usize, [heads, queries, streams, cols]);
    problem.mask.take_if(|_| random.below(5) == 0);
    let lengths = (0..problem.rows()).map(|_| random.below(cols + cols / 4 + 3) as i32 - 2).collect();
    problem.lengths = (random.below(3) == 0).then_some(lengths);

    let (order, drop_masked) = (random.pick(&[Order::Value, Order::Index]), random.below(3) == 0);
    let cap = (7000 + 40 * k) * random.pick(&[1, 1, 4, 1000]);
    // The same keys in single precision must be converted on their way to tensor cores.
    let (mut inputs, widened) = (problem.inputs(), random.below(3) == 0);
    let values = problem.keys.chunks(KeyType::F16.size()).flat_map(|key| KeyType::F16.decode(key));
    let wide: Vec<u8> = values.flat_map(f32::to_le_bytes).collect();
    let key_type;
    (inputs.keys, key_type) = if widened { (&wide[..], KeyType::F32) } else { (inputs.keys, KeyType::F16) };
    let top = TopK::new(problem.rows(), cols, k).order(order).backend(backend);
    let indexer = top.indexer(heads, key_type).streams(streams).drop_masked(drop_masked).scratch_cap(cap);
    let mut given = (vec![-7; problem.rows() * k], vec![f32::NAN; problem.rows() * k]);
    let seed = random.seed;
    indexer.select(&inputs, &mut given.0, Some(&mut given.1)).unwrap_or_else(|e| panic!("seed {seed}: {e}"));
    assert!(given == problem.answer(k, order, drop_masked), "seed {seed}: {indexer:?}");
}

#[test]
fn random_calls_are_exact_on_the_cpu() {
    seeds(150).for_each(|seed| random_call(&mut Random::new(seed), Backend::Cpu));
}
