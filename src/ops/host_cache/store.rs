//! Store: writes new rows to a cache in host memory, and drops their cells from its working set.

use super::abi::StoreCall;
use super::{SetBuffers, SetShape, cpu, strided};
use crate::Backend;
use crate::error::{Result, count, ensure};
use crate::exec::Exec;
use crate::gpu::abi::Kernel;
use crate::gpu::{self, Gpu};
use crate::ops::cache::MAX_COUNT;
use crate::ops::{Op, Plan};
use crate::span::Span;
use crate::workers::Threads;
use std::fmt;

#[derive(Clone, Copy, Debug)]
pub(crate) struct StoreShape {
    count: u32,
    row_bytes: u32,
    set: SetShape,
}

pub(crate) struct StoreBuffers {
    pub cells: *const i64,
    pub rows: *const u8,
    pub cache: *mut u8,
    pub cache_stride: i64,
    pub set: SetBuffers,
}

impl StoreShape {
    pub fn new(rows: i128, row_bytes: i128, set: SetShape) -> Result<Self> {
        let (count, row_bytes) =
            (count("count", rows, MAX_COUNT)?, count("row_bytes", row_bytes, MAX_COUNT)?);
        ensure!(row_bytes % 2 == 0, InvalidArgument, "row_bytes is {row_bytes}, and must be even");
        Ok(Self { count, row_bytes, set })
    }
}

impl Op for StoreShape {
    type Buffers = StoreBuffers;

    fn plan_cpu(&self, _: Threads) -> Result<impl Plan<StoreBuffers>> {
        Ok(StorePlan { shape: *self, gpu: None })
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<StoreBuffers>> {
        gpu.ensure_radix("store").map(|()| StorePlan { shape: *self, gpu: Some(gpu) })
    }

    fn spans(&self, all: &StoreBuffers, _: Backend) -> Result<(impl AsRef<[Span]>, impl AsRef<[Span]>)> {
        let (Self { count, row_bytes, set }, halves) = (*self, self.row_bytes / 2);
        let cache = Span::output(
            "cache",
            all.cache.cast::<u16>(),
            halves,
            (set.cols * set.streams).into(),
            all.cache_stride,
        )?;
        let rows = Span::of("rows", all.rows.cast::<u16>(), halves, &[(count.into(), row_bytes.into())])?;
        Ok(([cache, set.state_span(&all.set)?], [Span::of("cells", all.cells, count, &[])?, rows]))
    }
}

impl fmt::Display for StoreShape {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}x{} bytes", self.count, self.row_bytes)
    }
}

struct StorePlan {
    shape: StoreShape,
    gpu: Option<Gpu>,
}

impl Plan<StoreBuffers> for StorePlan {
    fn scratch_size(&self) -> usize {
        0
    }

    unsafe fn run(&self, buffers: &StoreBuffers, exec: &Exec) -> Result<()> {
        let (StoreShape { count, row_bytes, set }, &StoreBuffers { cells, rows, cache, cache_stride, .. }) =
            (self.shape, buffers);
        let call = StoreCall {
            count,
            row_bytes,
            cells,
            rows,
            cache,
            cache_stride,
            set: set.locate(&buffers.set),
            blocks: 0,
        };
        if self.gpu.is_some() || exec.threads.leads() {
            // SAFETY: the caller's promise, and no other thread takes part.
            unsafe { set.forget(self.gpu, &buffers.set, exec)? };
        }
        if let Some(gpu) = self.gpu {
            let launch = strided(&gpu, Kernel::Store, u64::from(count) * u64::from(gpu.device.warp), 0);
            // SAFETY: the caller's promise.
            return unsafe { gpu::launch(&launch, &StoreCall { blocks: launch.blocks, ..call }, exec) };
        }
        if exec.threads.leads() {
            // SAFETY: the caller's promise, and no other thread takes part.
            unsafe { cpu::store(&call) };
        }
        Ok(())
    }
}

impl fmt::Display for StorePlan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("store")
    }
}
