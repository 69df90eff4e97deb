//! The safe API over cudarc's buffers.

use super::memory::{Locate, Located, Memory};
use crate::error::{Error, Result, Status, ensure};
use crate::exec::Exec;
use crate::ffi::{Descriptor, ggml_topk_cells};
use crate::ops::Op;
use crate::{
    Attention, Backend, Batch, Bias, Cell, Draft, Generator, Heads, Indexer, IndexerInputs, List, NewRows,
    Penalty, SampleParams, Sampler, Slots, TopK, WorkingSet,
};
use cudarc::driver::{CudaSlice, CudaStream, DevicePtr, DevicePtrMut, DeviceRepr, SyncOnDrop};

// SAFETY: plain numbers, in the layout that the kernels read.
unsafe impl DeviceRepr for SampleParams {}
// SAFETY: as above.
unsafe impl DeviceRepr for Bias {}
// SAFETY: as above.
unsafe impl DeviceRepr for Penalty {}
// SAFETY: as above.
unsafe impl DeviceRepr for Generator {}

/// cudarc's buffers.
pub enum Cuda {}

impl crate::cell::sealed::Sealed for Cuda {}
impl Memory for Cuda {
    type Array<T> = CudaSlice<T>;
}

/// The buffers of one call. Each guard records a buffer's use on the stream when it drops, after the launch.
struct Uses<'a> {
    stream: &'a CudaStream,
    scratch: Option<&'a mut CudaSlice<u8>>,
    guards: Vec<SyncOnDrop<'a>>,
}

impl<'a> Uses<'a> {
    fn new(stream: &'a CudaStream, scratch: Option<&'a mut CudaSlice<u8>>) -> Self {
        Self { stream, scratch, guards: Vec::new() }
    }

    fn reading<T>(&mut self, name: &str, buffer: &'a impl DevicePtr<T>) -> Result<*const [T]> {
        self.ensure_same_device(name, buffer.stream())?;
        let (address, guard) = buffer.device_ptr(self.stream);
        self.guards.push(guard);
        Ok(std::ptr::slice_from_raw_parts(address as *const T, buffer.len()))
    }

    fn writing<T>(&mut self, name: &str, buffer: &'a mut impl DevicePtrMut<T>) -> Result<*mut [T]> {
        self.ensure_same_device(name, buffer.stream())?;
        let count = buffer.len();
        let (address, guard) = buffer.device_ptr_mut(self.stream);
        self.guards.push(guard);
        Ok(std::ptr::slice_from_raw_parts_mut(address as *mut T, count))
    }

    fn ensure_same_device(&self, name: &str, owner: &CudaStream) -> Result<()> {
        let [ours, its] = [self.stream, owner].map(|stream| stream.context().ordinal());
        ensure!(ours == its, InvalidArgument, "{name} is on device {its}, and the stream on device {ours}");
        Ok(())
    }
}

impl<'a> Locate<'a, Cuda> for Uses<'a> {
    fn read<T>(&mut self, name: &str, array: &'a CudaSlice<T>) -> Result<*const [T]> {
        self.reading(name, array)
    }

    fn write<T>(&mut self, name: &str, array: &'a mut CudaSlice<T>) -> Result<*mut [T]> {
        self.writing(name, array)
    }

    unsafe fn run<O: Op>(&mut self, settings: &TopK, (op, buffers): Located<O>) -> Result<()> {
        let scratch = self.scratch.take().map(|buffer| self.writing("scratch", buffer)).transpose()?;
        let (scratch, scratch_size) = scratch.map(|bytes| (bytes.cast(), bytes.len())).unwrap_or_default();
        // SAFETY: the buffers are this device's, and cudarc frees none before its stream's recorded uses are done.
        unsafe { op.call(&buffers, &Exec { scratch, scratch_size, ..settings.cuda_exec(self.stream)? }) }
    }
}

impl TopK {
    /// The bytes of scratch that [`select_cuda`](Self::select_cuda) needs on the stream's device.
    pub fn cuda_scratch_size<T: Cell>(&self, stream: &CudaStream) -> Result<usize> {
        self.shape::<T>()?.scratch_size(&self.cuda_exec(stream)?)
    }

    /// Queues the selection on `stream`. It neither allocates device memory nor waits, so it may be captured in a graph.
    pub fn select_cuda<T: Cell>(
        &self,
        stream: &CudaStream,
        input: &impl DevicePtr<T>,
        lengths: Option<&CudaSlice<i32>>,
        indices: &mut impl DevicePtrMut<i32>,
        values: Option<&mut CudaSlice<f32>>,
        scratch: Option<&mut CudaSlice<u8>>,
    ) -> Result<()> {
        self.select_from_cuda(stream, input, None, lengths, indices, values, scratch)
    }

