// Adds up the weighted dot products of a panel, into a sum for each query and cell.
#pragma once

#include "panels.h"

namespace ggml_topk {
namespace {

static_assert(Mma::PEERS == 4, "two steps of a reduce-scatter add up a row group's sums");

// What a lane has after a panel: a sum for QUERIES consecutive queries, and for CELLS of its row group's four
// cells.
template <u32 QUERY_COUNT, u32 CELL_COUNT> struct LaneSums {
    static constexpr u32 QUERIES = QUERY_COUNT, CELLS = CELL_COUNT, COUNT = QUERIES * CELLS;

    u32 first_query;
    float scores[COUNT];

    TOPK_DEVICE static u32 first_query_of(u32 panel) { return (4 * panel + peer_index()) * COUNT / 4; }

    // The `value` of the lane that named this lane's cell `i`.
    TOPK_DEVICE static u32 of_cell(u32 i, u32 value) {
        if (CELLS == 1) return value;
        return warp_read(value, lane_of_peer(peer_index() % (4 / CELLS) + i * (4 / CELLS)));
    }

    // Adds up each query's heads. Peers that share a query each keep half of the cells as they add.
    TOPK_DEVICE LaneSums(const HeadSums& sums, u32 panel) : first_query(first_query_of(panel)) {
        const auto total = [&](u32 key) {
            return (sums[0][key] + sums[1][key]) + (sums[2][key] + sums[3][key]);
        };
        const auto pair = [&](u32 i) { return peer_scatter(1, total(2 * i), total(2 * i + 1), Add{}); };
        TOPK_UNROLL
        for (u32 i = 0; i < COUNT; ++i) {
            if constexpr (QUERIES == 4)
                scores[i] = sums[i / 4][i % 4];
            else if constexpr (CELLS == 4)
                scores[i] = total(i);
            else if constexpr (CELLS == 2)
                scores[i] = pair(i);
            else {
                const float low = pair(0), high = pair(1);
                scores[i] = peer_scatter(2, low, high, Add{});
            }
        }
    }
};

template <class T> struct Kind {
    using Type = T;
};

// Calls `use(Kind<LaneSums>)` for the number of slots that each query takes.
template <class Use> TOPK_DEVICE void with_lane_sums(const PanelLayout& panels, Use use) {
    if (panels.head_shift == 6) return use(Kind<LaneSums<1, 1>>{});
    if (panels.head_shift == 5) return use(Kind<LaneSums<1, 2>>{});
    if (panels.head_shift == 4) return use(Kind<LaneSums<1, 4>>{});
    use(Kind<LaneSums<4, 4>>{});
}

} // namespace
} // namespace ggml_topk
