// deepseek41 picks in two levels: one indexer picks blocks of cells by their best score, and later ones pick cells
// within those blocks. Several matrices as large as the scores lie between each indexer and its top-k. This step
// computes them in slices.

#include "glue/graph/region.h"

#include <utility>

namespace topk {
namespace {

// The matrices that a slice may hold at once.
constexpr int64_t MATRICES = 3;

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
    if (ggml_is_vector(node) || !found.fits(node)) {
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
    scoring.selects          = devices.take(top_k, scores) && ggml_backend_dev_supports_op(devices.own, scores);
    scoring.rows_are_queries = axis == 1;
    scoring.rows             = found.rows;
    scoring.row_bytes        = MATRICES*ggml_nbytes(scores)/found.rows;
    scoring.budget           = ggml_topk_indexer_bytes();
    const Route route = ggml_topk_glue_route_scoring(scoring);
    if (route.outcome != Outcome::sliced || route.step >= found.rows) {
        return route.outcome;
    }
    ggml_tensor * in_place = pass.copy_of(scores);
    in_place->src[1]       = uncopied(scores->src[1]);
    ggml_tensor * keys     = (ggml_topk_runs_on(devices.own, in_place) && devices.helpers.empty() ? in_place : scores)->src[1];

    pass.replace(top_k, pass.join_slices(axis, 0, found.rows, route.step, [&](int64_t first, int64_t count) {
        return found.copy(pass, count, [&](const ggml_tensor * node, int i) {
            ggml_tensor * source = node == scores && i == 1 ? keys : node->src[i];
            const int     outer  = ggml_n_dims(source) - 1;
            const int64_t each   = source->ne[outer]/found.rows;
            return source == keys && axis == 1 ? keys : pass.shared(source, "slice", first*found.rows + count, [&] {
                return pass.slice(source, outer, first*each, count*each);
            });
        });
    }));
    pass.copied_readers[scores]++;
    return Outcome::sliced;
}

} // namespace topk
