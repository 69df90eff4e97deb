//! A call of top-k.

use crate::call::{Buffers, Call, Settings};
use crate::input::DeviceMatrix;
use anyhow::Result;
use ggml_topk::ffi::{self, ggml_topk_desc};

/// Its results are the indices and, if the settings ask for them, the values.
pub fn new<'a>(input: &'a DeviceMatrix, lengths: &[i32], k: usize, settings: Settings) -> Result<Call<'a>> {
    let DeviceMatrix { format, layout, .. } = *input;
    let mut desc = ggml_topk_desc {
        rows: layout.extents.map(|extent| extent as i64),
        input_strides: input.strides(),
        order: settings.order as u32,
        algo: settings.algo as u32,
        ..ggml_topk_desc::packed(format, 0, layout.cols as i64, k.try_into().unwrap_or(i64::MAX))
    };
    let mut buffers = Buffers::new(input.buffer.device, settings, ffi::ggml_topk_scratch_size, &desc)?;
    assert!(lengths.is_empty() || lengths.len() == layout.rows(), "the lengths are none, or one a row");
    desc.lengths = buffers.input("lengths", lengths)?;
    let [indices, values] = buffers.winners(layout.rows(), k)?;
    (desc.indices_stride, desc.values_stride) = (indices.stride, values.stride);
    let describe = move |turn| {
        let (indices, values) = (indices.start(turn), values.start(turn));
        ggml_topk_desc { input: input.first_row(turn), indices, values, ..desc }
    };
    // SAFETY: the input is borrowed for as long as the call.
    Ok(unsafe { buffers.calling(ffi::ggml_backend_topk, describe) })
}
