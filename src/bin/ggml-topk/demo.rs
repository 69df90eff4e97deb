//! `ggml-topk` alone: a short checked run, beside a sort.

use crate::call::Settings;
use crate::device::{Device, on_host};
use crate::input::{Data, Layout, Matrix};
use crate::ops::topk::Workload;
use crate::output;
use anyhow::Result;
use ggml_topk::{Algo, Backend, Format, Order, is_built, reference};
use std::time::Instant;

const ROWS: usize = 8;
const COLS: usize = 200_000;
const K: usize = 2_048;

pub fn run(device: &Device) -> Result<()> {
    let backend = device.backend;
    output::line(device.title()?)?;
    let rows = if matches!(backend, Backend::Emu32 | Backend::Emu64) { 1 } else { ROWS };
    output::line(format_args!("The top {K} of {rows} x {COLS} normal f32 scores, in index order:"))?;
    let row = |row| Data::Normal.row(Format::F32, COLS, K, row as u64);
    let matrix = Matrix::new(Format::F32, Layout::packed(rows, COLS), row);
    let workload = Workload::new(device, &matrix, K, None)?;
    let settings = Settings { order: Order::Index, ..Settings::default() };
    let (micros, scratch) = workload.time(settings)?;
    output::line(format_args!("  ggml-topk {micros:>12.1} us, {scratch} bytes of scratch"))?;

    let (place, sort_micros) = if is_built(backend, Algo::Argsort) && !on_host(backend) {
        ("GPU", workload.time(Settings { algo: Algo::Argsort, ..settings })?.0)
    } else {
        let scores: Vec<_> = (0..rows).map(|row| matrix.row(row, COLS)).collect();
        let start = Instant::now();
        scores.iter().for_each(|row| drop(std::hint::black_box(reference::top_k(row, K, Order::Index))));
        ("CPU", start.elapsed().as_secs_f64() * 1e6)
    };
    let ratio = sort_micros / micros;
    output::line(format_args!("  {place} sort  {sort_micros:>12.1} us, {ratio:.1} times as long"))?;
    output::line("Every index was checked. Try `ggml-topk check`, `ggml-topk bench` and `ggml-topk --help`.")
}
