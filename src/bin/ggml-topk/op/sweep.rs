//! What `bench` gives an op: the options that any op may sweep, and the table of figures.

use crate::call::Settings;
use crate::device::{Buffer, Device, Place};
use crate::input::{Layout, Matrix};
use crate::output;
use anyhow::{Result, ensure};
use ggml_topk::{Algo, Format, Order};
use itertools::{Itertools, iproduct};
use std::cell::RefCell;

#[derive(clap::Args)]
pub struct Lists {
    /// any, value or index
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "any")]
    pub order: Vec<Order>,
    /// f32, f16 or bf16
    #[arg(long = "type", value_name = "LIST", value_delimiter = ',', default_value = "f32")]
    format: Vec<Format>,
    /// auto, radix, argsort or cub
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "auto")]
    pub algo: Vec<Algo>,
    /// Give every row this length, in device memory
    #[arg(long, value_name = "LIST", value_delimiter = ',')]
    length: Vec<u32>,
    /// Start the input this many cells past an aligned address
    #[arg(long, value_name = "LIST", value_delimiter = ',', default_value = "0")]
    offset: Vec<u16>,
}

/// Fills the rows that are timed, given their type, their layout and k.
pub type Source = Box<dyn Fn(Format, Layout, usize) -> Matrix>;

pub struct Sweep<'a> {
    pub device: &'a Device,
    pub settings: Settings,
    /// Rows, columns and k.
    pub shapes: Vec<(usize, usize, usize)>,
    pub sources: Vec<(&'a str, Source)>,
    pub lists: &'a Lists,
    /// The rows so far. One that failed is `None`.
    pub table: RefCell<Vec<Option<String>>>,
}

impl Sweep<'_> {
    pub fn lengths(&self) -> Vec<Option<u32>> {
        self.lists.length.iter().copied().map(Some).pad_using(1, |_| None).collect()
    }

    /// Fails if the device cannot hold `bytes`. Building too large an input on the host would abort instead.
    pub fn ensure_room(&self, bytes: usize) -> Result<()> {
        Buffer::new(self.device, bytes, Place::Device).map(drop)
    }

    /// Builds an input for each shape, type, data and offset. `time` gets it with its k and its data's name.
    pub fn for_each_matrix(&self, mut time: impl FnMut(&Matrix, usize, &str) -> Result<()>) -> Result<()> {
        let all = iproduct!(&self.shapes, &self.lists.format, &self.sources, &self.lists.offset);
        for (&(rows, cols, k), &format, (name, source), &offset) in all {
            self.ensure_room(rows * cols * format.size())?;
            let layout = Layout { offset: offset.into(), ..Layout::packed(rows, cols) };
            time(&source(format, layout, k), k, name)?;
        }
        Ok(())
    }

    /// Prints a row, whose cells have commas between them. A failure lets the sweep go on, and fails it at the end.
    pub fn row(&self, name: &str, row: Result<String>) -> Result<()> {
        let row = row.inspect_err(|error| eprintln!("FAILED {name}: {error:#}")).ok();
        row.as_deref().map(print_row).transpose()?;
        self.table.borrow_mut().push(row);
        Ok(())
    }

    /// Lets `add_rows` fill the table, and returns it as CSV, unless a row failed.
    pub fn tabulate(&self, columns: &str, add_rows: impl FnOnce() -> Result<()>) -> Result<Vec<u8>> {
        output::line(self.device.title()?)?;
        print_row(columns)?;
        add_rows()?;
        let (table, mut csv) = (self.table.take(), csv::Writer::from_writer(Vec::new()));
        let failures = table.iter().filter(|row| row.is_none()).count();
        ensure!(failures == 0, "{failures} of the table's rows failed");
        // Only the file has the column `contender`, so that it can be joined with the peers' tables.
        csv.write_record(format!("contender,{columns}").split(','))?;
        table.iter().flatten().try_for_each(|row| csv.write_record(format!("ggml-topk,{row}").split(',')))?;
        Ok(csv.into_inner()?)
    }
}

fn print_row(row: &str) -> Result<()> {
    output::line(row.split(',').map(|cell| format!("{cell:>9}")).join(" "))
}
