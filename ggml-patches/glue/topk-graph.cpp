// One pass over every model's graph. Unlike a backend's fusion it runs before allocation, so a tensor that it drops
// takes no memory.

#include "topk-graph.h"

#include "llama-graph.h"
#include "llama-model.h"
#include "topk-node.h"

#include <algorithm>
#include <cstring>
#include <unordered_map>
#include <vector>

namespace {

using tensors = std::vector<ggml_tensor *>;

// A graph that can be edited, and knows which nodes read each tensor.
class graph_editor {
public:
    explicit graph_editor(ggml_cgraph * graph) : graph(graph) {
        for (int i = 0; i < graph->n_nodes; i++) {
            for (ggml_tensor * source : graph->nodes[i]->src) {
                if (source) {
                    readers[source].push_back(graph->nodes[i]);
                }
            }
        }
    }

    const tensors & readers_of(const ggml_tensor * tensor) { return readers[tensor]; }

    // Makes every reader of `node` read `heir`, which has the same shape, and drops `node`.
    void replace(ggml_tensor * node, ggml_tensor * heir) {
        for (ggml_tensor * reader : readers[node]) {
            std::replace(std::begin(reader->src), std::end(reader->src), node, heir);
        }
        readers[heir] = std::move(readers[node]);
        // ggml's own fusions count on this
        graph->use_counts[ggml_hash_find(&graph->visited_hash_set, heir)] = (int32_t) readers[heir].size();

        graph->n_nodes = (int) (std::remove(graph->nodes, graph->nodes + graph->n_nodes, node) - graph->nodes);
        for (int i = 0; i < graph->n_nodes; i++) {
            if (graph->nodes[i]->view_src == node) {
                graph->nodes[i]->view_src = heir;
            }
        }
    }

private:
    ggml_cgraph *                                    graph;
    std::unordered_map<const ggml_tensor *, tensors> readers;
};

// llama.cpp names a layer's tensors "name-LAYER". An unnamed one is in the layer of its first source.
int layer_of(const ggml_tensor * tensor) {
    for (; tensor; tensor = tensor->src[0]) {
        const char * dash = strrchr(tensor->name, '-');
        if (dash && isdigit((unsigned char) dash[1])) {
            return atoi(dash + 1);
        }
    }
    return -1;
}

// Whether `fused` may take the place of `scores` in a layer on `device`.
bool may_run(ggml_backend_sched_t sched, ggml_backend_dev_t device, const ggml_tensor * scores, const ggml_tensor * fused) {
    // a CPU layer's large batches go to any GPU that can score them, and must not be held back
    const bool on_cpu = ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
    for (int i = 0; on_cpu && i < ggml_backend_sched_get_n_backends(sched); i++) {
        ggml_backend_dev_t helper = ggml_backend_get_device(ggml_backend_sched_get_backend(sched, i));
        if (ggml_backend_dev_supports_op(helper, scores) && !ggml_topk_runs_on(helper, fused)) {
            return false;
        }
    }
    return ggml_topk_runs_on(device, fused);
}

// ggml_top_k_mask takes the scores only to skip the picks at -inf. It skips a pick of -1 too.
constexpr int MASK_PICKS = 1, MASK_SCORES = 2;

// Replaces `top_k` of a lightning indexer, and the indexer, by one node, if nothing else needs the scores.
void fuse_indexer(graph_editor & graph, ggml_tensor * top_k, const llama_model & model, const llm_graph_params & params) {
    static const ggml_op top_k_mask = ggml_topk_op_named("TOP_K_MASK");
    ggml_tensor *        scores     = top_k->src[0];

    const auto skips_masked_picks = [&](const ggml_tensor * node) {
        return node->op == top_k_mask && node->src[MASK_PICKS] == top_k && node->src[MASK_SCORES] == scores;
    };
    const tensors pick_readers = graph.readers_of(top_k);
    const bool    drop_masked  = !pick_readers.empty() && std::all_of(pick_readers.begin(), pick_readers.end(), skips_masked_picks);
    const bool    unshared     = graph.readers_of(scores).size() == 1 + (drop_masked ? pick_readers.size() : 0);
    const int     layer        = layer_of(scores);
    if (!unshared || ((scores->flags | top_k->flags) & GGML_TENSOR_FLAG_OUTPUT) || layer < 0) {
        return;
    }

    ggml_tensor * fused = ggml_topk_new_indexer(params.res->get_ctx(), scores, top_k->ne[0], drop_masked);
    if (!may_run(params.sched, model.dev_layer(layer), scores, fused)) {
        return;
    }
    for (ggml_tensor * mask : drop_masked ? pick_readers : tensors()) {
        mask->src[MASK_SCORES] = nullptr;
    }
    // The fused node takes over the indexer's tensor, because some releases look up that tensor's device to learn
    // whether they may use the indexer at all.
    fused->flags = scores->flags;
    *scores      = *ggml_set_name(fused, *top_k->name ? top_k->name : scores->name);
    graph.replace(top_k, scores);
}

} // namespace

void llama_topk_rewrite_graph(const llama_model & model, const llm_graph_params & params) {
    ggml_cgraph * built = params.res->get_gf();

    tensors selections;
    std::copy_if(built->nodes, built->nodes + built->n_nodes, std::back_inserter(selections), [](const ggml_tensor * node) {
        return node->op == GGML_OP_TOP_K && ggml_topk_is_indexer(node->src[0]);
    });
    if (selections.empty() || !ggml_topk_enabled()) {
        return;
    }
    graph_editor graph(built);
    for (ggml_tensor * top_k : selections) {
        fuse_indexer(graph, top_k, model, params);
    }
}
