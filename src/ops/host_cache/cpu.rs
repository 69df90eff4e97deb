//! A working set on the CPU. With no link to spare, it is there so that a host can test its own use of one.

use super::abi::{CLAIMED, FetchCall, StoreCall, Tag, WorkingSet, WorkingSetHeader};
use crate::span::advance;
use std::cmp::Reverse;
use std::slice::from_raw_parts_mut;

struct State<'a> {
    header: &'a mut WorkingSetHeader,
    tags: &'a mut [Tag],
    table: &'a mut [u32],
}

impl State<'_> {
    /// Empties it first, if the call asks for that.
    ///
    /// # Safety
    /// The state is host memory that nothing else uses while the result lives.
    unsafe fn open(set: &WorkingSet, forget: Option<u32>) -> Self {
        // SAFETY: the caller's promise, and `SetShape::locate` laid these out apart.
        let state = unsafe {
            if forget.is_some() {
                set.header.write_bytes(0, 1);
                set.tags.write_bytes(0, set.capacity as usize);
                set.table.write_bytes(0, set.cells as usize);
            }
            let tags = from_raw_parts_mut(set.tags, set.capacity as usize);
            Self { header: &mut *set.header, tags, table: from_raw_parts_mut(set.table, set.cells as usize) }
        };
        for line in 0..forget.unwrap_or(0) {
            let cell = set.first_stream * set.cols + line;
            (state.tags[line as usize].cell, state.table[cell as usize]) = (cell + 1, line);
        }
        state
    }

    fn tag_of(&mut self, cell: u32) -> Option<&mut Tag> {
        self.tags.get_mut(self.table[cell as usize] as usize).filter(|tag| tag.cell == cell + 1)
    }
}

/// # Safety
/// As for `FetchShape::run`, and no other thread uses the working set.
pub(super) unsafe fn fetch(call: &FetchCall, forget: Option<u32>) {
    let FetchCall { ref cells, on_host, shared_heads, set, lines, .. } = *call;
    // SAFETY: the caller's promise.
    let mut state = unsafe { State::open(&set, forget) };
    let groups =
        (0..cells.shape.groups()).step_by(shared_heads as usize).map(|group| cells.shape.place(group));
    let named = groups.flat_map(|place @ [kv_head, _, stream]| {
        // SAFETY: the caller's promise.
        let found = (0..cells.shape.slots()).map(move |slot| unsafe { cells.name_in(place, slot) });
        found.map(move |found| {
            found.filter(|found| on_host[found.0]).map(|found| {
                (set.first_stream + stream) * set.cols + found.1 * set.heads + kv_head % set.heads
            })
        })
    });

    let (now, mut misses) = (state.header.clock.wrapping_add(1), Vec::new());
    for cell in named.clone().flatten() {
        if let Some(tag) = state.tag_of(cell) {
            tag.used = now;
        } else if std::mem::replace(&mut state.table[cell as usize], CLAIMED) != CLAIMED {
            misses.push(cell);
        }
    }
    let mut victims: Vec<u32> = (0..set.capacity).collect();
    victims.sort_by_key(|&line| {
        let tag = state.tags[line as usize];
        (tag.cell != 0, Reverse(now.wrapping_sub(tag.used)))
    });
    let (source, line_heads) =
        (cells.lists[usize::from(!on_host[0])].cache, cells.shape.batch.kv_heads / set.heads);
    for (&cell, line) in misses.iter().zip(victims) {
        (state.tags[line as usize], state.table[cell as usize]) = (Tag { cell: cell + 1, used: now }, line);
        let (stream, col) = (cell / set.cols - set.first_stream, cell % set.cols / set.heads);
        for head in 0..line_heads {
            // SAFETY: the caller's promise, and a list of this call named the cell.
            let from = unsafe { source.rows_of(col, cell % set.heads + head, stream) };
            let row = line as usize * line_heads as usize + head as usize;
            for (side, bytes) in cells.shape.sides().iter().map(|format| format.bytes as usize).enumerate() {
                // SAFETY: as above.
                unsafe { set.rows[side].add(row * bytes).copy_from_nonoverlapping(from[side], bytes) };
            }
        }
    }
    state.header.fetched = state.header.fetched.wrapping_add(misses.len() as u64);
    state.header.clock = now;
    for (slot, cell) in named.enumerate().filter(|_| !lines.is_null()) {
        // SAFETY: the caller's promise.
        unsafe { *lines.add(slot) = cell.map_or(-1, |cell| state.table[cell as usize] as i32) };
    }
}

/// # Safety
/// As for `Plan::run`, and no other thread uses the working set.
pub(super) unsafe fn store(call: &StoreCall, forget: Option<u32>) {
    // SAFETY: the caller's promise, and a cell is used only if the cache has it.
    unsafe {
        let (mut state, bytes) = (State::open(&call.set, forget), call.row_bytes as usize);
        let WorkingSet { cells, heads, .. } = call.set;
        for row in 0..call.count as usize {
            let Some(cell) = u32::try_from(*call.cells.add(row)).ok().filter(|&cell| cell < cells / heads)
            else {
                continue;
            };
            advance(call.cache, cell, call.cache_stride)
                .cast_mut()
                .copy_from_nonoverlapping(call.rows.add(row * bytes), bytes);
            for head in 0..heads {
                if let Some(tag) = state.tag_of(cell * heads + head) {
                    tag.cell = 0;
                }
            }
        }
    }
}
