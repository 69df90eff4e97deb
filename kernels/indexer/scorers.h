// The scorers on tensor cores. Host code needs their names even where they have no body, and no plan launches
// them there.
#pragma once

#include "../platform/mma.h"
#if defined(TOPK_HAS_MMA)
#include "decode.h"
#include "many.h"
#include "sift.h"
#endif

namespace ggml_topk {
namespace {

TOPK_SIZED_KERNEL(MANY_THREADS, 1) score_decode([[maybe_unused]] const DecodeCall call) {
#if defined(TOPK_HAS_MMA)
    score_rosters(call);
#endif
}

TOPK_SIZED_KERNEL(MANY_THREADS, 1) score_many([[maybe_unused]] const ManyCall call) {
#if defined(TOPK_HAS_MMA)
    score_tiles<StoreEpilogue>(call);
#endif
}

TOPK_SIZED_KERNEL(MANY_THREADS, 1) sift_many([[maybe_unused]] const ManyCall call) {
#if defined(TOPK_HAS_MMA)
    score_tiles<SiftEpilogue>(call);
#endif
}

} // namespace
} // namespace ggml_topk
