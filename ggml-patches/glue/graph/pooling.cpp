// After an edit or a restore, llama.cpp pools a whole cache's keys again in one go, which takes several f32 copies of
// them. This step pools them in slices, and a hook has llama.cpp reserve room for only one slice.

#include "glue/graph/pass.h"

#include <algorithm>
#include <utility>

namespace topk {
namespace {

// Nodes that treat each of their rows on its own, so that a copy of them can compute a slice of the rows. A row is a
// pool, and the outermost axis of each node is a multiple of the rows.
struct region {
    int64_t rows;
    tensors nodes = {}; // each after its sources

    bool has(const ggml_tensor * node) const { return std::count(nodes.begin(), nodes.end(), node); }
    bool fits(const ggml_tensor * node) const { return node->ne[ggml_n_dims(node) - 1] % rows == 0; }

    // Returns the last node's copy for `count` rows. outside(node, i) gives each source that is not in the region.
    template <typename Outside>
    ggml_tensor * copy(graph_pass & pass, int64_t count, Outside outside) const {
        std::map<const ggml_tensor *, ggml_tensor *> copies;
        for (const ggml_tensor * node : nodes) {
            ggml_tensor * copy = pass.copy_of(node);
            const int     axis = ggml_n_dims(node) - 1;
            copy->ne[axis] = node->ne[axis]/rows*count;
            std::fill(copy->nb + axis + 1, std::end(copy->nb), copy->nb[axis]*copy->ne[axis]);
            for (int i = 0; i < GGML_MAX_SRC; i++) {
                copy->src[i] = !node->src[i] ? nullptr : has(node->src[i]) ? copies[node->src[i]] : outside(node, i);
            }
            copy->view_src = node->view_src ? copies.at(node->view_src) : nullptr;
            copies[node]   = copy;
        }
        return copies[nodes.back()];
    }
};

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
    const int64_t pools  = write->src[1]->ne[0];
    const int64_t step   = ggml_topk_glue_pools_at_once(ggml_nrows(write), pass.batch.pool_size, ggml_topk_indexer_bytes());
    region        found  = { pools };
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
