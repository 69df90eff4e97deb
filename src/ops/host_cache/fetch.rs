//! Fetch: brings the rows that a batch's lists name into a working set, each once.

use super::abi::{AGES, FetchCall};
use super::{SetBuffers, SetShape, cpu, strided};
use crate::Backend;
use crate::error::{Result, ensure};
use crate::exec::Exec;
use crate::gpu::abi::Kernel;
use crate::gpu::{self, Gpu};
use crate::ops::attend::abi::{CellsShape, LISTS, PickedCells};
use crate::ops::attend::cells::CellBuffers;
use crate::ops::cache::abi::{Batch, Cache, CacheRows, PageTable};
use crate::ops::{Op, Plan, for_log, plan_of};
use crate::span::{Span, Spans};
use crate::workers::Threads;

#[derive(Clone, Copy, Debug)]
pub(crate) struct FetchShape {
    pub cells: CellsShape,
    pub on_host: [bool; LISTS],
    /// The KV heads that share their picks.
    shared_heads: u32,
    pub set: SetShape,
}

/// Its `own` array receives each slot's line, and may be null.
pub(crate) type FetchBuffers = CellBuffers<*mut i32>;

impl FetchShape {
    pub fn new(cells: CellsShape, on_host: [bool; LISTS], by_head: bool, set: SetShape) -> Result<Self> {
        let shared_heads = if by_head { 1 } else { cells.batch.kv_heads };
        let shape = Self { cells, on_host, shared_heads, set };
        let SetShape { cols: set_cols, streams, first_stream, heads, .. } = set;
        let (cols, lists) = (shape.cols(), cells.batch.kv_heads / shared_heads);
        ensure!(
            cols.max(1) <= set_cols,
            InvalidArgument,
            "a list has {cols} cols, and its working set {set_cols}"
        );
        ensure!(
            heads == 1 || heads == lists,
            InvalidArgument,
            "the working set has {heads} heads, but a query has picks for {lists}"
        );
        let end = u64::from(first_stream) + u64::from(cells.batch.streams);
        ensure!(end <= streams.into(), InvalidArgument, "the call ends at stream {end} of {streams}");
        let alike = on_host != [true; 2] || cells.lists[0].cols == cells.lists[1].cols;
        ensure!(alike, InvalidArgument, "both lists are on the host, but their cols differ");
        shape.ensure_room(1, 1).map(|()| shape)
    }

    /// The first list that is on the host.
    fn source(&self) -> usize {
        usize::from(!self.on_host[0])
    }

    pub fn cols(&self) -> u32 {
        self.cells.lists[self.source()].cols
    }

    /// The KV heads of all queries, counting once those that share their picks.
    pub fn lists(&self) -> u32 {
        self.cells.groups() / self.shared_heads
    }

    /// The KV heads whose rows share a line.
    fn line_heads(&self) -> u32 {
        self.cells.batch.kv_heads / self.set.heads
    }

    /// The most lines that so many queries of each stream can need.
    pub fn most_named(&self, queries: u32, streams: u32) -> u64 {
        let lists = self.cells.lists.iter().zip(self.on_host).filter(|list| list.1);
        let slots: u64 = lists.map(|(list, _)| u64::from(list.k * list.block_size)).sum();
        let named =
            (slots * u64::from(self.cells.batch.kv_heads / self.shared_heads)).saturating_mul(queries.into());
        named.min((self.cols() * self.set.heads).into()) * u64::from(streams)
    }

    fn ensure_room(&self, queries: u32, streams: u32) -> Result<()> {
        let (named, capacity) = (self.most_named(queries, streams), self.set.capacity);
        let fits = named.max(1) <= capacity.into();
        ensure!(
            fits,
            InvalidArgument,
            "capacity is {capacity}, but the lists can name {named} cells at once"
        );
        Ok(())
    }

    /// The cache that attention reads in place of the host's: each line is a page.
    pub fn fetched(&self, buffers: &SetBuffers) -> Cache {
        let set = self.set.locate(buffers);
        let sides = [0, 1].map(|side| {
            let bytes = i64::from(self.cells.formats[side].bytes);
            let head = if set.heads > 1 { 0 } else { bytes };
            CacheRows { start: set.rows[side], strides: [0, head, 0, bytes * i64::from(self.line_heads())] }
        });
        let entries = set.table.wrapping_add((set.first_stream * set.cols) as usize).cast();
        let stride = 4 * i64::from(set.cols);
        Cache { sides, pages: PageTable { entries, stride, shift: 0, count: set.capacity, heads: set.heads } }
    }

