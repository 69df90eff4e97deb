// The 64 heads that a warp keeps in registers, as four matrices of 16, and their products with keys.
//
// A product gives each quad of lanes two rows. Which head is which row is ours to choose, so a quad has eight
// consecutive heads, and most of a query's sum stays within a lane.
#pragma once

#include "feed.h"
#include "halves.h"

namespace ggml_topk {
namespace {

template <class T, u32 COUNT> struct alignas(COUNT * sizeof(T)) Packed {
    T at[COUNT];
};

TOPK_DEVICE float largest_in(const Vector<F32>& four) {
    return fmaxf(fmaxf(fabsf(four[0]), fabsf(four[1])), fmaxf(fabsf(four[2]), fabsf(four[3])));
}

// Whether any of the eight heads that a warp has read needs scaling.
TOPK_DEVICE bool needs_scaling(const Vector<F32> (&fours)[8]) {
    float largest = 0;
    u32 reach_one = 0;
    TOPK_UNROLL
    for (u32 i = 0; i < 8; ++i) {
        largest = fmaxf(largest, largest_in(fours[i]));
        set_if_at_least(reach_one, 1u << i, largest_in(fours[i]), 1);
    }
    return (warp_or(reach_one) != 0xff) | (largest >= Scaling::LIMIT);
}

// A query's heads are padded to HEADS, with weights of zero.
template <u32 HEADS> class WarpHeads {
public:
    static constexpr u32 WARP_QUERIES = PANEL_HEADS / HEADS;
    // A lane ends with this many neighbouring cells of each strip, from `first_cell`.
    static constexpr u32 CELLS = HEADS == 4 ? 4 : 1;
    // It has them for this many queries, from `first_query`.
    static constexpr u32 QUERIES = HEADS == 4 ? 2 : 1;
    using Sums = Packed<float, CELLS>;

    u32 first_cell, first_query;

    // The heads come by way of `tile`, so that the block reads each once, in whole lines.
    TOPK_DEVICE WarpHeads(const Group& group, char* tile, u32 warp) : lane(lane_index()) {
        key_offset = opaque(tile_offset(lane / 16 * 8 + lane % 8, lane / 8 % 2));
        const u32 first_head = PANEL_HEADS * warp + lane / 4 * 8, heads = group.call.form.heads;
        first_cell = lane % 4 * 4 + lane / 4 % (4 / CELLS);
        first_query = first_head / HEADS;
        // Padding repeats a real head, so that no load waits for a branch.
        const auto query_of = [&](u32 head) { return least(head / HEADS, group.queries - 1); };
        const auto within = [&](u32 head) { return least(head % HEADS, heads - 1); };
        TOPK_UNROLL
        for (u32 i = 0; i < 8; ++i)
            weights[i] = group.weight(query_of(first_head + i), within(first_head + i));

        const auto read = [&](u32 head) {
            return reinterpret_cast<const Vector<F32>*>(group.head(query_of(head), within(head)))[lane];
        };
        const auto store = [&](u32 row, const Vector<F32>& four, float factor) {
            reinterpret_cast<Packed<u32, 2>*>(tile + row * ROW_BYTES +
                                              tile_offset(warp_index(), lane / 2))[lane % 2] = {
                pack_halves(four[0] * factor, four[1] * factor),
                pack_halves(four[2] * factor, four[3] * factor)};
        };
        float* const backs = shared_at<float>(group.call.tiling.weights_offset);
        const u32 all = group.call.tiling.queries * HEADS, batch = least(all, group.call.tiling.span);
        TOPK_NO_UNROLL
        for (u32 first = 0; first < all; first += batch) {
            if (first > 0) block_sync();
            // Each warp reads the heads of one quad in 64. With no branch here, the loads of several rounds
            // overlap.
            bool unusual = false;
            for (u32 row = 0; row < batch; row += 64) {
                Vector<F32> fours[8];
                TOPK_UNROLL
                for (u32 i = 0; i < 8; ++i) fours[i] = read(first + row + 8 * warp_index() + i);
                TOPK_UNROLL
                for (u32 i = 0; i < 8; ++i) store(row + 8 * i, fours[i], 1);
                unusual |= needs_scaling(fours);
            }
            // Then each head is stored again, scaled into the range of halves, and its weight undoes that.
            const bool scaled = warp_ballot(block_any(unusual));
            if (TOPK_RARELY(scaled)) {
                TOPK_NO_UNROLL
                for (u32 row = 0; row < batch; row += 64) {
                    const u32 own = first + row + 8 * warp_index();
                    Vector<F32> fours[8];
                    TOPK_UNROLL
                    for (u32 i = 0; i < 8; ++i) fours[i] = read(own + i);
                    TOPK_UNROLL
                    for (u32 i = 0; i < 8; ++i) {
                        const Scaling scaling(float_from(warp_max(bits_of(fmaxf(largest_in(fours[i]), 0)))));
                        store(row + 8 * i, fours[i], scaling.into_range);
                        if (lane == 0) backs[own + i] = scaling.back;
                    }
                }
                block_sync();
            }
            if (64 * warp - first >= batch) continue;
            TOPK_UNROLL
            for (u32 i = 0; i < 8; ++i) weights[i] *= scaled ? backs[first_head + i] : 1;
            TOPK_UNROLL
            for (u32 i = 0; i < 32; ++i)
                q[i / 8][i % 8] = warp_load_matrices(tile + (64 * warp - first + i / 8 * 16) * ROW_BYTES +
                                                     tile_offset(lane % 16, i % 8 * 2 + lane / 16));
        }
        TOPK_UNROLL
        for (u32 i = 0; i < 8; ++i) weights[i] = (first_head + i) % HEADS < heads ? weights[i] : 0;
    }

    // Calls `put(query, sums for each strip)` for this lane's queries: the scores before the mask.
    template <u32 STRIPS, class Put> TOPK_DEVICE void score(const char* keys, Put put) const {
        float dots[4][2 * STRIPS][4], sums[STRIPS][4];
        if constexpr (STRIPS == 1) multiply(dots, keys);
        weigh<0>(dots, sums, keys, put);
    }

private:
    u32 lane, key_offset;
    Quad q[4][8];
    float weights[8];

    // Adds in this quad's heads from HEAD on. It recurses, as compilers will not unroll warpgroup products.
    template <u32 HEAD, u32 STRIPS, class Put>
    TOPK_DEVICE void weigh(float (&dots)[4][2 * STRIPS][4], float (&sums)[STRIPS][4], const char* keys,
                           Put put) const {
        if constexpr (STRIPS == 4 && HEAD % 2 == 0) warpgroup_multiply(dots[HEAD / 2], q[HEAD / 2], keys);
        TOPK_UNROLL
        for (u32 i = 0; i < 4 * STRIPS; ++i) {
            float& sum = sums[i / 4][i % 4];
            const float dot = dots[HEAD / 2][i / 2][HEAD % 2 * 2 + i % 2];
            sum = fmaf(weights[HEAD], fmaxf(dot, 0), HEAD % HEADS == 0 ? 0 : sum);
        }
        if constexpr ((HEAD + 1) % (8 / QUERIES) == 0) {
            Sums totals[STRIPS];
            TOPK_UNROLL
            for (u32 strip = 0; strip < STRIPS; ++strip) totals[strip] = total(sums[strip]);
            put(first_query + HEAD / HEADS, totals);
        }
        if constexpr (HEAD < 7) weigh<HEAD + 1>(dots, sums, keys, put);
    }

    // Eight sums are under way at once, which hides each one's wait for its last step.
    TOPK_DEVICE void multiply(float (&dots)[4][2][4], const char* strip) const {
        TOPK_UNROLL
        for (u32 i = 0; i < 32; ++i) dots[i / 8][i / 4 % 2][i % 4] = 0;
        TOPK_UNROLL
        for (u32 step = 0; step < 8; ++step) {
            const Quad keys = warp_load_matrices(strip + (key_offset ^ tile_offset(0, 2 * step)));
            TOPK_UNROLL
            for (u32 i = 0; i < 8; ++i)
                warp_multiply(dots[i % 4][i / 4], q[i % 4][step], keys.word[i / 4 * 2],
                              keys.word[i / 4 * 2 + 1]);
        }
    }

    // Quads that share a query add up their heads, and each keeps half of the cells as they do.
    TOPK_DEVICE Sums total(const float (&sums)[4]) const {
        if constexpr (HEADS == 4) {
            return {sums[0], sums[1], sums[2], sums[3]};
        } else {
            const auto trade = [&](u32 bit, float low, float high) {
                return (lane & bit ? high : low) + warp_read_across(lane & bit ? low : high, bit);
            };
            const float low = trade(4, sums[0], sums[1]), high = trade(4, sums[2], sums[3]);
            const float sum = trade(8, low, high);
            return {HEADS == 64 ? sum + warp_read_across(sum, 16) : sum};
        }
    }
};

} // namespace
} // namespace ggml_topk
