// What the indexer and attention ask of a machine with tensor cores, which then defines
// TOPK_HAS_TENSOR_CORES.
#pragma once

#include "platform.h"

namespace ggml_topk {
namespace {

// Where a tile in shared memory has an octet of a row of SIZE halves. Hopper's products read this layout, and
// in it eight octets of a row, or one octet of eight rows, cover the banks. A tile is aligned to 1024 bytes.
template <u32 SIZE = 128> TOPK_DEVICE u32 tile_offset(u32 row, u32 octet) {
    return row / 8 * 16 * SIZE + octet / 8 * 1024 + row % 8 * 128 + (row ^ octet) % 8 * 16;
}

// Stores a warp's fragments where Hopper's products can read them as their left side. Each eight columns of
// the warpgroup's 64 rows are packed, and PITCH bytes from the next eight.
template <u32 PITCH, u32 STEPS> TOPK_DEVICE void put_left(char* start, const Quad (&fragments)[STEPS]) {
    char* const own = start + thread_index() % 128 / 32 * 256 + thread_index() % 32 * 4;
    TOPK_UNROLL
    for (u32 i = 0; i < 4 * STEPS; ++i)
        *reinterpret_cast<u32*>(own + i / 2 * PITCH + i % 2 * 128) = fragments[i / 4].word[i % 4];
}

// The offset that lies a multiple of eight rows and some octets further on. Adding those octets must not
// carry within the lowest three bits.
template <u32 SIZE> TOPK_DEVICE u32 tile_move(u32 offset, u32 rows, u32 octets) {
    return (offset ^ octets % 8 * 16) + tile_offset<SIZE>(rows, octets / 8 * 8);
}

} // namespace
} // namespace ggml_topk

#if defined(TOPK_EMULATED_WARP)
#include "emu-tensor.h"
#include "emu-attend.h"
#else
#include "gpu-tensor.h"
#include "gpu-attend.h"
#endif

#if defined(TOPK_HAS_TENSOR_CORES)
namespace ggml_topk {
namespace {

// Orders a warp's memory accesses where a vote or shuffle already makes its lanes meet. The emulator cannot
// miss it.
TOPK_DEVICE void warp_fence() { warp_sync(); }

} // namespace
} // namespace ggml_topk
#endif
