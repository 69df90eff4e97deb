//! The case of more than 2^32 cells. It is built on the device: zeros, but 1.0 at the end of each row.

use crate::call::Settings;
use crate::device::Device;
use crate::input::DeviceMatrix;
use crate::op::Case;
use anyhow::{Result, ensure};
use ggml_topk::{Format, MAX_COLS, Order, f16};

const ROWS: usize = 3;

pub fn case() -> Case {
    Case { gpu_gibibytes: Some(14), ..Case::new(format!("widest {ROWS}x{MAX_COLS} k2 f16"), 2, run) }
}

fn run(device: &Device) -> Result<()> {
    let input = DeviceMatrix::zeros(device, Format::F16, ROWS, MAX_COLS)?;
    (1..=ROWS).try_for_each(|row| input.buffer.write(row * MAX_COLS * 2 - 2, &[f16::ONE.to_bits()]))?;
    for (order, right) in [(Order::Value, [i32::MAX - 1, 0]), (Order::Index, [0, i32::MAX - 1])] {
        let call = super::call(&input, &[], 2, Settings { order, ..Settings::default() })?;
        let given = call.launch(0).and_then(|()| call.results::<i32>())?.remove(0);
        ensure!(given == right.repeat(ROWS), "{order} order: the rows hold {given:?}, not {right:?} each");
    }
    Ok(())
}
