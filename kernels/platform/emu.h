// The platform of the emulator: plain C++, with a fiber for each lane.
#pragma once

#include "../emu/machine.h"

#include <math.h>
#include <string.h>
#include <type_traits>
#include <utility>

#define TOPK_DEVICE [[maybe_unused]] inline
#define TOPK_OUT_OF_LINE TOPK_DEVICE
#define TOPK_KERNEL void
#define TOPK_ROOMY_KERNEL void
#define TOPK_SIZED_KERNEL(threads, blocks) void
#define TOPK_UNROLL
#define TOPK_NO_UNROLL

namespace ggml_topk {
namespace {

constexpr u32 WARP = TOPK_EMULATED_WARP;
using LaneMask = std::conditional_t<WARP == 32, u32, u64>;

// One build has the instructions of every card with such warps.
#define TOPK_HAS_AMD_MMA
#if TOPK_EMULATED_WARP == 32
#define TOPK_HAS_NVIDIA_MMA
#define TOPK_HAS_CP_ASYNC
#define TOPK_HAS_WGMMA
#endif
TOPK_DEVICE MmaKind mma_kind() { return emu::mma; }

TOPK_DEVICE u32 thread_index() { return emu::position.thread; }
TOPK_DEVICE u32 block_size() { return emu::position.threads; }
TOPK_DEVICE u32 block_index() { return emu::position.block; }
TOPK_DEVICE char* shared_memory() { return emu::position.shared; }

TOPK_DEVICE void block_sync(emu::Site site = {}) { emu::barrier(site); }
TOPK_DEVICE bool block_any(bool vote, emu::Site site = {}) { return emu::barrier(site, vote); }

TOPK_DEVICE u32 shared_add(u32* word, u32 amount) {
    const u32 before = *word;
    *word += amount;
    return before;
}

TOPK_DEVICE void shared_count(u32* word, bool counts, u32* spare) { ++*(counts ? word : spare); }
TOPK_DEVICE u32 shared_sum(u32* word, u32 amount) { return shared_add(word, amount); }
TOPK_DEVICE void shared_max(u32* word, u32 value) { *word = *word < value ? value : *word; }
TOPK_DEVICE u32 global_sum(u32* word, u32 amount) { return shared_add(word, amount); }
TOPK_DEVICE u64 global_sum(u64* word, u64 amount) { return (*word += amount) - amount; }
TOPK_DEVICE void global_or(u32* word, u32 bits) { *word |= bits; }
TOPK_DEVICE u32 global_swap(u32* word, u32 value) { return std::exchange(*word, value); }
TOPK_DEVICE void shared_or(u32* word, u32 bits) { *word |= bits; }
TOPK_DEVICE bool arrives_last(u32* arrived, u32 own, u32 all, emu::Site site = {}) {
    return emu::barrier(site, thread_index() == 0 && (*arrived += own) == all);
}
// Blocks run one after another here, so none sees a later one arrive.
TOPK_DEVICE bool sees_all_arrive(const u32*, u32) { return false; }

TOPK_DEVICE LaneMask warp_ballot(bool vote, emu::Site site = {}) {
    const u32* votes = emu::exchange(vote, site);
    LaneMask mask = 0;
    for (u32 lane = 0; lane < WARP; ++lane) mask |= LaneMask(votes[lane]) << lane;
    return mask;
}

TOPK_DEVICE u32 warp_read(u32 value, u32 lane, emu::Site site = {}) {
    return emu::exchange(value, site)[lane];
}

TOPK_DEVICE u32 warp_read_first(u32 value, emu::Site site = {}) { return warp_read(value, 0, site); }

TOPK_DEVICE float warp_read_xor(float value, u32 bits, emu::Site site = {}) {
    return __builtin_bit_cast(float,
                              warp_read(__builtin_bit_cast(u32, value), thread_index() % WARP ^ bits, site));
}

TOPK_DEVICE u32 warp_read_below(u32 value, u32 distance, emu::Site site = {}) {
    const u32 lane = thread_index() % WARP;
    return warp_read(value, lane < distance ? lane : lane - distance, site);
}

TOPK_DEVICE u32 count_bits(u64 bits) { return __builtin_popcountll(bits); }
TOPK_DEVICE u32 lowest_bit(u32 bits) { return __builtin_ctz(bits); }
TOPK_DEVICE u32 bit_width(u32 bits) { return bits ? 32 - __builtin_clz(bits) : 0; }
TOPK_DEVICE u32 multiply_high(u32 a, u32 b) { return u32(u64(a) * b >> 32); }

TOPK_DEVICE u32 bits_of(float value) { return __builtin_bit_cast(u32, value); }
TOPK_DEVICE float float_from(u32 bits) { return __builtin_bit_cast(float, bits); }

TOPK_DEVICE float float_from_half(u16 bits) {
    const u32 sign = u32(bits & 0x8000) << 16, rest = u32(bits & 0x7fff) << 13;
    // Scaling moves the exponent to its new bias, and normalises a subnormal.
    return rest >= 0x0f800000 ? float_from(sign | rest | 0x7f800000) : float_from(sign | rest) * 0x1p112f;
}

// Rounds to the nearest half, or the even one of two.
TOPK_DEVICE u32 pack_halves(float low, float high) {
    const auto round = [](float value) -> u32 {
        const u32 sign = bits_of(value) >> 16 & 0x8000;
        if (!(fabsf(value) < 65520)) return sign | (value == value ? 0x7c00 : 0x7e00);
        const int exponent = ilogbf(fmaxf(fabsf(value), 0x1p-14f));
        return sign | (((exponent + 14) << 10) + lrintf(ldexpf(fabsf(value), 10 - exponent)));
    };
    return round(low) | round(high) << 16;
}

TOPK_DEVICE void set_if_at_least(u32& bits, u32 bit, float value, float threshold) {
    bits |= value >= threshold ? bit : 0;
}
TOPK_DEVICE float quick_exp2(float power) { return exp2f(power); }
TOPK_DEVICE float quick_log2(float value) { return log2f(value); }
TOPK_DEVICE Vec128 load_once(const Vec128* address) { return *address; }
TOPK_DEVICE Vec128 load_global(const char* address) { return *reinterpret_cast<const Vec128*>(address); }
TOPK_DEVICE void prefetch(const void*) {}
TOPK_DEVICE void release_next_kernel() {}
TOPK_DEVICE void await_previous_kernel(emu::Site site = {}) { emu::await_previous_kernel(site); }
template <class T> TOPK_DEVICE T load_early(const T* address) {
    return *static_cast<const T*>(emu::early(address));
}
TOPK_DEVICE u32 opaque(u32 value) { return value; }
TOPK_DEVICE void schedule_barrier() {}
TOPK_DEVICE void note(Arm arm) { emu::note(arm); }

} // namespace
} // namespace ggml_topk
