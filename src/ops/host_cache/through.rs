//! Attention and gather through a working set, for a batch that might name more cells than it holds.
//!
//! A prompt's attention on a GPU makes a pass for each range of the cache that fits, so no row crosses the link twice.
//! Any other batch runs in slices of its queries, and each finds most rows of those before it still there.

use super::fetch::{FetchBuffers, FetchShape, ensure_can_wait};
use crate::Backend;
use crate::error::Result;
use crate::gpu::Gpu;
use crate::ops::attend::abi::CellsShape;
use crate::ops::attend::cells::CellBuffers;
use crate::ops::cache::abi::Batch;
use crate::ops::{Op, Plan, for_log, plan_of};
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

    /// Keeps the buffers to the cells of their pass.
    fn narrow(&self, fetch: &FetchShape, CellBuffers { pass, lists, own, .. }: &mut O::Buffers) {
        let is_last = *pass + 1 == self.passes;
        if !is_last {
            O::before_last_pass(own);
        }
        for (list, on_host) in lists.iter_mut().zip(fetch.on_host) {
            // The last pass also has any list that is not on the host.
            let step = u32::from(on_host) * fetch.set.whole_cells();
            list.range = [*pass * step, if is_last { list.range[1] } else { (*pass + 1) * step }];
        }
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

    /// Fetches the rows of each pass of each part, and then runs the part's `plan` on them.
    fn repeating(
        &self,
        part: &Part<O>,
        plan: impl Plan<O::Buffers>,
        gpu: Option<Gpu>,
    ) -> impl Plan<O::Buffers> {
        let name = for_log(|| {
            let Some(FetchShape { cells, set, .. }) = part.fetch else { return plan.describe() };
            let (capacity, queries, passes) = (set.capacity, cells.batch.rows(), part.passes);
            format!("fetch(capacity={capacity},queries={queries},passes={passes})+{}", plan.describe())
        });
        // SAFETY: the promise of `Plan::run`. Each part lies within the batch, and `new` sized it for the working set.
        plan_of(name, plan.scratch_size(), move |all: &O::Buffers, exec| unsafe {
            let Some(mut fetch) = part.fetch else { return plan.run(all, exec) };
            let (batch, step, first_stream) = (self.batch(), fetch.cells.batch, fetch.set.first_stream);
            // Even a call with no query forgets.
            for (query, stream) in batch.parts(&step) {
                fetch.set.first_stream = first_stream + stream;
                for pass in 0..part.passes {
                    let mut buffers = CellBuffers { pass, ..*all };
                    self.whole.skip(&mut buffers.own, query, stream);
                    buffers.lists.iter_mut().for_each(|list| list.skip(&batch, query, stream));
                    part.narrow(&fetch, &mut buffers);
                    let (lists, set, own) = (buffers.lists, all.set, std::ptr::null_mut());
                    fetch.run(gpu, &FetchBuffers { lists, set, pass, own }, exec)?;
                    for (list, _) in buffers.lists.iter_mut().zip(fetch.on_host).filter(|list| list.1) {
                        list.cache = fetch.fetched(&set);
                    }
                    plan.run(&buffers, exec)?;
                    fetch.set.forget = None;
                }
            }
            Ok(())
        })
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
        Ok(self.repeating(part, part.op.plan_cpu(threads)?, None))
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<Self::Buffers>> {
        let pays = |part: &&Part<O>| part.passes <= self.batch().queries / gpu.tuning.attend_pass_queries;
        let in_passes = self.in_passes.as_ref().filter(pays).filter(|part| part.op.plan_gpu(gpu).is_ok());
        let part = in_passes.unwrap_or(&self.sliced);
        Ok(self.repeating(part, part.op.plan_gpu(gpu)?, Some(gpu)))
    }

    fn spans(&self, all: &O::Buffers, backend: Backend) -> Result<(impl Spans, impl Spans)> {
        let (written, read) = self.whole.spans(all, backend)?;
        let set = self.sliced.fetch.map(|fetch| fetch.set_spans(all)).transpose()?;
        Ok(([written.as_ref(), set.as_slice().as_flattened()].concat(), read))
    }
}
