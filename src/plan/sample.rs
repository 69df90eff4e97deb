//! Plans for `draft` and `sample`: a plan for top-k, with other kernels in it and more memory.

use super::abi::{Device, Drafting, Kernel, Layout, Sampling};
use super::block::{CANDIDATES_PER_THREAD, CONTROL_BYTES};
use super::radix::{self, Planner};
use super::{Plan, Step};
use crate::problem::Shape;
use crate::sampling::problem::{DraftShape, SampleShape};
use crate::{Flags, Normalize, SamplePath};

// The kernels' own constants.
const PARTIAL_BYTES: u32 = 8;
const NOTES_BYTES: u32 = 1024;
/// A stream needs a row with a whole vector in it.
const LEAST_STREAMED: u32 = 32;
/// Up to this many cells a thread, one block is done before a second launch could be.
const LEAST_SPLIT: u32 = 11;

/// The host cannot see a row's top-k, so it sizes the split for this one. A larger one may need repairs.
const USUAL_K: u32 = 64;
/// The shortlist of a row whose top-k is off.
const FEW_WANTED: u32 = 128;
/// The block that samples has a thread for each token of a shortlist.
const SAMPLE_THREADS: u32 = 512;

/// A plan for top-k that streams the row, and leaves some shared memory over.
fn streaming(shape: &Shape, may_split: bool, device: &Device) -> Option<Plan> {
    if shape.cols < LEAST_STREAMED {
        return None;
    }
    let device = Device { shared_per_block: device.shared_per_block / 8 * 5, ..*device };
    let planner = Planner::new(shape, Flags::PLAIN_ROUTE, &device);
    let split = (may_split && shape.cols > LEAST_SPLIT * device.max_threads).then(|| planner.split());
    split.flatten().or_else(|| Some(Plan::of([planner.stream()?], &device)))
}

pub(crate) fn draft(shape: &DraftShape, flags: Flags, device: &Device) -> (Plan, Drafting) {
    let mut drafting = Drafting {
        twice_coldness: 2.0 / shape.temperature,
        whole_row: (shape.normalize == Normalize::Row).into(),
        ..Drafting::default()
    };
    let top = &shape.top;
    let plan = if let Some(mut plan) = streaming(top, true, device) {
        for step in &mut plan.steps {
            step.kernel = match step.kernel {
                Kernel::Split => Kernel::DraftSplit,
                Kernel::Merge => Kernel::DraftMerge,
                _ => Kernel::DraftRows,
            };
        }
        drafting.scratch_offset = plan.scratch_size as u64;
        plan.scratch_size += top.rows as usize * (PARTIAL_BYTES * plan.steps[0].layout.parts) as usize;
        plan
    } else {
        let mut plan = radix::plan(top, flags, device);
        let threads = top.cols.min(device.max_threads).next_multiple_of(device.warp);
        let finish = Step { kernel: Kernel::DraftFinish, shared_bytes: CONTROL_BYTES, ..bare(threads) };
        plan.steps.push(finish);
        plan
    };
    (plan.settled(top, flags, device), drafting)
}

/// The result has no buffers yet.
pub(crate) fn sample(shape: &SampleShape, flags: Flags, device: &Device) -> (Plan, Sampling) {
    let (plan, sampling) = shortlisting(shape, device).unwrap_or_else(|| {
        let mut halves = (0..).map(|halvings| bare(device.max_threads >> halvings));
        let found = halves.find_map(|step| sampling(shape, Kernel::SampleRows, step, 0, device));
        let (step, sampling) = found.expect("every device has room for a small block");
        (Plan::of([step], device), sampling)
    });
    (plan.settled(&shape.top, flags, device), sampling)
}

fn shortlisting(shape: &SampleShape, device: &Device) -> Option<(Plan, Sampling)> {
    if shape.path == SamplePath::Reference || shape.pairs() > CANDIDATES_PER_THREAD * device.max_threads {
        return None;
    }
    let top = Shape { k: shape.top.cols.min(USUAL_K + shape.pairs()), ..shape.top };
    let mut plan = streaming(&top, shape.path == SamplePath::Auto, device)?;
    let last = plan.steps.pop()?;

    // The buffer grows to serve the largest top-k.
    let most_wanted = SAMPLE_THREADS.min(device.max_threads);
    let capacity = last.layout.capacity + most_wanted / 4 * 5;
    let threads =
        capacity.div_ceil(CANDIDATES_PER_THREAD).next_power_of_two().max(last.threads).max(most_wanted);
    let step = Step {
        threads: (threads <= device.max_threads).then_some(threads)?,
        shared_bytes: last.shared_bytes + 8 * (capacity - last.layout.capacity),
        layout: Layout { capacity, ..last.layout },
        ..last
    };
    let kernel = if last.kernel == Kernel::Merge { Kernel::SampleMerge } else { Kernel::SampleRows };
    let (step, sampling) = sampling(shape, kernel, step, most_wanted, device)?;
    plan.steps.push(step);
    Some((plan, sampling))
}

/// Adds the sampler's shared memory to a step. `None` if the device is too small.
fn sampling(
    shape: &SampleShape,
    kernel: Kernel,
    step: Step,
    most_wanted: u32,
    device: &Device,
) -> Option<(Step, Sampling)> {
    // A pair may add two tokens to a shortlist, and the touched ones have a list of their own.
    let touched = if most_wanted > 0 { 3 * shape.pairs() } else { 0 };
    let bytes = step.shared_bytes + NOTES_BYTES + 28 * step.threads + 8 * touched;
    // A word of the filter takes five bytes, with its share of a count.
    let room = (device.shared_per_block.checked_sub(bytes)? / 5).checked_ilog2().filter(|&bits| bits >= 4)?;
    let whole = if shape.pairs() > 0 { shape.top.cols.div_ceil(32).next_multiple_of(16) } else { 0 };
    let filter_words = whole.min(1 << room.min(14));
    let sampling = Sampling {
        biases: shape.biases,
        penalties: shape.penalties,
        listed: shape.listed,
        most_wanted,
        few_wanted: FEW_WANTED.min(most_wanted),
        filter_words,
        shared_offset: step.shared_bytes,
        ..Sampling::default()
    };
    Some((Step { kernel, shared_bytes: bytes + 5 * filter_words, ..step }, sampling))
}

/// A step with no workspace, whose kernel is still to be named.
fn bare(threads: u32) -> Step {
    Step { kernel: Kernel::Rows, threads, shared_bytes: 0, layout: Layout::default() }
}
