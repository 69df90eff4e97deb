// Starts a prompt's rows on their way to the card while earlier layers run.

#include "glue/graph/reads.h"

namespace topk {
namespace {

// What a GPU does on quantised weights while a byte crosses the link. Cards from an RTX 3060 on PCIe 3 to an H100 on
// PCIe 5 do a few thousand.
constexpr int64_t OPERATIONS_A_BYTE = 4000;

// The work that a prompt's rows can cross the link beside.
struct earlier_work {
    const ggml_tensor * first      = nullptr;
    int64_t             operations = 0;
};

// It goes back from `reader` to the last layer's staging, or to weights that take the link or lie on another device.
earlier_work work_before(const graph_pass & pass, const ggml_tensor * reader, const ggml_tensor * keys) {
    earlier_work work;
    for (auto node = std::find(pass.nodes().rbegin(), pass.nodes().rend(), reader) + 1; node != pass.nodes().rend(); node++) {
        const ggml_tensor * operand = (*node)->src[0];
        if (ggml_topk_is(*node, ggml_topk_node::indexer)) {
            // Its tensor cores are about four times as quick.
            work.operations += ggml_nelements(operand)*ggml_topk_indexer_cells(*node)/2;
        } else if (ggml_topk_reads_cells(*node) && std::any_of(std::begin((*node)->src), std::end((*node)->src), mapped_cache)) {
            break;
        } else if (operand && is_persistent(operand) && !is_cache(operand) && ((*node)->op == GGML_OP_MUL_MAT || (*node)->op == GGML_OP_MUL_MAT_ID)) {
            if (ggml_backend_buffer_get_type(base_of(operand)->buffer) != ggml_backend_buffer_get_type(keys->buffer)) {
                break;
            }
            work = { *node, work.operations + 2*operand->ne[0]*ggml_nelements(*node) };
        }
    }
    return work;
}

} // namespace

ggml_tensor * new_staging(graph_pass & pass, const picked_rows & rows, int64_t capacity, size_t bytes) {
    ggml_tensor * keys = base_of(rows.keys), * values = rows.values ? base_of(rows.values) : nullptr;
    tensors       places;
    for (const ggml_tensor * node : pass.nodes()) {
        if (node->view_src == keys && !ggml_topk_is_view(node)) {
            places.push_back(node->src[1]);
        }
    }
    const ggml_topk_line line      = line_of(rows);
    const earlier_work   work      = work_before(pass, rows.node, keys);
    const bool           has_whole = line == ggml_topk_line{ 0, keys->nb[1]/line.heads, values ? values->nb[1]/line.heads : 0, line.heads };
    if (!work.first || !has_whole || places.size() != 1 || places[0]->op != GGML_OP_NONE) {
        return pass.new_scratch(bytes);
    }
    const int64_t hidden = work.operations/OPERATIONS_A_BYTE/(line.bytes()*line.heads);
    ggml_tensor * node = ggml_topk_new_node(pass.ctx, ggml_topk_node::preload, { (int64_t) (bytes/sizeof(int32_t)), 1, 1, 1 }, { places[0], keys, values });
    node->op_params[GGML_TOPK_NODE_CAPACITY]  = (int32_t) capacity;
    node->op_params[GGML_TOPK_NODE_STREAM]    = (int32_t) (rows.keys->view_offs/keys->nb[2]);
    node->op_params[GGML_TOPK_NODE_HEADS]     = (int32_t) line.heads;
    node->op_params[GGML_TOPK_NODE_PRELOADED] = pass.batch.is_small() ? 0 : (int32_t) std::min({ hidden, capacity/line.heads, rows.keys->ne[2] });
    pass.start_before(work.first, node);
    return node;
}

} // namespace topk
