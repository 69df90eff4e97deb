// Arithmetic that gives the same bits on every machine. `src/ops/sample/math.rs` is its twin, and explains
// it.
//
// No product in an exact mass is added to anything except by `fma`, so a compiler finds nothing to contract.
#pragma once

#include "../platform/platform.h"

namespace ggml_topk {
namespace {

constexpr double LN_2 = 0.6931471805599453, LOG2_E = 1.4426950408889634, SQRT_2 = 1.4142135623730951;

// 2^bits e^x, for at least 32 bits.
TOPK_DEVICE double series_exp(double x, u32 bits) {
    const double octaves = rint(x * LOG2_E), rest = fma(octaves, -LN_2, x);
    double series = 0;
    u64 factorial = 6227020800;
    TOPK_UNROLL
    for (u32 n = 14; n-- > 0; factorial /= most(n, 1u)) series = fma(series, rest, 1 / double(factorial));
    return x >= -104 ? series * float_from((127 + bits + i32(octaves)) << 23) : 0;
}

TOPK_DEVICE double series_log(double x) {
    const int octaves = ilogb(x * SQRT_2);
    const double near_one = ldexp(x, -octaves), ratio = (near_one - 1) / (near_one + 1);
    double series = 0;
    TOPK_UNROLL
    for (int n = 10; n >= 0; --n) series = fma(series, ratio * ratio, 2.0 / (2 * n + 1));
    return fma(double(octaves), LN_2, series * ratio);
}

TOPK_DEVICE u64 mix(u64 state, u64 steps) {
    u64 x = state + steps * 0x9e3779b97f4a7c15;
    x = (x ^ x >> 30) * 0xbf58476d1ce4e5b9;
    x = (x ^ x >> 27) * 0x94d049bb133111eb;
    return x ^ x >> 31;
}

TOPK_DEVICE u64 share(u64 total, double fraction) {
    return least(u64(fmax(ceil(double(total) * fmin(fmax(fraction, 0.0), 1.0)), 1.0)), total);
}

// A quick mass needs no double precision. It is within QUICK_ERROR of the exact one, plus QUICK_ROUNDING.
constexpr float QUICK_ERROR = 0x1p-29f;
constexpr u32 QUICK_ROUNDING = 2;

// How far quick masses can move a running sum against its target, which is `fraction` of their `total`. The
// errors before the token and after it partly cancel. The addend covers the rounding here.
TOPK_DEVICE u64 quick_doubt(u64 total, u64 tokens, double fraction) {
    const float before = fminf(fmaxf(float(fraction), 0), 1), part = 2.01f * before * (1 - before) + 0x1p-18f;
    return u64(float(total) * QUICK_ERROR * part) + QUICK_ROUNDING * (tokens + 1);
}

// Fills the table of quick masses: 2^31 times each of the OCTAVE_STEPS powers from 1 down towards 1/2.
TOPK_DEVICE void fill_powers(u32* powers) {
    TOPK_NO_UNROLL
    for (u32 step = thread_index(); step < OCTAVE_STEPS; step += block_size())
        powers[step] = u32(series_exp(step * (-LN_2 / OCTAVE_STEPS), 32) / 2 + 0.5);
}

// How fast masses fall with the gap below the best logit.
struct Decay {
    double inverse_temperature;
    u32 bits;                    // of the best token's mass
    float steps_high, steps_low; // their sum is the steps of the table for a gap of 1
    float widest_gap;            // where a mass is about 1

    TOPK_DEVICE static Decay of(double inverse_temperature, u32 bits) {
        const double steps = inverse_temperature * (LOG2_E * OCTAVE_STEPS);
        const float high = float(steps);
        return {inverse_temperature, bits, high, float(steps - high), float(bits * OCTAVE_STEPS - 1) / high};
    }
};

// Turns logits into masses.
struct Scale {
    Decay decay;
    float top;
    const u32* powers; // null for exact masses

    TOPK_DEVICE double weight(float logit) const {
        const double gap = double(logit) - double(top);
        return series_exp(logit == top ? 0 : gap * decay.inverse_temperature, decay.bits);
    }

    // The product in `weight` is exact, so it may be contracted.
    TOPK_DEVICE static u64 round(double weight) { return u64(weight + 0.5); }

    TOPK_DEVICE u64 mass(float logit) const { return powers ? quick_mass(logit) : round(weight(logit)); }

    // The gap is carried in two floats. It is a whole number of steps, which the table holds, and a rest of
    // at most half a step. The table, the series and their product each err by about 2^-31.
    TOPK_DEVICE u64 quick_mass(float logit) const {
        constexpr float ROUNDER = 0x1.8p23f; // adding it leaves the nearest integer in the low bits
        constexpr double STEP = -LN_2 / OCTAVE_STEPS;
        const float gap = top - logit, excess = gap - top;
        const float gap_low = (top - (gap - excess)) - (logit + excess);
        const float steps = fmaf(gap, decay.steps_high, ROUNDER);
        const float rest = fmaf(gap, decay.steps_high, ROUNDER - steps) +
                           fmaf(gap, decay.steps_low, gap_low * decay.steps_high);
        const float series =
            rest * fmaf(rest, fmaf(rest, float(STEP * STEP * STEP / 6), float(STEP * STEP / 2)), float(STEP));
        const u32 whole = bits_of(steps) - bits_of(ROUNDER), power = powers[whole % OCTAVE_STEPS];
        const u32 product = power + bits_of(fmaf(float(power), series, ROUNDER)) - bits_of(ROUNDER);
        return u64(gap <= decay.widest_gap ? product : 0) << 32 >>
               (63 - decay.bits + whole / OCTAVE_STEPS) % 64;
    }
};

} // namespace
} // namespace ggml_topk
