// Arithmetic that gives the same bits on every machine. `src/ops/sample/math.rs` is its twin, and explains
// it.
//
// No product here is added to anything except by `fma`, so a compiler finds nothing to contract.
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

// Turns logits into masses.
struct Scale {
    float top;
    double inverse_temperature;
    u32 bits; // of the best token's mass

    TOPK_DEVICE double weight(float logit) const {
        return series_exp(logit == top ? 0 : (double(logit) - double(top)) * inverse_temperature, bits);
    }

    // The product in `weight` is exact, so it may be contracted.
    TOPK_DEVICE static u64 round(double weight) { return u64(weight + 0.5); }
    TOPK_DEVICE u64 mass(float logit) const { return round(weight(logit)); }
};

} // namespace
} // namespace ggml_topk
