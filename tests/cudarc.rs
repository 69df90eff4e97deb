//! The safe API over cudarc's buffers.

#![cfg(topk_cuda)]

use cudarc::driver::CudaContext;
use ggml_topk::{Batch, Generator, Order, SampleParams, Sampler, Status, TopK, reference};

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn selects_from_device_buffers_and_refuses_short_ones() -> Result<(), Box<dyn std::error::Error>> {
    let (rows, cols, k) = (2, 100_003, 300);
    let scores: Vec<f32> = (0..rows * cols).map(|i| (i * 40_503 % 9973) as f32).collect();
    let lengths = [100_003, 200];
    let stream = CudaContext::new(0)?.new_stream()?;
    let (input, on_device) = (stream.clone_htod(&scores)?, stream.clone_htod(&lengths)?);
    let (mut indices, mut values) = (stream.alloc_zeros(rows * k)?, stream.alloc_zeros(rows * k)?);
    let call = TopK::new(rows, cols, k).order(Order::Value);
    let mut scratch = stream.alloc_zeros(call.cuda_scratch_size::<f32>(&stream)?.max(1))?;

    let too_many = TopK::new(rows + 1, cols, k).select_cuda(&stream, &input, None, &mut indices, None, None);
    assert_eq!(too_many.unwrap_err().status(), Status::InvalidArgument);
    assert_eq!(stream.clone_dtoh(&indices)?, vec![0; rows * k]);

    call.select_cuda(&stream, &input, Some(&on_device), &mut indices, Some(&mut values), Some(&mut scratch))?;
    let (indices, values) = (stream.clone_dtoh(&indices)?, stream.clone_dtoh(&values)?);
    for (row, cells) in scores.chunks(cols).enumerate() {
        let expected = reference::top_k(&cells[..lengths[row] as usize], k, Order::Value);
        assert_eq!(indices[row * k..][..k], expected);
        assert_eq!(values[row * k], cells[expected[0] as usize]);
    }
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn drafts_and_samples_as_the_cpu_does() -> Result<(), Box<dyn std::error::Error>> {
    let (rows, cols, k) = (3, 100_003, 8);
    let logits: Vec<f32> = (0..rows * cols).map(|i| (i * 40_503 % 99_991) as f32 / 500.0).collect();
    let stream = CudaContext::new(0)?.new_stream()?;
    let input = stream.clone_htod(&logits)?;

    let draft = TopK::new(rows, cols, k).draft(0.7);
    let (mut right_ids, mut right_logprobs) = (vec![0; rows * k], vec![0.0; rows * k]);
    draft.select(&logits, &mut right_ids, &mut right_logprobs)?;
    let (mut ids, mut logprobs) = (stream.alloc_zeros(rows * k)?, stream.alloc_zeros(rows * k)?);
    let mut scratch = stream.alloc_zeros(draft.cuda_scratch_size::<f32>(&stream)?.max(1))?;
    draft.select_cuda(&stream, &input, &mut ids, &mut logprobs, Some(&mut scratch))?;
    assert_eq!(stream.clone_dtoh(&ids)?, right_ids);
    for (given, right) in stream.clone_dtoh(&logprobs)?.iter().zip(right_logprobs) {
        assert!((given - right).abs() < 4e-5, "{given} is not {right}");
    }

    let (sampler, params, uniforms) = (Sampler::new(rows, cols), [SampleParams::default()], [0.1, 0.5, 0.9]);
    let mut right_tokens = [0; 3];
    let mut batch: Batch = Batch::new(&params[..], &mut right_tokens[..]);
    batch.uniforms = Some(&uniforms[..]);
    sampler.sample(&logits, batch)?;
    let (params, uniforms) = (stream.clone_htod(&params)?, stream.clone_htod(&uniforms)?);
    let mut tokens = stream.alloc_zeros(rows)?;
    let mut scratch = stream.alloc_zeros(sampler.cuda_scratch_size::<f32>(&stream)?.max(1))?;
    let mut batch = Batch::new(&params, &mut tokens);
    batch.uniforms = Some(&uniforms);
    sampler.sample_cuda(&stream, &input, batch, Some(&mut scratch))?;
    assert_eq!(stream.clone_dtoh(&tokens)?, right_tokens);
    Ok(())
}

#[test]
#[ignore = "needs an NVIDIA GPU"]
fn a_batch_with_every_array_gets_a_status() -> Result<(), Box<dyn std::error::Error>> {
    let stream = CudaContext::new(0)?.new_stream()?;
    let floats = || stream.alloc_zeros::<f32>(4);
    let integers = || stream.alloc_zeros::<i32>(4);
    let (input, uniforms, mut logits, mut probs) = (floats()?, floats()?, floats()?, floats()?);
    let (mut tokens, mut counts, mut ids) = (integers()?, integers()?, integers()?);
    let params = stream.clone_htod(&[SampleParams::default()])?;
    let (biases, penalties) = (stream.null()?, stream.null()?);
    let (mut generators, mut scratch) =
        (stream.clone_htod(&[Generator { seed: 0, step: 0 }])?, stream.alloc_zeros(1)?);

    let mut batch = Batch::new(&params, &mut tokens);
    (batch.biases, batch.penalties) = (Some(&biases), Some(&penalties));
    (batch.uniforms, batch.generators) = (Some(&uniforms), Some(&mut generators));
    (batch.counts, batch.ids) = (Some(&mut counts), Some(&mut ids));
    (batch.logits, batch.probs) = (Some(&mut logits), Some(&mut probs));
    let error = Sampler::new(1, 4).sample_cuda(&stream, &input, batch, Some(&mut scratch)).unwrap_err();
    assert_eq!(error.status(), Status::InvalidArgument);
    assert!(error.to_string().contains("generators"), "{error}");
    Ok(())
}
