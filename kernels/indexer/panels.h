// A group's heads, as halves in shared memory, and their MMAs with a tile of keys.
//
// The heads fill slots, query after query, and 64 slots are a panel: a swizzled tile, which is the B operand.
// A lane's accumulators have sixteen of its columns. Which slot is which column is ours to choose, so those
// are consecutive slots, and most of a query's sum stays within a lane.
#pragma once

#include "tile.h"

namespace ggml_topk {
namespace {

using PanelTile = Swizzled<8 * OCTETS>;
constexpr u32 LANE_SLOTS = PANEL_HEADS / Mma::PEERS;
static_assert(PANEL_BYTES == PANEL_HEADS * 16 * OCTETS);
static_assert(LANE_SLOTS == 16 && Mma::COLS == 2, "two C fragments hold four of a lane's sixteen slots");

// A lane's weighted sums: for each four of its sixteen slots, and each of its row group's four keys.
using HeadSums = float[4][4];

class Panels {
public:
    TOPK_DEVICE Panels(const Group& group, const PanelLayout& layout) : group(group), layout(layout) {}

    TOPK_DEVICE u32 panels() const {
        return ((group.queries << layout.head_shift) + PANEL_HEADS - 1) / PANEL_HEADS;
    }
    TOPK_DEVICE bool uses_wgmma() const { return HAS_WGMMA && layout.wgmma; }

    // Each head is scaled into the range of halves, and its weight undoes that. Spare slots hold zeros. Four
    // lanes share a head. A barrier must follow.
    TOPK_DEVICE void store() const {
        const u32 quarter = peer_index();
        TOPK_NO_UNROLL
        for (u32 first = Mma::ROW_GROUPS * uniform(warp_index()); first < panels() * PANEL_HEADS;
             first += block_size() / 4) {
            const u32 column = first + Mma::row_group(lane_index()), panel = column / PANEL_HEADS;
            // The peer whose accumulators have this column, and which of its slots that is.
            const u32 peer = column % Mma::N / Mma::COLS,
                      own = column % PANEL_HEADS / Mma::N * Mma::COLS + column % Mma::COLS;
            const u32 slot = panel * PANEL_HEADS + peer * LANE_SLOTS + own;
            const u32 query = slot >> layout.head_shift, head = slot & ((1u << layout.head_shift) - 1);
            const bool filled = query < group.queries && head < group.call.form.heads;
            const float weight = filled ? group.weight(query, head) : 0;
            Octet octets[2][4] = {};
            float largest = 0;
            each_half([&](u32 half) {
                TOPK_UNROLL
                for (u32 i = 0; i < 4; ++i)
                    if (filled && (i < 2 || !group.is_narrow()))
                        octets[half][i] =
                            Plain<F32>::at(group.head(query, head), OCTETS * half + 4 * i + quarter);
                TOPK_UNROLL
                for (u32 i = 0; i < 32; ++i)
                    largest = fmaxf(largest, fabsf(octets[half][i / 8].value[i % 8]));
            });
            const Scaling scaling(peer_reduce(largest, Max{}));
            each_half([&](u32 half) {
                store_quarter(((panel << group.is_wide()) + half) * PANEL_BYTES, column % PANEL_HEADS,
                              octets[half], scaling);
            });
            if (quarter == 0) weights(panel, own / 4, peer)->word[own % 4] = bits_of(weight * scaling.back);
        }
        async_proxy_fence();
    }

    // For keys that are not wide. The four warps of a warpgroup call this together, with `panel` known to be
    // the same in all their lanes. Shared memory is slow while a wgmma reads it, so the weights are asked for
    // first. The second half of the keys is multiplied while the first is weighed.
#if defined(TOPK_HAS_WGMMA)
    TOPK_DEVICE void by_warpgroup(const KeyTile& keys, u32 panel, const char* start, HeadSums& sums) const {
        Vector<F32> fours[4];
        TOPK_UNROLL
        for (u32 four = 0; four < 4; ++four) fours[four] = {load_now(weights(panel, four))};
        Mma::C first[PANEL_HEADS / Mma::N], second[PANEL_HEADS / Mma::N];
        wgmma_rows<8 * OCTETS>(first, keys.a[0], start + panel * PANEL_BYTES);
        wgmma_rows<8 * OCTETS>(second, keys.a[1], start + panel * PANEL_BYTES);
        wgmma_wait<1>(first);
        TOPK_UNROLL
        for (u32 four = 0; four < 4; ++four) weigh(first + 2 * four, fours[four], sums[four]);
        wgmma_wait(second);
        TOPK_UNROLL
        for (u32 four = 0; four < 4; ++four) weigh(second + 2 * four, fours[four], sums[four] + 2);
    }
#endif

