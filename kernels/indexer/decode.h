// Scores a token or a handful, at the speed at which their keys can be read. The MMAs are those of `many.h`,
// bit for bit, with as little as possible before and between them.
#pragma once

#include "lane-sums.h"
#include "roster.h"

namespace ggml_topk {
namespace {

template <class Sums>
TOPK_DEVICE void write_live(const Group& group, const Sums& sums, const LiveCell& own, float own_factor) {
    TOPK_UNROLL
    for (u32 i = 0; i < Sums::CELLS; ++i) {
        const u32 cell = Sums::of_cell(i, own.cell), live = Sums::of_cell(i, own.live),
                  biased = Sums::of_cell(i, own.biased);
        const float factor = float_from(Sums::of_cell(i, bits_of(own_factor)));
        TOPK_UNROLL
        for (u32 j = 0, query = sums.first_query; j < Sums::QUERIES; ++j, ++query) {
            if (live >> query == 0) break;
            if (!(live >> query & 1)) continue;
            const float bias =
                TOPK_RARELY(biased >> query & 1) ? float_from_half(group.biases(query)[cell]) : 0;
            *group.score_at(query, cell) = group.score(sums.scores[j * Sums::CELLS + i], factor, bias);
        }
    }
}

TOPK_DEVICE void score_rosters(const DecodeCall& call) {
    const Group group(call.scoring);
    const Panels heads(group, call.panels);
    CellRoster roster(group, call);
    roster.prefetch_masks();
    await_previous_kernel();

    // Whether any lane votes yes, among the warps that multiply as one.
    const auto any = [&](bool vote) {
        return heads.uses_wgmma() ? warpgroup_any(vote) : warp_ballot(vote) != 0;
    };
    const u32 each = PANEL_HEADS >> call.panels.head_shift;
    LiveCell own = {};
    KeyTile keys;
    // While a tile's keys are on their way, a warp scores the tile before, or at first stores the heads.
    for (bool first = true;; first = false) {
        const LiveCell next = roster.fetch();
        const float scale = next.live ? group.key_scale(Place::in(group.pages(), next.page, next.cell)) : 1;
        if (first) {
            heads.store();
            block_sync();
            keys = {}; // or they would seem to be in use meanwhile, and spill
        } else {
            TOPK_NO_UNROLL
            for (u32 panel = 0; panel < heads.panels(); ++panel) {
                if (heads.panels() > 1 && !any(own.live >> panel * each & ((1u << each) - 1))) continue;
                HeadSums sums = {};
                heads.multiply(keys, panel, sums, true);
                with_lane_sums(call.panels, [&](auto kind) TOPK_INLINE {
                    write_live(group, typename decltype(kind)::Type(sums, panel), own, keys.factor);
                });
            }
        }
        if (!any(next.live)) return;
        roster.load(keys, scale);
        own = next;
    }
}

} // namespace
} // namespace ggml_topk
