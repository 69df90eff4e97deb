// Thresholds for a shortlist, from what the survey has noted. Every block of a row finds the same one.
#pragma once

#include "../primitives/threshold.h"
#include "groups.h"

namespace ggml_topk {
namespace {

// A few ranks in each thread.
template <u32 EACH = GROUP_STRIPES> struct Ranks {
    Rank ranks[EACH] = {};

    TOPK_DEVICE Ranks() {}
    TOPK_DEVICE Ranks(u32 group, const Cells& cells) {
        TOPK_UNROLL
        for (u32 i = 0; i < GROUP_STRIPES; ++i)
            ranks[i] = rank_of(key_of(cells.logits[i]), group * GROUP + i * WARP + lane_index());
    }

    TOPK_DEVICE u32 size() const { return EACH * block_size(); }
    template <class Visit> TOPK_DEVICE void each(Visit visit) const {
        TOPK_UNROLL
        for (const Rank rank : ranks) visit(rank);
    }
};

// At least `wanted` valid tokens pass it, if the row has them, and seldom many more: it is the `wanted`-th
// best of the groups' best tokens. A group's last id stands in for that token's, which can only lower it.
TOPK_DEVICE Rank sure_threshold(const SurveyedRow& row, BlockMemory memory, u32 wanted) {
    constexpr u32 SETS = 8;
    Ranks<SETS> bests;
    TOPK_NO_UNROLL
    for (u32 first = thread_index(); first < row.groups; first += bests.size()) {
        TOPK_UNROLL
        for (u32 i = 0; i < SETS; ++i) {
            const u32 group = first + i * block_size(),
                      key = group < row.groups ? row.notes[group].high : NO_KEY;
            bests.ranks[i] = most(bests.ranks[i], rank_of(key, group * GROUP + GROUP - 1));
        }
    }
    return most(VALID, find_threshold(bests, memory, wanted, wanted / 8 + 16));
}

// The same by one warp, which bisects among `maxima`: the best key of each thread's groups. Returns 0 if ties
// are in the way.
TOPK_DEVICE Rank quick_threshold(const SurveyedRow& row, const u32* maxima, u32 wanted) {
    u32 bests[DRAW_THREADS / WARP];
    TOPK_UNROLL
    for (u32 n = 0; n < DRAW_THREADS / WARP; ++n)
        bests[n] = n < warp_count() ? maxima[n * WARP + lane_index()] : NO_KEY;
    u32 above_masked = ~0u, high = 0;
    TOPK_UNROLL
    for (const u32 key : bests)
        above_masked = least(above_masked, key - key_in(VALID)), high = most(high, key);
    high = warp_max(high);
    if (high < key_in(VALID)) return VALID;

    // Enough maxima reach `low`, unless too few are valid. Too few are above `high`. Each step allows more to
    // spare, since ties may leave no better threshold.
    u32 low = warp_min(above_masked) + key_in(VALID), spare = ~0u, slack = wanted / 8 + 2;
    for (u32 trial = low + (high - low) / 4;; trial = high - (high - low) / 2, slack += wanted / 16 + 1) {
        u32 reaching = 0;
        TOPK_UNROLL
        for (const u32 key : bests) reaching += key >= trial;
        reaching = warp_sum(reaching);
        if (reaching < wanted && trial == low) return VALID;
        const bool is_last = low == high;
        if (reaching < wanted)
            high = trial - 1;
        else
            low = trial, spare = reaching - wanted;
        if (spare <= slack) return Rank(low) << 32;
        if (is_last) break;
    }

    // In a row of equal logits, the first group holds enough of them.
    const u32 equal = count_own(Ranks<>(0, row.cells_of(0)), [&](Rank rank) { return key_in(rank) >= low; });
    return warp_sum(equal) >= wanted ? rank_of(low, GROUP - 1) : 0;
}

// Whether a row has too few groups for those, so that its threshold is a guess.
TOPK_DEVICE bool must_guess(const SurveyedRow& row, u32 wanted) { return wanted > row.groups / 8 * 7; }

// About twice `wanted` tokens pass it. It comes from a sample of one group a warp.
TOPK_DEVICE Rank guessed_threshold(const SurveyedRow& row, BlockMemory memory, u32 wanted) {
    const u32 group = (2 * warp_index() + 1) * row.groups / (2 * warp_count());
    const u32 rank = 2 * wanted * warp_count() / row.groups + 8;
    return most(VALID, find_threshold(Ranks<>(group, row.cells_of(group)), memory, rank, rank / 8));
}

// A threshold by the quickest of those ways that applies. `SurveyedRow::open` comes first.
TOPK_DEVICE Rank shortlist_threshold(const SurveyedRow& row, BlockMemory block, SampleMemory memory,
                                     u32 wanted) {
    if (TOPK_RARELY(must_guess(row, wanted))) return guessed_threshold(row, block, wanted);
    if (4 * wanted <= block_size()) {
        if (warp_index() == 0) {
            const Rank threshold = quick_threshold(row, memory.counts(), wanted);
            if (lane_index() == 0) memory.notes().threshold = threshold;
        }
        block_sync();
        if (!TOPK_RARELY(memory.notes().threshold == 0)) return memory.notes().threshold;
    }
    return sure_threshold(row, block, wanted);
}

} // namespace
} // namespace ggml_topk