    /// The same, with the starts of [`select_from`](Self::select_from).
    #[expect(clippy::too_many_arguments, reason = "those of `select_cuda`, and one more")]
    pub fn select_from_cuda<T: Cell>(
        &self,
        stream: &CudaStream,
        input: &impl DevicePtr<T>,
        starts: Option<&CudaSlice<i32>>,
        lengths: Option<&CudaSlice<i32>>,
        indices: &mut impl DevicePtrMut<i32>,
        values: Option<&mut CudaSlice<f32>>,
        scratch: Option<&mut CudaSlice<u8>>,
    ) -> Result<()> {
        let uses = &mut Uses::new(stream, scratch);
        let (input, indices) = (uses.reading("input", input)?, uses.writing("indices", indices)?);
        let call = self.locate(input, [starts, lengths], indices, values, uses)?;
        // SAFETY: `locate` checks the sizes.
        unsafe { uses.run(self, call) }
    }

    /// Also makes the stream's device the thread's current one.
    fn cuda_exec(&self, stream: &CudaStream) -> Result<Exec> {
        stream.context().bind_to_thread().map_err(|error| Error::new(Status::Device, error.to_string()))?;
        Ok(Exec { stream: stream.cu_stream().cast(), ..self.exec(Backend::Cuda) })
    }
}

impl Draft {
    /// The bytes of scratch that [`select_cuda`](Self::select_cuda) needs on the stream's device.
    pub fn cuda_scratch_size<T: Cell>(&self, stream: &CudaStream) -> Result<usize> {
        self.shape::<T>()?.scratch_size(&self.top.cuda_exec(stream)?)
    }

    /// Queues the draft on `stream`, without waiting, so it may be captured in a graph.
    pub fn select_cuda<T: Cell>(
        &self,
        stream: &CudaStream,
        input: &impl DevicePtr<T>,
        ids: &mut impl DevicePtrMut<i32>,
        logprobs: &mut impl DevicePtrMut<f32>,
        scratch: Option<&mut CudaSlice<u8>>,
    ) -> Result<()> {
        let uses = &mut Uses::new(stream, scratch);
        let (input, ids) = (uses.reading("input", input)?, uses.writing("ids", ids)?);
        let call = self.locate(input, ids, uses.writing("logprobs", logprobs)?)?;
        // SAFETY: `locate` checks the sizes.
        unsafe { uses.run(&self.top, call) }
    }
}

impl Sampler {
    /// The bytes of scratch that [`sample_cuda`](Self::sample_cuda) needs on the stream's device.
    pub fn cuda_scratch_size<T: Cell>(&self, stream: &CudaStream) -> Result<usize> {
        self.shape::<T>()?.scratch_size(&self.top.cuda_exec(stream)?)
    }

    /// Queues the sampling on `stream`, without waiting, so it may be captured in a graph.
    pub fn sample_cuda<'a, T: Cell>(
        &self,
        stream: &'a CudaStream,
        input: &'a impl DevicePtr<T>,
        batch: Batch<'a, Cuda>,
        scratch: Option<&'a mut CudaSlice<u8>>,
    ) -> Result<()> {
        let uses = &mut Uses::new(stream, scratch);
        let call = self.locate(uses.reading("input", input)?, batch, uses)?;
        // SAFETY: `locate` checks the sizes.
        unsafe { uses.run(&self.top, call) }
    }
}

impl Indexer {
    /// The bytes of scratch that [`select_cuda`](Self::select_cuda) needs on the stream's device, or with a block size
    /// [`maxima_cuda`](Self::maxima_cuda).
    pub fn cuda_scratch_size(&self, stream: &CudaStream) -> Result<usize> {
        self.describe(self.block_size == 0)?.scratch_size(&self.top.cuda_exec(stream)?)
    }

    /// Queues [`select`](Self::select) on `stream`, without waiting, so it may be captured in a graph.
    pub fn select_cuda(
        &self,
        stream: &CudaStream,
        inputs: &IndexerInputs<Cuda>,
        indices: &mut CudaSlice<i32>,
        values: Option<&mut CudaSlice<f32>>,
        scratch: &mut CudaSlice<u8>,
    ) -> Result<()> {
        self.running(inputs, Some(indices), values, &mut Uses::new(stream, Some(scratch)))
    }

