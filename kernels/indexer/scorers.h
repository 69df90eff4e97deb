// The scorers that multiply halves. Host code needs `score_decode` even where it has no body, and no plan
// launches it there.
#pragma once

#include "many.h"
#include "sift.h"
#if defined(TOPK_HAS_CP_ASYNC)
#include "decode.h"
#endif

namespace ggml_topk {
namespace {

TOPK_SIZED_KERNEL(MANY_THREADS, 1) score_decode([[maybe_unused]] const DecodeCall call) {
#if defined(TOPK_HAS_CP_ASYNC)
    score_rosters(call);
#endif
}

TOPK_SIZED_KERNEL(MANY_THREADS, 1) score_many(const ManyCall call) { score_tiles<StoreEpilogue>(call); }
TOPK_SIZED_KERNEL(MANY_THREADS, 1) sift_many(const ManyCall call) { score_tiles<SiftEpilogue>(call); }

} // namespace
} // namespace ggml_topk
