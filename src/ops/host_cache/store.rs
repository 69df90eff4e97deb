//! Store: writes new rows to a cache in host memory, and drops their cells from its working set.

use super::abi::StoreCall;
use super::{SetShape, cpu, strided};
use crate::Backend;
use crate::error::Result;
use crate::gpu::abi::Kernel;
use crate::gpu::{self, Gpu};
use crate::ops::{Op, Plan, plan_of};
use crate::span::{Span, Spans};
use crate::workers::Threads;

#[derive(Clone, Copy, Debug)]
pub(crate) struct StoreShape {
    pub count: u32,
    pub row_bytes: u32,
    pub set: SetShape,
}

impl Op for StoreShape {
    type Buffers = StoreCall;

    fn describe(&self) -> String {
        format!("{}x{} bytes", self.count, self.row_bytes)
    }

    fn plan_cpu(&self, _: Threads) -> Result<impl Plan<StoreCall>> {
        Ok(plan_of("store", 0, |call: &StoreCall, exec| {
            if exec.threads.leads() {
                // SAFETY: the promise of `Plan::run`, and no other thread takes part.
                unsafe { cpu::store(call, self.set.forget) };
            }
            Ok(())
        }))
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<StoreCall>> {
        gpu.ensure_radix("store")?;
        let launch = strided(&gpu, Kernel::Store, u64::from(self.count) * u64::from(gpu.device.warp), 0);
        // SAFETY: the promise of `Plan::run`.
        Ok(plan_of("store", 0, move |call: &StoreCall, exec| unsafe {
            self.set.forget(gpu, call.set, exec)?;
            gpu::launch(&launch, &StoreCall { blocks: launch.blocks, ..*call }, exec)
        }))
    }

    fn spans(&self, all: &StoreCall, _: Backend) -> Result<(impl Spans, impl Spans)> {
        let (Self { count, row_bytes, set }, halves) = (*self, self.row_bytes / 2);
        let cells = u64::from(set.cols * set.streams);
        let cache = Span::output("cache", all.cache.cast::<u16>(), halves, cells, all.cache_stride)?;
        let rows = Span::of("rows", all.rows.cast::<u16>(), halves, &[(count.into(), row_bytes.into())])?;
        Ok((
            [cache, set.state_span(all.set.header.cast())?],
            [Span::of("cells", all.cells, count, &[])?, rows],
        ))
    }
}
