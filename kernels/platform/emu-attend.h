// What attention asks of the emulator beyond `emu-tensor.h`.
#pragma once

#include <algorithm>
#include <functional>

namespace ggml_topk {
namespace {

#if defined(TOPK_HAS_TENSOR_CORES)
// One of 16 numbered barriers, which lets `threads` through once that many have come, from anywhere in the
// kernel.
TOPK_DEVICE void group_sync(u32 barrier, u32 threads, emu::Site site = {}) {
    emu::group_barrier(barrier, threads, site);
}
// The same for the block's first `threads` threads. It returns how many of them voted.
TOPK_DEVICE u32 group_count(u32 barrier, u32 threads, bool vote, emu::Site site = {}) {
    static thread_local bool votes[MAX_THREADS];
    votes[thread_index()] = vote;
    group_sync(barrier, threads, site);
    const u32 count = std::count(votes, votes + threads, true);
    group_sync(barrier, threads, site);
    return count;
}
TOPK_DEVICE void warp_sync(emu::Site site = {}) { emu::warp_barrier(site); }

// As `copy_async`, for memory that other blocks will soon want from L2.
template <u32 BYTES> TOPK_DEVICE void copy_reused(void* shared, const void* global) {
    copy_async<BYTES>(shared, global);
}

// Makes a group of this thread's copies since the last call.
TOPK_DEVICE void end_copy_group() { emu::end_copy_group(); }
// Waits for all this thread's copies but the latest `groups`, which are fewer than MOST_AHEAD.
TOPK_DEVICE void await_copies_but(u32 groups) { emu::finish_copies(groups); }

TOPK_DEVICE u32 pack_bfloats(float low, float high) {
    const auto round = [](float value) {
        return value != value ? 0x7fff : (bits_of(value) + 0x7fff + (bits_of(value) >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}

TOPK_DEVICE u16 half_at(const char* address) { return *reinterpret_cast<const u16*>(address); }

// As `warp_load_matrices`, but each quad receives one column of each matrix.
TOPK_DEVICE Quad warp_load_transposed(const char* row, emu::Site site = {}) {
    const u32* rows = emu::exchange(row - shared_memory(), site) + thread_index() % 4 * 2;
    const char* column = shared_memory() + thread_index() % WARP / 4 * 2;
    Quad quad;
    for (u32 i = 0; i < 4; ++i)
        quad.word[i] = half_at(column + rows[8 * i]) | u32(half_at(column + rows[8 * i + 1])) << 16;
    return quad;
}

// Each thread of the warpgroup gives up registers, or waits for more, until it has COUNT.
template <u32 COUNT> TOPK_DEVICE void set_registers() {}

// The products of a warpgroup, which run until `await_products`. Each warp has sixteen rows on the left, in
// steps of sixteen numbers, and all have the same tile on the right.
template <u32 EIGHTS, class Right>
TOPK_DEVICE void add_step(float (&sums)[EIGHTS][4], const Quad& left, Right right, emu::Site site) {
    float rows[2][16];
    for (u32 i = 0; i < 4; ++i) {
        const u32* quad = emu::exchange(left.word[i], site) + thread_index() % WARP / 4 * 4;
        for (u32 at = 0; at < 8; ++at)
            rows[i % 2][i / 2 * 8 + at] = float_from_half(u16(quad[at / 2] >> at % 2 * 16));
    }
    for (u32 i = 0; i < 2 * EIGHTS; ++i) {
        for (u32 at = 0; at < 16; ++at) {
            const float number = float_from_half(right(at, i / 2 * 8 + thread_index() % 4 * 2 + i % 2));
            for (u32 row = 0; row < 2; ++row) sums[i / 2][2 * row + i % 2] += rows[row][at] * number;
        }
    }
}

template <u32 SIZE> TOPK_DEVICE u16 number_in(const char* tile, u32 row, u32 at) {
    return half_at(tile + tile_offset<SIZE>(row, at / 8) + at % 8 * 2);
}

// The fragment that `put_left` stored for a step.
template <u32 PITCH> TOPK_DEVICE Quad stored_left(const char* start, u32 step) {
    const char* own = start + thread_index() % 128 / 32 * 256 + thread_index() % 32 * 4 + 2 * step * PITCH;
    Quad fragment;
    for (u32 i = 0; i < 4; ++i) memcpy(&fragment.word[i], own + i / 2 * PITCH + i % 2 * 128, 4);
    return fragment;
}

// A thread's product that is done only when it is awaited, so that a write to its tile meanwhile shows.
thread_local std::function<void()> late_products[HOPPER_THREADS];

// Sets the sums to the product with each row of the tile.
template <u32 SIZE, u32 EIGHTS, u32 STEPS>
TOPK_DEVICE void start_key_products(float (&sums)[EIGHTS][4], const Quad (&left)[STEPS], const char* tile,
                                    emu::Site site = {}) {
    memset(sums, 0, sizeof sums);
    late_products[thread_index()] = nullptr;
    for (u32 step = 0; step < STEPS; ++step)
        add_step(
            sums, left[step], [&](u32 at, u32 row) { return number_in<SIZE>(tile, row, 16 * step + at); },
            site);
}

// Adds a further such product, whose left side was stored.
template <u32 SIZE, u32 PITCH, u32 STEPS, u32 EIGHTS>
TOPK_DEVICE void start_tail_products(float (&sums)[EIGHTS][4], const char* stored, const char* tile,
                                     emu::Site site = {}) {
    late_products[thread_index()] = [=, &sums] {
        for (u32 step = 0; step < STEPS; ++step)
            add_step(
                sums, stored_left<PITCH>(stored, step),
                [&](u32 at, u32 row) { return number_in<SIZE>(tile, row, 16 * step + at); }, site);
    };
}

// Adds the product of a stored left side with each of the tile's first 256 columns.
template <u32 SIZE, u32 PITCH, u32 STEPS>
TOPK_DEVICE void start_value_products(float (&sums)[32][4], const char* stored, const char* tile,
                                      emu::Site site = {}) {
    for (u32 step = 0; step < STEPS; ++step)
        add_step(
            sums, stored_left<PITCH>(stored, step),
            [&](u32 at, u32 column) { return number_in<SIZE>(tile, 16 * step + at, column); }, site);
}

template <u32 EIGHTS> TOPK_DEVICE void await_products(float (&)[EIGHTS][4]) {
    if (const auto& product = late_products[thread_index()]) product();
}
#endif

} // namespace
} // namespace ggml_topk
