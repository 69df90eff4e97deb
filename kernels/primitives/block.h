// A selecting block's shared memory, and the block-wide sum that lives in it.
#pragma once

#include "rank.h"
#include "warp.h"

namespace ggml_topk {
namespace {

constexpr u32 MAX_WARPS = MAX_THREADS / WARP;

// The bin that holds the wanted rank.
struct alignas(16) Crossing {
    u32 bin, count;
    u32 need;   // the cells wanted from it
    u32 listed; // those that were copied to `few`
};

// The part of the shared memory that has a fixed size.
struct Control {
    Rank few[FEW];
    union {
        u32 bests[SMALL_BLOCK];
        Rank ranked[FEW]; // `few`, best first
    };
    u32 warp_sums[MAX_WARPS], warp_lows[MAX_WARPS], warp_highs[MAX_WARPS];
    u64 observed[MAX_WARPS]; // for a scan's observer
    Crossing crossing;
    u32 claimed; // places of the buffer that were asked for, which may be more than it has
    u32 filled;  // the places that were written, once it has overflowed
    u32 emitted;
    u32 uncounted;
};

static_assert(sizeof(Control) <= CONTROL_BYTES);

struct BlockMemory {
    const Layout& layout;
    char* const start = shared_memory();

    TOPK_DEVICE Control& control() const { return *reinterpret_cast<Control*>(start); }
    // The histogram, which is all zeros between uses.
    TOPK_DEVICE u32* bins() const { return reinterpret_cast<u32*>(start + CONTROL_BYTES); }
    // The rest: the cells that a scan lets pass, and later whatever puts the winners in order.
    TOPK_DEVICE Rank* buffer() const { return reinterpret_cast<Rank*>(start + layout.buffer_offset); }

    // A barrier must follow before any of it is used.
    TOPK_DEVICE void clear() const {
        if (4 * thread_index() < layout.bins) vec128_at(bins() + 4 * thread_index()) = {};
        if (thread_index() == 0) control().emitted = 0;
    }
};

struct Prefix {
    u32 before, total;
};

// Sums the threads' values over the warps before this one, and over the block. Another barrier must come
// between two calls.
TOPK_DEVICE Prefix sum_by_warp(Control& control, u32 value) {
    const u32 own = warp_sum(value);
    if (lane_index() == 0) control.warp_sums[warp_index()] = own;
    block_sync();
    const u32 sum = lane_index() < warp_count() ? control.warp_sums[lane_index()] : 0;
    return {warp_sum(lane_index() < warp_index() ? sum : 0), warp_sum(sum)};
}

} // namespace
} // namespace ggml_topk
