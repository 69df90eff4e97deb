//! The safe API over cudarc's buffers.

use super::Problem;
use crate::random::Random;
use cudarc::driver::CudaContext;
use ggml_topk::{Backend, Cuda, Heads, KeyType, List, Slots};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn attends_and_gathers_from_device_buffers() -> Result<(), Box<dyn std::error::Error>> {
    let problem = Problem::new(&mut Random::new(0), KeyType::Q8_0, [576, 512], [3, 20, 700]);
    let stream = CudaContext::new(0)?.new_stream()?;
    let (q, keys) = (stream.clone_htod(&problem.q)?, stream.clone_htod(&problem.caches[0])?);
    let (picks, mask) = (stream.clone_htod(&problem.picks)?, stream.clone_htod(&problem.mask)?);
    let mut lists = [List::<Cuda>::new(&picks, problem.k, &keys, problem.cols)];
    lists[0].mask = Some(&mask);
    let (attention, heads) =
        (problem.attention(Backend::Cpu), Heads::<f32, Cuda>::new(&q, 20, Problem::SCALE));

    let mut result = stream.alloc_zeros::<f32>(3 * 20 * 512)?;
    let mut scratch = stream.alloc_zeros(attention.cuda_scratch_size(&stream, &lists, &heads)?)?;
    attention.attend_cuda(&stream, &lists, &heads, &mut result, Some(&mut scratch))?;
    assert!(problem.is_result(&stream.clone_dtoh(&result)?));

    let (mut rows, mut terms) = (stream.alloc_zeros(3 * 700 * 576)?, stream.alloc_zeros(3 * 700)?);
    attention.gather_cuda(
        &stream,
        &lists,
        Slots { slots: 700, keys: &mut rows, values: None, mask: &mut terms },
    )?;
    assert!((stream.clone_dtoh(&rows)?, stream.clone_dtoh(&terms)?) == problem.gathered());
    Ok(())
}