    /// The state and the rows of the working set.
    pub fn set_spans<T>(&self, CellBuffers { lists, set, .. }: &CellBuffers<T>) -> Result<[Span; 3]> {
        let alike = self.on_host != [true; 2] || lists[0].cache == lists[1].cache;
        ensure!(alike, InvalidArgument, "both lists are on the host, but their caches differ");
        let rows = |name, side: usize| {
            let bytes = self.cells.sides().get(side).map_or(0, |format| format.bytes);
            let rows = i128::from(self.set.capacity) * i128::from(self.line_heads());
            Span::new(name, set.rows[side], 16, rows * i128::from(bytes), &[])
        };
        Ok([
            self.set.state_span(set.state)?,
            rows("the working set's keys", 0)?,
            rows("the working set's values", 1)?,
        ])
    }

    /// # Safety
    /// As for `Plan::run`. Within its lists' ranges, the batch cannot name more cells than the working set holds.
    pub unsafe fn run(&self, gpu: Option<Gpu>, buffers: &FetchBuffers, exec: &Exec) -> Result<()> {
        let Self { cells: shape, on_host, shared_heads, set } = *self;
        let (cells, lines) = (PickedCells { shape, lists: buffers.lists }, buffers.own);
        let call =
            FetchCall { cells, on_host, shared_heads, set: set.locate(&buffers.set), lines, blocks: 0 };
        let Some(gpu) = gpu else {
            // The team may still be reading lines that are about to be evicted.
            exec.threads.wait();
            if exec.threads.leads() {
                // SAFETY: the caller's promise, and the rest of the team waits.
                unsafe { cpu::fetch(&call, set.forget) };
            }
            exec.threads.wait();
            return Ok(());
        };
        let Batch { queries, streams, .. } = shape.batch;
        let slots = u64::from(self.lists()) * u64::from(shape.slots());
        let rows = self
            .most_named(queries, streams)
            .saturating_mul(u64::from(self.line_heads()) * u64::from(shape.sides));
        let launches = [
            strided(&gpu, Kernel::Claim, slots, 8 * AGES),
            strided(&gpu, Kernel::Fill, rows.saturating_mul(gpu.device.warp.into()), 0),
        ];
        // SAFETY: the caller's promise.
        unsafe { set.forget(gpu, call.set, exec)? };
        for launch in launches.iter().filter(|_| slots > 0) {
            // SAFETY: the caller's promise, and both take this argument.
            unsafe { gpu::launch(launch, &FetchCall { blocks: launch.blocks, ..call }, exec)? };
        }
        Ok(())
    }

    fn plan(&self, gpu: Option<Gpu>) -> Result<impl Plan<FetchBuffers>> {
        self.ensure_room(self.cells.batch.queries, self.cells.batch.streams)?;
        let name = for_log(|| format!("fetch(capacity={})", self.set.capacity));
        // SAFETY: the promise of `Plan::run`, and there is room.
        Ok(plan_of(name, 0, move |buffers, exec| unsafe { self.run(gpu, buffers, exec) }))
    }
}

pub(super) fn ensure_can_wait(threads: Threads) -> Result<()> {
    ensure!(threads.can_wait(), Unsupported, "a team needs a barrier to share a working set");
    Ok(())
}

impl Op for FetchShape {
    type Buffers = FetchBuffers;

    fn describe(&self) -> String {
        self.cells.describe()
    }

    fn plan_cpu(&self, threads: Threads) -> Result<impl Plan<FetchBuffers>> {
        ensure_can_wait(threads).and(self.plan(None))
    }

    fn plan_gpu(&self, gpu: Gpu) -> Result<impl Plan<FetchBuffers>> {
        gpu.ensure_radix("fetch").and(self.plan(Some(gpu)))
    }

    fn spans(&self, all: &FetchBuffers, backend: Backend) -> Result<(impl Spans, impl Spans)> {
        let [state, keys, values] = self.set_spans(all)?;
        let lines = Span::optional("lines", all.own, self.cells.slots(), self.lists().into())?;
        Ok(([state, keys, values, lines], self.cells.spans(&all.lists, backend)?))
    }
}
