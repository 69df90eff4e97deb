// The contract's ranking as unsigned integers.
//
// A cell's key orders its value. Its rank is the key above the inverted index, so ranks are distinct and a
// larger one always wins. A threshold is a rank too: the cells at or above it pass.
#pragma once

#include "../platform/platform.h"

namespace ggml_topk {
namespace {

using Rank = u64;

constexpr u32 SIGN = 0x80000000;
constexpr u32 NO_KEY = 0; // where there is no cell
constexpr u32 NAN_KEY = 0x007fffff;
constexpr u32 MASKED_KEY = NAN_KEY + 1; // of -inf
constexpr Rank EVERY_CELL = Rank(NAN_KEY) << 32;

// Negation, and not inversion, gives both zeros one key and leaves no gap between keys.
TOPK_DEVICE u32 key_of(float value) {
    const u32 bits = bits_of(value);
    return value != value ? NAN_KEY : bits & SIGN ? 0 - bits : bits | SIGN;
}

// One past the key of +inf, this is a NaN, which no value reaches.
TOPK_DEVICE float value_of(u32 key) { return float_from(key & SIGN ? key ^ SIGN : 0 - key); }

TOPK_DEVICE Rank rank_of(u32 key, u32 index) { return Rank(key) << 32 | ~index; }
TOPK_DEVICE u32 key_in(Rank rank) { return u32(rank >> 32); }
TOPK_DEVICE u32 index_in(Rank rank) { return ~u32(rank); }

} // namespace
} // namespace ggml_topk
