//! A call of top-k.

use crate::call::{Buffers, Call, Settings};
use crate::device::buffer::Buffer;
use crate::input::matrix::DeviceMatrix;
use anyhow::Result;
use ggml_topk::ffi::{self, ggml_topk_desc};

/// Its results are the indices and, if the settings ask for them, the values.
pub fn new<'a>(
    input: &'a DeviceMatrix,
    lengths: Option<&'a Buffer>,
    k: usize,
    settings: Settings,
) -> Result<Call<'a>> {
    let DeviceMatrix { device, format, layout, .. } = *input;
    let mut desc = ggml_topk_desc {
        rows: layout.extents.map(|extent| extent as i64),
        input_strides: input.strides(),
        lengths: lengths.map_or(std::ptr::null(), |lengths| lengths.at(0, 4 * layout.rows()).cast()),
        order: settings.order as u32,
        algo: settings.algo as u32,
        ..ggml_topk_desc::packed(format, 0, layout.cols as i64, k.try_into().unwrap_or(i64::MAX))
    };
    let mut buffers = Buffers::new(device, settings, ffi::ggml_topk_scratch_size, &desc)?;
    let [indices, values] = buffers.winners(layout.rows(), k)?;
    (desc.indices_stride, desc.values_stride) = (indices.stride, values.stride);
    let describe = move |turn| {
        let (indices, values) = (indices.start(turn), values.start(turn));
        ggml_topk_desc { input: input.first_row(turn), indices, values, ..desc }
    };
    // SAFETY: the input and the lengths are borrowed for as long as the call.
    Ok(unsafe { buffers.calling(ffi::ggml_backend_topk, describe) })
}
