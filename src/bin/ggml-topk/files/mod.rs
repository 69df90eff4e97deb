//! The commands that read and write NumPy files.

mod array;
pub mod replace;
pub mod sample;
pub mod scores;
pub mod select;

use crate::call::Settings;
use crate::device::{Buffer, Device};
use crate::input::{DeviceMatrix, Layout};
use anyhow::Result;
use itertools::Itertools;
use npyz::{DType, WriteOptions, WriterBuilder};
use std::ops::Range;
use std::path::{Path, PathBuf};

const INT32: &str = "<i4";
const FLOAT32: &str = "<f4";

#[derive(clap::Args)]
pub struct Input {
    /// Scores or logits: a .npy file, a .npz archive, or - for standard input. The last axis is the row
    #[arg(value_name = "IN.npy")]
    input: PathBuf,
    #[command(flatten)]
    reading: scores::Reading,
}

/// An array that a command can give.
struct Output<'a> {
    /// `None` if the user did not ask for it.
    path: Option<&'a PathBuf>,
    /// `INT32` or `FLOAT32`.
    cell: &'static str,
    /// The extent of its last axis, or `None` if it has one value a row.
    width: Option<usize>,
}

fn settings() -> Settings {
    Settings { threads: crate::device::all_threads(), ..Settings::default() }
}

impl Input {
    /// Runs `op` on each batch, with the batch's rows and the number of all rows. It returns that batch's part of
    /// each of `outputs` up to the last that is wanted, with floats as their bits.
    fn run(
        &self,
        device: &Device,
        other_input: Option<&Path>,
        outputs: &[Output],
        op: impl Fn(&DeviceMatrix, Range<usize>, usize) -> Result<Vec<Vec<i32>>>,
    ) -> Result<()> {
        let wanted = || outputs.iter().positions(|output| output.path.is_some());
        let inputs = other_input.into_iter().chain([&*self.input]).collect_vec();
        let files = replace::begin(outputs.iter().filter_map(|output| output.path), &inputs)?;
        self.reading.with(&self.input, |scores| {
            for (n, file) in wanted().zip(&files) {
                file.write(&outputs[n].header(scores.outer_shape())?)?;
            }
            let (format, all_rows, cols) = (scores.format, scores.rows, scores.cols);
            scores.for_each_batch(|cells, rows| {
                let buffer = Buffer::lend(device, cells, format.size())?;
                let input = DeviceMatrix::new(format, Layout::packed(rows.len(), cols), buffer);
                let results = op(&input, rows, all_rows)?;
                wanted().zip(&files).try_for_each(|(n, file)| file.write(bytemuck::cast_slice(&results[n])))
            })
        })?;
        replace::commit(&files)
    }
}

impl Output<'_> {
    fn header(&self, outer_shape: &[u64]) -> Result<Vec<u8>> {
        // A 1-D input is one row, so one value a row makes an array of one element, not a scalar.
        let shape =
            outer_shape.iter().copied().chain(self.width.map(|width| width as u64)).pad_using(1, |_| 1);
        let (mut header, shape, cell) = (Vec::new(), shape.collect_vec(), DType::Plain(self.cell.parse()?));
        WriteOptions::new_header_only().dtype(cell).shape(&shape).writer(&mut header).write_header_only()?;
        Ok(header)
    }
}
