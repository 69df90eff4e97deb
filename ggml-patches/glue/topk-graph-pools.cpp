// The nodes that pool an indexer's keys.

#include "topk-graph-region.h"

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
    return known && found.fits(node);
}

// If `sum` adds up members 0 to `last` of each pool, as cont(m0) + m1 + ..., returns [size, members, pools]. Else null.
ggml_tensor * summed_members(const ggml_tensor * sum, int64_t last) {
    if (sum->op != (last > 0 ? GGML_OP_ADD : GGML_OP_CONT)) {
        return nullptr;
    }
    const ggml_tensor * member = sum->src[last > 0];
    ggml_tensor *       all    = member->op == GGML_OP_VIEW ? member->src[0] : nullptr;
    const bool is_member = all && ggml_is_matrix(member) && member->ne[0] == all->ne[0] && member->ne[1] == all->ne[2] &&
                           member->nb[1] == all->nb[2] && member->view_offs == all->view_offs + last*all->nb[1];
    return is_member && (last == 0 || summed_members(sum->src[0], last - 1) == all) ? all : nullptr;
}

} // namespace

// After an edit or a restore, llama.cpp pools a whole cache's keys again in one go, which takes several f32 copies of
// them. This step pools them in slices, and a hook has llama.cpp reserve room for only one slice.
const char * rewrite_pooling(graph_pass & pass, ggml_tensor * write) {
    if (write->op != GGML_OP_SET_ROWS || !is_persistent(write) || !is_input(write->src[1])) {
        return nullptr;
    }
    const int64_t pools = write->src[1]->ne[0], step = ggml_topk_pools_at_once(ggml_nrows(write), pass.pool_size);
    region        found(pools);
    ggml_tensor * gather = nullptr;
    if (step >= pools || !match(found, write->src[0], gather) || !gather || base_of(gather->src[0]) != base_of(write)) {
        return nullptr;
    }
    if (!pass.has_room_for(divide_up(pools, step)*(found.nodes.size() + 8))) {
        return nullptr;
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
                source         = pass.duplicate(source);
                source->src[0] = written;
            }
            return source;
        });
        written = ggml_set_rows(pass.ctx, write->src[2], keys, part(write->src[1], 1));
    }
    std::copy(std::begin(written->src), std::end(written->src), pass.edit_sources(write));
    return "in slices";
}

// qwen4exp takes a pool's mean with a launch for each member. In a small batch, launches set a GPU's pace.
const char * rewrite_pool_mean(graph_pass & pass, ggml_tensor * scale) {
    const int     size = pass.pool_size;
    ggml_tensor * all  = scale->op == GGML_OP_SCALE ? summed_members(scale->src[0], size - 1) : nullptr;

    const bool is_mean = all && all->op == GGML_OP_RESHAPE && all->src[0]->op == GGML_OP_GET_ROWS && all->ne[1] == size && ggml_is_3d(all) &&
                         ggml_get_op_params_f32(scale, 0) == 1.0f/size && ggml_get_op_params_f32(scale, 1) == 0.0f;
    if (!is_mean || !pass.has_room_for(2)) {
        return nullptr;
    }
    // On the CPU, one thread would do it all.
    ggml_backend_dev_t device = pass.devices().own;
    if (!ggml_topk_runs_node_of(device) || (is_host(device) && ggml_topk_setting_attention.get() != GGML_TOPK_ATTEND_ALWAYS)) {
        return nullptr;
    }
    pass.replace(scale, ggml_reshape(pass.ctx, ggml_pool_2d(pass.ctx, all, GGML_OP_POOL_AVG, 1, size, 1, size, 0, 0), scale));
    return "in one node";
}

} // namespace topk
