//! A device's memory.

use super::queue::Direction;
use super::{ALIGNMENT, Device};
use anyhow::Result;
use bytemuck::Pod;

/// Bytes of a device's memory.
pub struct Buffer<'d> {
    device: &'d Device,
    start: *mut u8,
    len: usize,
}

impl<'d> Buffer<'d> {
    pub fn new(device: &'d Device, len: usize) -> Result<Self> {
        Ok(Self { device, start: device.allocate(len.max(1))?, len })
    }

    pub fn holding<T: Pod>(device: &'d Device, items: &[T]) -> Result<Self> {
        let buffer = Self::new(device, size_of_val(items))?;
        buffer.write(0, items)?;
        Ok(buffer)
    }

    pub fn len(&self) -> usize {
        self.len
    }

    /// The address of `bytes` bytes at `offset`, which must lie inside.
    pub fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= self.len, "{bytes} bytes at {offset} leave a buffer of {}", self.len);
        self.start.wrapping_add(offset)
    }

    pub fn fill(&self, byte: u8) -> Result<()> {
        // SAFETY: the whole of our allocation.
        unsafe { self.device.queue.fill(self.start, byte, self.len) }
    }

    pub fn write<T: Pod>(&self, offset: usize, items: &[T]) -> Result<()> {
        let (queue, bytes) = (&self.device.queue, size_of_val(items));
        // SAFETY: `at` checks the range, and `items` outlives the wait.
        unsafe { queue.copy(self.at(offset, bytes), items.as_ptr().cast(), bytes, Direction::Up) }?;
        queue.wait()
    }

    /// Waits for the stream, then reads `count` items.
    pub fn read<T: Pod>(&self, offset: usize, count: usize) -> Result<Vec<T>> {
        let (mut items, bytes) = (bytemuck::zeroed_vec::<T>(count), count * size_of::<T>());
        // SAFETY: `at` checks the range, and `items` outlives the wait.
        unsafe {
            self.device.queue.copy(items.as_mut_ptr().cast(), self.at(offset, bytes), bytes, Direction::Down)
        }?;
        self.device.queue.wait().map(|()| items)
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        // SAFETY: `new` allocated exactly this.
        unsafe { self.device.free(self.start, self.len.max(1)) }
    }
}

/// A read-only input, in one copy or several. Calls that take turns at several find none in a cache.
pub struct Copies<'d> {
    pub count: usize,
    /// The bytes of one copy.
    pub len: usize,
    start: *const u8,
    /// `None` if the memory is borrowed.
    _owned: Option<Buffer<'d>>,
}

impl<'d> Copies<'d> {
    pub fn new(device: &'d Device, bytes: &[u8], count: usize) -> Result<Self> {
        let (len, pitch) = (bytes.len(), bytes.len().next_multiple_of(ALIGNMENT));
        let buffer = Buffer::new(device, (count - 1) * pitch + len)?;
        buffer.write(0, bytes)?;
        for copy in 1..count {
            // SAFETY: `at` checks the target, and the source lies before it.
            unsafe { device.queue.copy(buffer.at(copy * pitch, len), buffer.start, len, Direction::Within) }?;
        }
        Ok(Self { count, len, start: buffer.start, _owned: Some(buffer) })
    }

    /// One copy for a GPU. A host backend reads `bytes` where they lie, if they have the `alignment`.
    pub fn lend(device: &'d Device, bytes: &'d [u8], alignment: usize) -> Result<Self> {
        if super::on_host(device.backend) && bytes.as_ptr().addr().is_multiple_of(alignment) {
            return Ok(Self { count: 1, len: bytes.len(), start: bytes.as_ptr(), _owned: None });
        }
        Self::new(device, bytes, 1)
    }

    /// The copy that `turn` reads. A single copy serves every turn.
    pub fn start(&self, turn: usize) -> *const u8 {
        self.start.wrapping_add(turn % self.count * self.len.next_multiple_of(ALIGNMENT))
    }
}

impl<'d> From<&'d Buffer<'_>> for Copies<'d> {
    fn from(buffer: &'d Buffer) -> Self {
        Self { count: 1, len: buffer.len, start: buffer.start, _owned: None }
    }
}
