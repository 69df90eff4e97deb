//! Attention and gather through a working set, for a batch that might name more cells than it holds.
//!
//! A prompt's attention on a GPU makes a pass for each range of the cache that fits, so no row crosses the link twice.
//! Any other batch runs in slices of its queries, and each finds most rows of those before it still there.

use super::fetch::{FetchBuffers, FetchShape, ensure_can_wait};
use crate::Backend;
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::Gpu;
use crate::ops::attend::abi::CellsShape;
use crate::ops::attend::cells::CellBuffers;
use crate::ops::cache::abi::Batch;
use crate::ops::{Op, Plan};
use crate::span::Spans;
use crate::workers::Threads;

/// An op that reads the cells that its lists name.
pub(crate) trait ReadsCells: Op<Buffers = CellBuffers<Self::Own>> + Copy {
    type Own: Copy;

    fn cells(&mut self) -> &mut CellsShape;
    /// Moves its own arrays on to this query of this stream.
    fn skip(&self, own: &mut Self::Own, query: u32, stream: u32);

    /// The same op, if a GPU can add the cells of one pass after another to its result.
    fn in_passes(&self) -> Option<Self> {
        None
    }
    /// Takes away what only the last pass may read.
    fn before_last_pass(_: &mut Self::Own) {}
}

/// What runs at a time: some queries of some streams, in so many passes.
struct Part<O> {
    op: O,
    /// `None` if no list is on the host.
    fetch: Option<FetchShape>,
    passes: u32,
}

impl<O: ReadsCells> Part<O> {
    fn of_one_stream(mut op: O, mut fetch: FetchShape, queries: u32, passes: u32) -> Self {
        fetch.cells.batch = Batch { queries, streams: 1, mask_streams: 1, ..fetch.cells.batch };
        *op.cells() = fetch.cells;
        Self { op, fetch: Some(fetch), passes }
    }
}

pub(crate) struct Through<O> {
    whole: O,
    sliced: Part<O>,
    in_passes: Option<Part<O>>,
}

impl<O: ReadsCells> Through<O> {
    pub fn new(whole: O, fetch: Option<FetchShape>) -> Self {
        let (mut sliced, mut in_passes) = (Part { op: whole, fetch, passes: 1 }, None);
        if let Some(fetch) = fetch {
            let (Batch { queries, streams, .. }, capacity) = (fetch.cells.batch, fetch.set.capacity);
            if fetch.most_named(queries, streams.min(1)) > capacity.into() {
                let most = capacity / fetch.most_named(1, 1) as u32;
                sliced = Part::of_one_stream(whole, fetch, queries.div_ceil(queries.div_ceil(most)), 1);
                let passes = fetch.cols().div_ceil(fetch.set.whole_cells());
                in_passes = whole.in_passes().map(|op| Part::of_one_stream(op, fetch, queries, passes));
            } else if fetch.most_named(queries, streams) > capacity.into() {
                sliced = Part::of_one_stream(whole, fetch, queries, 1);
            }
        }
        Self { whole, sliced, in_passes }
    }

    fn batch(&self) -> Batch {
        { self.whole }.cells().batch
    }
}

impl<O: ReadsCells> Op for Through<O> {
    type Buffers = O::Buffers;

    fn describe(&self) -> String {
        self.whole.describe()
    }

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<Self::Buffers>> {
        let part = &self.sliced;
        part.fetch.map_or(Ok(()), |_| ensure_can_wait(threads))?;
        Ok(ThroughPlan { op: self, part, plan: part.op.plan_cpu(threads)?, gpu: None })
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<Self::Buffers>> {
        let pays = |part: &&Part<O>| part.passes <= self.batch().queries / gpu.tuning.attend_pass_queries;
        let in_passes = self.in_passes.as_ref().filter(pays).filter(|part| part.op.plan_gpu(gpu).is_ok());
        let part = in_passes.unwrap_or(&self.sliced);
        Ok(ThroughPlan { op: self, part, plan: part.op.plan_gpu(gpu)?, gpu: Some(gpu) })
    }

    fn spans(&self, all: &O::Buffers, backend: Backend) -> Result<(impl Spans, impl Spans)> {
        let (written, read) = self.whole.spans(all, backend)?;
        let set = self.sliced.fetch.map(|fetch| fetch.set_spans(all)).transpose()?;
        Ok(([written.as_ref(), set.as_slice().as_flattened()].concat(), read))
    }
}

struct ThroughPlan<'a, O, P> {
    op: &'a Through<O>,
    part: &'a Part<O>,
    plan: P,
    gpu: Option<Gpu>,
}

impl<O: ReadsCells, P: Plan<O::Buffers>> ThroughPlan<'_, O, P> {
    /// # Safety
    /// As for `Plan::run`, with the buffers of one part.
    unsafe fn run_pass(&self, fetch: &FetchShape, mut buffers: O::Buffers, exec: &Exec) -> Result<()> {
        let CellBuffers { set, pass, ref mut lists, ref mut own } = buffers;
        let (is_last, step) = (pass + 1 == self.part.passes, fetch.set.whole_cells());
        if !is_last {
            O::before_last_pass(own);
        }
        for (list, on_host) in lists.iter_mut().zip(fetch.on_host) {
            // The last pass also has any list that is not on the host.
            let step = u32::from(on_host) * step;
            list.range = [pass * step, if is_last { list.range[1] } else { (pass + 1) * step }];
        }
        let fetching = FetchBuffers { lists: *lists, set, pass, own: std::ptr::null_mut() };
        // SAFETY: the caller's promise, and `Through::new` sized the part for the working set.
        unsafe {
            fetch.run(self.gpu, &fetching, exec)?;
            for (list, _) in lists.iter_mut().zip(fetch.on_host).filter(|list| list.1) {
                list.cache = fetch.fetched(&set);
            }
            self.plan.run(&buffers, exec)
        }
    }
}

impl<O: ReadsCells, P: Plan<O::Buffers>> Plan<O::Buffers> for ThroughPlan<'_, O, P> {
    fn describe(&self) -> String {
        let Part { fetch: Some(FetchShape { cells, set, .. }), passes, .. } = self.part else {
            return self.plan.describe();
        };
        let (capacity, queries) = (set.capacity, cells.batch.rows());
        format!("fetch(capacity={capacity},queries={queries},passes={passes})+{}", self.plan.describe())
    }

    fn scratch_size(&self) -> usize {
        self.plan.scratch_size()
    }

    unsafe fn run(&self, all: &O::Buffers, exec: &Exec) -> Result<()> {
        let Some(mut fetch) = self.part.fetch else {
            // SAFETY: the caller's promise.
            return unsafe { self.plan.run(all, exec) };
        };
        let (batch, step, first_stream) = (self.op.batch(), fetch.cells.batch, fetch.set.first_stream);
        // Even a call with no query forgets.
        for (query, stream) in batch.parts(&step) {
            let mut part = *all;
            self.op.whole.skip(&mut part.own, query, stream);
            part.lists.iter_mut().for_each(|list| list.skip(&batch, query, stream));
            fetch.set.first_stream = first_stream + stream;
            for pass in 0..self.part.passes {
                // SAFETY: the caller's promise, and the part lies within the batch.
                unsafe { self.run_pass(&fetch, CellBuffers { pass, ..part }, exec)? };
                fetch.set.forget = None;
            }
        }
        Ok(())
    }
}
