//! A call of top-k.

use super::answer::{Expected, Winners};
use crate::call::{Buffers, Call, Output, Settings, succeed};
use crate::device::Buffer;
use crate::input::matrix::DeviceMatrix;
use anyhow::Result;
use ggml_topk::ffi::{self, ggml_topk_desc};
use std::ptr::{null, null_mut};

pub struct TopKCall<'a> {
    input: &'a DeviceMatrix<'a>,
    desc: ggml_topk_desc,
    buffers: Buffers<'a>,
    indices: Output<i32>,
    values: Option<Output<f32>>,
}

impl<'a> TopKCall<'a> {
    pub fn new(
        input: &'a DeviceMatrix,
        lengths: Option<&'a Buffer>,
        k: usize,
        settings: Settings,
    ) -> Result<Self> {
        let DeviceMatrix { device, format, layout, .. } = *input;
        let desc = ggml_topk_desc {
            rows: layout.extents.map(|extent| extent as i64),
            input_strides: input.strides(),
            lengths: lengths.map_or(null(), |lengths| lengths.at(0, 4 * layout.rows()).cast()),
            order: settings.order as u32,
            algo: settings.algo as u32,
            ..ggml_topk_desc::packed(format, 0, layout.cols as i64, k.try_into().unwrap_or(i64::MAX))
        };
        let desc = ggml_topk_desc { input: input.first_row(0), ..desc };
        // SAFETY: all three pointers come from references.
        let query = |exec: &_, bytes: &mut _| unsafe { ffi::ggml_topk_scratch_size(&desc, exec, bytes) };
        let mut buffers = Buffers::new(device, settings, query)?;
        let indices = buffers.output("indices", layout.rows(), k)?;
        let values = settings.values.then(|| buffers.output("values", layout.rows(), k)).transpose()?;
        let desc =
            ggml_topk_desc { indices_stride: indices.stride(), values_stride: indices.stride(), ..desc };
        Ok(Self { input, desc, buffers, indices, values })
    }

    pub fn read(&self) -> Result<Winners> {
        let values = self.values.map(|values| self.buffers.read(values)).transpose()?;
        Ok(Winners { indices: self.buffers.read(self.indices)?, values })
    }
}

impl<'a> Call for TopKCall<'a> {
    type Expected = Expected<'a>;

    fn buffers(&self) -> &Buffers<'_> {
        &self.buffers
    }

    fn launch(&self, turn: usize) -> Result<()> {
        let (input, indices) = (self.input.first_row(turn), self.indices.start(turn));
        let values = self.values.map_or(null_mut(), |values| values.start(turn));
        let desc = ggml_topk_desc { input, indices, values, ..self.desc };
        // SAFETY: `self` owns or borrows every buffer that the descriptor names.
        succeed(unsafe { ffi::ggml_backend_topk(&desc, &self.buffers.exec) })
    }

    fn compare(&self, expected: &Expected) -> Result<()> {
        expected.compare(self.buffers.settings.order, &self.read()?)
    }
}
