// The softmax of sixteen heads, a tile of cells at a time, in the fragments that tensor cores give and take.
//
// A quad of lanes has two heads, eight apart. Each lane has two neighbouring cells of every eight.
#pragma once

#include "roster.h"

namespace ggml_topk {
namespace {

constexpr float BITS_PER_NAT = 1.44269504f, LOWEST_LOGIT = -3.40282347e38f;

// Which of a warp's sixteen heads is this lane's first or second.
TOPK_DEVICE u32 own_head(u32 second) { return lane_index() / 4 + 8 * second; }

struct Softmax {
    // The weight of a logit is 2^(logit - base). `sum` adds up this lane's cells only.
    PartSum heads[2] = {{LOWEST_LOGIT, 0}, {LOWEST_LOGIT, 0}};

    // Turns the products of a tile into weights, and sets the factor for each head's earlier weights. Only
    // its first `live` cells exist, and `terms` has their mask terms.
    template <u32 EIGHTS>
    TOPK_DEVICE void weigh(const AttendCall& call, const u16* terms, u32 live, float (&dots)[EIGHTS][4],
                           Quad (&weights)[EIGHTS / 2], float (&factors)[2]) {
        TOPK_UNROLL
        for (u32 i = 0; i < 4 * EIGHTS; ++i) dots[i / 4][i % 4] *= call.scale;
        if (call.staging.masked || live < 8 * EIGHTS) add_terms(call.staging.masked, terms, live, dots);

        TOPK_UNROLL
        for (u32 second = 0; second < 2; ++second) {
            PartSum& head = heads[second];
            float top = LOWEST_LOGIT;
            TOPK_UNROLL
            for (u32 i = 0; i < 2 * EIGHTS; ++i) top = fmaxf(top, dots[i / 2][2 * second + i % 2]);
            top = fmaxf(top, warp_read_across(top, 1));
            top = fmaxf(top, warp_read_across(top, 2));
            // The base moves only by long steps, so that the totals seldom need scaling. Weights stay within
            // 2^8.
            const float base = top - head.base > 8 ? top : head.base;
            factors[second] = quick_exp2(head.base - base);
            head = {base, head.sum * factors[second]};
            TOPK_UNROLL
            for (u32 i = 0; i < EIGHTS; ++i) {
                const u32 pair = pack_halves(quick_exp2(dots[i][2 * second] - base),
                                             quick_exp2(dots[i][2 * second + 1] - base));
                weights[i / 2].word[i % 2 * 2 + second] = pair;
                // Summing the weights as they were rounded cancels most of the rounding.
                head.sum += float_from_half(u16(pair)) + float_from_half(u16(pair >> 16));
            }
        }
    }

    // After the last tile: makes each sum that of all the head's cells.
    TOPK_DEVICE void finish() {
        for (PartSum& head : heads) {
            head.sum += warp_read_across(head.sum, 1);
            head.sum += warp_read_across(head.sum, 2);
        }
    }

private:
    template <u32 EIGHTS>
    TOPK_DEVICE static void add_terms(bool masked, const u16* terms, u32 live, float (&dots)[EIGHTS][4]) {
        const u32 first = lane_index() % 4 * 2;
        TOPK_UNROLL
        for (u32 i = 0; i < EIGHTS; ++i) {
            const u32 pair = masked ? *reinterpret_cast<const u32*>(terms + first + 8 * i) : 0;
            TOPK_UNROLL
            for (u32 j = 0; j < 4; ++j)
                dots[i][j] = first + 8 * i + j % 2 < live
                                 ? fmaf(float_from_half(u16(pair >> j % 2 * 16)), BITS_PER_NAT, dots[i][j])
                                 : -INFINITY;
        }
    }
};

// Multiplies a warp's totals by the factors of `Softmax::weigh`.
template <u32 EIGHTS> TOPK_DEVICE void shrink(float (&totals)[EIGHTS][4], const float (&factors)[2]) {
    if (!warp_ballot(factors[0] != 1 || factors[1] != 1)) return;
    TOPK_UNROLL
    for (u32 i = 0; i < 4 * EIGHTS; ++i) totals[i / 4][i % 4] *= factors[i / 2 % 2];
}

} // namespace
} // namespace ggml_topk
