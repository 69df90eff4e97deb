// Tensor cores: MMAs, and the layouts of shared memory that feed them. A machine that has them defines
// TOPK_HAS_MMA, and TOPK_HAS_WGMMA too if four warps can multiply as one warpgroup.
#pragma once

#include "fragments.h"

#if defined(TOPK_EMULATED_WARP)
#include "emu-mma.h"
#include "emu-pipeline.h"
#else
#include "gpu-mma.h"
#include "gpu-pipeline.h"
#endif

#include <utility>

namespace ggml_topk {
namespace {

#if defined(TOPK_HAS_MMA)
static_assert(Mma::LANES == WARP && WARP == 32, "loaders and rosters count on warps of 32 lanes");
constexpr u32 WARPGROUP = 4 * WARP;

// Orders a warp's memory accesses where a vote or shuffle already synchronises its lanes. The emulator cannot
// miss it.
TOPK_DEVICE void warp_fence() { warp_sync(); }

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

    // The offset that a lane gives ldmatrix for the 16 x 16 halves from that row and octet on: for `load_a`
    // or a transposed `load_b`, and for any other `load_b`.
    TOPK_DEVICE static u32 for_a(u32 lane, u32 row, u32 octet) {
        return offset(row + lane % 16, octet + lane / 16);
    }
    TOPK_DEVICE static u32 for_b(u32 lane, u32 row, u32 octet) {
        return offset(row + lane / 16 * 8 + lane % 8, octet + lane / 8 % 2);
    }

    TOPK_DEVICE static MatrixDescriptor descriptor(const char* tile) {
        return MatrixDescriptor::of(shared_address(tile), offset(0, 8), offset(8, 0), true);
    }
};

// A's rows are the tile's.
TOPK_DEVICE Mma::A load_a(const char* own) {
    const auto [word] = ldmatrix<false>(own);
    return {{{word[0], word[1]}, {word[2], word[3]}}};
}

// B's columns are the tile's rows, or if TRANSPOSED its columns.
template <bool TRANSPOSED = false> TOPK_DEVICE TwoB load_b(const char* own) {
    const auto [word] = ldmatrix<TRANSPOSED>(own);
    return {{{word[0], word[1]}, {word[2], word[3]}}};
}

TOPK_DEVICE void mma_two(Mma::C* c, const Mma::A& a, const TwoB& two) {
    mma(c[0], a, two.b[0]);
    mma(c[1], a, two.b[1]);
}
#endif

#if defined(TOPK_HAS_WGMMA)
constexpr bool HAS_WGMMA = true;

// A warpgroup's A operand in shared memory, unswizzled. Each eight columns of its 64 rows are packed, and
// PITCH bytes from the next eight.
template <u32 PITCH> struct SharedA {
    char* start;

    template <u32 STEPS> TOPK_DEVICE void store(const Mma::A (&steps)[STEPS]) const {
        char* const own = start + thread_index() % WARPGROUP / WARP * 256 + thread_index() % WARP * 4;
        TOPK_UNROLL
        for (u32 i = 0; i < 4 * STEPS; ++i)
            *reinterpret_cast<u32*>(own + i / 2 * PITCH + i % 2 * 128) = steps[i / 4].pairs[i / 2 % 2][i % 2];
    }

    TOPK_DEVICE MatrixDescriptor descriptor(u32 step) const {
        return MatrixDescriptor::of(shared_address(start), PITCH, 128, false).after(2 * step * PITCH);
    }
};

template <class Issue, u32... STEP>
TOPK_DEVICE void each_step(Issue issue, std::integer_sequence<u32, STEP...>) {
    (issue(std::integral_constant<u32, STEP>{}), ...);
}

// Calls `issue(step)` for STEPS steps along K, as one group of wgmmas that runs until `wgmma_wait`. Unless
// the first ADDS, the accumulators' values are dropped. The compiler will not unroll a loop of wgmmas.
template <u32 STEPS, bool ADDS, u32 COUNT, class Issue>
TOPK_DEVICE void wgmma_start(Mma::C (&accumulators)[COUNT], Issue issue) {
    wgmma_fence<ADDS>(accumulators);
    each_step(issue, std::make_integer_sequence<u32, STEPS>{});
    wgmma_commit();
}

// Starts to multiply A's steps, which are in registers, by the rows of a tile.
template <u32 SIZE, bool ADDS = false, u32 COUNT, u32 STEPS>
TOPK_DEVICE void wgmma_rows(Mma::C (&accumulators)[COUNT], const Mma::A (&a)[STEPS], const char* tile) {
    const MatrixDescriptor b = Swizzled<SIZE>::descriptor(tile);
    wgmma_start<STEPS, ADDS>(accumulators, [&](auto step) TOPK_INLINE {
        wgmma<(ADDS || step.value > 0)>(accumulators, a[step.value],
                                        b.after(Swizzled<SIZE>::offset(0, 2 * step.value)));
    });
}

// Starts to add the product of STEPS steps of a stored A with the rows of a tile, or if TRANSPOSED its
// columns.
template <bool TRANSPOSED, u32 SIZE, u32 STEPS, u32 COUNT, u32 PITCH>
TOPK_DEVICE void wgmma_stored(Mma::C (&accumulators)[COUNT], SharedA<PITCH> a, const char* tile) {
    const MatrixDescriptor b = Swizzled<SIZE>::descriptor(tile);
    wgmma_start<STEPS, true>(accumulators, [&](auto step) TOPK_INLINE {
        const u32 offset = TRANSPOSED ? Swizzled<SIZE>::offset(16 * step.value, 0)
                                      : Swizzled<SIZE>::offset(0, 2 * step.value);
        wgmma_shared<TRANSPOSED>(accumulators, a.descriptor(step.value), b.after(offset));
    });
}
#else
[[maybe_unused]] constexpr bool HAS_WGMMA = false;
#endif

} // namespace
} // namespace ggml_topk
