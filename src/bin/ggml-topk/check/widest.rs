//! More than 2^32 cells, built on the device: zeros, but 1.0 at the end of each row.

use crate::call::Settings;
use crate::call::topk::Call;
use crate::device::{Buffer, Device};
use anyhow::{Result, ensure};
use ggml_topk::ffi::ggml_topk_desc;
use ggml_topk::{Format, MAX_COLS, Order, f16};

pub const NAME: &str = "widest 3x2147483647 k2 f16";
const ROWS: usize = 3;

/// Says so if it does not.
pub fn fits(device: &dyn Device) -> Result<bool> {
    let fits = device.free_bytes()?.is_some_and(|free| free > 14 << 30);
    if !fits {
        crate::output::line(format_args!("skipped {NAME}: it needs a GPU with 14 GiB free"))?;
    }
    Ok(fits)
}

pub fn run(device: &dyn Device) -> Result<()> {
    let input = Buffer::new(device, ROWS * MAX_COLS * 2)?;
    input.fill(0)?;
    (1..=ROWS).try_for_each(|row| input.write(row * MAX_COLS * 2 - 2, &[f16::ONE.to_bits()]))?;
    let packed = ggml_topk_desc::packed(Format::F16, ROWS as i64, MAX_COLS as i64, 2);
    let desc = ggml_topk_desc { input: input.at(0, 0).cast(), ..packed };
    for (order, right) in [(Order::Value, [i32::MAX - 1, 0]), (Order::Index, [0, i32::MAX - 1])] {
        // SAFETY: the input outlives the call.
        let call = unsafe { Call::new(device, desc, Settings { order, ..Settings::default() }) }?;
        call.launch(0)?;
        let given = call.finish()?.indices;
        ensure!(given == right.repeat(ROWS), "{order} order: the rows hold {given:?}, not {right:?} each");
    }
    Ok(())
}
