//! Attention and gather through a working set. A batch that might name more cells than it holds runs in slices of
//! its queries, and each finds the rows of those before it still there.

use super::SetBuffers;
use super::fetch::{FetchBuffers, FetchShape, ensure_can_wait};
use crate::Backend;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::Gpu;
use crate::ops::attend::abi::{CellsShape, LISTS, ListBuffers};
use crate::ops::cache::abi::Batch;
use crate::ops::{Op, Plan};
use crate::span::Span;
use crate::workers::Threads;
use std::fmt;

/// An op that reads the cells that its lists name.
pub(crate) trait ReadsCells: Op<Buffers: Copy> + Copy {
    fn cells(&mut self) -> &mut CellsShape;
    fn lists(buffers: &mut Self::Buffers) -> &mut [ListBuffers; LISTS];
    /// Moves its own arrays on to this query of this stream.
    fn skip(&self, buffers: &mut Self::Buffers, query: u32, stream: u32);
}

pub(crate) struct Through<O> {
    whole: O,
    slice: O,
    /// For a slice. `None` if no list is on the host.
    fetch: Option<FetchShape>,
}

impl<O: ReadsCells> Through<O> {
    pub fn new(whole: O, mut fetch: Option<FetchShape>) -> Self {
        let mut slice = whole;
        if let Some(fetch) = &mut fetch {
            let (batch, capacity) = (fetch.cells.batch, u64::from(fetch.set.capacity));
            if fetch.most_named(batch.queries, batch.streams) > capacity {
                let fits = fetch.most_named(batch.queries, 1) <= capacity;
                let most = if fits { batch.queries } else { (capacity / fetch.most_named(1, 1)) as u32 };
                let queries = batch.queries.div_ceil(batch.queries.div_ceil(most));
                fetch.cells.batch = Batch { queries, streams: 1, mask_streams: 1, ..batch };
                *slice.cells() = fetch.cells;
            }
        }
        Self { whole, slice, fetch }
    }
}

impl<O: ReadsCells> Op for Through<O> {
    type Buffers = (O::Buffers, SetBuffers);

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<Self::Buffers>> {
        self.fetch.map_or(Ok(()), |_| ensure_can_wait(threads))?;
        Ok(ThroughPlan { op: self, slice: self.slice.plan_cpu(threads)?, gpu: None })
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<Self::Buffers>> {
        Ok(ThroughPlan { op: self, slice: self.slice.plan_gpu(gpu)?, gpu: Some(gpu) })
    }

    fn spans(
        &self,
        (own, set): &Self::Buffers,
        backend: Backend,
    ) -> Result<(impl AsRef<[Span]>, impl AsRef<[Span]>)> {
        let (written, read) = self.whole.spans(own, backend)?;
        let set = self.fetch.map(|fetch| fetch.set_spans(O::lists(&mut { *own }), set)).transpose()?;
        Ok(([written.as_ref(), set.as_slice().as_flattened()].concat(), read))
    }
}

impl<O: fmt::Display> fmt::Display for Through<O> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.whole.fmt(f)
    }
}

struct ThroughPlan<'a, O, P> {
    op: &'a Through<O>,
    slice: P,
    gpu: Option<Gpu>,
}

impl<O: ReadsCells, P: Plan<O::Buffers>> Plan<(O::Buffers, SetBuffers)> for ThroughPlan<'_, O, P> {
    fn scratch_size(&self) -> usize {
        self.slice.scratch_size()
    }

    unsafe fn run(&self, &(ref all, set): &(O::Buffers, SetBuffers), exec: &Exec) -> Result<()> {
        let Some(mut fetch) = self.op.fetch else {
            // SAFETY: the caller's promise.
            return unsafe { self.slice.run(all, exec) };
        };
        let (batch, step, first_stream) =
            ({ self.op.whole }.cells().batch, fetch.cells.batch, fetch.set.first_stream);
        // Even a call with no query forgets.
        for stream in (0..batch.streams.max(1)).step_by(step.streams.max(1) as usize) {
            for query in (0..batch.queries.max(1)).step_by(step.queries.max(1) as usize) {
                // The last slice overlaps the one before it, so that one plan serves all.
                let (query, mut own) = (query.min(batch.queries - step.queries), *all);
                self.op.whole.skip(&mut own, query, stream);
                let lists = O::lists(&mut own);
                lists.iter_mut().for_each(|list| list.skip(&batch, query, stream));
                fetch.set.first_stream = first_stream + stream;
                // SAFETY: the caller's promise. The slice lies within the batch, and `new` sized it for the working set.
                unsafe {
                    fetch.run(
                        self.gpu,
                        &FetchBuffers { lists: *lists, set, lines: std::ptr::null_mut() },
                        exec,
                    )?;
                    for (list, _) in lists.iter_mut().zip(fetch.on_host).filter(|list| list.1) {
                        list.cache = fetch.fetched(&set);
                    }
                    self.slice.run(&own, exec)?;
                }
                fetch.set.forget = false;
            }
        }
        Ok(())
    }
}

impl<O, P: fmt::Display> fmt::Display for ThroughPlan<'_, O, P> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if let Some(FetchShape { cells, set, .. }) = self.op.fetch {
            write!(f, "fetch(capacity={},queries={})+", set.capacity, cells.batch.rows())?;
        }
        self.slice.fmt(f)
    }
}
