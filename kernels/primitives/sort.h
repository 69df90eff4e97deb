// Sorts by one block: by bins where ranks are spread out, and otherwise a bitonic sort, in any memory.
#pragma once

#include "cells.h"

namespace ggml_topk {
namespace {

// `order(a, b)`, with a < b, must leave at `a` the item that comes first. Every exchange points the same way,
// so the items that would round `count` up to a power of two need not exist.
// It starts and ends with a barrier.
template <class Exchange> TOPK_DEVICE void block_sort(u32 count, Exchange order) {
    block_sync();
    for (u32 run = 1; run < count; run *= 2) {
        for (u32 gap = run; gap > 0; gap /= 2) {
            for (u32 pair = thread_index();; pair += block_size()) {
                const u32 a = 2 * pair - (pair & (gap - 1));
                const u32 b = gap == run ? a ^ (2 * gap - 1) : a + gap;
                if (a >= count) break;
                if (b < count) order(a, b);
            }
            block_sync();
        }
    }
}

TOPK_DEVICE void sort_best_first(Rank* ranks, u32 count) {
    block_sort(count, [&](u32 a, u32 b) {
        if (ranks[a] < ranks[b]) exchange(ranks[a], ranks[b]);
    });
}

// Deals ranks into bins of equal width, best first.
class SortBins {
public:
    // From the bounds of the keys, and the last index.
    TOPK_DEVICE SortBins(u32 low, u32 high, u32 last, u32 bins)
        : high(high), tied(low == high), shift(bit_width((tied ? last : high - low) >> bit_width(bins - 1))) {
        // The keys round zero are mostly unused, so a range that holds it is divided by value.
        const float spread = value_of(high) - value_of(low);
        if (low <= SIGN && SIGN <= high && spread > 0x1p-100f && spread < 0x1p100f)
            per_unit = float(bins - 1) / spread;
    }

    TOPK_DEVICE u32 operator()(Rank rank) const {
        if (per_unit > 0) return u32((value_of(high) - value_of(key_in(rank))) * per_unit);
        return (tied ? index_in(rank) : high - key_in(rank)) >> shift;
    }

private:
    const u32 high;
    const bool tied;
    const u32 shift;
    float per_unit = 0;
};

// With more ranks than this in one bin, comparing them all costs more than the bitonic sort.
constexpr u32 CROWDED_BIN = 384;

// Calls `visit(place, rank)` for the `winners` cells that pass `threshold`, with each one's place, best
// first. It deals them into the buffer by bins of equal width, and each then counts the better ones of its
// bin. It needs a barrier since `memory.clear()`, and leaves the histogram dirty.
template <class Cells, class Visit>
TOPK_DEVICE void each_best_first(const Cells& cells, BlockMemory memory, Rank threshold, u32 winners,
                                 Visit visit) {
    Control& control = memory.control();
    u32 *const bins = memory.bins(), *const own_bins = bins + 4 * thread_index();
    Rank* const ranks = memory.buffer();
    const auto each_winner = [&](auto use) {
        cells.each([&](Rank rank) {
            if (rank >= threshold) use(rank);
        });
    };

    u32 low = ~0u, high = 0, last = 0;
    each_winner([&](Rank rank) {
        low = least(low, key_in(rank)), high = most(high, key_in(rank)), last = most(last, index_in(rank));
    });
    low = warp_min(low), high = warp_max(high), last = warp_max(last);
    // Not in `warp_lows`, which a slow warp of the selection may still be reading, nor where `ranked` lies.
    u32* const bounds = control.bests + 2 * FEW;
    u32& any_crowded = bounds[3 * MAX_WARPS];
    if (thread_index() == 0) any_crowded = 0;
    if (lane_index() == 0)
        bounds[warp_index()] = low, bounds[MAX_WARPS + warp_index()] = high,
        bounds[2 * MAX_WARPS + warp_index()] = last;
    block_sync();
    // Each pass reads the bounds again, or every cell's bin would be kept in a register until the next.
    const auto sort_bins = [&] {
        const u32* own = bounds + least(lane_index(), warp_count() - 1);
        return SortBins(warp_min(own[0]), warp_max(own[MAX_WARPS]), warp_max(own[2 * MAX_WARPS]),
                        memory.layout.bins);
    };

    const SortBins counted_in = sort_bins();
    each_winner([&](Rank rank) { shared_count(bins + counted_in(rank), true, &control.uncounted); });
    block_sync();
    const bool has_bins = 4 * thread_index() < memory.layout.bins;
    Vec128 counts = has_bins ? vec128_at(own_bins) : Vec128{};
    u32 own = 0, fullest = 0;
    for (const u32 count : counts.word) own += count, fullest = most(fullest, count);
    u32 running = warp_sum_below(own) + sum_by_warp(control, own).before;
    for (u32& word : counts.word) running += word, word = running - word;
    if (has_bins) vec128_at(own_bins) = counts;
    if (fullest > CROWDED_BIN) shared_or(&any_crowded, 1);
    block_sync();

    const SortBins bin_of = sort_bins();
    // This moves each bin's word from the bin's start to its end.
    each_winner([&](Rank rank) { ranks[shared_sum(bins + bin_of(rank), 1)] = rank; });
    block_sync();
    const bool crowded = any_crowded;
    if (TOPK_RARELY(crowded)) sort_best_first(ranks, winners);
    TOPK_NO_UNROLL
    for (u32 item = thread_index(); item < winners; item += block_size()) {
        const Rank rank = ranks[item];
        const u32 bin = bin_of(rank), start = crowded ? item : bin > 0 ? bins[bin - 1] : 0;
        u32 place = start;
        for (u32 other = start, end = crowded ? item : bins[bin]; other < end; ++other)
            place += ranks[other] > rank;
        visit(place, rank);
    }
}

} // namespace
} // namespace ggml_topk
