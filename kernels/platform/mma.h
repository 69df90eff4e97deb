// Each vendor's MMA as a type, which multiplies 16 columns at a time:
//  - `operand` turns a fragment of A into what the instruction takes;
//  - `load_b` reads 16 x 16 halves of a tile, whose rows are B's columns, or if TRANSPOSED its rows;
//  - `rearrange` turns two fragments of C into the instruction's accumulators, and back;
//  - `multiply` adds to those.
#pragma once

#include "fragments.h"
#include "swizzle.h"

#if defined(TOPK_EMULATED_WARP)
#include "emu-mma.h"
#include "emu-pipeline.h"
#else
#include "gpu-mma.h"
#include "gpu-pipeline.h"
#endif

namespace ggml_topk {
namespace {

// Orders a warp's memory accesses where a vote or shuffle already synchronises its lanes. The emulator cannot
// miss it.
TOPK_DEVICE void warp_fence() { warp_sync(); }

// A fragment of A, from the rows of a tile.
template <u32 SIZE> TOPK_DEVICE Mma::A load_a(TileView<SIZE> tile, u32 octets) {
#if defined(TOPK_HAS_NVIDIA_MMA)
    if (has_nvidia_mma()) {
        const auto [word] = ldmatrix<false>(tile.at(tile.lane % 16, tile.lane / 16, 0, octets));
        return {{{word[0], word[1]}, {word[2], word[3]}}};
    }
#endif
    Mma::A a;
    TOPK_UNROLL
    for (u32 i = 0; i < Mma::PAIRS * Mma::ROWS; ++i) {
        const char* octet = tile.at(Mma::row(tile.lane, i % Mma::ROWS), i / Mma::ROWS, 0, octets);
        a.pairs[i / Mma::ROWS][i % Mma::ROWS] = reinterpret_cast<const u32*>(octet)[Mma::peer(tile.lane)];
    }
    return a;
}

#if defined(TOPK_HAS_NVIDIA_MMA)
struct NvidiaMma {
    using Operand = Mma::A;

    TOPK_DEVICE static Operand operand(const Mma::A& a) { return a; }
    TOPK_DEVICE static void rearrange(Mma::C*) {}

    template <bool TRANSPOSED, u32 SIZE>
    TOPK_DEVICE static Vec128 load_b(TileView<SIZE> tile, u32 rows, u32 octets) {
        const u32 lane = tile.lane;
        return ldmatrix<TRANSPOSED>(TRANSPOSED
                                        ? tile.at(lane % 16, lane / 16, rows, octets)
                                        : tile.at(lane / 16 * 8 + lane % 8, lane / 8 % 2, rows, octets));
    }

    TOPK_DEVICE static void multiply(Mma::C* c, const Operand& a, const Vec128& b) {
        mma(c[0], a, {b.word[0], b.word[1]});
        mma(c[1], a, {b.word[2], b.word[3]});
    }
};
#endif

#if defined(TOPK_HAS_AMD_MMA)
// RDNA's WMMA and CDNA's MFMA give a lane one column of their result. So they work out the transpose, and
// that column is a row of C. On CDNA each of a lane's two rows takes an instruction. On RDNA, peers that are
// eight lanes apart trade halves, so that each has twice as much of one row.
template <u32 SHARES> struct AmdMma {
    static constexpr bool IS_RDNA = SHARES > 1;
    static_assert(WARP == (IS_RDNA ? 32 : 64));

    struct Operand {
        AmdOperand<SHARES> rows[IS_RDNA ? 1 : Mma::ROWS];
    };

    TOPK_DEVICE static Operand operand(const Mma::A& a) {
        Operand result;
        TOPK_UNROLL
        for (u32 i = 0; i < Mma::PAIRS; ++i) {
            u32 first = a.pairs[i][0], second = a.pairs[i][1];
            if constexpr (IS_RDNA) trade_with_eighth(first, second);
            TOPK_UNROLL
            for (u32 j = 0; j < (SHARES == 4 ? 4 : 2); ++j) {
                const u32 pair = j % 2 ? second : first;
                result.rows[j / SHARES].pairs[i][j % SHARES] =
                    SHARES == 4 ? warp_read(pair, thread_index() % 16 + j / 2 * 16) : pair;
            }
        }
        return result;
    }

    TOPK_DEVICE static void rearrange(Mma::C* c) {
        if constexpr (IS_RDNA) {
            TOPK_UNROLL
            for (u32 i = 0; i < 4; ++i) {
                u32 first = bits_of(c[i / 2].at[0][i % 2]), second = bits_of(c[i / 2].at[1][i % 2]);
                trade_with_eighth(first, second);
                c[i / 2].at[0][i % 2] = float_from(first), c[i / 2].at[1][i % 2] = float_from(second);
            }
        }
    }

    template <bool TRANSPOSED, u32 SIZE>
    TOPK_DEVICE static AmdOperand<SHARES> load_b(TileView<SIZE> tile, u32 rows, u32 octets) {
        // The lane supplies one row of the result. Each peer receives four, but RDNA3 deals them to the two
        // halves of a wave in turn.
        const u32 row = tile.lane % 16, place = SHARES == 4 ? row % 2 * 8 + row / 2 : row;
        const u32 col = place / 2 % 2 * Mma::N + place / 4 * Mma::COLS + place % 2;
        const u32 first_peer = Mma::peer(tile.lane) / SHARES * SHARES;
        AmdOperand<SHARES> b;
        TOPK_UNROLL
        for (u32 i = 0; i < Mma::PAIRS; ++i) {
            if constexpr (TRANSPOSED) {
                const auto half = [&](u32 k) -> u32 {
                    return reinterpret_cast<const u16*>(tile.at(k, col / 8, rows + 8 * i, octets))[col % 8];
                };
                TOPK_UNROLL
                for (u32 j = 0, k = 2 * first_peer; j < SHARES; ++j, k += 2)
                    b.pairs[i][j] = half(k) | half(k + 1) << 16;
            } else {
                const char* const octet = tile.at(col, i, rows, octets);
                __builtin_memcpy(b.pairs[i], __builtin_assume_aligned(octet + 4 * first_peer, 4 * SHARES),
                                 4 * SHARES);
            }
        }
        return b;
    }

    TOPK_DEVICE static void multiply(Mma::C* c, const Operand& a, const AmdOperand<SHARES>& b) {
        constexpr u32 COUNT = sizeof(AmdSums) / sizeof(float);
        const auto number = [&](u32 i) -> float& { return c[i / 2 % 2].at[i / 4][i % 2]; };
        TOPK_UNROLL
        for (u32 row = 0; row < 8 / COUNT; ++row) {
            AmdSums sums;
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i) sums.at[i] = number(row * COUNT + i);
            amd_mma(sums, b, a.rows[row]);
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i) number(row * COUNT + i) = sums.at[i];
        }
    }
};
#endif

} // namespace
} // namespace ggml_topk