    /// The same for [`scores`](Self::scores), which needs no scratch.
    pub fn scores_cuda(
        &self,
        stream: &CudaStream,
        inputs: &IndexerInputs<Cuda>,
        scores: &mut CudaSlice<f32>,
    ) -> Result<()> {
        self.running(inputs, None, Some(scores), &mut Uses::new(stream, None))
    }

    /// The same with a [`block_size`](Self::block_size), which does need scratch.
    pub fn maxima_cuda(
        &self,
        stream: &CudaStream,
        inputs: &IndexerInputs<Cuda>,
        maxima: &mut CudaSlice<f32>,
        scratch: &mut CudaSlice<u8>,
    ) -> Result<()> {
        self.running(inputs, None, Some(maxima), &mut Uses::new(stream, Some(scratch)))
    }
}

impl Attention {
    /// The bytes of scratch that [`attend_cuda`](Self::attend_cuda) needs on the stream's device. It fails with
    /// [`Status::Unsupported`] where only [`gather_cuda`](Self::gather_cuda) can run.
    pub fn cuda_scratch_size<Q: Cell>(
        &self,
        stream: &CudaStream,
        lists: &[List<Cuda>],
        heads: &Heads<Q, Cuda>,
    ) -> Result<usize> {
        // The result's type makes no difference.
        heads.describe(self.cells(lists)?, Q::FORMAT).scratch_size(&self.top.cuda_exec(stream)?)
    }

    /// Queues [`attend`](Self::attend) on `stream`, without waiting, so it may be captured in a graph.
    pub fn attend_cuda<'a, Q: Cell, R: Cell>(
        &self,
        stream: &'a CudaStream,
        lists: &[List<'a, Cuda>],
        heads: &Heads<'a, Q, Cuda>,
        result: &'a mut CudaSlice<R>,
        scratch: Option<&'a mut CudaSlice<u8>>,
    ) -> Result<()> {
        self.attending(None, lists, heads, result, &mut Uses::new(stream, scratch))
    }

    /// The same for [`gather`](Self::gather), which needs no scratch.
    pub fn gather_cuda<'a, T: Cell>(
        &self,
        stream: &'a CudaStream,
        lists: &[List<'a, Cuda>],
        to: Slots<'a, Cuda, T>,
    ) -> Result<()> {
        self.gathering(None, lists, to, &mut Uses::new(stream, None))
    }

    /// The scratch of [`attend_through_cuda`](Self::attend_through_cuda).
    pub fn cuda_scratch_size_through<Q: Cell>(
        &self,
        stream: &CudaStream,
        set: &WorkingSet<Cuda>,
        lists: &[List<Cuda>],
        heads: &Heads<Q, Cuda>,
    ) -> Result<usize> {
        let cells = ggml_topk_cells { working_set: set.describe(), ..self.cells(lists)? };
        heads.describe(cells, Q::FORMAT).scratch_size(&self.top.cuda_exec(stream)?)
    }

    /// Queues [`attend_through`](Self::attend_through). `CudaStream::upgrade_device_ptr` makes a slice of mapped memory.
    pub fn attend_through_cuda<'a, Q: Cell, R: Cell>(
        &self,
        stream: &'a CudaStream,
        set: WorkingSet<'a, Cuda>,
        lists: &[List<'a, Cuda>],
        heads: &Heads<'a, Q, Cuda>,
        result: &'a mut CudaSlice<R>,
        scratch: Option<&'a mut CudaSlice<u8>>,
    ) -> Result<()> {
        self.attending(Some(set), lists, heads, result, &mut Uses::new(stream, scratch))
    }

    /// Queues [`gather_through`](Self::gather_through).
    pub fn gather_through_cuda<'a, T: Cell>(
        &self,
        stream: &'a CudaStream,
        set: WorkingSet<'a, Cuda>,
        lists: &[List<'a, Cuda>],
        to: Slots<'a, Cuda, T>,
    ) -> Result<()> {
        self.gathering(Some(set), lists, to, &mut Uses::new(stream, None))
    }

    /// Queues [`fetch`](Self::fetch).
    pub fn fetch_cuda<'a>(
        &self,
        stream: &'a CudaStream,
        set: WorkingSet<'a, Cuda>,
        lists: &[List<'a, Cuda>],
        lines: &'a mut CudaSlice<i32>,
    ) -> Result<()> {
        self.fetching(set, lists, lines, &mut Uses::new(stream, None))
    }

    /// Queues [`store`](Self::store).
    pub fn store_cuda<'a>(
        &self,
        stream: &'a CudaStream,
        set: WorkingSet<'a, Cuda>,
        new: NewRows<'a, Cuda>,
    ) -> Result<()> {
        self.storing(set, new, &mut Uses::new(stream, None))
    }
}
