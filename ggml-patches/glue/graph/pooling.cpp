// After an edit or a restore, llama.cpp pools a whole cache's keys again in one go, which takes several f32 copies of
// them. This step pools them in slices, and a hook has llama.cpp reserve room for only one slice.

#include "glue/graph/region.h"

#include <utility>

namespace topk {
namespace {

// Adds `node` and what it is made of, down to the weights and one `gather`. False if one of them mixes pools.
bool match(region & found, ggml_tensor * node, ggml_tensor *& gather) {
    if (!node || is_persistent(node) || found.has(node)) {
        return true;
    }
    const auto matches = [&](ggml_tensor * source) { return match(found, source, gather); };
    bool       known   = false;
    switch (node->op) {
        case GGML_OP_GET_ROWS:
            known = !std::exchange(gather, node) && node->src[0]->op == GGML_OP_VIEW && is_input(base_of(node->src[1])) && ggml_is_vector(node->src[1]);
            break;
        case GGML_OP_ROPE:
            known = is_input(node->src[1]) && matches(node->src[0]) && matches(node->src[2]);
            break;
        case GGML_OP_RESHAPE: case GGML_OP_VIEW: case GGML_OP_PERMUTE: case GGML_OP_CONT: case GGML_OP_ADD: case GGML_OP_MUL:
        case GGML_OP_SCALE: case GGML_OP_RMS_NORM: case GGML_OP_SOFT_MAX: case GGML_OP_SUM_ROWS:
            known = std::all_of(std::begin(node->src), std::end(node->src), matches);
            break;
        default:
            break;
    }
    found.nodes.push_back(node);
    return known && is_known(node) && found.fits(node);
}

} // namespace

step_result rewrite_pooling(graph_pass & pass, ggml_tensor * write) {
    if (!pass.batch.pool_size || write->op != GGML_OP_SET_ROWS || !is_known(write) || !is_persistent(write) || !is_input(write->src[1])) {
        return {};
    }
    const int64_t pools = write->src[1]->ne[0];
    const int64_t step  = ggml_topk_glue_pools_at_once(ggml_nrows(write), pass.batch.pool_size, ggml_topk_indexer_bytes());
    region        found(pools);
    ggml_tensor * gather = nullptr;
    if (step >= pools || !match(found, write->src[0], gather) || !gather || base_of(gather->src[0]) != base_of(write)) {
        return {};
    }

    ggml_tensor * written = nullptr;
    for (int64_t first = 0; first < pools; first += step) {
        const int64_t count = std::min(step, pools - first);
        // `input` is `sections` arrays, each with as many numbers for every pool.
        const auto part = [&](ggml_tensor * input, int64_t sections) {
            return pass.shared(input, "pools", first, [&] {
                const int64_t each = ggml_nelements(input)/sections/pools;
                const size_t  size = each*ggml_element_size(input);
                ggml_tensor * view = ggml_view_2d(pass.ctx, input, count*each, sections, pools*size, first*size);
                return sections > 1 ? ggml_cont_1d(pass.ctx, view, ggml_nelements(view)) : view;
            });
        };
        ggml_tensor * keys = found.copy(pass, count, [&](const ggml_tensor * node, int i) {
            ggml_tensor * source = node->src[i];
            if (!is_persistent(source)) {
                return part(source, node == gather ? 1 : source->ne[0]/pools);
            }
            // Reading the cache through the last slice's write puts this slice after it, in the same memory.
            if (node == gather && written) {
                source         = pass.copy_of(source);
                source->src[0] = written;
            }
            return source;
        });
        written = ggml_set_rows(pass.ctx, write->src[2], keys, part(write->src[1], 1));
    }
    pass.replace(write, written);
    return Outcome::sliced;
}

} // namespace topk
