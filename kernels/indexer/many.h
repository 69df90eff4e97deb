// Scores any number of queries. A block stores its group's heads in shared memory once, and has no
// barrier after that. Each warp loads a tile of keys straight into A fragments, multiplies it by one panel of
// heads after another, and hands the scores to its epilogue.
#pragma once

#include "lane-sums.h"
#include "walk.h"

namespace ggml_topk {
namespace {

// A lane's scores after a panel, as an epilogue takes them.
template <class Sums> struct LaneScores : Sums {
    using Sums::CELLS, Sums::COUNT, Sums::first_query, Sums::scores, Sums::Sums;

    u32 cells[CELLS]; // or NO_CELL
    u32 seen = 0;     // a bit for each score whose query sees its cell

    // Turns the sums into scores. PLAIN: no cell of the tile is masked or biased.
    template <bool PLAIN>
    TOPK_DEVICE LaneScores& finish(const ManyGroup& group, const WarpTile& tile, float factor) {
        float factors[CELLS];
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS; ++i) {
            cells[i] = Sums::of_cell(i, tile.cell);
            factors[i] = float_from(Sums::of_cell(i, bits_of(factor)));
            seen |= cells[i] != NO_CELL ? (COUNT == CELLS ? 1 : 0x1111) << i : 0;
        }
        if (PLAIN || tile.is_plain()) {
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i) scores[i] = group.score(scores[i], factors[i % CELLS]);
        } else if (tile.same_bias && !tile.live) {
            for (float& score : scores) score = group.masked_score(0, 0, tile.bias);
            seen = tile.bias == UNSEEN ? 0 : seen;
        } else {
            // With no MMA the keys are floats, which leave registers for the loads of only one query.
            const u32 at_once = mma_kind() == MmaKind::none ? CELLS : COUNT;
            TOPK_NO_UNROLL
            for (u32 first = 0; first < COUNT; first += at_once) {
                MaskLoad loads[COUNT];
                TOPK_UNROLL
                for (u32 i = 0; i < at_once; ++i)
                    loads[i] = group.states()[first_query + (first + i) / CELLS].mask.load(cells[i % CELLS]);
                TOPK_UNROLL
                for (u32 i = 0; i < at_once; ++i, rotate(scores)) {
                    const u32 bias = loads[i].bias(cells[i % CELLS]);
                    scores[0] = group.masked_score(scores[0], factors[i % CELLS], bias);
                    seen &= ~(u32(bias == UNSEEN) << (first + i));
                }
            }
        }
        return *this;
    }
};

// Nearly all tiles are plain, and get loops with no choice left in them. Only NVIDIA's MMA is quick
// enough for the choices to count.
template <class Epilogue>
TOPK_DEVICE void score_plain_tile(const ManyGroup& group, Epilogue& epilogue, const WarpTile& tile,
                                  const KeyTile& keys) {
    const Panels heads(group, group.many.panels);
    with_lane_sums(group.many.panels, [&](auto kind) TOPK_INLINE {
        using Scores = LaneScores<typename decltype(kind)::Type>;
        const u32 panels = uniform(heads.panels());
        const auto each_panel = [&](auto multiply) TOPK_INLINE {
            TOPK_NO_UNROLL
            for (u32 panel = 0; panel < panels; ++panel) {
                epilogue.template begin_panel<Scores>(panel);
                HeadSums sums;
                multiply(panel, sums);
                epilogue.put(Scores(sums, panel).template finish<true>(group, tile, keys.factor), tile.first);
            }
        };
#if defined(TOPK_HAS_WGMMA)
        const char* const start = shared_memory();
        if (heads.uses_wgmma())
            return each_panel([&](u32 panel, HeadSums& sums)
                                  TOPK_INLINE { heads.by_warpgroup(keys, panel, start, sums); });
#endif
        each_panel([&](u32 panel, HeadSums& sums) TOPK_INLINE { heads.by_warp<false>(keys, panel, sums); });
    });
}

template <class Epilogue> TOPK_DEVICE void score_tiles(const ManyCall& call) {
    const ManyGroup group(call);
    const Panels heads(group, call.panels);
    const Walk walk(group);
    Epilogue epilogue = {group};
    await_previous_kernel();
    if (!epilogue.has_work() || !walk.begin(epilogue)) return;
    // A panel's spare queries see nothing, and nothing passes their thresholds.
    TOPK_NO_UNROLL
    for (u32 query = thread_index(); query < heads.panels() * PANEL_HEADS >> call.panels.head_shift;
         query += block_size())
        group.states()[query] = query < group.queries
                                    ? Query{epilogue.begin_query(query), group.row_mask(query)}
                                    : Query{{~Rank(0), INFINITY, INFINITY}, {}};
    heads.store();
    block_sync();

    walk.each_tile<Epilogue::IGNORES_UNSEEN>([&](const WarpTile& tile) TOPK_INLINE {
        const bool live = heads.uses_wgmma() ? warpgroup_any(tile.live) : tile.live;
        if (!live && !walk.wants_masked(tile.first)) return;
        epilogue.begin_tile();
        KeyTile keys = {};
        if (live) {
            const u32 cell =
                group.is_wide() ? warp_read(tile.cell, lane_of_peer(peer_index() % 2)) : tile.cell;
            keys.load(group, Place::of(group.pages(), group.stream, walk.readable(cell)));
            if (tile.contiguous && tile.first != NO_CELL) walk.prefetch_biases(tile.first + walk.stride());
            const bool special = !tile.is_plain() || group.is_wide() || !has_nvidia_mma();
            if (!(heads.uses_wgmma() ? warpgroup_any(special) : special))
                return score_plain_tile(group, epilogue, tile, keys);
        }
        TOPK_NO_UNROLL
        for (u32 panel = 0; panel < heads.panels(); ++panel) {
            HeadSums sums = {};
            if (live) heads.multiply(keys, panel, sums, !has_cp_async());
            with_lane_sums(group.many.panels, [&](auto kind) TOPK_INLINE {
                using Scores = LaneScores<typename decltype(kind)::Type>;
                epilogue.template begin_panel<Scores>(panel);
                epilogue.put(Scores(sums, panel).template finish<false>(group, tile, keys.factor),
                             tile.first);
            });
        }
    });
    epilogue.end();
}

} // namespace
} // namespace ggml_topk
