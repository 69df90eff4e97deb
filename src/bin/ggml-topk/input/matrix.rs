//! Rows of scores, laid out the same way on the host and on a device.

use crate::device::{Buffer, Device, Place};
use anyhow::Result;
use ggml_topk::{Format, bf16, f16};
use rayon::prelude::*;

/// The bits of the nearest value in `format`.
pub fn encode(format: Format, value: f32) -> u32 {
    match format {
        Format::F16 => f16::from_f32(value).to_bits().into(),
        Format::Bf16 => bf16::from_f32(value).to_bits().into(),
        _ => value.to_bits(),
    }
}

/// The value of one of the cells in `bytes`.
pub fn decode(format: Format, bytes: &[u8], cell: usize) -> f32 {
    match format {
        Format::F16 => f16::from_le_bytes(bytes.as_chunks().0[cell]).into(),
        Format::Bf16 => bf16::from_le_bytes(bytes.as_chunks().0[cell]).into(),
        _ => f32::from_le_bytes(bytes.as_chunks().0[cell]),
    }
}

/// Where rows lie. Memory is a run of equal slots, and each row is one of them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Layout {
    pub cols: usize,
    /// The rows along ggml's three outer dimensions.
    pub extents: [usize; 3],
    /// The slots from one row to the next along each dimension.
    pub steps: [isize; 3],
    /// The cells between one slot's end and the next slot.
    pub padding: usize,
    /// The cells before the first slot.
    pub offset: usize,
}

impl Layout {
    pub fn packed(rows: usize, cols: usize) -> Self {
        Self { cols, extents: [rows, 1, 1], steps: [1, 0, 0], padding: 0, offset: 0 }
    }

    pub fn rows(&self) -> usize {
        self.extents.iter().product()
    }

    fn pitch(&self) -> usize {
        self.cols + self.padding
    }

    /// The slots from the lowest row to the highest, along each dimension.
    fn reaches(&self) -> [isize; 3] {
        [0, 1, 2].map(|axis| self.extents[axis].saturating_sub(1) as isize * self.steps[axis])
    }

    fn slots(&self) -> usize {
        self.rows().min(1) + self.reaches().iter().map(|reach| reach.unsigned_abs()).sum::<usize>()
    }

    fn cells(&self) -> usize {
        self.offset + self.slots() * self.pitch()
    }

    fn first_cell(&self, row: usize) -> usize {
        let [a, b, _] = self.extents.map(|extent| extent.max(1));
        let place = [row % a, row / a % b, row / a / b];
        let slot = (0..3).map(|axis| place[axis] as isize * self.steps[axis] - self.reaches()[axis].min(0));
        self.offset + slot.sum::<isize>() as usize * self.pitch()
    }
}

#[derive(Clone)]
pub struct Matrix {
    pub format: Format,
    pub layout: Layout,
    pub bytes: Vec<u8>,
}

impl Matrix {
    /// Fills each slot with the cell bits that `cells` gives for it. Every other cell is +inf, which wins if
    /// it is read.
    pub fn new<I>(format: Format, layout: Layout, cells: impl Fn(usize) -> I + Sync) -> Self
    where
        I: Iterator<Item = u32>,
    {
        let size = format.size();
        let mut bytes = vec![0; layout.cells() * size];
        let (before, slots) = bytes.split_at_mut(layout.offset * size);
        store(format, before, infinities(format));
        slots.par_chunks_mut(layout.pitch() * size).enumerate().for_each(|(slot, bytes)| {
            store(format, bytes, cells(slot).take(layout.cols).chain(infinities(format)));
        });
        Self { format, layout, bytes }
    }

    /// The first `length` values of a row.
    pub fn row(&self, row: usize, length: usize) -> Vec<f32> {
        let first = self.layout.first_cell(row);
        (first..first + length).map(|cell| decode(self.format, &self.bytes, cell)).collect()
    }

    pub fn get(&self, row: usize, col: usize) -> f32 {
        decode(self.format, &self.bytes, self.layout.first_cell(row) + col)
    }

    /// Puts +inf in the cells of a row from `length` on.
    pub fn cut(&mut self, row: usize, length: usize) {
        let (first, size) = (self.layout.first_cell(row), self.format.size());
        let beyond = &mut self.bytes[(first + length) * size..(first + self.layout.cols) * size];
        store(self.format, beyond, infinities(self.format));
    }

    pub fn upload<'d>(&self, device: &'d Device, copies: usize) -> Result<DeviceMatrix<'d>> {
        Ok(DeviceMatrix::new(self.format, self.layout, Buffer::holding(device, &self.bytes, copies)?))
    }
}

/// A matrix in a device's memory.
pub struct DeviceMatrix<'d> {
    pub format: Format,
    pub layout: Layout,
    pub buffer: Buffer<'d>,
    /// The bytes before row 0, worked out once because launches are timed.
    lead: usize,
}

impl<'d> DeviceMatrix<'d> {
    pub fn new(format: Format, layout: Layout, buffer: Buffer<'d>) -> Self {
        assert!(layout.cells() * format.size() <= buffer.len, "the layout leaves its buffer");
        Self { format, layout, buffer, lead: layout.first_cell(0) * format.size() }
    }

    /// Packed rows, which the host never holds.
    pub fn zeros(device: &'d Device, format: Format, rows: usize, cols: usize) -> Result<Self> {
        let buffer = Buffer::new(device, rows * cols * format.size(), Place::Device)?;
        buffer.fill(0).map(|()| Self::new(format, Layout::packed(rows, cols), buffer))
    }

    pub fn first_row(&self, turn: usize) -> *const std::ffi::c_void {
        self.buffer.start(turn).wrapping_add(self.lead).cast()
    }

    /// The bytes from one row to the next along each dimension.
    pub fn strides(&self) -> [i64; 3] {
        self.layout.steps.map(|step| step as i64 * (self.layout.pitch() * self.format.size()) as i64)
    }
}

fn infinities(format: Format) -> impl Iterator<Item = u32> {
    std::iter::repeat(encode(format, f32::INFINITY))
}

/// Fills `bytes` with the bits of cells.
pub fn store(format: Format, bytes: &mut [u8], cells: impl Iterator<Item = u32>) {
    match format.size() {
        2 => bytes.as_chunks_mut().0.iter_mut().zip(cells).for_each(|(to, x)| *to = (x as u16).to_le_bytes()),
        _ => bytes.as_chunks_mut().0.iter_mut().zip(cells).for_each(|(to, x)| *to = x.to_le_bytes()),
    }
}
