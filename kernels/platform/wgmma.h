// Hopper's MMA, in which four warps multiply as one warpgroup.
#pragma once

#include "mma.h"

#include <utility>

namespace ggml_topk {
namespace {

#if defined(TOPK_HAS_WGMMA)
constexpr bool HAS_WGMMA = true;
constexpr u32 WARPGROUP = 4 * WARP;

template <u32 SIZE> TOPK_DEVICE MatrixDescriptor descriptor_of(const char* tile) {
    return MatrixDescriptor::of(shared_address(tile), Swizzled<SIZE>::offset(0, 8),
                                Swizzled<SIZE>::offset(8, 0), true);
}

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
    const MatrixDescriptor b = descriptor_of<SIZE>(tile);
    wgmma_start<STEPS, ADDS>(accumulators, [&](auto step) TOPK_INLINE {
        wgmma<(ADDS || step.value > 0)>(accumulators, a[step.value],
                                        b.after(Swizzled<SIZE>::offset(0, 2 * step.value)));
    });
}

// Starts to add the product of STEPS steps of a stored A with the rows of a tile, or if TRANSPOSED its
// columns.
template <bool TRANSPOSED, u32 SIZE, u32 STEPS, u32 COUNT, u32 PITCH>
TOPK_DEVICE void wgmma_stored(Mma::C (&accumulators)[COUNT], SharedA<PITCH> a, const char* tile) {
    const MatrixDescriptor b = descriptor_of<SIZE>(tile);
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
