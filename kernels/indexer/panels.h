// A group's heads, as halves in shared memory, and their products with a tile of keys.
//
// The heads fill slots, query after query, and 64 slots are a panel: the right operand of a product. A
// product gives each lane sixteen of its columns. Which slot is which column is ours to choose, so those are
// consecutive slots, and most of a query's sum stays within a lane.
#pragma once

#include "tile.h"

namespace ggml_topk {
namespace {

constexpr u32 PANEL_BYTES = PANEL_HEADS * 16 * OCTETS;

// A lane's weighted sums: for each four of its sixteen slots, and each of its quad's four keys.
using HeadSums = float[4][4];

class Panels {
public:
    TOPK_DEVICE explicit Panels(const Group& group) : group(group), tiling(group.call.tiling) {}

    TOPK_DEVICE u32 panels() const {
        return ((group.queries << tiling.head_shift) + PANEL_HEADS - 1) / PANEL_HEADS;
    }

    // Each head is scaled into the range of halves, and its weight undoes that. Spare slots hold zeros.
    // `publish_tile` and a barrier must follow.
    TOPK_DEVICE void store() const {
        const u32 quarter = lane_index() % 4;
        TOPK_NO_UNROLL
        for (u32 first = 8 * uniform_warp_index(); first < panels() * PANEL_HEADS;
             first += block_size() / 4) {
            const u32 column = first + lane_index() / 4;
            const u32 slot = (column & ~62u) | (column & 6) << 3 | (column & 56) >> 2;
            const u32 query = slot >> tiling.head_shift, head = slot & ((1u << tiling.head_shift) - 1);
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
            largest = fmaxf(largest, warp_read_across(largest, 1));
            const Scaling scaling(fmaxf(largest, warp_read_across(largest, 2)));
            each_half([&](u32 half) {
                const u32 panel = (column / PANEL_HEADS << group.is_wide()) + half;
                store_quarter(panel * PANEL_BYTES, column % PANEL_HEADS, octets[half], scaling);
            });
            // The lanes of a quad read neighbouring vectors.
            if (quarter == 0)
                shared_at<float>(tiling.weights_offset)[(slot & ~60u) | (slot & 12) << 2 | (slot & 48) >> 2] =
                    weight * scaling.back;
        }
    }

    // For keys that are not wide. The four warps of a warpgroup call this together, with `panel` known to be
    // the same in all their lanes. Shared memory is slow while products read it, so the weights are asked for
    // first.
    TOPK_DEVICE void multiply_grouped(const KeyTile& keys, u32 panel, const char* start,
                                      HeadSums& sums) const {
        Vector<F32> fours[4];
        TOPK_UNROLL
        for (u32 four = 0; four < 4; ++four) fours[four] = {load_now(weights(panel, four))};
        warpgroup_multiply_both(keys.left, start + panel * PANEL_BYTES,
                                [&](u32 pair, const float(&dots)[8][4]) TOPK_INLINE {
                                    TOPK_UNROLL
                                    for (u32 four = 0; four < 4; ++four)
                                        weigh(dots + 2 * four, fours[four], sums[four] + 2 * pair);
                                });
    }

    // For one warp. It leaves out all but the first FOURS of each lane's slots.
    template <bool WIDE, u32 FOURS = 4>
    TOPK_DEVICE void multiply_alone(const KeyTile& keys, u32 panel, HeadSums& sums) const {
        const u32 lane = lane_index(), own = tile_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2);
        const char* right = shared_memory() + panel * (PANEL_BYTES << WIDE);
        TOPK_UNROLL
        for (u32 four = 0; four < FOURS; ++four) {
            float dots[2][2][4] = {};
            TOPK_UNROLL
            for (u32 step = 0; step < (WIDE ? 16 : 8); ++step) {
                const u32 place = step / 8 * PANEL_BYTES + tile_offset(16 * four, step % 8 / 4 * 8);
                const Quad heads = warp_load_matrices(right + place + (own ^ tile_offset(0, step % 4 * 2)));
                TOPK_UNROLL
                for (u32 i = 0; i < (WIDE ? 2 : 4); ++i)
                    warp_multiply(dots[i / 2][i % 2], keys.left[step / 8 + i / 2][step % 8],
                                  heads.word[i % 2 * 2], heads.word[i % 2 * 2 + 1]);
            }
            TOPK_UNROLL
            for (u32 i = 0; i < (WIDE ? 1 : 2); ++i)
                weigh(dots[i], {*weights(panel, four)}, sums[four] + 2 * i);
        }
    }

    // For any keys.
    TOPK_DEVICE void multiply(const KeyTile& keys, u32 panel, bool grouped, HeadSums& sums) const {
        if (!HAS_WARPGROUPS || !grouped)
            return group.is_wide() ? multiply_alone<true>(keys, panel, sums)
                                   : multiply_alone<false>(keys, panel, sums);
        // What is read from one lane, the compiler knows to be the same in all. Warpgroups are slow without
        // that.
        panel = warp_read(panel, 0);
        if (!group.is_wide()) return multiply_grouped(keys, panel, shared_memory(), sums);
        const char* right = shared_memory() + 2 * panel * PANEL_BYTES;
        float dots[8][4];
        warpgroup_multiply(dots, keys.left[0], right);
        warpgroup_multiply<true>(dots, keys.left[1], right + PANEL_BYTES);
        TOPK_UNROLL
        for (u32 four = 0; four < 4; ++four) weigh(dots + 2 * four, {*weights(panel, four)}, sums[four]);
    }

private:
    const Group& group;
    const Tiling& tiling;

    template <class Visit> TOPK_DEVICE void each_half(Visit visit) const {
        visit(0);
        if (group.is_wide()) visit(1);
    }

    // A lane has every fourth octet of a head. Word w of the octet i of a lane's quarter of a key meets that
    // lane's word of the panel's octet 4i + w.
    TOPK_DEVICE void store_quarter(u32 panel_offset, u32 column, const Octet (&octets)[4],
                                   Scaling scaling) const {
        Quad halves[4];
        TOPK_UNROLL
        for (u32 i = 0; i < 4; ++i) halves[i] = scaling.halves(octets[i]);
        const u32 quarter = lane_index() % 4;
        const auto place = [&](u32 octet) {
            return shared_at<Quad>(panel_offset + tile_offset(column, octet));
        };
        if (is_blocked(group.call.form.key_type)) {
            TOPK_UNROLL
            for (u32 w = 0; w < 4; ++w)
                *place(4 * quarter + w) = {halves[0].word[w], halves[1].word[w], halves[2].word[w],
                                           halves[3].word[w]};
        } else {
            TOPK_UNROLL
            for (u32 i = 0; i < 16; ++i) place(i)->word[quarter] = halves[i / 4].word[i % 4];
        }
    }

    TOPK_DEVICE const Quad* weights(u32 panel, u32 four) const {
        return shared_at<Quad>(tiling.weights_offset) + panel * 16 + four * 4 + lane_index() % 4;
    }

    // Weighs four slots of two keys. `dots` are the two products of 16 x 8 that have those slots.
    TOPK_DEVICE static void weigh(const float (*dots)[4], const Vector<F32>& weights, float* sums) {
        TOPK_UNROLL
        for (u32 i = 0; i < 8; ++i) {
            const u32 key = i % 2, slot = i / 2;
            sums[key] =
                fmaf(weights[slot], fmaxf(dots[slot / 2][2 * key + slot % 2], 0), slot ? sums[key] : 0);
        }
    }
};

} // namespace
} // namespace ggml_topk
