//! The sampler on a GPU: two launches that share each row among many blocks, or a block for each row.

use super::SampleShape;
use super::abi::*;
use crate::SamplePath;
use crate::gpu::abi::Kernel::{SampleDraw, SampleRows, SampleSurvey};
use crate::gpu::{self, Gpu, SharedMemory};
use crate::ops::topk::Shape;
use crate::ops::topk::abi::{Buffers, CANDIDATES_PER_THREAD, Layout};
use crate::ops::topk::plan::{GpuPlan, Step};
use crate::ops::{Plan, for_log, plan_of};

/// In `SampleRows`, the block has a thread for each token of a shortlist.
const ROWS_THREADS: u32 = 512;
/// What the manual promises of `radix`. Rows go in batches that take no more.
const SCRATCH_CAP: u64 = 4_000_000;

pub(crate) struct SamplePlan {
    pub launches: GpuPlan,
    /// For each step. They have no buffers yet.
    samplings: Vec<Sampling>,
}

pub(super) fn plan(shape: &SampleShape, gpu: Gpu) -> impl Plan<SampleBuffers> {
    let SamplePlan { launches, samplings } = SamplePlan::new(shape, gpu);
    plan_of(for_log(|| launches.describe()), launches.scratch_size, move |all: &SampleBuffers, exec| {
        // SAFETY: the promise of `Plan::run`, and each of these kernels takes a `SampleCall`.
        unsafe {
            launches.each_launch(&Buffers::reading(all.input, all.input_stride), exec, |launch, select| {
                let step = launches.steps.iter().position(|step| step.kernel == launch.kernel);
                let sampling = Sampling { buffers: *all, ..samplings[step.expect("it was planned")] };
                gpu::launch(launch, &SampleCall { select, sampling }, exec)
            })
        }
    })
}

impl SamplePlan {
    pub fn new(shape: &SampleShape, gpu: Gpu) -> Self {
        let planner = Planner { shape, gpu };
        let (logits, tuning) = (shape.logits, gpu.tuning);
        // One launch is quicker for the usual settings if rows are short, or too many for the SMs or one batch.
        let is_short = logits.cols <= tuning.sample_one_block_cells * gpu.device.max_threads;
        let pays = |plan: &Self| {
            shape.pairs() > tuning.sample_one_block_pairs
                || !is_short && logits.rows <= plan.launches.batch.min(gpu.device.sms.into())
        };
        let surveyed = (shape.path == SamplePath::Auto).then(|| planner.surveyed().filter(pays));
        surveyed.flatten().or_else(|| planner.shortlisting()).unwrap_or_else(|| planner.in_passes())
    }
}

#[derive(Clone, Copy)]
struct Planner<'a> {
    shape: &'a SampleShape,
    gpu: Gpu,
}

