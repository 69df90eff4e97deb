//! Top-k, and what the other ops' builders take from it.

use super::memory::{Locate, Located, Memory, Slices, holding};
use crate::error::{Result, ensure};
use crate::exec::Exec;
use crate::ops::topk::{Buffers, Outputs, Shape};
use crate::workers::Threads;
use crate::{Algo, Backend, Cell, Flags, Order};

/// The top `k` of each of `rows` rows. Outputs are packed: `k` slots a row.
///
/// ```
/// use ggml_topk::{Order, TopK};
///
/// let scores = [0.1f32, 0.9, 0.4, 0.9];
/// let mut indices = [0; 3];
/// TopK::new(1, 4, 3).order(Order::Value).select(&scores, None, &mut indices, None)?;
/// assert_eq!(indices, [1, 3, 2]);
/// # Ok::<(), ggml_topk::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct TopK {
    pub(super) rows: usize,
    pub(super) cols: usize,
    pub(super) k: usize,
    pub(super) row_stride: usize,
    pub(super) order: Order,
    algo: Algo,
    flags: Flags,
    pub(super) backend: Backend,
    threads: usize,
}

impl TopK {
    /// Packed rows, in any order, on the calling thread.
    pub fn new(rows: usize, cols: usize, k: usize) -> Self {
        let (order, algo, flags, backend) = (Order::Any, Algo::Auto, Flags::NONE, Backend::Cpu);
        Self { rows, cols, k, row_stride: cols, order, algo, flags, backend, threads: 1 }
    }

    setters! {
        /// The cells from the start of one input row to the start of the next.
        row_stride: usize,
        /// The order of each row's winners.
        order: Order,
        /// Forces an algorithm.
        algo: Algo,
        /// Restricts how a GPU runs the call.
        flags: Flags,
        /// Where [`select`](Self::select) runs: the CPU or an emulator.
        backend: Backend,
        /// The most threads that the CPU backend may use.
        threads: usize,
    }

    /// Selects from host memory. `lengths` has one entry a row; `values` receives the winners' own values.
    pub fn select<T: Cell>(
        &self,
        input: &[T],
        lengths: Option<&[i32]>,
        indices: &mut [i32],
        values: Option<&mut [f32]>,
    ) -> Result<()> {
        self.select_from(input, None, lengths, indices, values)
    }

    /// The same, where a row's cells begin at its entry of `starts`, and its length counts from there.
    pub fn select_from<T: Cell>(
        &self,
        input: &[T],
        starts: Option<&[i32]>,
        lengths: Option<&[i32]>,
        indices: &mut [i32],
        values: Option<&mut [f32]>,
    ) -> Result<()> {
        // SAFETY: `locate` checks the slices' sizes.
        unsafe { Slices.run(self, self.locate(input, [starts, lengths], indices, values, &mut Slices)?) }
    }

    pub(crate) fn shape<T: Cell>(&self) -> Result<Shape> {
        let [rows, cols, k] = [self.rows, self.cols, self.k].map(|size| size as i128);
        Shape::new(T::FORMAT, [rows, 1, 1], cols, k, self.order, self.algo)
    }

    pub(super) fn rows_per_stream(&self, streams: usize) -> Result<usize> {
        let (rows, even) = (self.rows, self.rows.is_multiple_of(streams));
        ensure!(even, InvalidArgument, "{streams} streams cannot share {rows} rows evenly");
        Ok(rows / streams.max(1))
    }

    pub(super) fn exec(&self, backend: Backend) -> Exec {
        Exec { flags: self.flags, threads: Threads::Own(self.threads.max(1)), ..Exec::new(backend) }
    }

    /// Refuses buffers that are too short for the shape.
    pub(super) fn locate<'a, T: Cell, M: Memory>(
        &self,
        input: *const [T],
        [starts, lengths]: [Option<&'a M::Array<i32>>; 2],
        indices: *mut [i32],
        values: Option<&'a mut M::Array<f32>>,
        memory: &mut impl Locate<'a, M>,
    ) -> Result<Located<Shape>> {
        let (Self { rows, k, .. }, shape, reading) = (*self, self.shape::<T>()?, self.reading(input)?);
        let indices = holding("indices", indices, [rows, k], k)?;
        let starts = memory.input("starts", starts, [rows, 1])?;
        let lengths = memory.input("lengths", lengths, [rows, 1])?;
        let outputs = Outputs::packed(indices, memory.output("values", values, [rows, k])?, k);
        Ok((shape, Buffers { starts, lengths, outputs, ..reading }))
    }

    /// With no outputs yet. Refuses an input that is too short.
    pub(super) fn reading<T>(&self, input: *const [T]) -> Result<Buffers> {
        let input = holding("input", input, [self.rows, self.cols], self.row_stride)?;
        // A stride that wraps passed that check only with one row, which never uses it.
        Ok(Buffers::reading(input.cast(), self.row_stride.wrapping_mul(size_of::<T>()) as i64))
    }
}
