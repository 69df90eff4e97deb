// Brings the rows that a batch names from host memory into a working set on the card.
//
//  1. `fetch_claim` looks every slot's cell up. A hit is stamped with the clock. The first thread to miss a
//     cell lists it, so a row crosses the link once however many queries and heads name it.
//  2. Its last block gives each miss a line: an empty one, or else one of the least recently used.
//  3. `fetch_fill` copies those rows.
//
// Nothing returns to the host, so this runs in a graph. Every index that is read from the state is bounded,
// so a state that holds garbage gives wrong rows but no stray access.
#pragma once

#include "../attend/slots.h"
#include "copy.h"
#include "evict.h"

namespace ggml_topk {
namespace {

// Calls `visit(place, cell)` for this thread's share of all slots. A cell counts through the working set's
// streams, and is NO_CELL unless it is live and on the host.
template <class Visit> TOPK_DEVICE void each_own_slot(const FetchCall& call, Visit visit) {
    const CellsShape& shape = call.cells.shape;
    const u32 second = shape.lists[0].k * shape.lists[0].block_size;
    const u32 slots = second + shape.lists[1].k * shape.lists[1].block_size;
    const u64 places =
        u64(shape.batch.kv_heads / call.shared_heads) * shape.batch.queries * shape.batch.streams * slots;
    TOPK_NO_UNROLL
    for (u64 place = block_index() * block_size() + thread_index(); place < places;
         place += call.blocks * block_size()) {
        const u32 slot = u32(place % slots), which = slot >= second;
        const Lists lists(call.cells, u32(place / slots) * call.shared_heads);
        u32 cell[1] = {NO_CELL};
        u16 bias[1];
        OwnList own = lists.own(which);
        own.pages = nullptr;
        if (call.on_host[which])
            own.resolve(call.cells, which, slot - which * second, 0, lists.slots(which), cell, bias);
        const WorkingSet& set = call.set;
        const u32 first = (set.first_stream + lists.stream) * set.cols + least(lists.kv_head, set.heads - 1);
        visit(place, cell[0] == NO_CELL ? NO_CELL : first + cell[0] * set.heads);
    }
}

TOPK_KERNEL fetch_forget(const ForgetCall call) {
    const WorkingSet& set = call.set;
    const u32 first = set.first_stream * set.cols, own = block_index() * block_size() + thread_index();
    await_previous_kernel();
    if (own == 0) *set.header = {0, 0, call.preloaded, call.preloaded, 0, 0, 0};
    for (u32 at = own; at < most(set.capacity, set.cells); at += call.blocks * block_size()) {
        if (at < set.capacity) set.tags[at] = {at < call.preloaded ? first + at + 1 : 0, 0};
        if (at < set.cells) set.table[at] = at - least(at, first);
    }
}

TOPK_KERNEL fetch_claim(const FetchCall call) {
    const WorkingSet& set = call.set;
    WorkingSetHeader& header = *set.header;
    u32* const counts = shared_at<u32>(0);
    if (thread_index() < AGES) counts[thread_index()] = 0;
    await_previous_kernel();

    const u32 now = header.clock + 1;
    each_own_slot(call, [&](u64, u32 cell) {
        const u32 line = cell == NO_CELL ? CLAIMED : set.table[cell];
        if (line == CLAIMED) return;
        if (const Tag tag = line < set.capacity ? set.tags[line] : Tag{}; tag.cell == cell + 1) {
            if (tag.used != now) set.tags[line].used = now;
        } else if (global_swap(set.table + cell, CLAIMED) != CLAIMED) {
            set.misses[least(global_sum(&header.missed, 1u), set.capacity - 1)] = cell;
        }
    });
    if (!arrives_last(&header.arrived, 1, call.blocks)) return;

    const u32 missed = least(header.missed, set.capacity), held = least(header.held, set.capacity);
    const Evictor evictor = {set, now, missed, counts};
    u32 hand = header.hand % set.capacity;
    if (missed > set.capacity - held) {
        evictor.take_oldest_lines();
    } else if (missed > 0) {
        hand = evictor.take_empty_lines(hand);
    }
    if (thread_index() == 0)
        header = {header.fetched + missed, now, least(held + missed, set.capacity), hand, 0, 0, missed};
}

TOPK_KERNEL fetch_fill(const FetchCall call) {
    const WorkingSet& set = call.set;
    const CellsShape& shape = call.cells.shape;
    const u32 source = !call.on_host[0], line_heads = shape.batch.kv_heads / set.heads;
    const Cache& cache = call.cells.lists[source].cache;
    await_previous_kernel();

    const u64 rows = u64(least(set.header->fills, set.capacity)) * line_heads * shape.sides;
    each_own_row(rows, call.blocks, [&](u64 row) {
        const u32 side = u32(row % shape.sides), head = u32(row / shape.sides % line_heads),
                  bytes = shape.formats[side].bytes;
        const u32 line = least(set.misses[row / shape.sides / line_heads], set.capacity - 1),
                  held = set.tags[line].cell - 1;
        const u32 stream = held / set.cols - set.first_stream, cell = held % set.cols / set.heads,
                  kv_head = held % set.heads + head;
        if (stream >= shape.batch.streams || cell >= shape.lists[source].cols) return;
        const CacheRows& from = cache.sides[side];
        copy_row(set.rows[side] + (u64(line) * line_heads + head) * bytes,
                 from.start + Place::of(cache.pages, stream, cell).offset(from, kv_head, stream), bytes);
    });
    if (call.lines)
        each_own_slot(call, [&](u64 place, u32 cell) {
            call.lines[place] = cell == NO_CELL ? -1 : i32(set.table[cell]);
        });
}

} // namespace
} // namespace ggml_topk
