// Copies rows over the link between the host and the card.
#pragma once

#include "../primitives/warp.h"

namespace ggml_topk {
namespace {

// clang keeps a struct that is only ever copied whole in scratch memory.
TOPK_DEVICE Vec128 in_registers(Vec128 unit) {
    return {unit.word[0], unit.word[1], unit.word[2], unit.word[3]};
}
template <class Unit> TOPK_DEVICE Unit in_registers(Unit unit) { return unit; }

// A load over the link takes microseconds, so a lane issues several before it waits for one.
template <class Unit> TOPK_DEVICE void copy_units(u8* to, const u8* from, u32 bytes) {
    constexpr u32 BATCH = 5;
    const u32 count = bytes / sizeof(Unit);
    TOPK_NO_UNROLL
    for (u32 first = lane_index(); first < count; first += BATCH * WARP) {
        Unit units[BATCH] = {};
        TOPK_UNROLL
        for (u32 i = 0, at = first; i < BATCH; ++i, at += WARP)
            if (at < count) units[i] = in_registers(reinterpret_cast<const Unit*>(from)[at]);
        TOPK_UNROLL
        for (u32 i = 0, at = first; i < BATCH; ++i, at += WARP)
            if (at < count) reinterpret_cast<Unit*>(to)[at] = units[i];
    }
}

// A warp copies one row, so that each access is a whole packet of the link.
TOPK_DEVICE void copy_row(u8* to, const u8* from, u32 bytes) {
    const u32 bits = u32(u64(to) | u64(from)) | bytes;
    if (bits % 16 == 0) return copy_units<Vec128>(to, from, bytes);
    if (bits % 4 == 0) return copy_units<u32>(to, from, bytes);
    copy_units<u16>(to, from, bytes);
}

// Deals `rows` to the warps of a grid of `blocks`. A few rows go to as many SMs.
template <class Visit> TOPK_DEVICE void each_own_row(u64 rows, u32 blocks, Visit visit) {
    TOPK_NO_UNROLL
    for (u64 row = warp_index() * blocks + block_index(); row < rows; row += warp_count() * blocks)
        visit(row);
}

} // namespace
} // namespace ggml_topk
