//! Outputs and scratch that start dirty, and show any write outside them.

use super::Settings;
use crate::device::{ALIGNMENT, Buffer, Device};
use anyhow::{Result, ensure};
use bytemuck::Pod;
use ggml_topk::SCRATCH_ALIGNMENT;
use ggml_topk::ffi::ggml_topk_exec;

/// As an index it is out of range, and as a value it is one that no data holds often.
const POISON: u8 = 0xA5;
/// NaN as a value, and the best of all as a rank.
const GARBAGE: u8 = 0xFF;

/// Bytes with a guard on either side.
pub struct Guarded<'d> {
    buffer: Buffer<'d>,
    guard_bytes: usize,
    filler: u8,
}

impl<'d> Guarded<'d> {
    pub fn new(device: &'d dyn Device, bytes: usize) -> Result<Self> {
        Self::filled(device, bytes, ALIGNMENT, POISON)
    }

    fn filled(device: &'d dyn Device, bytes: usize, guard_bytes: usize, filler: u8) -> Result<Self> {
        let guarded = Self { buffer: Buffer::new(device, bytes + 2 * guard_bytes)?, guard_bytes, filler };
        guarded.poison().map(|()| guarded)
    }

    fn len(&self) -> usize {
        self.buffer.len() - 2 * self.guard_bytes
    }

    pub fn start<T>(&self) -> *mut T {
        self.buffer.at(self.guard_bytes, self.len()).cast()
    }

    pub fn poison(&self) -> Result<()> {
        self.buffer.fill(self.filler)
    }

    /// # Safety
    /// `T` has no padding.
    pub unsafe fn write<T: Copy>(&self, items: &[T]) -> Result<()> {
        assert_eq!(size_of_val(items), self.len());
        // SAFETY: the caller's promise.
        let bytes = unsafe { std::slice::from_raw_parts(items.as_ptr().cast::<u8>(), self.len()) };
        self.buffer.write(self.guard_bytes, bytes)
    }

    pub fn read<T: Pod>(&self) -> Result<Vec<T>> {
        self.buffer.read(self.guard_bytes, self.len() / size_of::<T>())
    }

    pub fn check(&self, name: &str) -> Result<()> {
        for (side, offset) in [("before", 0), ("after", self.guard_bytes + self.len())] {
            let guard = self.buffer.read::<u8>(offset, self.guard_bytes)?;
            ensure!(guard.iter().all(|&byte| byte == self.filler), "a write {side} the {name}");
        }
        Ok(())
    }
}

/// Where a call runs, and the scratch that it asked for.
pub struct Scratch<'d> {
    pub exec: ggml_topk_exec,
    memory: Guarded<'d>,
}

impl<'d> Scratch<'d> {
    /// `query` stores the bytes that the call needs.
    pub fn new(
        device: &'d dyn Device,
        settings: Settings,
        query: impl FnOnce(&ggml_topk_exec, &mut usize) -> Result<()>,
    ) -> Result<Self> {
        let (exec, mut scratch_size) = (settings.exec(device), 0);
        query(&exec, &mut scratch_size)?;
        // The guard leaves it no more aligned than it must be.
        let memory = Guarded::filled(device, scratch_size, ALIGNMENT + SCRATCH_ALIGNMENT, GARBAGE)?;
        Ok(Self { exec: ggml_topk_exec { scratch: memory.start(), scratch_size, ..exec }, memory })
    }

    pub fn check(&self) -> Result<()> {
        self.memory.check("scratch")
    }
}

/// Packed rows of k slots: those of the first output, then those of the next.
pub struct Winners {
    pub indices: Vec<i32>,
    pub values: Option<Vec<f32>>,
}

/// The indices and values of top-k or of the indexer.
pub struct Outputs<'d> {
    rows: usize,
    slots: usize,
    /// The words from one row to the next.
    pitch: usize,
    indices: Guarded<'d>,
    values: Option<Guarded<'d>>,
}

impl<'d> Outputs<'d> {
    pub fn new(device: &'d dyn Device, rows: usize, slots: usize, settings: Settings) -> Result<Self> {
        let pitch = slots + settings.gap;
        let output = || Guarded::new(device, 4 * settings.outputs * rows * pitch);
        Ok(Self { rows, slots, pitch, indices: output()?, values: settings.values.then(output).transpose()? })
    }

    pub fn poison(&self) -> Result<()> {
        self.values.iter().chain([&self.indices]).try_for_each(Guarded::poison)
    }

    /// The indices and the values of one output, and their stride.
    pub fn place(&self, output: usize) -> (*mut i32, *mut f32, i64) {
        let bytes = 4 * self.rows * self.pitch;
        assert!((output + 1) * bytes <= self.indices.len(), "there is no output {output}");
        let start = |guarded: &Guarded| guarded.start::<u8>().wrapping_add(output * bytes);
        let values = self.values.as_ref().map_or(std::ptr::null_mut(), start);
        (start(&self.indices).cast(), values.cast(), 4 * self.pitch as i64)
    }

    /// Waits for the results, and fails if anything round them was written.
    pub fn finish(&self) -> Result<Winners> {
        Ok(Winners { indices: self.unpack("indices", &self.indices)?, values: self.values()? })
    }

    pub fn values(&self) -> Result<Option<Vec<f32>>> {
        self.values.as_ref().map(|values| self.unpack("values", values).map(bytemuck::cast_vec)).transpose()
    }

    fn unpack(&self, name: &str, output: &Guarded) -> Result<Vec<i32>> {
        output.check(name)?;
        let words = output.read::<i32>()?;
        let mut packed = Vec::with_capacity(words.len());
        for (row, words) in words.chunks(self.pitch).enumerate() {
            let (slots, gap) = words.split_at(self.slots);
            ensure!(
                gap.iter().all(|word| word.to_ne_bytes() == [POISON; 4]),
                "a write after row {row} of the {name}"
            );
            packed.extend_from_slice(slots);
        }
        Ok(packed)
    }
}
