// deepseek41 picks in two levels: one indexer picks blocks of cells by their best score, and later ones pick cells
// within those blocks. Several matrices as large as the scores lie between each indexer and its top-k. This step
// computes them in slices.

#include "glue/graph/region.h"

#include <string_view>
#include <utility>

namespace topk {
namespace {

// The matrices that a slice may hold at once.
constexpr int64_t MATRICES = 3;
// With 64 heads each, so many queries still share each read of a key widely.
constexpr int64_t LEAST_QUERIES = 16;

bool is_rowwise(const ggml_tensor * node) {
    switch (node->op) {
        case GGML_OP_NONE: case GGML_OP_FILL: case GGML_OP_RESHAPE: case GGML_OP_VIEW: case GGML_OP_CONT: case GGML_OP_ADD:
        case GGML_OP_POOL_1D: case GGML_OP_SET_ROWS: case GGML_OP_REPEAT:
            return !is_persistent(node) && node->view_offs == 0 && is_known(node);
        case GGML_OP_CONCAT:
            return ggml_get_op_params_i32(node, 0) == 0 && is_known(node);
        default:
            return false;
    }
}

// Adds `node` and what it is made of, down to `scores`, inputs and earlier picks. False if one of them mixes rows.
bool match(region & found, ggml_tensor * node, ggml_tensor *& scores) {
    if (!node || found.has(node)) {
        return true;
    }
    if ((ggml_is_vector(node) && found.rows > 1) || !found.fits(node)) {
        return false;
    }
    if (node->type == GGML_TYPE_I32 || is_input(base_of(node))) {
        return true;
    }
    const auto matches = [&](ggml_tensor * source) { return match(found, source, scores); };
    if (ggml_topk_is_indexer(node) ? std::exchange(scores, node) != nullptr || !is_known(node)
                                   : !is_rowwise(node) || !std::all_of(std::begin(node->src), std::end(node->src), matches)) {
        return false;
    }
    found.nodes.push_back(node);
    return true;
}

// The library's node for `scores`, which can read its mask as bits. That mask is `whole`, from `first_row` on.
ggml_tensor * new_scores(graph_pass & pass, const ggml_tensor * scores, ggml_tensor * keys, ggml_tensor * whole, int64_t first_row) {
    ggml_tensor * sources[] = { scores->src[0], keys, scores->src[2], whole };
    ggml_tensor * ours      = ggml_topk_new_node(pass.ctx, ggml_topk_node::scores, scores->ne, sources, 4, GGML_TYPE_F32);
    ours->op_params[GGML_TOPK_NODE_FIRST_ROW] = (int32_t) first_row;
    return ours;
}

// Whether `node` adds the input that makes each query keep its newest block. That has a number for every block.
bool adds_pins(const ggml_tensor * node) {
    const ggml_tensor * pins = node->op == GGML_OP_ADD ? base_of(node->src[1]) : nullptr;
    return pins && is_input(pins) && pins->name == std::string_view("cand_pin") && pins->type == GGML_TYPE_F32 &&
           ggml_are_same_shape(pins, node) && ggml_is_contiguous(node->src[1]);
}

} // namespace

step_result rewrite_candidates(graph_pass & pass, ggml_tensor * top_k) {
    if (top_k->op != GGML_OP_TOP_K || top_k->src[0]->op != GGML_OP_ADD || !is_known(top_k)) {
        return {};
    }
    // Some of the nodes run the streams together, so with several a slice is of whole streams.
    const int     axis = top_k->ne[3] > 1 ? 3 : 1;
    region        found(top_k->ne[axis]);
    ggml_tensor * scores = nullptr;
    if (!match(found, top_k->src[0], scores) || !scores || scores->ne[axis] != found.rows || scores->src[3]->ne[axis] != found.rows) {
        return {};
    }
    found.nodes.push_back(top_k);

    const layer_devices devices = pass.devices();

    Scoring scoring = {};
    scoring.selects    = devices.take(top_k, scores) && ggml_backend_dev_supports_op(devices.own, scores);
    scoring.least_rows = axis == 1 ? LEAST_QUERIES : 1;
    scoring.rows       = found.rows;
    scoring.row_bytes  = MATRICES*ggml_nbytes(scores)/found.rows;
    scoring.budget     = ggml_topk_indexer_bytes();
    const Route route = ggml_topk_glue_route_scoring(scoring);
    if (route.outcome != Outcome::sliced) {
        return route.outcome;
    }
    pass.need_room();
    ggml_tensor * mask    = scores->src[3];
    ggml_tensor * ours    = new_scores(pass, scores, uncopied(scores->src[1]), mask, 0);
    const bool    is_ours = ggml_is_contiguous(mask) && devices.take(ours, scores);
    ggml_tensor * keys    = (is_ours ? ours : scores)->src[1];
    if (route.step >= found.rows) {
        // llama.cpp would convert all of a quantised cache's keys, and read a mapped one's over the link, even for one token.
        if (is_ours) {
            pass.replace(scores, ours);
        }
        return route.outcome;
    }

    pass.replace(top_k, pass.join_slices(axis, 0, found.rows, route.step, [&](int64_t first, int64_t count) {
        const int64_t first_row = first*ggml_nrows(scores)/found.rows;
        const auto    outside   = [&](const ggml_tensor * node, int i) {
            ggml_tensor * source = node == scores && i == 1 ? keys : node->src[i];
            const int     outer  = ggml_n_dims(source) - 1;
            const int64_t each   = source->ne[outer]/found.rows;
            return source == keys && axis == 1 ? keys : pass.shared(source, "slice", first*found.rows + count, [&] {
                return pass.slice(source, outer, first*each, count*each);
            });
        };
        ggml_tensor * own_scores = nullptr;
        return found.copy(pass, count, outside, [&](const ggml_tensor * node, ggml_tensor * copy) {
            if (node == scores) {
                return own_scores = is_ours ? new_scores(pass, copy, copy->src[1], mask, first_row) : copy;
            }
            if (adds_pins(node)) {
                copy->src[1] = pass.expand(base_of(node->src[1]), copy->src[0], first_row);
            }
            // A fill takes only its shape from its source. A leaf would hold memory from the start of the graph.
            if (node->op == GGML_OP_FILL && node->src[0]->op == GGML_OP_NONE && !node->view_src && node->type == GGML_TYPE_F32 && own_scores &&
                ggml_nelements(copy) <= ggml_nelements(own_scores)) {
                copy->src[0] = ggml_reshape(pass.ctx, ggml_view_1d(pass.ctx, own_scores, ggml_nelements(copy), 0), copy);
            }
            return copy;
        });
    }));
    pass.copied_readers[scores]++;
    return Outcome::sliced;
}

} // namespace topk
