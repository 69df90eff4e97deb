//! Outputs and scratch that start dirty, with guard bytes that show any write outside them.

use super::{Settings, succeed};
use crate::device::{ALIGNMENT, Buffer, Device};
use anyhow::{Result, ensure};
use bytemuck::Pod;
use ggml_topk::SCRATCH_ALIGNMENT;
use ggml_topk::ffi::{ggml_topk_exec, ggml_topk_status};

/// Fills outputs. As an index it is out of range; as an f32 it is -2.9e-16, which data seldom holds.
const POISON: u8 = 0xA5;
/// Fills scratch. As a value it is NaN, and as a rank it beats every cell.
const GARBAGE: u8 = 0xFF;

/// Device memory with guard bytes on either side.
pub struct Guarded<'d> {
    name: &'static str,
    buffer: Buffer<'d>,
    guard_bytes: usize,
    filler: u8,
}

impl<'d> Guarded<'d> {
    pub fn new(device: &'d dyn Device, name: &'static str, bytes: usize) -> Result<Self> {
        Self::filled(device, name, bytes, ALIGNMENT, POISON)
    }

    fn filled(
        device: &'d dyn Device,
        name: &'static str,
        bytes: usize,
        guard_bytes: usize,
        filler: u8,
    ) -> Result<Self> {
        let buffer = Buffer::new(device, bytes + 2 * guard_bytes)?;
        buffer.fill(filler).map(|()| Self { name, buffer, guard_bytes, filler })
    }

    fn len(&self) -> usize {
        self.buffer.len() - 2 * self.guard_bytes
    }

    pub fn start<T>(&self) -> *mut T {
        self.buffer.at(self.guard_bytes, self.len()).cast()
    }

    /// # Safety
    /// `T` has no padding.
    pub unsafe fn write<T: Copy>(&self, items: &[T]) -> Result<()> {
        assert_eq!(size_of_val(items), self.len());
        // SAFETY: without padding, every byte of `items` is initialised.
        let bytes = unsafe { std::slice::from_raw_parts(items.as_ptr().cast::<u8>(), self.len()) };
        self.buffer.write(self.guard_bytes, bytes)
    }

    fn read<T: Pod>(&self) -> Result<Vec<T>> {
        self.buffer.read(self.guard_bytes, self.len() / size_of::<T>())
    }

    pub fn check_guards(&self) -> Result<()> {
        for (side, offset) in [("before", 0), ("after", self.guard_bytes + self.len())] {
            let guard = self.buffer.read::<u8>(offset, self.guard_bytes)?;
            ensure!(guard.iter().all(|&byte| byte == self.filler), "a write {side} the {}", self.name);
        }
        Ok(())
    }
}

/// Where one output of a call lies in its `Buffers`.
#[derive(Clone, Copy)]
pub struct Output<T> {
    index: usize,
    start: *mut T,
    rows: usize,
    width: usize,
    /// The elements from one row to the next.
    pitch: usize,
    sets: usize,
}

impl<T> Output<T> {
    /// The first row of the set that `turn` writes. A single set serves every turn.
    pub fn start(&self, turn: usize) -> *mut T {
        let set = if self.sets == 1 { 0 } else { turn };
        assert!(set < self.sets, "there is no set {set} of outputs");
        self.start.wrapping_add(set * self.rows * self.pitch)
    }

    /// The bytes from one row to the next.
    pub fn stride(&self) -> i64 {
        (self.pitch * size_of::<T>()) as i64
    }
}

/// A call's scratch and outputs, and the `exec` to run it with.
pub struct Buffers<'d> {
    pub device: &'d dyn Device,
    pub exec: ggml_topk_exec,
    pub settings: Settings,
    scratch: Guarded<'d>,
    outputs: Vec<Guarded<'d>>,
}

impl<'d> Buffers<'d> {
    /// Allocates the scratch that `query`, the op's `_scratch_size` function, asks for.
    pub fn new(
        device: &'d dyn Device,
        settings: Settings,
        query: impl FnOnce(&ggml_topk_exec, &mut usize) -> ggml_topk_status,
    ) -> Result<Self> {
        let (backend, flags, stream) = (device.backend() as u32, settings.flags.bits(), device.stream());
        let exec = ggml_topk_exec { backend, flags, threads: settings.threads, stream, ..Default::default() };
        let mut scratch_size = 0;
        succeed(query(&exec, &mut scratch_size))?;
        // A guard of this size gives the scratch the least alignment that the API allows.
        let scratch =
            Guarded::filled(device, "scratch", scratch_size, ALIGNMENT + SCRATCH_ALIGNMENT, GARBAGE)?;
        let exec = ggml_topk_exec { scratch: scratch.start(), scratch_size, ..exec };
        Ok(Self { device, exec, settings, scratch, outputs: Vec::new() })
    }

    /// Adds a poisoned output of `rows` x `width` elements, with the settings' gap and number of sets.
    pub fn output<T>(&mut self, name: &'static str, rows: usize, width: usize) -> Result<Output<T>> {
        let (index, pitch, sets) = (self.outputs.len(), width + self.settings.gap, self.settings.sets);
        self.outputs.push(Guarded::new(self.device, name, sets * rows * pitch * size_of::<T>())?);
        Ok(Output { index, start: self.outputs[index].start(), rows, width, pitch, sets })
    }

    pub fn poison(&self) -> Result<()> {
        self.outputs.iter().try_for_each(|output| output.buffer.fill(POISON))
    }

    pub fn check_guards(&self) -> Result<()> {
        self.outputs.iter().chain([&self.scratch]).try_for_each(Guarded::check_guards)
    }

    /// Waits for the device, and returns the rows of every set, packed. Fails if a gap was written.
    pub fn read<T: Pod>(&self, output: Output<T>) -> Result<Vec<T>> {
        let memory = &self.outputs[output.index];
        let all = memory.read::<T>()?;
        if output.pitch == output.width {
            return Ok(all);
        }
        let mut packed = Vec::with_capacity(all.len());
        for (row, elements) in all.chunks(output.pitch).enumerate() {
            let (used, gap) = elements.split_at(output.width);
            let intact = bytemuck::cast_slice::<T, u8>(gap).iter().all(|&byte| byte == POISON);
            ensure!(intact, "a write after row {row} of the {}", memory.name);
            packed.extend_from_slice(used);
        }
        Ok(packed)
    }
}
