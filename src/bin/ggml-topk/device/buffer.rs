//! A device's memory.

use super::queue::Direction;
use super::{ALIGNMENT, Device, Place};
use anyhow::Result;
use bytemuck::Pod;

/// Bytes of a device's memory. An input may have several copies, so that calls that take turns find none in a cache.
pub struct Buffer<'d> {
    pub device: &'d Device,
    /// The bytes of one copy.
    pub len: usize,
    pub copies: usize,
    start: *mut u8,
    /// The bytes to free, or 0 if the memory is borrowed, and so read-only.
    owned: usize,
    place: Place,
}

impl<'d> Buffer<'d> {
    pub fn new(device: &'d Device, len: usize, place: Place) -> Result<Self> {
        let owned = len.max(1);
        Ok(Self { device, len, copies: 1, start: device.allocate(owned, place)?, owned, place })
    }

    pub fn holding(device: &'d Device, bytes: &[u8], copies: usize) -> Result<Self> {
        let (len, pitch) = (bytes.len(), bytes.len().next_multiple_of(ALIGNMENT));
        let mut buffer = Self::new(device, (copies - 1) * pitch + len, Place::Device)?;
        buffer.write(0, bytes)?;
        for copy in 1..copies {
            // SAFETY: `at` checks the target, and the source lies before it.
            unsafe { device.queue.copy(buffer.at(copy * pitch, len), buffer.start, len, Direction::Within) }?;
        }
        (buffer.len, buffer.copies) = (len, copies);
        Ok(buffer)
    }

    /// One copy for a GPU. A host backend reads `bytes` where they lie, if they have the `alignment`.
    pub fn lend(device: &'d Device, bytes: &'d [u8], alignment: usize) -> Result<Self> {
        let (start, len) = (bytes.as_ptr().cast_mut(), bytes.len());
        if super::on_host(device.backend) && start.addr().is_multiple_of(alignment) {
            return Ok(Self { device, len, copies: 1, start, owned: 0, place: Place::Host });
        }
        Self::holding(device, bytes, 1)
    }

    /// The copy that `turn` reads. A single copy serves every turn.
    pub fn start(&self, turn: usize) -> *const u8 {
        self.start.wrapping_add(turn % self.copies * self.len.next_multiple_of(ALIGNMENT))
    }

    /// The address of `bytes` bytes at `offset`, which must lie in the buffer's own memory.
    pub fn at(&self, offset: usize, bytes: usize) -> *mut u8 {
        assert!(offset + bytes <= self.owned, "{bytes} bytes at {offset} leave a buffer of {}", self.owned);
        self.start.wrapping_add(offset)
    }

    pub fn fill(&self, byte: u8) -> Result<()> {
        // SAFETY: `at` checks the range.
        unsafe { self.device.queue.fill(self.at(0, self.len), byte, self.len) }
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
        let queue = &self.device.queue;
        // SAFETY: `at` checks the range, and `items` outlives the wait.
        unsafe { queue.copy(items.as_mut_ptr().cast(), self.at(offset, bytes), bytes, Direction::Down) }?;
        queue.wait().map(|()| items)
    }
}

impl Drop for Buffer<'_> {
    fn drop(&mut self) {
        if self.owned > 0 {
            // SAFETY: `new` allocated exactly this.
            unsafe { self.device.free(self.start, self.owned, self.place) }
        }
    }
}
