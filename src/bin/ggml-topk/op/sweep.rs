//! The options of `bench` that any op may sweep.

use crate::call::Settings;
use crate::device::{Buffer, Device, Place};
use crate::input::{Layout, Matrix};
use anyhow::Result;
use ggml_topk::{Algo, Format, Order};
use itertools::iproduct;

/// Fills the rows that are timed, given their type, their layout and k.
pub type Source = Box<dyn Fn(Format, Layout, usize) -> Matrix>;

pub struct Sweep<'a> {
    pub device: &'a Device,
    pub settings: Settings,
    /// Rows, columns and k.
    pub shapes: Vec<(usize, usize, usize)>,
    pub lengths: Vec<Option<u32>>,
    pub orders: &'a [Order],
    pub algos: &'a [Algo],
    pub formats: &'a [Format],
    pub offsets: &'a [u16],
    pub sources: Vec<(&'a str, Source)>,
    /// It holds the op's own options.
    pub matches: &'a clap::ArgMatches,
}

impl Sweep<'_> {
    /// Fails if the device cannot hold `bytes`. Building too large an input on the host would abort instead.
    pub fn ensure_room(&self, bytes: usize) -> Result<()> {
        Buffer::new(self.device, bytes, Place::Device).map(drop)
    }

    /// Builds an input for each shape, type, data and offset. `time` gets it with its k and its data's name.
    pub fn for_each_matrix(&self, mut time: impl FnMut(&Matrix, usize, &str) -> Result<()>) -> Result<()> {
        let all = iproduct!(&self.shapes, self.formats, &self.sources, self.offsets);
        for (&(rows, cols, k), &format, (name, source), &offset) in all {
            self.ensure_room(rows * cols * format.size())?;
            let layout = Layout { offset: offset.into(), ..Layout::packed(rows, cols) };
            time(&source(format, layout, k), k, name)?;
        }
        Ok(())
    }
}
