//! The case of more than 2^32 cells. It is built on the device: zeros, but 1.0 at the end of each row.

use crate::call::Settings;
use crate::device::Device;
use crate::device::buffer::Buffer;
use crate::input::matrix::{DeviceMatrix, Layout};
use crate::op::Case;
use anyhow::{Result, ensure};
use ggml_topk::{Format, MAX_COLS, Order, f16};

const ROWS: usize = 3;

pub fn case() -> Case {
    Case { gpu_gibibytes: Some(14), ..Case::new(format!("widest {ROWS}x{MAX_COLS} k2 f16"), 2, run) }
}

fn run(device: &Device) -> Result<()> {
    let cells = Buffer::new(device, ROWS * MAX_COLS * 2)?;
    cells.fill(0)?;
    (1..=ROWS).try_for_each(|row| cells.write(row * MAX_COLS * 2 - 2, &[f16::ONE.to_bits()]))?;
    let input = DeviceMatrix::new(device, Format::F16, Layout::packed(ROWS, MAX_COLS), (&cells).into());
    for (order, right) in [(Order::Value, [i32::MAX - 1, 0]), (Order::Index, [0, i32::MAX - 1])] {
        let call = super::call::new(&input, None, 2, Settings { order, ..Settings::default() })?;
        let given = call.launch(0).and_then(|()| call.results::<i32>())?.remove(0);
        ensure!(given == right.repeat(ROWS), "{order} order: the rows hold {given:?}, not {right:?} each");
    }
    Ok(())
}
