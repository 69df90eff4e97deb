//! The sampler on a GPU: top-k's scan finds a shortlist, and its last block goes on to draw from it.

use super::SampleShape;
use super::abi::{NOTES_BYTES, SampleBuffers, SampleCall, SampleOffsets, Sampling};
use crate::SamplePath;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::abi::Kernel::{SampleMerge, SampleRows, Split};
use crate::gpu::{self, Gpu, SharedMemory};
use crate::ops::Plan;
use crate::ops::topk::abi::{Buffers, CANDIDATES_PER_THREAD};
use crate::ops::topk::plan::{GpuPlan, ScanRequest, Step};
use std::fmt;

/// The block that samples has a thread for each token of a shortlist.
const SAMPLE_THREADS: u32 = 512;

pub(crate) struct SamplePlan {
    pub launches: GpuPlan,
    /// It has no buffers yet.
    sampling: Sampling,
}

impl SamplePlan {
    pub fn new(shape: &SampleShape, gpu: Gpu) -> Self {
        Self::shortlisting(shape, gpu).unwrap_or_else(|| {
            let mut blocks =
                (0..).map(|halvings| Step::new(SampleRows, gpu.device.max_threads >> halvings, 0));
            let found = blocks.find_map(|mut step| Some((lay_out(shape, &mut step, 0, gpu)?, step)));
            let (sampling, step) = found.expect("every device has room for a small block");
            Self { launches: GpuPlan::reading(shape.logits, step, gpu), sampling }
        })
    }

    fn shortlisting(shape: &SampleShape, gpu: Gpu) -> Option<Self> {
        let (logits, most_threads) = (shape.logits, gpu.device.max_threads);
        if shape.path == SamplePath::Reference || shape.pairs() > CANDIDATES_PER_THREAD * most_threads {
            return None;
        }
        let most_wanted = SAMPLE_THREADS.min(most_threads);
        let request = ScanRequest {
            logits,
            usual_k: logits.cols.min(gpu.tuning.sample_usual_k + shape.pairs()),
            most_k: logits.cols.min(most_wanted + shape.pairs()),
            shared_bytes: gpu.device.shared_per_block / 8 * 5,
            whole: SampleRows,
            split: (shape.path == SamplePath::Auto).then_some([Split, SampleMerge]),
        };
        let mut launches = GpuPlan::scan(&request, gpu)?;

        // The last block's buffer grows to serve the largest top-k.
        let (last, growth) = (launches.steps.last_mut()?, most_wanted / 4 * 5);
        last.layout.capacity += growth;
        last.shared_bytes += 8 * growth;
        let holding = last.layout.capacity.div_ceil(CANDIDATES_PER_THREAD).next_power_of_two();
        last.threads = Some(holding.max(last.threads).max(most_wanted)).filter(|&n| n <= most_threads)?;
        Some(Self { sampling: lay_out(shape, last, most_wanted, gpu)?, launches })
    }
}

/// Adds the sampler's shared memory to a step. `None` if the device is too small.
fn lay_out(shape: &SampleShape, step: &mut Step, most_wanted: u32, gpu: Gpu) -> Option<Sampling> {
    // A pair may add two tokens to a shortlist, and the touched tokens have a list of their own.
    let (pairs, threads) = (if most_wanted > 0 { shape.pairs() } else { 0 }, step.threads);
    let with_filter = |words: u32| {
        let mut memory = SharedMemory { bytes: step.shared_bytes };
        let sizes = [
            NOTES_BYTES,
            8 * threads,
            8 * threads,
            4 * threads,
            4 * words,
            words,
            8 * (threads + 2 * pairs),
            8 * pairs,
        ];
        let [notes, sorted, masses, counts, filter, claims, list, touched] =
            sizes.map(|bytes| memory.add(bytes));
        (SampleOffsets { notes, sorted, masses, counts, filter, claims, list, touched }, memory.bytes)
    };
    // A word of the filter takes five bytes, with its share of the claims.
    let room = gpu.device.shared_per_block.checked_sub(with_filter(0).1)? / 5;
    let most_bits = room.checked_ilog2().filter(|&bits| bits >= 4)?.min(14);
    let whole = if shape.pairs() > 0 { shape.logits.cols.div_ceil(32).next_multiple_of(16) } else { 0 };
    let filter_words = whole.min(1 << most_bits);
    let (offsets, bytes) = with_filter(filter_words);
    step.shared_bytes = bytes;
    let (SampleShape { biases, penalties, listed, .. }, buffers) = (*shape, SampleBuffers::default());
    let few_wanted = gpu.tuning.sample_open_shortlist.min(most_wanted);
    Some(Sampling { buffers, biases, penalties, listed, most_wanted, few_wanted, filter_words, offsets })
}

impl Plan<SampleBuffers> for SamplePlan {
    fn scratch_size(&self) -> usize {
        self.launches.scratch_size
    }

    unsafe fn run(&self, buffers: &SampleBuffers, exec: &Exec) -> Result<()> {
        let sampling = Sampling { buffers: *buffers, ..self.sampling };
        let logits = Buffers::reading(buffers.input, buffers.input_stride);
        // SAFETY: the caller's promise, and each kernel gets its own op's argument.
        unsafe {
            self.launches.each_launch(&logits, exec, |launch, select| match launch.kernel {
                Split => gpu::launch(launch, &select, exec),
                _ => gpu::launch(launch, &SampleCall { select, sampling }, exec),
            })
        }
    }
}

impl fmt::Display for SamplePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.launches.fmt(f)
    }
}
