//! What fills the rows that are timed.

use crate::files::scores::Reading;
use crate::input::data::Data;
use crate::input::matrix::{Layout, Matrix, encode};
use anyhow::{Result, ensure};
use clap::ValueEnum;
use ggml_topk::Format;
use itertools::Itertools;

pub enum Source {
    Generated(Data),
    Tiled(Matrix),
}

pub fn is_file(name: &str) -> bool {
    name == "-" || name.ends_with(".npy") || name.ends_with(".npz")
}

impl Source {
    /// Of a file it keeps only the first `rows` x `cols` cells.
    pub fn open(name: &str, reading: &Reading, (rows, cols): (usize, usize)) -> Result<Self> {
        if let Ok(data) = Data::from_str(name, false) {
            return Ok(Self::Generated(data));
        }
        let known = Data::value_variants().iter().join(", ");
        ensure!(is_file(name), "unknown data `{name}`: use {known}, a .npy or .npz file, or -");
        reading.with(name.as_ref(), |scores| {
            ensure!(scores.rows > 0, "{name} has no rows");
            let (format, row_bytes) = (scores.format, scores.cols * scores.format.size());
            let (layout, mut bytes) =
                (Layout::packed(scores.rows.min(rows), scores.cols.min(cols)), Vec::new());
            scores.for_each_batch(|cells, batch| {
                let kept = cells.chunks(row_bytes).take(rows.saturating_sub(batch.start));
                kept.for_each(|row| bytes.extend_from_slice(&row[..layout.cols * format.size()]));
                Ok(())
            })?;
            Ok(Self::Tiled(Matrix { format, layout, bytes }))
        })
    }

    pub fn matrix(&self, format: Format, layout: Layout, k: usize) -> Matrix {
        match self {
            Self::Generated(data) => {
                Matrix::new(format, layout, |row| data.row(format, layout.cols, k, row as u64))
            }
            Self::Tiled(file) => Matrix::new(format, layout, |row| {
                let values = file.row(row % file.layout.rows(), file.layout.cols);
                values.into_iter().map(|value| encode(format, value)).cycle()
            }),
        }
    }
}
