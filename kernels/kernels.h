// The kernels that the build's gates let in, by the names that plans use.
#pragma once

#include "primitives/row.h"
#include "topk/shift.h"

#if defined(TOPK_RADIX)
#include "attend/attend.h"
#include "draft/draft.h"
#include "gather/gather.h"
#include "host-cache/fetch.h"
#include "host-cache/store.h"
#include "indexer/candidates.h"
#include "indexer/carry.h"
#include "indexer/listed.h"
#include "indexer/maxima.h"
#include "indexer/portable.h"
#include "indexer/scorers.h"
#include "indexer/seen.h"
#include "sample/draw.h"
#include "sample/rows.h"
#include "sample/survey.h"
#include "topk/lanes.h"
#include "topk/rows.h"
#include "topk/split.h"
#include "topk/wide.h"
#define TOPK_IF_RADIX(...) return use(__VA_ARGS__)
#else
#define TOPK_IF_RADIX(...) break
#endif
#if defined(TOPK_ARGSORT)
#include "topk/argsort.h"
#define TOPK_IF_ARGSORT(...) return use(__VA_ARGS__)
#else
#define TOPK_IF_ARGSORT(...) break
#endif

namespace ggml_topk {
namespace {

// These switches have no default, so the compiler names each one that a new type or kernel is missing from.

// Returns `use(type)`: null, or a message.
template <class Use> const char* with_type(Format format, Use use) {
    switch (format) {
    case Format::f32: return use(F32{});
    case Format::f16: return use(F16{});
    case Format::bf16: return use(Bf16{});
    }
    return "the type of the cells is unknown";
}

// Returns `use(kernel)`: null, or a message.
template <class Type, class Use> const char* with_kernel(Kernel kernel, [[maybe_unused]] Use use) {
    switch (kernel) {
    case Kernel::lanes: TOPK_IF_RADIX(topk_lanes<Type>);
    case Kernel::resident: TOPK_IF_RADIX(topk_resident<Type>);
    case Kernel::rows: TOPK_IF_RADIX(topk_rows<Type>);
    case Kernel::split: TOPK_IF_RADIX(topk_split<Type>);
    case Kernel::merge: TOPK_IF_RADIX(topk_merge<Type>);
    case Kernel::count: TOPK_IF_RADIX(topk_count<Type>);
    case Kernel::write: TOPK_IF_RADIX(topk_write<Type>);
    case Kernel::order: TOPK_IF_RADIX(topk_order<Type>);
    case Kernel::interleave: TOPK_IF_RADIX(topk_interleave<Type>);
    case Kernel::shift: return use(topk_shift);
    case Kernel::argsort: TOPK_IF_ARGSORT(topk_argsort<Type>);
    case Kernel::cub: break; // several launches, which launch.cu makes

    case Kernel::draft_rows: TOPK_IF_RADIX(draft_rows<Type>);
    case Kernel::draft_split: TOPK_IF_RADIX(draft_split<Type>);
    case Kernel::draft_merge: TOPK_IF_RADIX(draft_merge<Type>);
    case Kernel::draft_finish: TOPK_IF_RADIX(draft_finish<Type>);

    case Kernel::sample_rows: TOPK_IF_RADIX(sample_rows<Type>);
    case Kernel::sample_survey: TOPK_IF_RADIX(sample_survey<Type>);
    case Kernel::sample_draw: TOPK_IF_RADIX(sample_draw);

    case Kernel::score_decode: TOPK_IF_RADIX(score_decode);
    case Kernel::score_many: TOPK_IF_RADIX(score_many);
    case Kernel::sift_many: TOPK_IF_RADIX(sift_many);
    case Kernel::score_portable: TOPK_IF_RADIX(score_portable);
    case Kernel::carry: TOPK_IF_RADIX(carry_picks);
    case Kernel::pick_listed: TOPK_IF_RADIX(pick_listed);
    case Kernel::pick_seen: TOPK_IF_RADIX(pick_seen);
    case Kernel::block_maxima: TOPK_IF_RADIX(block_maxima);
    case Kernel::mark_candidates: TOPK_IF_RADIX(mark_candidates);

    case Kernel::attend_hopper: TOPK_IF_RADIX(attend_hopper);
    case Kernel::attend_wide: TOPK_IF_RADIX(attend_warps<576, 512, 2>);
    case Kernel::attend512: TOPK_IF_RADIX(attend_warps<576, 512, 4>);
    case Kernel::attend256: TOPK_IF_RADIX(attend_warps<256, 256, 4>);
    case Kernel::attend128: TOPK_IF_RADIX(attend_warps<128, 128, 2>);
    case Kernel::one_warp256: TOPK_IF_RADIX(attend_one_warp<256>);
    case Kernel::one_warp128: TOPK_IF_RADIX(attend_one_warp<128>);
    case Kernel::combine: TOPK_IF_RADIX(attend_combine);
    case Kernel::gather: TOPK_IF_RADIX(gather_rows);

    case Kernel::forget: TOPK_IF_RADIX(fetch_forget);
    case Kernel::claim: TOPK_IF_RADIX(fetch_claim);
    case Kernel::fill: TOPK_IF_RADIX(fetch_fill);
    case Kernel::store: TOPK_IF_RADIX(store_rows);
    }
    return "the kernel was not compiled";
}

template <class Use> const char* with_kernel(const Launch& launch, Use use) {
    return with_type(launch.format,
                     [&](auto type) { return with_kernel<decltype(type)>(launch.kernel, use); });
}

} // namespace
} // namespace ggml_topk
