//! A prompt in a short context reads each row of the cache hundreds of times. If the rows are quantised, gather
//! converts them once, into scratch, and attention reads that.

use super::abi::{CellsShape, ListBuffers, ListShape};
use super::plan::AttendPlan;
use super::{AttendBuffers, AttendShape, SCRATCH_CAP};
use crate::error::Result;
use crate::exec::Exec;
use crate::gpu::{self, Gpu};
use crate::ops::cache::abi::{Batch, Cache, CacheRows, PageTable, RowFormat, Visibility};
use crate::ops::gather::{GatherBuffers, GatherShape, abi::Gathered};
use crate::ops::{Op, Plan, for_log, plan_of};
use crate::{Format, KeyType, SCRATCH_ALIGNMENT};
use std::ptr;

/// The bytes of each side of a list's cache, and of the mask that gather writes too.
fn copy_bytes(cells: &CellsShape, list: &ListShape) -> [u64; 3] {
    let caches =
        if list.k == 0 { 0 } else { u64::from(cells.batch.kv_heads) * u64::from(cells.batch.streams) };
    let row_bytes = [cells.formats[0].bytes, cells.formats[1].bytes * (cells.sides - 1), 2];
    row_bytes.map(|bytes| {
        aligned(caches.saturating_mul(u64::from(list.cols) * u64::from(bytes)).min(2 * SCRATCH_CAP))
    })
}

fn in_halves(cells: CellsShape) -> CellsShape {
    let half = |format: RowFormat| RowFormat { kind: KeyType::F16, bytes: 2 * format.size, ..format };
    CellsShape { formats: cells.formats.map(half), ..cells }
}

fn aligned(bytes: u64) -> u64 {
    bytes.next_multiple_of(SCRATCH_ALIGNMENT as u64)
}

/// The plan in `f16`, if that pays and the longest cache fits. With it come the offsets in scratch where each list's
/// copy begins, and where the last one ends.
fn dequantised(shape: &AttendShape, gpu: Gpu) -> Option<(AttendPlan, [u64; 3])> {
    let cells = shape.cells;
    // f32 and bf16 would lose their range.
    let is_quantised =
        |format: &RowFormat| ![KeyType::F16, KeyType::Bf16, KeyType::F32].contains(&format.kind);
    let cols = cells.lists.iter().filter(|list| list.k > 0).map(|list| list.cols).max().unwrap_or(0);
    let reads = u64::from(cells.batch.queries) * u64::from(cells.slots());
    let pays = cols > 0
        && !shape.in_passes
        && cells.sides().iter().all(is_quantised)
        && reads >= u64::from(gpu.tuning.attend_reads_to_dequantise) * u64::from(cols);

    let cells = in_halves(cells);
    let plan = pays.then(|| AttendPlan::new(&AttendShape { cells, ..*shape }, gpu))?.ok()?;
    let [first, second] = cells.lists.map(|list| copy_bytes(&cells, &list).iter().sum::<u64>());
    let start = aligned(plan.scratch_size() as u64);
    let offsets = [start, start + first, start + first + second];
    (start + first.max(second) <= SCRATCH_CAP).then_some((plan, offsets))
}

/// Queues the conversion of one list's cache into `to`, and returns the new cache.
///
/// # Safety
/// As for `Plan::run`, and `to` has the list's `copy_bytes`.
unsafe fn convert(
    plan: &AttendPlan,
    list: usize,
    from: &AttendBuffers,
    to: *mut u8,
    exec: &Exec,
) -> Result<Cache> {
    let (stored, gpu) = (plan.shape.cells, plan.gpu);
    let (halves, cols, set) = (in_halves(stored), stored.lists[list].cols, from.set);
    let lists = [ListShape::new([cols.into(), cols.into(), 1, 0], true)?, ListShape::new([0; 4], false)?];
    let every_cell = CellsShape { lists, batch: Batch { queries: 1, ..stored.batch }, ..stored };
    let (picks, visibility) = (ptr::null(), Visibility::default());
    let from = ListBuffers { picks, lengths: picks, block_cells: picks, visibility, ..from.lists[list] };

    let [keys, values, _] = copy_bytes(&halves, &halves.lists[list]).map(|bytes| bytes as usize);
    let rows = [to, if values > 0 { to.wrapping_add(keys) } else { ptr::null_mut() }];
    let own = Gathered { rows, mask: to.wrapping_add(keys + values).cast() };
    let gather = GatherShape::new(every_cell, cols.into(), Format::F16)?;
    // SAFETY: the caller's promise.
    unsafe { gather.plan_gpu(gpu)?.run(&GatherBuffers { lists: [from; 2], set, pass: 0, own }, exec)? };

    let side = |side: usize| {
        let row = i64::from(halves.formats[side].bytes);
        let head = row * i64::from(cols);
        CacheRows { start: rows[side], strides: [row, head, head * i64::from(stored.batch.kv_heads), 0] }
    };
    Ok(Cache { sides: [side(0), side(1)], pages: PageTable::new(ptr::null(), 0, 0, 0)? })
}

pub(super) fn plan(shape: &AttendShape, gpu: Gpu) -> Result<impl Plan<AttendBuffers>> {
    let (direct, dequantised) = (AttendPlan::new(shape, gpu)?, dequantised(shape, gpu));
    let with_copies = dequantised.map_or(0, |(_, offsets)| offsets[2].min(SCRATCH_CAP));
    let scratch_size = direct.scratch_size().max(with_copies as usize);
    let name = for_log(|| {
        let (step, plan) = dequantised.map_or(("", direct), |(plan, _)| ("dequantise+", plan));
        format!("{step}{} scratch={scratch_size}", plan.describe())
    });
    // SAFETY: the promise of `Plan::run`, and the copies lie within the scratch, after the plan's own.
    Ok(plan_of(name, scratch_size, move |buffers: &AttendBuffers, exec| unsafe {
        let Some((plan, offsets)) = &dequantised else { return direct.run(buffers, exec) };
        // A tail is a second list of the first one's cache, and shares its copy.
        let ([first, second], mut lists) = (shape.cells.lists, buffers.lists);
        let shared = first.k > 0 && first.cols == second.cols && lists[0].cache == lists[1].cache;
        let copies = if shared { 1 } else { 2 };
        if offsets[copies] > SCRATCH_CAP {
            return direct.run(buffers, exec);
        }
        gpu::target(exec.backend).discard(exec.scratch, scratch_size);
        for list in (0..copies).filter(|&list| [first, second][list].k > 0) {
            let to = exec.scratch.wrapping_add(offsets[list] as usize);
            lists[list].cache = convert(&direct, list, buffers, to, exec)?;
        }
        lists[1].cache = lists[copies - 1].cache;
        plan.run(&AttendBuffers { lists, ..*buffers }, exec)
    }))
}
