// A running sum of e^(logit / T), as a base and the sum relative to it.
#pragma once

#include "../primitives/block.h"

namespace ggml_topk {
namespace {

// An observer of the scan. Every sum has a fixed order, so the result repeats to the bit.
class ExpSum {
public:
    TOPK_DEVICE static Partial nothing() { return {LOWEST, 0}; }

    TOPK_DEVICE explicit ExpSum(float two_over_temperature) : two_over_temperature(two_over_temperature) {}
    TOPK_DEVICE void forget() { base = LOWEST, sum = lost = 0; }

    template <class Vector, u32 DEPTH> TOPK_DEVICE void see(const Vector (&vectors)[DEPTH], u32 count) {
        // Those past `count` repeat cells of the row, so they may raise the base.
        float largest = vectors[0].largest();
        TOPK_UNROLL
        for (u32 i = 1; i < DEPTH; ++i) largest = fmaxf(largest, vectors[i].largest());
        cover(largest);

        const auto sum_of = [&](auto term) {
            float terms = 0;
            TOPK_UNROLL
            for (u32 i = 0; i < DEPTH; ++i) {
                Vector vector = vectors[i];
                if constexpr (Vector::CELLS > 4) {
                    // One vector at a time: all widened at once, 16-bit cells would spill.
                    terms = float_from(opaque(bits_of(terms)));
                    for (u32& word : vector.bits.word) word = opaque(word);
                }
                float own = term(vector[0]);
                TOPK_UNROLL
                for (u32 cell = 1; cell < Vector::CELLS; ++cell) own += term(vector[cell]);
                terms += i < count ? own : 0;
            }
            return terms;
        };
        // The quick form gives NaN for a NaN and for +inf.
        const float scale = two_over_temperature * LOG2_E;
        const float quick =
            sum_of([&](float logit) { return quick_exp2(fmaf(0.5f, logit, -0.5f * base) * scale); });
        accumulate(TOPK_RARELY(quick != quick) ? sum_of([&](float logit) { return ratio(logit, base); })
                                               : quick);
    }

    // A single cell is added as {its value, 1}.
    TOPK_DEVICE void add(Partial other) {
        cover(other.base);
        accumulate(other.sum * ratio(other.base, base));
    }

    // Each lane brings COUNT partial sums.
    template <u32 COUNT> TOPK_DEVICE Partial over_warp(const Partial (&partials)[COUNT]) const {
        Partial total = nothing();
        for (const Partial partial : partials) total.base = fmaxf(total.base, partial.base);
        total.base = value_of(warp_max(key_of(total.base)));
        for (const Partial partial : partials) total.sum += partial.sum * ratio(partial.base, total.base);
        TOPK_UNROLL
        for (u32 step = 1; step < WARP; step *= 2)
            total.sum += float_from(warp_read(bits_of(total.sum), lane_index() ^ step));
        return total;
    }

    TOPK_DEVICE Partial over_warp(Partial own) const {
        const Partial partials[] = {own};
        return over_warp(partials);
    }

    // Leaves the warp's sum for `rested`.
    TOPK_DEVICE void rest(Control& control) const {
        const Partial own = over_warp(Partial{base, sum});
        if (lane_index() == 0) reinterpret_cast<Partial*>(control.observed)[warp_index()] = own;
    }

    // After a barrier: the warps' sums, dealt to the lanes.
    TOPK_DEVICE static Partial rested(const Control& control) {
        const Partial* by_warp = reinterpret_cast<const Partial*>(control.observed);
        return lane_index() < warp_count() ? by_warp[lane_index()] : nothing();
    }

    TOPK_DEVICE Partial over_block(Control& control) const {
        rest(control);
        block_sync();
        return over_warp(rested(control));
    }

    // Any valid cell makes the sum at least 1.
    TOPK_DEVICE float logprob(float logit, Partial total) const {
        return fminf(gap(logit, total.base) - LN_2 * quick_log2(fmaxf(total.sum, 1)), 0);
    }

private:
    static constexpr float LOWEST = -3.40282347e38f, LOG2_E = 1.44269504f, LN_2 = 0.693147181f;

    const float two_over_temperature;
    float base = LOWEST, sum = 0;
    float lost = 0; // what rounding added to the sum

    // (logit - from) / T, or -inf for NaN. A difference of halves cannot overflow.
    TOPK_DEVICE float gap(float logit, float from) const {
        return logit == from ? 0 : fmaxf((0.5f * logit - 0.5f * from) * two_over_temperature, -INFINITY);
    }

    TOPK_DEVICE float ratio(float logit, float from) const { return quick_exp2(gap(logit, from) * LOG2_E); }

    // The base moves only by long steps, so that the errors of a rising row's steps do not compound.
    TOPK_DEVICE void cover(float logit) {
        if (gap(logit, base) <= 3) return;
        const float shrink = ratio(base, logit);
        base = logit, sum *= shrink, lost *= shrink;
    }

    // Kahan's summation: one thread may see a million cells.
    TOPK_DEVICE void accumulate(float term) {
        const float before = sum, due = term - lost;
        sum += due;
        lost = sum - before - due;
    }
};

} // namespace
} // namespace ggml_topk
