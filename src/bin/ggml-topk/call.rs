//! A call of any op through the C API. Its outputs and scratch start dirty, and guard bytes show any write outside them.

use crate::device::{ALIGNMENT, Buffer, Device, Place, Replay};
use anyhow::{Result, bail, ensure};
use bytemuck::Pod;
use ggml_topk::ffi::{self, ggml_topk_exec, ggml_topk_status};
use ggml_topk::{Algo, Flags, Order, SCRATCH_ALIGNMENT};

/// Fills outputs. As an index it is out of range; as an f32 it is -2.9e-16, which data seldom holds.
const POISON: u8 = 0xA5;
/// Fills scratch. As a value it is NaN, and as a rank it beats every cell.
const GARBAGE: u8 = 0xFF;

/// How to make a call. An op ignores the fields that it has no use for.
#[derive(Clone, Copy, Debug)]
pub struct Settings {
    pub order: Order,
    pub algo: Algo,
    pub flags: Flags,
    pub threads: u32,
    /// Whether to ask for the winners' values too.
    pub values: bool,
    /// The unused elements after each row of an output.
    pub gap: usize,
    /// How many separate sets of outputs there are to launch into.
    pub sets: usize,
}

impl Default for Settings {
    fn default() -> Self {
        let (order, algo, flags) = (Order::Any, Algo::Auto, Flags::NONE);
        Self { order, algo, flags, threads: 1, values: false, gap: 0, sets: 1 }
    }
}

/// Turns a failing status into an error with the library's message.
pub fn succeed(status: ggml_topk_status) -> Result<()> {
    if status != ffi::GGML_TOPK_OK {
        // SAFETY: the message lives until this thread's next failure.
        bail!("{}", unsafe { std::ffi::CStr::from_ptr(ffi::ggml_topk_last_error()) }.to_string_lossy());
    }
    Ok(())
}

/// An input whose name starts with this lies in mapped host memory.
const ON_HOST: &str = "host ";

/// Device memory with guard bytes on either side.
struct Guarded<'d> {
    name: &'static str,
    buffer: Buffer<'d>,
    len: usize,
    guard_bytes: usize,
    filler: u8,
}

impl<'d> Guarded<'d> {
    /// `skew` lengthens the guards, and so lowers the alignment.
    fn new(device: &'d Device, name: &'static str, len: usize, skew: usize, filler: u8) -> Result<Self> {
        let guard_bytes = ALIGNMENT + skew;
        let place = if name.starts_with(ON_HOST) { Place::Host } else { Place::Device };
        let buffer = Buffer::new(device, len + 2 * guard_bytes, place)?;
        buffer.fill(filler).map(|()| Self { name, buffer, len, guard_bytes, filler })
    }

    fn start<T>(&self) -> *mut T {
        self.buffer.at(self.guard_bytes, self.len).cast()
    }

    fn check_guards(&self) -> Result<()> {
        for (side, offset) in [("before", 0), ("after", self.guard_bytes + self.len)] {
            let guard = self.buffer.read::<u8>(offset, self.guard_bytes)?;
            ensure!(guard.iter().all(|&byte| byte == self.filler), "a write {side} the {}", self.name);
        }
        Ok(())
    }
}

/// Where an output lies. The default is an absent one.
#[derive(Clone, Copy, Default)]
pub struct Output {
    start: *mut u8,
    row_bytes: usize,
    pub stride: i64,
    rows: usize,
    sets: usize,
}

impl Output {
    /// The first row of the set that `turn` writes.
    pub fn start<T>(&self, turn: usize) -> *mut T {
        self.start.wrapping_add(turn % self.sets.max(1) * self.rows * self.stride as usize).cast()
    }
}

/// The memory of a call that is being set up, and the `exec` to run it with.
pub struct Buffers<'d> {
    pub device: &'d Device,
    pub exec: ggml_topk_exec,
    pub settings: Settings,
    scratch: Guarded<'d>,
    inputs: Vec<Guarded<'d>>,
    outputs: Vec<(Guarded<'d>, Output)>,
}

impl<'d> Buffers<'d> {
    /// Allocates the scratch that `query`, an op's `_scratch_size` function, asks for.
    pub fn new<D>(
        device: &'d Device,
        settings: Settings,
        query: unsafe extern "C" fn(*const D, *const ggml_topk_exec, *mut usize) -> ggml_topk_status,
        desc: &D,
    ) -> Result<Self> {
        let (backend, flags, stream) = (device.backend as u32, settings.flags.bits(), device.queue.stream());
        let exec = ggml_topk_exec { backend, flags, threads: settings.threads, stream, ..Default::default() };
        let mut scratch_size = 0;
        // SAFETY: all three pointers come from references.
        succeed(unsafe { query(desc, &exec, &mut scratch_size) })?;
        // The scratch gets the least alignment that the API allows.
        let scratch = Guarded::new(device, "scratch", scratch_size, SCRATCH_ALIGNMENT, GARBAGE)?;
        let exec = ggml_topk_exec { scratch: scratch.start(), scratch_size, ..exec };
        Ok(Self { device, exec, settings, scratch, inputs: Vec::new(), outputs: Vec::new() })
    }

    /// Uploads an input. An empty one is absent, and so null.
    pub fn input<T>(&mut self, name: &'static str, items: &[impl Pod]) -> Result<*mut T> {
        if items.is_empty() {
            return Ok(std::ptr::null_mut());
        }
        let memory = Guarded::new(self.device, name, size_of_val(items), 0, POISON)?;
        let start = memory.buffer.write(ALIGNMENT, items).map(|()| memory.start());
        self.inputs.push(memory);
        start
    }

