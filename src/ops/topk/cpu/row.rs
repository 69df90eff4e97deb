//! One row of the caller's buffers.

use super::key::Keyed;
use super::pool::Pool;
use crate::ops::topk::{Buffers, Shape, stated_cells};
use crate::span::advance;
use std::slice;

pub struct Row<'a, T> {
    /// Only those between the row's start and end.
    cells: &'a [T],
    start: i32,
    indices: *mut i32,
    values: *mut f32,
    k: usize,
}

impl<'a, T: Keyed> Row<'a, T> {
    /// # Safety
    /// The buffers hold `shape` in cells of type `T` during `'a`, and `row` is one of its rows. At most one
    /// thread writes the row's results.
    #[inline(always)]
    pub unsafe fn new(shape: &Shape, buffers: &Buffers, row: u64) -> Self {
        let [a, b, _] = shape.extents;
        let [i, j, l] = if row < a { [row, 0, 0] } else { [row % a, row / a % b, row / a / b] };
        let [si, sj, sl] = buffers.input_strides;
        // SAFETY: the caller's promise.
        unsafe {
            let stated = stated_cells(buffers.starts, buffers.lengths, row, shape.cols);
            let first = buffers.input.offset((i as i64 * si + j as i64 * sj + l as i64 * sl) as isize);
            Self {
                cells: slice::from_raw_parts(first.cast::<T>().add(stated.start as usize), stated.len()),
                start: stated.start as i32,
                indices: advance(buffers.outputs.indices, row, buffers.outputs.indices_stride).cast_mut(),
                values: advance(buffers.outputs.values, row, buffers.outputs.values_stride).cast_mut(),
                k: shape.k as usize,
            }
        }
    }

    #[inline(always)]
    pub fn bits(&self) -> &'a [T::Bits] {
        T::bits(self.cells)
    }

    /// Writes the pool's cells, best first.
    #[inline(always)]
    pub fn write_by_value(&self, pool: &Pool, ranks: &mut [u64]) {
        let ranks = &mut ranks[..pool.len];
        for ((rank, &key), &index) in ranks.iter_mut().zip(&*pool.keys).zip(&*pool.indices) {
            *rank = u64::from(i32::MAX.abs_diff(key)) << 32 | index as u64;
        }
        ranks.sort_unstable();
        self.write(ranks.iter().map(|&rank| rank as i32));
    }

    /// Writes at most k winners, and pads the slots that are left.
    #[inline(always)]
    pub fn write(&self, winners: impl ExactSizeIterator<Item = i32>) {
        // SAFETY: the promise made to `new`.
        let (indices, padding) =
            unsafe { slice::from_raw_parts_mut(self.indices, self.k) }.split_at_mut(winners.len());
        indices.iter_mut().zip(winners).for_each(|(slot, index)| *slot = index);
        if !padding.is_empty() {
            padding.fill(-1);
        }
        if !self.values.is_null() {
            // SAFETY: as above.
            let (values, padding) =
                unsafe { slice::from_raw_parts_mut(self.values, self.k) }.split_at_mut(indices.len());
            values
                .iter_mut()
                .zip(&*indices)
                .for_each(|(slot, &index)| *slot = self.cells[index as usize].into());
            padding.fill(f32::NEG_INFINITY);
        }
        if self.start > 0 {
            indices.iter_mut().for_each(|index| *index += self.start);
        }
    }
}
