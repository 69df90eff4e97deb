// Scores a few queries and `f16` keys on tensor cores, at the speed at which their keys can be read. Each
// warp keeps its heads for the whole launch, and tiles of keys flow past them. When a group has too few
// queries for the block's warps, they share the cells of a tile as well.
#pragma once

#include "../platform/tensor.h"
#include "group.h"
#if defined(TOPK_HAS_TENSOR_CORES)
#include "warp-heads.h"
#endif

namespace ggml_topk {
namespace {

#if defined(TOPK_HAS_TENSOR_CORES)
// A masked cell stays masked whatever its key holds.
TOPK_DEVICE float add_term(float sum, float term) { return term == -INFINITY ? term : sum + term; }

// Adds the mask to a lane's sums for consecutive strips, and writes them. `cell` counts from `first`.
template <u32 CELLS, u32 STRIPS>
TOPK_DEVICE void put_scores(const Group& group, const Feed& feed, u32 query, u32 first, u32 cell,
                            Packed<float, CELLS> (&sums)[STRIPS]) {
    const u16* terms = reinterpret_cast<const u16*>(feed.terms + query * feed.terms_pitch) + cell;
    TOPK_UNROLL
    for (u32 strip = 0; strip < STRIPS; ++strip) {
        const auto own = *reinterpret_cast<const Packed<u16, CELLS>*>(terms + strip * STRIP);
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS; ++i)
            sums[strip].at[i] = add_term(group.not_hidden(sums[strip].at[i]), float_from_half(own.at[i]));
    }
    float* const scores = group.score_at(query, first + cell);
    const i32 left = query < group.queries ? i32(group.call.end_col - first - cell) : 0;
    if (left >= i32((STRIPS - 1) * STRIP + CELLS) && (CELLS == 1 || is_aligned(scores))) {
        TOPK_UNROLL
        for (u32 strip = 0; strip < STRIPS; ++strip)
            *reinterpret_cast<Packed<float, CELLS>*>(scores + strip * STRIP) = sums[strip];
    } else if (TOPK_RARELY(left > 0)) {
        TOPK_UNROLL
        for (u32 i = 0; i < STRIPS * CELLS; ++i)
            if (const i32 at = i / CELLS * STRIP + i % CELLS; at < left)
                scores[at] = sums[i / CELLS].at[i % CELLS];
    }
}

template <u32 HEADS> TOPK_ROOMY_KERNEL score_few(const Scoring call) {
    using Own = WarpHeads<HEADS>;
    const Group group(call);
    Feed feed(group);
    const u32 query_warps = call.tiling.queries / Own::WARP_QUERIES, cells = call.tiling.span;
    const u32 warp = uniform_warp_index();
    const Own heads(group, feed.keys, warp % query_warps);

    // Four warps with the same keys can multiply as one, four strips at a time.
    const bool grouped = HAS_WARPGROUPS && call.tiling.warpgroups && query_warps >= 4;
    const u32 width = grouped ? 4 * STRIP : STRIP, step = FEW_THREADS / WARP / query_warps * width;
    const u32 own_first = warp / query_warps * width;
    // Copies hold up the warps that start them, so half of the warps start theirs later in a long tile.
    const u32 fetch_at = own_first + (warp < 4 ? 0 : cells / step / 2 * step);

    feed.each([&](u32 first, bool seen, auto fetch) {
        if (own_first >= cells) fetch();
        TOPK_NO_UNROLL
        for (u32 cell = own_first; cell < cells; cell += step) {
            if (cell == fetch_at) fetch();
            const char* keys = feed.keys + cell * ROW_BYTES;
            const auto put = [&](u32 query, auto& sums) {
                put_scores(group, feed, query, first, cell + heads.first_cell, sums);
            };
            if (!seen) {
                TOPK_NO_UNROLL
                for (u32 i = 0; i < Own::QUERIES * width / STRIP; ++i) {
                    typename Own::Sums none[1] = {};
                    put_scores(group, feed, heads.first_query + i % Own::QUERIES, first,
                               cell + i / Own::QUERIES * STRIP + heads.first_cell, none);
                }
            } else if (grouped) {
                heads.template score<4>(shared_memory() + warp_read(keys - shared_memory(), 0), put);
            } else {
                heads.template score<1>(keys, put);
            }
        }
    });
}
#else
// Host code needs its name, and no plan for such a device launches it.
template <u32 HEADS> TOPK_ROOMY_KERNEL score_few(const Scoring) {}
#endif

} // namespace
} // namespace ggml_topk
