// Selects each row's picks from the list that sifting left. A block a row.
#pragma once

#include "../primitives/emit.h"

namespace ggml_topk {
namespace {

TOPK_DEVICE Rank swap_halves(Rank rank) { return rank << 32 | rank >> 32; }

TOPK_KERNEL pick_listed(const ListedCall listed) {
    const Call& call = listed.call;
    const BlockMemory memory{call.layout};
    memory.clear();
    Row<F32> row(call, block_index());
    const u32 count = listed.lists.counts[block_index() * COUNT_PITCH];
    Selection selection = {Candidates(listed.lists.ranks + u64(block_index()) * listed.lists.capacity, count),
                           0};
    row.winners = least(call.k, count);
    row.pad(call.k);
    selection.threshold = find_threshold(selection.candidates, memory, call.k);
    if (!row.values && !(listed.drop_masked && key_in(selection.threshold) <= MASKED_KEY))
        return emit(row, memory, selection, call.order);

    // There is no row to read a pick's score from, so its key goes through the sort with it.
    const auto sortable = [&](Rank rank) { return call.order == Order::value ? rank : swap_halves(rank); };
    selection.candidates.each_place(
        [&](Rank& rank, u32) { rank = rank >= selection.threshold ? sortable(rank) : 0; });
    each_in_order(selection.candidates, memory, 1, row.winners, ~Rank(0), [&](u32 slot, Rank sorted) {
        const Rank rank = sortable(sorted);
        row.indices[slot] = listed.drop_masked && key_in(rank) == MASKED_KEY ? -1 : i32(index_in(rank));
        if (row.values) row.values[slot] = key_in(rank) == NAN_KEY ? NAN : value_of(key_in(rank));
    });
}

} // namespace
} // namespace ggml_topk
