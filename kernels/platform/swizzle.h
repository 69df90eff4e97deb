// The layout of shared memory that feeds the MMAs.
#pragma once

#include "platform.h"

namespace ggml_topk {
namespace {

// A tile in shared memory, with rows of SIZE halves in the 128-byte swizzle that wgmma reads. Eight octets of
// a row, or one octet of eight rows, cover the banks. It is aligned to 1,024 bytes.
template <u32 SIZE> struct Swizzled {
    static_assert(SIZE % 64 == 0, "a row is whole runs of 128 bytes");

    TOPK_DEVICE static u32 offset(u32 row, u32 octet) {
        return row / 8 * 16 * SIZE + octet / 8 * 1024 + row % 8 * 128 + (row ^ octet) % 8 * 16;
    }

    // The offset that lies a multiple of eight rows and some octets further on. Adding those octets must not
    // carry within the lowest three bits.
    TOPK_DEVICE static u32 moved(u32 from, u32 rows, u32 octets) {
        return (from ^ octets % 8 * 16) + offset(rows, octets / 8 * 8);
    }
};

// What a lane knows of a matrix in a tile: that tile is `start` bytes into `memory`, and the matrix has its
// rows from `octet` on.
template <u32 SIZE> struct TileView {
    const char* memory;
    u32 start, octet, lane;

    // The lane's own row and octet, and from there as for `moved`.
    TOPK_DEVICE const char* at(u32 own_row, u32 own_octet, u32 rows, u32 octets) const {
        const u32 own = start + Swizzled<SIZE>::offset(own_row, octet + own_octet);
        return memory + Swizzled<SIZE>::moved(own, rows, octets);
    }
};

} // namespace
} // namespace ggml_topk
