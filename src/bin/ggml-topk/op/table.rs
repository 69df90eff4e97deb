//! The figures: printed as they come, and written as CSV once all are there.

use crate::device::Device;
use crate::output;
use anyhow::{Result, ensure};
use itertools::Itertools;
use std::fmt::Display;

pub struct Table {
    csv: csv::Writer<Vec<u8>>,
    failures: usize,
}

impl Table {
    pub fn new(device: &Device, columns: &str) -> Result<Self> {
        let mut table = Self { csv: csv::Writer::from_writer(Vec::new()), failures: 0 };
        output::line(device.title()?)?;
        table.add("contender", columns.split(' ').map(String::from).collect()).map(|()| table)
    }

    pub fn row(&mut self, cells: &[&dyn Display]) -> Result<()> {
        self.add("ggml-topk", cells.iter().map(ToString::to_string).collect())
    }

    /// Reports a failure and lets the sweep go on. The command fails at the end.
    pub fn unless_failed<T>(&mut self, outcome: Result<T>) -> Option<T> {
        self.failures += usize::from(outcome.is_err());
        outcome.inspect_err(|error| eprintln!("FAILED {error:#}")).ok()
    }

    /// Only the file has the column `contender`, so that it can be joined with the peers' tables.
    fn add(&mut self, contender: &str, cells: Vec<String>) -> Result<()> {
        output::line(cells.iter().map(|cell| format!("{cell:>9}")).join(" "))?;
        self.csv.write_field(contender)?;
        Ok(self.csv.write_record(cells)?)
    }

    /// The table as CSV, unless a row failed.
    pub fn finish(self) -> Result<Vec<u8>> {
        ensure!(self.failures == 0, "{} of the table's rows failed", self.failures);
        Ok(self.csv.into_inner()?)
    }
}
