// What can be done with any set of cells that a block holds, wherever they lie.
//
// `Cells` has `size()`, and `each(visit)`, which calls `visit(rank)` for this thread's share. A place without
// a cell has the key NO_KEY. Visits avoid branches: each costs as much as a shared access.
#pragma once

#include "block.h"

namespace ggml_topk {
namespace {

template <class Cells, class Test> TOPK_DEVICE u32 count_own(const Cells& cells, Test test) {
    u32 count = 0;
    cells.each([&](Rank rank) { count += test(rank); });
    return count;
}

// Calls `store(place, rank)` for the cells that pass `threshold`, in no order, with places taken from
// `counter`.
template <class Cells, class Store>
TOPK_DEVICE void gather(const Cells& cells, Rank threshold, u32* counter, Store store) {
    const u32 own = count_own(cells, [&](Rank rank) { return rank >= threshold; });
    u32 place = warp_claim(counter, warp_sum(own)) + warp_sum_below(own);
    cells.each([&](Rank rank) {
        if (rank >= threshold) store(place++, rank);
    });
}

// The same for the cells that pass `test`, when they are so few that most threads have none. A thread whose
// places would pass FEW stores nothing.
template <class Cells, class Test, class Store>
TOPK_DEVICE void gather_few(const Cells& cells, Test test, u32* counter, Store store) {
    if (const u32 own = count_own(cells, test)) {
        u32 place = shared_add(counter, own);
        if (place + own > FEW) return;
        cells.each([&](Rank rank) {
            if (test(rank)) store(place++, rank);
        });
    }
}

// Lists `rank & mask` in `few` for the cells that pass `test`, and ends with a barrier. `counter` starts at
// zero. The list is of no use if it passes FEW.
template <class Cells, class Test>
TOPK_DEVICE void list_few(const Cells& cells, Control& control, u32* counter, Rank mask, Test test) {
    gather_few(cells, test, counter, [&](u32 place, Rank rank) { control.few[place] = rank & mask; });
    block_sync();
}

// Calls `visit(place, rank)` for the `count` that were listed, with each one's place among them, best first.
template <class Visit> TOPK_DEVICE void rank_few(const Control& control, u32 count, Visit visit) {
    Rank others[FEW / WARP];
    TOPK_UNROLL
    for (u32 i = 0; i < FEW / WARP; ++i)
        others[i] = i * WARP + lane_index() < count ? control.few[i * WARP + lane_index()] : 0;
    TOPK_NO_UNROLL
    for (u32 item = warp_index(); item < count; item += warp_count()) {
        const Rank own = control.few[item];
        u32 better = 0;
        for (const Rank other : others) better += other > own;
        better = warp_sum(better);
        if (lane_index() == 0) visit(better, own);
    }
}

// Fills `ranked`.
TOPK_DEVICE void sort_few(Control& control, u32 count) {
    rank_few(control, count, [&](u32 place, Rank rank) { control.ranked[place] = rank; });
    block_sync();
}

} // namespace
} // namespace ggml_topk
