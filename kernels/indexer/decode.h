// Scores a token or a handful, at the speed at which their keys can be read. The products are those of
// `score_many`, bit for bit, with as little as possible before and between them.
#pragma once

#include "../platform/tensor.h"
#include "group.h"
#if defined(TOPK_HAS_TENSOR_CORES)
#include "lane-sums.h"
#include "roster.h"
#endif

namespace ggml_topk {
namespace {

#if defined(TOPK_HAS_TENSOR_CORES)
template <class Sums>
TOPK_DEVICE void write_open(const Group& group, const Sums& sums, const OpenCell& own, float own_factor) {
    TOPK_UNROLL
    for (u32 i = 0; i < Sums::CELLS; ++i) {
        const u32 cell = Sums::of_cell(i, own.cell), open = Sums::of_cell(i, own.open),
                  biased = Sums::of_cell(i, own.biased);
        const float factor = float_from(Sums::of_cell(i, bits_of(own_factor)));
        TOPK_UNROLL
        for (u32 j = 0, query = sums.first_query; j < Sums::QUERIES; ++j, ++query) {
            if (open >> query == 0) break;
            if (!(open >> query & 1)) continue;
            const float term =
                TOPK_RARELY(biased >> query & 1) ? float_from_half(group.terms(query)[cell]) : 0;
            *group.score_at(query, cell) = group.score(sums.scores[j * Sums::CELLS + i], factor, term);
        }
    }
}

// Whether any lane votes yes, among the warps that multiply as one.
TOPK_DEVICE bool any_multiplier(bool grouped, bool vote) {
    return grouped ? warpgroup_any(vote) : warp_ballot(vote) != 0;
}

TOPK_DEVICE void score_open(const Group& group, const KeyTile& keys, const OpenCell& own, bool grouped) {
    const Panels heads(group);
    const u32 head_shift = group.call.tiling.head_shift, each = PANEL_HEADS >> head_shift;
    TOPK_NO_UNROLL
    for (u32 panel = 0; panel < heads.panels(); ++panel) {
        if (heads.panels() > 1 && !any_multiplier(grouped, own.open >> panel * each & ((1u << each) - 1)))
            continue;
        HeadSums sums = {};
        if (!grouped && !group.is_wide() && group.queries << head_shift == 4)
            heads.multiply_alone<false, 1>(keys, panel, sums);
        else
            heads.multiply(keys, panel, grouped, sums);
        with_lane_sums(head_shift, [&](auto kind) TOPK_INLINE {
            write_open(group, typename decltype(kind)::Type(sums, panel), own, keys.factor);
        });
    }
}

TOPK_SIZED_KERNEL(MANY_THREADS, 1) score_decode(const Scoring call) {
    const Group group(call);
    CellRoster roster(group);
    roster.prefetch_keys();
    roster.prefetch_look();
    await_previous_kernel();

    const bool grouped = HAS_WARPGROUPS && call.tiling.warpgroups;
    OpenCell own = {};
    KeyTile keys;
    // While a tile's keys are on their way, a warp scores the tile before, or at first stores the heads.
    for (bool first = true;; first = false) {
        const OpenCell next = roster.fetch();
        const float scale = next.open ? group.key_scale(group.place_in(next.page, next.cell)) : 1;
        if (first) {
            Panels(group).store();
            publish_tile();
            block_sync();
        } else {
            score_open(group, keys, own, grouped);
        }
        if (!any_multiplier(grouped, next.open)) return;
        roster.load(keys, scale);
        own = next;
    }
}
#else
// Host code needs its name, and no plan for such a device launches it.
TOPK_SIZED_KERNEL(MANY_THREADS, 1) score_decode(const Scoring) {}
#endif

} // namespace
} // namespace ggml_topk
