// Attention's kernels. Host code needs their names even where they have no body, and no plan launches them
// there.
#pragma once

#include "warps.h"
#if defined(TOPK_HAS_CP_ASYNC)
#include "one-warp.h"
#endif
#if defined(TOPK_HAS_WGMMA)
#include "hopper.h"
#endif

namespace ggml_topk {
namespace {

TOPK_SIZED_KERNEL(HOPPER_THREADS, 1) attend_hopper([[maybe_unused]] const AttendCall call) {
#if defined(TOPK_HAS_WGMMA)
    HopperAttention(call).run();
#endif
}

// Keys of 256 and less leave room for more blocks on an SM, if each takes half the registers.
template <u32 KEY, u32 VALUE, u32 SLICES>
TOPK_SIZED_KERNEL(LOADER_THREADS, KEY <= 256 ? 2 : 1)
attend_warps(const AttendCall call) {
    if (!WarpAttention<KEY, VALUE, SLICES>::WIDE || has_nvidia_mma())
        WarpAttention<KEY, VALUE, SLICES>(call).run();
}

template <u32 SIZE>
TOPK_SIZED_KERNEL(WARP, ONE_WARP_BLOCKS)
attend_one_warp([[maybe_unused]] const AttendCall call) {
#if defined(TOPK_HAS_CP_ASYNC)
    attend_in_one_warp<SIZE>(call);
#endif
}

TOPK_ROOMY_KERNEL attend_combine(const AttendCall call) { combine_splits(call); }

} // namespace
} // namespace ggml_topk