    // It leaves out all but the first FOURS of each lane's slots.
    template <bool WIDE, u32 FOURS = 4>
    TOPK_DEVICE void by_warp(const KeyTile& keys, u32 panel, HeadSums& sums) const {
        const char* start = shared_memory() + panel * (PANEL_BYTES << WIDE);
        const u32 lane = lane_index();
        TOPK_UNROLL
        for (u32 four = 0; four < FOURS; ++four) {
            Mma::C dots[WIDE ? 1 : 2][2] = {};
            TOPK_UNROLL
            for (u32 half = 0; half <= WIDE; ++half) {
                const TileView<8 * OCTETS> heads = {
                    start + half * PANEL_BYTES + PanelTile::offset(16 * four, 0), 0, 0, lane};
                Products::by_rows<KEY_STEPS, 1>(
                    dots, [&](u32 i, u32 step) { return keys.a[half + i][step]; }, heads);
            }
            TOPK_UNROLL
            for (u32 i = 0; i < (WIDE ? 1 : 2); ++i)
                weigh(dots[i], {*weights(panel, four)}, sums[four] + 2 * i);
        }
    }

    // For any keys. `sums` starts at zero. Only a scorer that `decodes` has code for one query of four heads.
    TOPK_DEVICE void multiply(const KeyTile& keys, u32 panel, HeadSums& sums, bool decodes) const {
        if (!uses_wgmma()) {
            if (group.is_wide()) return by_warp<true>(keys, panel, sums);
            const bool has_one_four = decodes && group.queries << layout.head_shift == 4;
            return has_one_four ? by_warp<false, 1>(keys, panel, sums) : by_warp<false>(keys, panel, sums);
        }
#if defined(TOPK_HAS_WGMMA)
        panel = uniform(panel);
        if (!group.is_wide()) return by_warpgroup(keys, panel, shared_memory(), sums);
        const char* halves = shared_memory() + 2 * panel * PANEL_BYTES;
        Mma::C dots[PANEL_HEADS / Mma::N];
        wgmma_rows<8 * OCTETS>(dots, keys.a[0], halves);
        wgmma_rows<8 * OCTETS, true>(dots, keys.a[1], halves + PANEL_BYTES);
        wgmma_wait(dots);
        TOPK_UNROLL
        for (u32 four = 0; four < 4; ++four) weigh(dots + 2 * four, {*weights(panel, four)}, sums[four]);
#endif
    }

private:
    const Group& group;
    const PanelLayout& layout;

    template <class Visit> TOPK_DEVICE void each_half(Visit visit) const {
        visit(0);
        if (group.is_wide()) visit(1);
    }

    // A lane has every fourth octet of a head. Word w of the octet i of a lane's quarter of a key is
    // multiplied by that lane's word of the panel's octet 4i + w.
    TOPK_DEVICE void store_quarter(u32 panel_offset, u32 column, Octet (&octets)[4], Scaling scaling) const {
        Vec128 halves[4];
        TOPK_UNROLL
        for (u32 i = 0; i < 4; ++i) {
            for (float& value : octets[i].value) value *= scaling.into_range;
            halves[i] = octets[i].halves();
        }
        const u32 quarter = peer_index();
        const auto place = [&](u32 octet) {
            return shared_at<Vec128>(panel_offset + PanelTile::offset(column, octet));
        };
        if (is_blocked(group.call.form.keys.kind)) {
            TOPK_UNROLL
            for (u32 w = 0; w < 4; ++w)
                *place(4 * quarter + w) = {halves[0].word[w], halves[1].word[w], halves[2].word[w],
                                           halves[3].word[w]};
        } else {
            TOPK_UNROLL
            for (u32 i = 0; i < 16; ++i) place(i)->word[quarter] = halves[i / 4].word[i % 4];
        }
    }

    // Those of four of a peer's slots. Peers read neighbouring vectors.
    TOPK_DEVICE Vec128* weights(u32 panel, u32 four, u32 peer = peer_index()) const {
        return shared_at<Vec128>(layout.weights_offset) + panel * 16 + four * 4 + peer;
    }

    // Rectifies and weighs four slots of two keys. `dots` are the two C fragments that have those slots.
    TOPK_DEVICE static void weigh(const Mma::C* dots, const Vector<F32>& weights, float* sums) {
        TOPK_UNROLL
        for (u32 i = 0; i < 8; ++i) {
            const u32 key = i % 2, slot = i / 2;
            sums[key] = fmaf(weights[slot], fmaxf(dots[slot / 2].at[key][slot % 2], 0), slot ? sums[key] : 0);
            // Or clang puts the sum off until after the panel, and holds all the dot products meanwhile.
            if (slot == 3 && !has_nvidia_mma()) sums[key] = float_from(opaque(bits_of(sums[key])));
        }
    }
};

} // namespace
} // namespace ggml_topk
