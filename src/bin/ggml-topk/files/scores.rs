//! An array's cells as numbers that the library takes: scores, or the lengths of rows.

use super::array::{self, Array};
use crate::output::Progress;
use anyhow::{Context, Result, bail, ensure};
use ggml_topk::{Format, MAX_COLS};
use npyz::TypeChar::{Bool, Float, Int, RawData, Uint};
use std::borrow::Cow;
use std::ops::Range;
use std::path::Path;

/// A batch has about this many bytes of scores, and at least one row.
const BATCH_BYTES: usize = 16 << 20;
/// It bounds what short rows need beside their scores, such as the sampler's requests.
const BATCH_ROWS: usize = 1 << 16;

// How to read a file of scores.
#[derive(clap::Args)]
pub struct Reading {
    /// The array to read from a .npz archive that holds several
    #[arg(long, value_name = "NAME")]
    array: Option<String>,
    /// Round float64 or integers to float32, which can make ties
    #[arg(long)]
    convert: bool,
    /// Read 16-bit integers as the bits of bfloat16 values
    #[arg(long, conflicts_with = "convert")]
    bf16: bool,
}

pub struct Scores<'a, 'r> {
    path: &'a Path,
    array: Array<'r>,
    may_round: bool,
    pub format: Format,
    pub rows: usize,
    pub cols: usize,
}

impl Reading {
    /// Opens a file for the length of `work`.
    pub fn with<T>(&self, path: &Path, work: impl FnOnce(Scores) -> Result<T>) -> Result<T> {
        array::with(path, ("--array", self.array.as_deref()), |array| {
            let (format, cols) = (self.format(&array).with_context(|| array::failure(path))?, array.cols());
            work(Scores { path, may_round: self.convert, format, rows: array.cells / cols, cols, array })
        })
    }

    fn format(&self, array: &Array) -> Result<Format> {
        let (cell, cols) = (&array.cell, array.cols());
        ensure!(!array.shape.is_empty(), "it holds a scalar, and no row");
        ensure!((1..=MAX_COLS).contains(&cols), "its rows have {cols} columns, not 1 to {MAX_COLS}");
        Ok(match (cell.type_char(), array.cell_bytes) {
            // NumPy has no bfloat16, and saves that of ml_dtypes as two raw bytes.
            (RawData, 2) => Format::Bf16,
            (Int | Uint, 2) if self.bf16 => Format::Bf16,
            _ if self.bf16 => bail!("it holds '{cell}', and --bf16 is for 16-bit integers"),
            (Float, 2) => Format::F16,
            (Float, 4 | 8) => Format::F32,
            (Int | Uint | Bool, _) if self.convert => Format::F32,
            (Int | Uint, 2) => {
                bail!("it holds '{cell}': add --bf16 for the bits of bfloat16, or --convert for integers")
            }
            (Int | Uint | Bool, _) => bail!("it holds '{cell}': add --convert to round it to float32"),
            _ => bail!("it holds '{cell}': save it with .astype(numpy.float32)"),
        })
    }
}

impl Scores<'_, '_> {
    /// The extents of every axis but the last.
    pub fn outer_shape(&self) -> &[u64] {
        &self.array.shape[..self.array.shape.len() - 1]
    }

    /// Gives `work` the packed cells of each batch of rows. An array with no rows has one empty batch.
    pub fn for_each_batch(mut self, mut work: impl FnMut(&[u8], Range<usize>) -> Result<()>) -> Result<()> {
        let step =
            (BATCH_BYTES / (self.cols * self.array.cell_bytes.max(self.format.size()))).clamp(1, BATCH_ROWS);
        let (path, mut progress) = (self.path, Progress::new(self.rows, "rows"));
        for first in (0..self.rows.max(1)).step_by(step) {
            let rows = first..self.rows.min(first + step);
            work(&self.read(rows.clone()).with_context(|| array::failure(path))?, rows.clone())?;
            progress.reach(rows.end);
        }
        Ok(())
    }

    fn read(&mut self, rows: Range<usize>) -> Result<Cow<'_, [u8]>> {
        let (kind, size) = (self.array.cell.type_char(), self.array.cell_bytes);
        let cells = self.array.read(rows)?;
        let mut exact = true;
        let floats = match (kind, size) {
            (Float, 8) => to_f32(cells, size, |cell| {
                let wide = f64::from_le_bytes(cell.as_chunks().0[0]);
                exact &= wide.is_nan() || f64::from(wide as f32) == wide;
                wide as f32
            }),
            (Int | Uint | Bool, _) if self.format == Format::F32 => {
                to_f32(cells, size, |cell| integer(cell, kind == Int) as f32)
            }
            _ => return Ok(cells),
        };
        ensure!(
            exact || self.may_round,
            "it holds float64 values that float32 would round, which can make ties: add --convert to accept that"
        );
        floats.map(Cow::Owned)
    }
}

/// Converts cells of `size` bytes in place, so that a long row is never held twice.
fn to_f32(cells: Cow<[u8]>, size: usize, mut convert: impl FnMut(&[u8]) -> f32) -> Result<Vec<u8>> {
    let (count, mut bytes) = (cells.len() / size, cells.into_owned());
    bytes.try_reserve_exact((4 * count).saturating_sub(bytes.len()))?;
    bytes.resize(count * size.max(4), 0);
    for n in 0..count {
        // Cells that grow are converted from the end, so that none is overwritten before it is read.
        let n = if size < 4 { count - 1 - n } else { n };
        let value = convert(&bytes[n * size..][..size]);
        bytes.as_chunks_mut().0[n] = value.to_le_bytes();
    }
    bytes.truncate(4 * count);
    Ok(bytes)
}

/// A little-endian integer of up to 8 bytes.
fn integer(cell: &[u8], signed: bool) -> i128 {
    let sign = -i128::from(signed && cell[cell.len() - 1] >= 0x80);
    cell.iter().rfold(sign, |high, &byte| high << 8 | i128::from(byte))
}

/// Integers of any width. Those past `i32` saturate, which the clamp to the columns makes harmless.
pub fn read_lengths(path: &Path, named: Option<&str>) -> Result<Vec<i32>> {
    let read = |mut array: Array| {
        let (cell, kind, size) = (&array.cell, array.cell.type_char(), array.cell_bytes);
        ensure!(matches!(kind, Int | Uint), "it holds '{cell}': save lengths with .astype(numpy.int32)");
        let cells = array.read(0..array.cells / array.cols().max(1))?;
        let length = |cell| integer(cell, kind == Int).clamp(i32::MIN.into(), i32::MAX.into()) as i32;
        Ok(cells.chunks_exact(size).map(length).collect())
    };
    array::with(path, ("--lengths-array", named), |array| read(array).with_context(|| array::failure(path)))
}
