// Selection without a histogram, for a small block that wants only a handful of cells.
//
// The cells are dealt into a group for each lane. The n-th best of the groups' best keys is reached by at
// least n cells and, unless many tie, by few more.
#pragma once

#include "threshold.h"

namespace ggml_topk {
namespace {

TOPK_DEVICE bool is_handful(u32 wanted) { return wanted <= HANDFUL && block_size() <= SMALL_BLOCK; }

// Returns a lower bound on the `wanted`-th best key, or NO_KEY if the shortcut does not apply. Costs one
// barrier.
template <class Cells> TOPK_DEVICE u32 floor_key(const Cells& cells, Control& control, u32 wanted) {
    if (!is_handful(wanted)) return NO_KEY;
    u32 best = NO_KEY;
    cells.each([&](Rank rank) { best = most(best, key_in(rank)); });
    // Each warp rotates its lanes differently, so that a periodic row does not put its winners in one group.
    control.bests[warp_index() * WARP + (lane_index() + 5 * warp_index()) % WARP] = best;
    if (thread_index() == 0) control.crossing.listed = 0;
    block_sync();
    best = NO_KEY;
    TOPK_UNROLL
    for (u32 first = 0; first < SMALL_BLOCK; first += WARP)
        best = most(best, first < block_size() ? control.bests[first + lane_index()] : NO_KEY);

    u32 key = NO_KEY;
    TOPK_NO_UNROLL
    for (u32 round = 0; round < wanted; ++round) {
        key = warp_max(best);
        best = best == key ? NO_KEY : best;
    }
    const bool many_tie = count_bits(warp_ballot(best != NO_KEY)) < WARP / 4;
    return many_tie ? NO_KEY : key;
}

// Leaves the best `wanted` cells at the start of `ranked`, if the shortcut applies.
template <class Cells> TOPK_DEVICE bool rank_handful(const Cells& cells, Control& control, u32 wanted) {
    const u32 key = floor_key(cells, control, wanted);
    if (key == NO_KEY) return false;
    list_few(cells, control, &control.crossing.listed, ~Rank(0),
             [&](Rank rank) { return key_in(rank) >= key; });
    const u32 count = control.crossing.listed;
    if (count > FEW) return false;
    note(Arm::shortcut);
    sort_few(control, count);
    return true;
}

} // namespace
} // namespace ggml_topk
