//! The case of more than 2^32 cells. It is built on the device: zeros, but 1.0 at the end of each row.

use super::call::TopKCall;
use crate::call::{Call, Settings};
use crate::check::{Case, Run};
use crate::device::{Buffer, Device};
use crate::input::matrix::{DeviceMatrix, Layout};
use anyhow::{Result, ensure};
use ggml_topk::{Format, MAX_COLS, Order, f16};

const ROWS: usize = 3;

pub struct Widest;

impl Case for Widest {
    fn name(&self) -> String {
        format!("widest {ROWS}x{MAX_COLS} k2 f16")
    }

    fn gpu_gibibytes(&self) -> Option<usize> {
        Some(14)
    }

    fn prepare(&self) -> Run<'_> {
        Box::new(run)
    }
}

fn run(device: &dyn Device) -> Result<()> {
    let cells = Buffer::new(device, ROWS * MAX_COLS * 2)?;
    cells.fill(0)?;
    (1..=ROWS).try_for_each(|row| cells.write(row * MAX_COLS * 2 - 2, &[f16::ONE.to_bits()]))?;
    let input = DeviceMatrix::new(device, Format::F16, Layout::packed(ROWS, MAX_COLS), (&cells).into());
    for (order, right) in [(Order::Value, [i32::MAX - 1, 0]), (Order::Index, [0, i32::MAX - 1])] {
        let call = TopKCall::new(&input, None, 2, Settings { order, ..Settings::default() })?;
        call.run()?;
        let given = call.read()?.indices;
        ensure!(given == right.repeat(ROWS), "{order} order: the rows hold {given:?}, not {right:?} each");
    }
    Ok(())
}