impl Planner<'_> {
    fn sampling(&self) -> Sampling {
        let SampleShape { logits, biases, penalties, listed, .. } = *self.shape;
        Sampling { format: logits.format, biases, penalties, listed, ..Sampling::default() }
    }

    /// The block sizes from `wanted` down. A selection needs at least 64 threads.
    fn block_sizes(&self, wanted: u32) -> impl Iterator<Item = u32> {
        let largest = wanted.min(self.gpu.device.max_threads);
        (0..).map(move |halvings| largest >> halvings).take_while(|&threads| threads >= 64)
    }

    /// The survey and the draw. `None` if a row is too long for the device.
    fn surveyed(&self) -> Option<SamplePlan> {
        let (Gpu { device, tuning, .. }, logits) = (self.gpu, self.shape.logits);
        let groups = logits.cols.div_ceil(GROUP_STRIPES * device.warp);
        u16::try_from(groups).ok()?;
        let rows_per_sm =
            logits.rows.div_ceil(device.sms.into()).clamp(1, tuning.sample_draws_per_sm.into()) as u32;
        let threads =
            (tuning.sample_draw_threads.min(DRAW_THREADS) / rows_per_sm.next_power_of_two()).max(64);
        // A lane is patched for a pair, or at the row's end.
        let patches = (self.shape.pairs() + device.warp).min(groups * device.warp);
        let noted_bytes =
            HEAD_BYTES + groups.next_multiple_of(2) * (8 + device.warp / 4) + patches * 4 * GROUP_STRIPES;
        // The candidates get what is left in as few batches as can be.
        let fitting = SCRATCH_CAP / u64::from(noted_bytes + 8 * (HISTOGRAM_WEIGHTS + 1) * threads);
        let affordable = ((SCRATCH_CAP / even_batch(logits.rows, fitting)?) as u32 - noted_bytes) / 16 * 2;
        let (draw, drawing) = self
            .block_sizes(threads)
            .find_map(|threads| self.draw(threads, groups, rows_per_sm, affordable))?;
        let base = Sampling { offsets: SampleOffsets::default(), patches, ..drawing };

        let (survey, surveying) = self.survey(groups, base)?;

        let filling = (u64::from(device.sms * (DRAW_THREADS / threads)) / logits.rows.max(1))
            .min((f64::from(device.sms) * tuning.sample_draw_share).ceil() as u64);
        let parts = groups
            .div_ceil(draw.threads / device.warp * tuning.sample_draw_groups)
            .min(filling as u32)
            .max(1);
        let draw = (draw.shared_bytes <= device.shared_per_block).then(|| draw.in_parts(parts))?;

        let scratch_pitch = noted_bytes + 8 * base.candidates;
        let most_rows = (SCRATCH_CAP / u64::from(scratch_pitch))
            .min((device.max_blocks / survey.layout.parts.max(parts)).into());
        let batch = even_batch(logits.rows, most_rows)?;
        let steps =
            [survey, draw].map(|step| Step { layout: Layout { scratch_pitch, ..step.layout }, ..step });
        let launches = GpuPlan::reading(logits, &steps, batch, scratch_pitch.into(), self.gpu);
        Some(SamplePlan { launches, samplings: vec![surveying, Sampling { patches, ..drawing }] })
    }

    fn survey(&self, groups: u32, base: Sampling) -> Option<(Step, Sampling)> {
        let (Gpu { device, tuning, .. }, pairs) = (self.gpu, self.shape.pairs());
        let wanted = (pairs / tuning.sample_survey_pairs)
            .max(tuning.sample_survey_threads)
            .min(tuning.sample_survey_most_threads);
        let with_claims = |threads: u32, claims: u32| {
            let mut memory = SharedMemory::default();
            let cells = if pairs > 0 { threads * TILE_GROUPS * GROUP_STRIPES } else { 0 };
            let offsets = SampleOffsets {
                notes: memory.add(NOTES_BYTES),
                claims: memory.add(4 * claims),
                tile: memory.add(4 * cells),
                ..base.offsets
            };
            // The last block prepares the draw.
            let parts = groups.div_ceil(threads / device.warp * TILE_GROUPS) + 1;
            let step = Step::new(SampleSurvey, threads, memory.bytes).in_parts(parts);
            (memory.bytes <= device.shared_per_block).then_some((step, Sampling { offsets, claims, ..base }))
        };
        // Cells that share a claim take a round each, so a long list gets a claim for every cell, if there is room.
        self.block_sizes(wanted.next_power_of_two()).find_map(|threads| {
            let own = (pairs > threads).then(|| with_claims(threads, threads * TILE_GROUPS * GROUP_STRIPES));
            own.flatten().or_else(|| with_claims(threads, 4 * threads))
        })
    }

    /// Its buffer takes what shared memory is left, if that is enough for a few tokens a thread. The scratch
    /// holds as many candidates, and a histogram must fit in their place. With `affordable` of them, the rows need no further batch.
    fn draw(&self, threads: u32, groups: u32, per_sm: u32, affordable: u32) -> Option<(Step, Sampling)> {
        let (tuning, most_wanted) = (self.gpu.tuning, LISTED_PER_THREAD * threads);
        let with_capacity = |capacity| {
            let step = Step::with_buffer(SampleDraw, threads, capacity);
            let mut memory = SharedMemory { bytes: step.shared_bytes };
            let offsets = SampleOffsets {
                powers: memory.add(4 * OCTAVE_STEPS),
                groups: memory.add(2 * groups.next_multiple_of(8)),
                // The list may hold a shortlist, and the rest of the bin that it ends in.
                ..common_offsets(&mut memory, threads, most_wanted, most_wanted + threads / 2)
            };
            (Step { shared_bytes: memory.bytes, ..step }, offsets)
        };
        let (shared_bytes, rest) = (self.gpu.device.shared_per_block, with_capacity(0).0.shared_bytes);
        let [room, fair_room] =
            [1, per_sm].map(|blocks| (shared_bytes / blocks).saturating_sub(rest) / 16 * 2);
        let capacity = fair_room
            .min(affordable)
            .clamp((HISTOGRAM_WEIGHTS + 1) * threads, tuning.sample_buffer_tokens * threads);
        let (step, offsets) = with_capacity(capacity);
        let sampling = Sampling {
            most_wanted,
            alone_wanted: tuning.sample_alone_k,
            few_wanted: tuning.sample_few_survivors.min(threads),
            bins: threads,
            candidates: capacity,
            offsets,
            ..self.sampling()
        };
        (capacity <= room).then_some((step, sampling))
    }

    /// A block a row, which starts with top-k's scan.
    fn shortlisting(&self) -> Option<SamplePlan> {
        let (Self { shape, gpu }, most_threads) = (*self, self.gpu.device.max_threads);
        if shape.path == SamplePath::Reference || shape.pairs() > CANDIDATES_PER_THREAD * most_threads {
            return None;
        }
        let (logits, most_wanted) = (shape.logits, ROWS_THREADS.min(most_threads));
        let [usual_k, k] =
            [gpu.tuning.sample_usual_k, most_wanted].map(|k| logits.cols.min(k + shape.pairs()));
        let mut launches = GpuPlan::scan(Shape { k, ..logits }, usual_k, SampleRows, None, gpu)?;

        // The buffer grows to serve the largest top-k.
        let (step, growth) = (launches.steps.last_mut()?, most_wanted / 4 * 5);
        step.layout.capacity += growth;
        step.shared_bytes += 8 * growth;
        let holding = step.layout.capacity.div_ceil(CANDIDATES_PER_THREAD).next_power_of_two();
        step.threads = Some(holding.max(step.threads).max(most_wanted))
            .filter(|&n| n <= most_threads && n <= step.layout.capacity)?;
        Some(SamplePlan { samplings: vec![self.lay_out_rows(step, most_wanted)?], launches })
    }

    /// A block a row, with no shortlist.
    fn in_passes(&self) -> SamplePlan {
        let found = self.block_sizes(u32::MAX).find_map(|threads| {
            // Only the buffer is used, so it starts where top-k's own arrays would.
            let layout = Layout { capacity: threads, ..Layout::default() };
            let mut step = Step { layout, ..Step::new(SampleRows, threads, 8 * threads) };
            Some((self.lay_out_rows(&mut step, 0)?, step))
        });
        let (sampling, step) = found.expect("every device has room for a small block");
        let launches =
            GpuPlan::reading(self.shape.logits, &[step], self.gpu.device.max_blocks.into(), 0, self.gpu);
        SamplePlan { launches, samplings: vec![sampling] }
    }

    /// Adds the sampler's shared memory to a step of `SampleRows`. `None` if the device is too small.
    fn lay_out_rows(&self, step: &mut Step, most_wanted: u32) -> Option<Sampling> {
        let Self { shape, gpu } = *self;
        // A pair may add two tokens to a shortlist, and the touched tokens have a list of their own.
        let (pairs, threads) = (if most_wanted > 0 { shape.pairs() } else { 0 }, step.threads);
        let with_filter = |words: u32| {
            let mut memory = SharedMemory { bytes: step.shared_bytes };
            let common = common_offsets(&mut memory, threads, threads, threads + 2 * pairs);
            let [filter, claims, touched] = [4 * words, words, 8 * pairs].map(|bytes| memory.add(bytes));
            (SampleOffsets { filter, claims, touched, ..common }, memory.bytes)
        };
        // A word of the filter takes five bytes, with its share of the claims.
        let room = gpu.device.shared_per_block.checked_sub(with_filter(0).1)? / 5;
        let most_bits = room.checked_ilog2().filter(|&bits| bits >= 4)?.min(14);
        let whole = if shape.pairs() > 0 { shape.logits.cols.div_ceil(32).next_multiple_of(16) } else { 0 };
        let filter_words = whole.min(1 << most_bits);
        let (offsets, bytes) = with_filter(filter_words);
        step.shared_bytes = bytes;
        let few_wanted = gpu.tuning.sample_open_shortlist.min(most_wanted);
        Some(Sampling { most_wanted, few_wanted, filter_words, offsets, ..self.sampling() })
    }
}

/// The rows of a batch, if all batches are alike and have at most `most`.
fn even_batch(rows: u64, most: u64) -> Option<u64> {
    (most > 0).then(|| rows.div_ceil(rows.div_ceil(most).max(1)).max(1))
}

/// The arrays of both kernels that draw.
fn common_offsets(memory: &mut SharedMemory, threads: u32, sorted: u32, longest_list: u32) -> SampleOffsets {
    let sizes = [NOTES_BYTES, 8 * sorted, 8 * sorted, 4 * threads, 8 * longest_list];
    let [notes, sorted, masses, counts, list] = sizes.map(|bytes| memory.add(bytes));
    SampleOffsets { notes, sorted, masses, counts, list, ..SampleOffsets::default() }
}
