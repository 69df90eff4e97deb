//! The safe API over cudarc's buffers.

use super::Problem;
use crate::random::Random;
use crate::range::assert_range_is_kept;
use cudarc::driver::{CudaContext, CudaSlice};
use ggml_topk::{Attention, Backend, Cuda, Flags, Heads, KeyType, List, NewRows, Slots, WorkingSet, f16};

/// cudarc moves halves only with its feature `f16`, so here they travel as their bits.
fn recast<From, To>(bits: CudaSlice<From>) -> CudaSlice<To> {
    assert_eq!(size_of::<From>(), size_of::<To>());
    let (stream, count) = (bits.stream().clone(), bits.len());
    // SAFETY: the same allocation, for as many plain numbers of the same size.
    unsafe { stream.upgrade_device_ptr(bits.leak(), count) }
}

fn bits(halves: &[f16]) -> Vec<u16> {
    halves.iter().map(|half| half.to_bits()).collect()
}

fn attend(problem: &Problem, flags: Flags) -> Result<Vec<f32>, Box<dyn std::error::Error>> {
    let stream = CudaContext::new(0)?.new_stream()?;
    let caches: Vec<_> =
        problem.caches.iter().map(|cache| stream.clone_htod(cache)).collect::<Result<_, _>>()?;
    let (q, picks) = (stream.clone_htod(&problem.q)?, stream.clone_htod(&problem.picks)?);
    let mask = recast(stream.clone_htod(&bits(&problem.mask))?);
    let mut lists = [List::<Cuda>::new(&picks, problem.k, &caches[0], problem.cols)];
    (lists[0].values, lists[0].mask) = (caches.get(1).map(|values| values as _), Some(&mask));
    let attention = problem.attention(Backend::Cpu).flags(flags);
    let heads = Heads::<f32, Cuda>::new(&q, problem.heads, Problem::SCALE);
    let mut result = stream.alloc_zeros::<f32>(problem.rows * problem.heads * problem.sizes[1])?;
    let mut scratch = stream.alloc_zeros(attention.cuda_scratch_size(&stream, &lists, &heads)?.max(1))?;
    attention.attend_cuda(&stream, &lists, &heads, &mut result, Some(&mut scratch))?;
    Ok(stream.clone_dtoh(&result)?)
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn large_operands_keep_their_range() {
    for flags in [Flags::NONE, Flags::SMALL_SHARED_MEMORY] {
        assert_range_is_kept(|problem| attend(problem, flags).unwrap());
    }
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn attends_and_gathers_from_device_buffers() -> Result<(), Box<dyn std::error::Error>> {
    let problem = Problem::new(&mut Random::new(0), KeyType::Q8_0, [576, 512], [3, 20, 700]);
    let stream = CudaContext::new(0)?.new_stream()?;
    let keys = stream.clone_htod(&problem.caches[0])?;
    let (picks, mask) =
        (stream.clone_htod(&problem.picks)?, recast(stream.clone_htod(&bits(&problem.mask))?));
    let mut lists = [List::<Cuda>::new(&picks, problem.k, &keys, problem.cols)];
    lists[0].mask = Some(&mask);
    assert!(problem.is_result(&attend(&problem, Flags::NONE)?));

    let (mut rows, mut terms) =
        (recast(stream.alloc_zeros::<u16>(3 * 700 * 576)?), recast(stream.alloc_zeros::<u16>(3 * 700)?));
    problem.attention(Backend::Cpu).gather_cuda(
        &stream,
        &lists,
        Slots { slots: 700, keys: &mut rows, values: None, mask: &mut terms },
    )?;
    for (given, right) in [(rows, problem.gathered().0), (terms, problem.gathered().1)] {
        assert!(stream.clone_dtoh(&recast::<f16, u16>(given))? == bits(&right));
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_stored_row_replaces_the_one_that_was_fetched() -> Result<(), Box<dyn std::error::Error>> {
    const COLS: usize = 9;
    const ROW_BYTES: usize = 64;
    let stream = CudaContext::new(0)?.new_stream()?;
    let attention = Attention::new(1, KeyType::F16, 32, 32);
    let mut cache = stream.clone_htod(&Vec::from_iter((0..COLS as u8).flat_map(|cell| [cell; ROW_BYTES])))?;
    let mut state = stream.alloc_zeros(WorkingSet::state_size(2, COLS)?)?;
    let (mut keys, mut lines) = (stream.alloc_zeros(2 * ROW_BYTES)?, stream.alloc_zeros(2)?);
    let picks = stream.clone_htod(&[7, 3])?;

    let mut list = List::<Cuda>::new(&picks, 2, &cache, COLS);
    list.on_host = true;
    attention.fetch_cuda(&stream, WorkingSet::new(&mut state, &mut keys, 2, COLS), &[list], &mut lines)?;
    let fetched = stream.clone_dtoh(&keys)?;
    let row_of = |line: i32| &fetched[line as usize * ROW_BYTES..][..ROW_BYTES];
    assert_eq!(
        Vec::from_iter(stream.clone_dtoh(&lines)?.into_iter().map(row_of)),
        [[7; ROW_BYTES], [3; ROW_BYTES]]
    );

    let (rows, cells) = (stream.clone_htod(&[0x11; ROW_BYTES])?, stream.clone_htod(&[3])?);
    let new = NewRows::<Cuda> { rows: &rows, row_bytes: ROW_BYTES, cells: &cells, cache: &mut cache };
    attention.store_cuda(&stream, WorkingSet::new(&mut state, &mut keys, 2, COLS), new)?;

    let (mut rows, mut terms) =
        (recast(stream.alloc_zeros::<u16>(2 * 32)?), recast(stream.alloc_zeros::<u16>(2)?));
    let mut list = List::<Cuda>::new(&picks, 2, &cache, COLS);
    list.on_host = true;
    let to = Slots { slots: 2, keys: &mut rows, values: None, mask: &mut terms };
    attention.gather_through_cuda(&stream, WorkingSet::new(&mut state, &mut keys, 2, COLS), &[list], to)?;
    assert_eq!(stream.clone_dtoh(&recast::<f16, u16>(rows))?, [[0x0707; 32], [0x1111; 32]].concat());
    Ok(())
}
