// Sorts a row's best few tokens into `sorted`, from the candidates that a block holds.
#pragma once

#include "../primitives/candidates.h"
#include "../primitives/sort.h"
#include "bound.h"
#include "hold.h"

namespace ggml_topk {
namespace {

// Up to this many candidates, comparing every pair is quicker than dealing them into bins.
constexpr u32 MOST_PAIRWISE = 128;

// Sorts the best `wanted` of `count` candidates, whose logits are from `low` to `top`. It deals them into
// bins of equal width, and those of the first bins then count the better ones of their own. Returns false if
// one of those bins is crowded.
TOPK_DEVICE bool sort_by_bins(BlockMemory block, SampleMemory memory, u32 wanted, u32 count, float low,
                              float top) {
    // One token far above the rest must not stretch the bins.
    constexpr float WIDEST_SPREAD = 16;
    const u32 own = thread_index(), bins = block_size();
    u32 *const starts = reinterpret_cast<u32*>(memory.masses()), *const ends = memory.counts();
    Rank* const dealt = memory.list();
    const float high = fminf(top, low + WIDEST_SPREAD), density = float(bins) / (high - low);
    const auto each = [&](const Rank* ranks, u32 size, auto visit) {
        TOPK_NO_UNROLL
        for (u32 n = own; n < size; n += bins)
            visit(ranks[n], u32(fminf(fmaxf((high - logit_in(ranks[n])) * density, 0), float(bins - 1))));
    };

    ends[own] = 0;
    block_sync();
    each(block.buffer(), count, [&](Rank, u32 bin) { shared_sum(ends + bin, 1); });
    block_sync();
    const u32 size = ends[own], start = warp_sum_below(size) + sum_by_warp(block.control(), size).before;
    starts[own] = ends[own] = start;
    if (start < wanted && wanted <= start + size) memory.notes().listed = start + size;
    if (TOPK_RARELY(block_any(start < wanted && size > bins / 2))) return false;

    each(block.buffer(), count, [&](Rank rank, u32 bin) {
        if (starts[bin] < wanted) dealt[shared_sum(ends + bin, 1)] = rank;
    });
    block_sync();
    each(dealt, memory.notes().listed, [&](Rank rank, u32 bin) {
        u32 place = starts[bin];
        for (u32 other = place, end = ends[bin]; other < end; ++other) place += dealt[other] > rank;
        if (place < wanted) memory.sorted()[place] = rank;
    });
    block_sync();
    return true;
}

// For any candidates: sorts the row's best `wanted` valid tokens, and returns their number. The buffer has
// `count` candidates, as far as they fit, unless `must_find`.
TOPK_DEVICE u32 shortlist(const SurveyedRow& row, BlockMemory block, SampleMemory memory, u32 wanted,
                          bool must_find, u32 count) {
    const u32 capacity = block.layout.capacity;
    Rank threshold = must_find ? sure_threshold(row, block, wanted) : VALID;
    for (;; must_find = true) {
        if (must_find) {
            if (thread_index() == 0) memory.notes().held = 0;
            count = hold(row, block, memory, AtLeast{threshold});
        }
        const Candidates candidates(block.buffer(), least(count, capacity));
        const bool fits = count <= LISTED_PER_THREAD * block_size();
        if (!fits) threshold = most(threshold, find_threshold(candidates, block, wanted));
        // If there were too many, those that were kept have raised the threshold for another pass.
        if (count > capacity) continue;
        each_best_first(candidates, block, threshold, fits ? count : wanted,
                        [&](u32 place, Rank rank) { memory.sorted()[place] = rank; });
        block_sync();
        return least(count, wanted);
    }
}

} // namespace
} // namespace ggml_topk
