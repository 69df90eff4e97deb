// Sums and scans across a warp.
#pragma once

#include "../platform/platform.h"

namespace ggml_topk {
namespace {

TOPK_DEVICE u32 lane_index() { return thread_index() % WARP; }
TOPK_DEVICE u32 warp_index() { return thread_index() / WARP; }
TOPK_DEVICE u32 warp_count() { return block_size() / WARP; }
TOPK_DEVICE LaneMask lanes_below() { return (LaneMask(1) << lane_index()) - 1; }

// What is read from one lane, the compiler knows to be the same in all. It must know that of every branch
// round a shuffle, or it slows all later shuffles and wgmmas.
TOPK_DEVICE u32 uniform(u32 value) { return warp_read_first(value); }

TOPK_DEVICE u64 warp_read_wide(u64 value, u32 lane) {
    return warp_read(u32(value), lane) | u64(warp_read(u32(value >> 32), lane)) << 32;
}

// Appends an item for each lane that `keeps` to a list of `count`, in the lanes' order. Returns this lane's
// place.
TOPK_DEVICE u32 warp_append(bool keeps, u32& count) {
    const LaneMask lanes = warp_ballot(keeps);
    const u32 place = count + count_bits(lanes & lanes_below());
    count += count_bits(lanes);
    return place;
}

#if !defined(TOPK_HAS_WARP_REDUCE)
template <class Combine> TOPK_DEVICE u32 warp_reduce(u32 value, Combine combine) {
    TOPK_UNROLL
    for (u32 step = 1; step < WARP; step *= 2) value = combine(value, warp_read(value, lane_index() ^ step));
    return value;
}

TOPK_DEVICE u32 warp_sum(u32 value) {
    return warp_reduce(value, [](u32 a, u32 b) { return a + b; });
}
TOPK_DEVICE u32 warp_min(u32 value) {
    return warp_reduce(value, [](u32 a, u32 b) { return least(a, b); });
}
TOPK_DEVICE u32 warp_max(u32 value) {
    return warp_reduce(value, [](u32 a, u32 b) { return most(a, b); });
}
#endif

// The sum over the lanes below this one.
TOPK_DEVICE u32 warp_sum_below(u32 value) {
    u32 sum = value;
    TOPK_UNROLL
    for (u32 step = 1; step < WARP; step *= 2) {
        const u32 below = warp_read_below(sum, step);
        if (lane_index() >= step) sum += below;
    }
    return sum - value;
}

// Takes `amount` places from a shared counter for the whole warp, and returns the first.
TOPK_DEVICE u32 warp_claim(u32* counter, u32 amount) {
    return warp_read(lane_index() == 0 ? shared_add(counter, amount) : 0, 0);
}

} // namespace
} // namespace ggml_topk
