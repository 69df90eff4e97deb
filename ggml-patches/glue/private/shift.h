// A shift converts a layer's quantised or rotated keys to f32, all at once. llama.cpp reserves nothing for that, since
// its own compute buffer has the room. Ours has not, so llama.cpp's function is called for a slice of the cells at a time.
#pragma once

#include "glue/ggml/common.h"
#include "glue/private/hooks.h"
#include "glue/rust.h"

#include <algorithm>

// Null if `keys` is one slice. `build` is llama_kv_cache::build_rope_shift, and the rest are its arguments.
template <typename Cache, typename Build, typename Settings, typename... Rest>
ggml_tensor * llama_topk_shift_in_slices(const llama_model & model, const Cache & cache, Build build, const Settings & cparams,
                                         ggml_context * ctx, ggml_tensor * keys, ggml_tensor * shifts, Rest... rest) {
    // Each step holds its operand and its result.
    constexpr int64_t MATRICES = 2;

    const int64_t cells = shifts->ne[0];
    const int64_t step  = topk::ggml_topk_glue_slice_rows(cells, 1, MATRICES*keys->ne[0]*sizeof(float), ggml_topk_indexer_bytes());
    if (keys->view_src || step >= cells || !llama_topk_rewrites(model) || !llama_topk_runs_in(ggml_backend_buffer_get_type(keys->buffer))) {
        return nullptr;
    }

    ggml_tensor * last = nullptr;
    for (int64_t first = 0; first < cells; first += step) {
        const int64_t count = std::min(step, cells - first);
        ggml_tensor * slice = ggml_view_2d(ctx, keys, keys->ne[0], count, keys->nb[1], first*keys->nb[1]);
        // Only the last slice is returned, so each brings the one before it into the graph.
        slice->src[1] = last;
        last = (cache.*build)(cparams, ctx, slice, ggml_view_1d(ctx, shifts, count, first*shifts->nb[0]), rest...);
    }
    return last;
}
