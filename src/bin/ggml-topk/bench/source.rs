//! What fills the rows that are timed.

use crate::files::npy;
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

impl Source {
    pub fn open(name: &str) -> Result<Self> {
        if let Ok(data) = Data::from_str(name, false) {
            return Ok(Self::Generated(data));
        }
        let known = Data::value_variants().iter().join(", ");
        ensure!(name.ends_with(".npy"), "unknown data `{name}`: use {known} or a .npy file");
        let (matrix, _) = npy::read_scores(name.as_ref())?;
        ensure!(matrix.layout.rows() > 0, "{name} has no rows");
        Ok(Self::Tiled(matrix))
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
