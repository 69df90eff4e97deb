// After an edit or a restore, llama.cpp pools a whole cache's keys again in one go, which takes several f32 copies of
// them. This step pools them in slices, and a hook has llama.cpp reserve room for only one slice.

#include "topk-graph-pass.h"

#include <utility>

namespace topk {
namespace {

ggml_tensor * base_of(ggml_tensor * tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
}

// The nodes from a gather of the cache's rows to `write`, which stores one row for each pool in that cache.
// The outermost axis of each is a multiple of the pools.
class pooling {
public:
    explicit pooling(ggml_tensor * write) : write(write), pools(write->src[1]->ne[0]) {}

    ggml_tensor * const write;
    const int64_t       pools;
    ggml_tensor *       gather = nullptr;
    tensors             nodes; // each after its sources

    bool match(ggml_tensor * node) {
        if (!node || is_persistent(node) || std::count(nodes.begin(), nodes.end(), node)) {
            return true;
        }
        if (node->ne[ggml_n_dims(node) - 1] % pools != 0 || !match_sources(node)) {
            return false;
        }
        nodes.push_back(node);
        return true;
    }

    // Makes the write of `count` pools. It follows `earlier`, so that it can reuse that slice's memory.
    ggml_tensor * slice(graph_pass & pass, int64_t first, int64_t count, ggml_tensor * earlier) const {
        // `input` is `sections` arrays, each with as many numbers for every pool.
        const auto part = [&](ggml_tensor * input, int64_t sections) {
            return pass.shared(input, "pools", first, [&] {
                const int64_t each = ggml_nelements(input)/sections/pools;
                const size_t  size = each*ggml_element_size(input);
                ggml_tensor * view = ggml_view_2d(pass.ctx, input, count*each, sections, pools*size, first*size);
                return sections > 1 ? ggml_cont_1d(pass.ctx, view, ggml_nelements(view)) : view;
            });
        };
        std::map<const ggml_tensor *, ggml_tensor *> copies;
        for (const ggml_tensor * node : nodes) {
            ggml_tensor * copy = copies[node] = pass.duplicate(node);
            const int     axis = ggml_n_dims(node) - 1;
            copy->ne[axis] = node->ne[axis]/pools*count;
            std::fill(copy->nb + axis + 1, std::end(copy->nb), copy->nb[axis]*copy->ne[axis]);
            for (ggml_tensor *& source : copy->src) {
                source = copies.count(source) ? copies[source] : source;
            }
            copy->view_src = node->view_src ? copies.at(node->view_src) : nullptr;
            if (node->op == GGML_OP_ROPE) {
                copy->src[1] = part(node->src[1], node->src[1]->ne[0]/pools);
            }
        }
        ggml_tensor * rows = copies[gather];
        rows->src[1] = part(gather->src[1], 1);
        if (earlier) {
            rows->src[0]         = pass.duplicate(gather->src[0]);
            rows->src[0]->src[0] = earlier;
        }
        return ggml_set_rows(pass.ctx, write->src[2], copies[write->src[0]], part(write->src[1], 1));
    }

private:
    bool match_sources(ggml_tensor * node) {
        switch (node->op) {
            case GGML_OP_GET_ROWS:
                return !std::exchange(gather, node) && node->src[0]->op == GGML_OP_VIEW && base_of(node->src[0]) == base_of(write) &&
                       is_input(base_of(node->src[1])) && ggml_is_vector(node->src[1]);
            case GGML_OP_ROPE:
                return is_input(node->src[1]) && match(node->src[0]) && match(node->src[2]);
            case GGML_OP_RESHAPE: case GGML_OP_VIEW: case GGML_OP_PERMUTE: case GGML_OP_CONT: case GGML_OP_ADD: case GGML_OP_MUL:
            case GGML_OP_SCALE: case GGML_OP_RMS_NORM: case GGML_OP_SOFT_MAX: case GGML_OP_SUM_ROWS:
                return std::all_of(std::begin(node->src), std::end(node->src), [&](ggml_tensor * source) { return match(source); });
            default:
                return false;
        }
    }
};

} // namespace

const char * rewrite_pooling(graph_pass & pass, ggml_tensor * node) {
    if (node->op != GGML_OP_SET_ROWS || !is_persistent(node) || !is_input(node->src[1]) || node->src[1]->ne[0] == 1) {
        return nullptr;
    }
    pooling found(node);
    if (!found.match(node->src[0]) || !found.gather) {
        return nullptr;
    }
    const int64_t step = ggml_topk_pools_at_once(ggml_nrows(node), found.gather->ne[1]/found.pools);
    if (step >= found.pools || !pass.has_room_for(divide_up(found.pools, step)*(found.nodes.size() + 8))) {
        return nullptr;
    }
    ggml_tensor * last = nullptr;
    for (int64_t first = 0; first < found.pools; first += step) {
        last = found.slice(pass, first, std::min(step, found.pools - first), last);
    }
    std::copy(std::begin(last->src), std::end(last->src), node->src);
    return "in slices";
}

} // namespace topk
