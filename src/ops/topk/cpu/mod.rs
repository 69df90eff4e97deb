//! Top-k on the CPU. `scan` is the algorithm; it is written once, and compiled for each instruction set.

mod filter;
mod guess;
mod key;
mod plan;
mod pool;
mod row;
mod scan;
#[cfg(test)]
mod tests;

pub(crate) use filter::{Bits, Filter, WORD, set_bits};
pub(crate) use key::Keyed;
pub(crate) use plan::CpuPlan;
pub(crate) use pool::{Divide, Pool, SLACK};

use super::{Buffers, Shape};
use crate::error::Result;
use crate::exec::Exec;
use crate::ops::Plan;
use crate::workers::{Threads, Workers};
use crate::{Backend, Order};

/// The cells of logits that pay for starting a thread, in the ops that do more with a row than select from it.
const LOGITS_PER_THREAD: u64 = 1 << 19;

/// For the ops that give each row of logits to one worker, which starts by selecting from it.
impl Shape {
    pub fn workers(&self, threads: Threads, bytes_each: u64) -> Result<Workers> {
        let worthwhile = self.rows.saturating_mul(self.cols.into()) / LOGITS_PER_THREAD;
        Workers::new(threads.available(worthwhile).min(self.rows), bytes_each)
    }

    fn one_row(&self, k: u32, order: Order) -> Result<CpuPlan> {
        CpuPlan::new(&Self { k, order, ..self.with_rows(1) }, Threads::Own(1))
    }

    pub fn select_scratch_size(&self, k: u32, order: Order) -> Result<u64> {
        Ok(self.one_row(k, order)?.scratch_size() as u64)
    }

    /// Fills `ids` with the best of one row.
    ///
    /// # Safety
    /// `cells` is a row, and `scratch` has `select_scratch_size` initialised bytes for as many ids or more.
    pub unsafe fn select(&self, cells: *const u8, ids: &mut [i32], order: Order, scratch: *mut u8) {
        let mut buffers = Buffers::reading(cells, 0);
        buffers.outputs.indices = ids.as_mut_ptr();
        let plan = self.one_row(ids.len() as u32, order).expect("the scratch was sized");
        // SAFETY: the caller's promise.
        unsafe {
            plan.run_with(fearless_simd::Level::new(), &buffers, &Exec { scratch, ..Exec::new(Backend::Cpu) })
        };
    }
}
