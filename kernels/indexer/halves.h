// Keeps heads and keys within the range of a half, which is what tensor cores take.
#pragma once

#include "../platform/tensor.h"
#include "group.h"

namespace ggml_topk {
namespace {

// A quantised block whose scale and minimum are under 256 holds nothing too large for a half.
constexpr u32 HALF_256 = 0x5c00, HALF_256TH = 0x1c00;

// The power of two that brings a vector's largest magnitude to between 1 and 2^15, where halves keep the
// precision of its other values. It is 1 for a vector that is there already.
struct Scaling {
    static constexpr float LIMIT = 32768;

    float into_range, back;

    TOPK_DEVICE explicit Scaling(float largest) {
        const u32 exponent = most(bits_of(largest) >> 23, 1u), target = least(most(exponent, 127u), 141u);
        into_range = float_from((127 + target - exponent) << 23);
        back = float_from((127 + exponent - target) << 23);
    }

    TOPK_DEVICE Quad halves(Octet octet) const {
        for (float& value : octet.value) value *= into_range;
        return octet.halves();
    }
};

} // namespace
} // namespace ggml_topk
