// The online softmax of a warp's heads, a tile of cells at a time. Heads are the rows of its fragments.
#pragma once

#include "../primitives/peers.h"
#include "task.h"

namespace ggml_topk {
namespace {

constexpr float BITS_PER_NAT = 1.44269504f, LOWEST_LOGIT = -3.40282347e38f;

static_assert(Mma::COLS == 2 && Mma::PAIRS * Mma::N == Mma::K,
              "C fragments of S pack into an A fragment of P");

struct Softmax {
    // The weight of a logit is 2^(logit - base). `sum` adds up this lane's cells only.
    SoftmaxState heads[Mma::ROWS];

    TOPK_DEVICE Softmax() {
        for (SoftmaxState& head : heads) head = {LOWEST_LOGIT, 0};
    }

    // Turns S = QK of a tile into the weights P, and sets the factor for each head's earlier weights. Only
    // the tile's first `live` cells exist.
    template <u32 COUNT>
    TOPK_DEVICE void weigh(const AttendCall& call, const u16* biases, u32 live, Mma::C (&s)[COUNT],
                           Mma::A (&p)[COUNT / Mma::PAIRS], float (&factors)[Mma::ROWS]) {
        each_number(s, [&](float& dot, u32, u32, u32) { dot *= call.scale; });
        // On Turing a branch here would make 64 heads spill.
        if (mma_kind() == MmaKind::turing || call.pipeline.has_bias || live < Mma::N * COUNT) {
            const u32 first = Mma::col(lane_index());
            u32 pairs[COUNT];
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i)
                pairs[i] =
                    call.pipeline.has_bias ? *reinterpret_cast<const u32*>(biases + first + Mma::N * i) : 0;
            each_number(s, [&](float& logit, u32 i, u32, u32 col) {
                const float bias = float_from_half(u16(pairs[i] >> col * 16));
                logit = first + Mma::N * i + col < live ? fmaf(bias, BITS_PER_NAT, logit) : -INFINITY;
            });
        }

        TOPK_UNROLL
        for (u32 row = 0; row < Mma::ROWS; ++row) {
            SoftmaxState& head = heads[row];
            float top = LOWEST_LOGIT;
            TOPK_UNROLL
            for (u32 i = 0; i < 2 * COUNT; ++i) top = fmaxf(top, s[i / 2].at[row][i % 2]);
            top = peer_reduce(top, Max{});
            // The base moves only by long steps, so that the accumulators seldom need rescaling. Weights stay
            // within 2^8. gfx90a's MFMA takes a subnormal half for 0, so on CDNA they are raised to within
            // 2^15.
            const float raised = mma_kind() == MmaKind::cdna ? top - 7 : top;
            const float base = raised - head.base > 8 ? raised : head.base;
            factors[row] = quick_exp2(head.base - base);
            head = {base, head.sum * factors[row]};
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i) {
                const u32 pair =
                    pack_halves(quick_exp2(s[i].at[row][0] - base), quick_exp2(s[i].at[row][1] - base));
                p[i / Mma::PAIRS].pairs[i % Mma::PAIRS][row] = pair;
                // Summing the weights as they were rounded cancels most of the rounding.
                head.sum += float_from_half(u16(pair)) + float_from_half(u16(pair >> 16));
            }
        }
    }

    // After the last tile: makes each sum that of all the head's cells.
    TOPK_DEVICE void finish() {
        for (SoftmaxState& head : heads) head.sum = peer_reduce(head.sum, Add{});
    }
};

// Multiplies a warp's accumulators by the factors of `Softmax::weigh`.
template <u32 COUNT>
TOPK_DEVICE void rescale(Mma::C (&accumulators)[COUNT], const float (&factors)[Mma::ROWS]) {
    bool changes = false;
    for (const float factor : factors) changes |= factor != 1;
    if (warp_ballot(changes))
        each_number(accumulators, [&](float& number, u32, u32 row, u32) { number *= factors[row]; });
}

} // namespace
} // namespace ggml_topk