    /// Replaces an input by another of the same size.
    pub fn write(&self, name: &str, items: &[impl Pod]) -> Result<()> {
        let memory = self.inputs.iter().find(|input| input.name == name);
        assert_eq!(size_of_val(items), memory.map_or(0, |memory| memory.len), "the size of the {name}");
        memory.map_or(Ok(()), |memory| memory.buffer.write(ALIGNMENT, items))
    }

    /// Waits for the device, and returns what an input now holds.
    pub fn read<T: Pod>(&self, name: &str) -> Result<Vec<T>> {
        let memory = self.inputs.iter().find(|input| input.name == name).expect("there is such an input");
        memory.buffer.read(ALIGNMENT, memory.len / size_of::<T>())
    }

    /// Fails if anything was written around any buffer.
    pub fn check_guards(&self) -> Result<()> {
        let outputs = self.outputs.iter().map(|output| &output.0);
        outputs.chain(&self.inputs).chain([&self.scratch]).try_for_each(Guarded::check_guards)
    }

    /// Adds a poisoned output of `rows` x `width` elements, with the settings' gap and number of sets.
    pub fn output<T>(&mut self, name: &'static str, rows: usize, width: usize) -> Result<Output> {
        let (Settings { gap, sets, .. }, row_bytes) = (self.settings, width * size_of::<T>());
        let stride = row_bytes + gap * size_of::<T>();
        let memory = Guarded::new(self.device, name, sets * rows * stride, 0, POISON)?;
        let output = Output { start: memory.start(), row_bytes, stride: stride as i64, rows, sets };
        self.outputs.push((memory, output));
        Ok(output)
    }

    /// Adds "indices" and, if the settings ask for them, "values".
    pub fn winners(&mut self, rows: usize, slots: usize) -> Result<[Output; 2]> {
        let indices = self.output::<i32>("indices", rows, slots)?;
        let values = self.settings.values.then(|| self.output::<f32>("values", rows, slots)).transpose()?;
        Ok([indices, values.unwrap_or_default()])
    }

    /// `describe(turn)` picks the copy of the input and the set of outputs, where there are several.
    ///
    /// # Safety
    /// Every buffer that it names belongs to `self` or to `describe`, or outlives `'d`.
    pub unsafe fn calling<D: 'd>(
        self,
        entry: unsafe extern "C" fn(*const D, *const ggml_topk_exec) -> ggml_topk_status,
        describe: impl Fn(usize) -> D + 'd,
    ) -> Call<'d> {
        // SAFETY: the caller's promise.
        Call { launch: Box::new(move |turn| unsafe { entry(&describe(turn), &self.exec) }), buffers: self }
    }
}

/// An op's descriptor, with its inputs, outputs and scratch in place on a device.
pub struct Call<'d> {
    pub buffers: Buffers<'d>,
    launch: Box<dyn Fn(usize) -> ggml_topk_status + 'd>,
}

impl Call<'_> {
    /// Queues the call.
    pub fn launch(&self, turn: usize) -> Result<()> {
        succeed((self.launch)(turn))
    }

    /// Captures a graph of back-to-back launches, which cycle through the first `turns` turns.
    pub fn capture(&self, launches: usize, turns: usize) -> Result<Replay<'_>> {
        let work = move || (0..turns).cycle().take(launches).try_for_each(|turn| self.launch(turn));
        self.buffers.device.record(Box::new(work))
    }

    /// Overwrites the outputs, so that an earlier launch's results cannot pass for the next one's.
    pub fn poison(&self) -> Result<()> {
        self.buffers.outputs.iter().try_for_each(|output| output.0.buffer.fill(POISON))
    }

    /// Waits for the device, and returns the rows of every set of an output, packed. Fails if a gap was written.
    pub fn read<T: Pod>(&self, number: usize) -> Result<Vec<T>> {
        let (memory, output) = &self.buffers.outputs[number];
        let all = memory.buffer.read::<T>(memory.guard_bytes, memory.len / size_of::<T>())?;
        if output.stride as usize == output.row_bytes {
            return Ok(all);
        }
        let mut packed = Vec::with_capacity(all.len());
        for (row, elements) in all.chunks(output.stride as usize / size_of::<T>()).enumerate() {
            let (used, gap) = elements.split_at(output.row_bytes / size_of::<T>());
            let intact = bytemuck::cast_slice::<T, u8>(gap).iter().all(|&byte| byte == POISON);
            ensure!(intact, "a write after row {row} of the {}", memory.name);
            packed.extend_from_slice(used);
        }
        Ok(packed)
    }

    /// Reads every output, in the order of their making. Fails if anything was written around any buffer.
    pub fn results<T: Pod>(&self) -> Result<Vec<Vec<T>>> {
        self.buffers.check_guards()?;
        (0..self.buffers.outputs.len()).map(|number| self.read(number)).collect()
    }

    /// Runs from a graph, and again without one. Fails unless both give the same bytes, which the outputs then hold.
    pub fn run_twice(&self) -> Result<()> {
        self.capture(1, 1)?()?;
        let first = self.results::<u8>()?;
        self.poison().and_then(|()| self.launch(0))?;
        ensure!(self.results::<u8>()? == first, "a second run differs");
        Ok(())
    }
}
