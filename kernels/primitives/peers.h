// Shuffles among peers: the lanes that hold the same rows of an MMA's fragments.
#pragma once

#include "../platform/fragments.h"
#include "warp.h"

namespace ggml_topk {
namespace {

TOPK_DEVICE u32 peer_index() { return Mma::peer(lane_index()); }
TOPK_DEVICE u32 lane_of_peer(u32 peer) { return Mma::lane_of(Mma::row_group(lane_index()), peer); }
TOPK_DEVICE float peer_read_xor(float value, u32 bits) { return warp_read_xor(value, Mma::lane_of(0, bits)); }

struct Add {
    TOPK_DEVICE float operator()(float a, float b) const { return a + b; }
};
struct Max {
    TOPK_DEVICE float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Every peer receives the result.
template <class Combine> TOPK_DEVICE float peer_reduce(float value, Combine combine) {
    TOPK_UNROLL
    for (u32 bit = 1; bit < Mma::PEERS; bit *= 2) value = combine(value, peer_read_xor(value, bit));
    return value;
}

// A step of a reduce-scatter. Of two peers that are `bit` apart, the first combines their `low`s, and the
// second their `high`s.
template <class Combine> TOPK_DEVICE float peer_scatter(u32 bit, float low, float high, Combine combine) {
    const bool second = peer_index() & bit;
    return combine(second ? high : low, peer_read_xor(second ? low : high, bit));
}

} // namespace
} // namespace ggml_topk
