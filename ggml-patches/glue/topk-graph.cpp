// One pass over every model's graph. Unlike a backend's fusion it runs before allocation, so a tensor that it drops
// takes no memory.

#include "topk-graph.h"

#include "llama-graph.h"
#include "llama-model.h"
#include "topk-graph-match.h"
#include "topk-uploads.h"

#include <mutex>
#include <set>
#include <string_view>

namespace topk {
namespace {

// From this many tokens on, ggml's GPU backends take over the work of a layer on the CPU.
constexpr uint32_t OFFLOAD_TOKENS = 32;

// llama.cpp names a layer's tensors "name-LAYER". An unnamed one is in the layer of the one before it.
int layer_of(const graph_pass & pass) {
    for (size_t i = pass.place + 1; i-- > 0;) {
        if (const char * dash = strrchr(pass.nodes()[i]->name, '-'); dash && isdigit((unsigned char) dash[1])) {
            return atoi(dash + 1);
        }
    }
    return 0;
}

layer_devices devices_of(int layer, const llama_model & model, const llm_graph_params & params) {
    layer_devices devices;
    devices.own = layer < (int) model.layers.size() ? model.dev_layer(layer) : nullptr;
    if (is_host(devices.own) && params.ubatch.n_tokens >= OFFLOAD_TOKENS) {
        for (int i = 0; i < ggml_backend_sched_get_n_backends(params.sched); i++) {
            ggml_backend_dev_t device = ggml_backend_get_device(ggml_backend_sched_get_backend(params.sched, i));
            if (!is_host(device)) {
                devices.helpers.push_back(device);
            }
        }
    }
    return devices;
}

// The places of the nodes that a step may replace. Walking all nodes is most of the pass's time, so it is done once.
// Empty if the graph picks nothing, or is trained: the library's nodes have no gradients.
std::vector<size_t> find_subjects(const ggml_cgraph * graph) {
    std::vector<size_t> places;
    bool                picks = false;
    for (int i = 0; i < graph->n_nodes; i++) {
        const ggml_tensor * node = graph->nodes[i];
        if (node->flags & GGML_TENSOR_FLAG_PARAM) {
            return {};
        }
        picks |= node->op == GGML_OP_TOP_K;
        const bool pools = node->op == GGML_OP_SET_ROWS || node->op == GGML_OP_SCALE;
        if ((node->op == GGML_OP_TOP_K || ends_attention(node) || pools) && (node->flags & GGML_TENSOR_FLAG_COMPUTE)) {
            places.push_back(i);
        }
    }
    return picks ? places : std::vector<size_t>();
}

// Returns a step's outcomes, as in "3 fused, 1 left alone (why)".
std::string run_step(graph_pass & pass, const std::vector<size_t> & subjects, const char * (*step)(graph_pass &, ggml_tensor *)) {
    std::map<std::string_view, int> outcomes;
    for (const size_t place : subjects) {
        pass.place = place;
        if (const char * outcome = step(pass, pass.nodes()[place])) {
            outcomes[outcome]++;
        }
    }
    std::string text;
    for (const auto & [outcome, count] : outcomes) {
        text.append(text.empty() ? "" : ", ").append(std::to_string(count)).append(" ").append(outcome);
    }
    return text;
}

// A set that all contexts share.
template <typename Item>
class locked_set {
public:
    // Both return whether the set changed.
    bool insert(const Item & item) { const std::lock_guard<std::mutex> lock(mutex); return items.insert(item).second; }
    bool erase(const Item & item)  { const std::lock_guard<std::mutex> lock(mutex); return items.erase(item) > 0; }

private:
    std::mutex     mutex;
    std::set<Item> items;
};

locked_set<std::string>                logged_lines;
locked_set<const ggml_backend_sched *> lost_plans;

} // namespace
} // namespace topk

void llama_topk_rewrite_graph(const llama_model & model, const llm_graph_params & params) {
    ggml_cgraph * graph = params.res->get_gf();
    // With auto_fa, llama.cpp builds the graph only to see whether the devices have ggml's flash attention.
    const auto subjects = ggml_topk_enabled() && !params.cparams.auto_fa ? topk::find_subjects(graph) : std::vector<size_t>();
    if (subjects.empty()) {
        return;
    }
    topk::graph_pass pass(params.res->get_ctx(), graph);
    pass.devices = [&] { return topk::devices_of(topk::layer_of(pass), model, params); };

    std::string line;
    const auto  run = [&](const char * title, auto step) {
        const std::string outcomes = topk::run_step(pass, subjects, step);
        if (!outcomes.empty()) {
            line.append(line.empty() ? "" : "; ").append(title).append(": ").append(outcomes);
        }
        return !outcomes.empty();
    };
    run("candidate blocks", topk::rewrite_candidates);
    run("indexers", topk::rewrite_indexer);
    run("sparse attention", topk::rewrite_attention);
    run("attention to a compressed cache", topk::rewrite_dense_attention);
#ifdef GGML_TOPK_POOLS
    pass.pool_size = (int) model.hparams.indexer_kpool;
    if (pass.pool_size && run("pooling", topk::rewrite_pooling)) {
        topk::lost_plans.insert(params.sched);
    } else if (pass.pool_size) {
        run("means of pools", topk::rewrite_pool_mean);
    }
#endif
    if (line.empty()) {
        return;
    }
    pass.commit();
#ifdef GGML_TOPK_MASK_BITS
    // the hooks know only causal masks, and a bit cannot hold ALiBi's terms
    if (params.cparams.causal_attn && !model.hparams.use_alibi) {
        topk::pack_masks(pass);
    }
#endif
    for (int i = 0; i < graph->n_leafs; i++) {
        if (topk::is_input(graph->leafs[i])) {
            graph->leafs[i]->flags |= GGML_TOPK_QUEUED_INPUT;
        }
    }
    // Graphs are built again and again, so each line is logged only once.
    if (topk::logged_lines.insert(line)) {
        GGML_LOG_INFO("ggml-topk: %s\n", line.c_str());
    }

    // llama.cpp turns off a fused op of its own if one of these nodes is not on its layer's device.
    auto & probed = params.res->fused_nodes;
    probed.erase(std::remove_if(probed.begin(), probed.end(), [&](const auto & node) { return !pass.contains(node.tensor); }), probed.end());
}

bool llama_topk_lost_plan(const ggml_backend_sched * sched) {
    return topk::lost_plans.erase(sched);
}

uint32_t llama_topk_extra_nodes(const llama_model & model, uint32_t n_ubatch) {
    if (model.hparams.indexer_top_k == 0 || !ggml_topk_enabled()) {
        return 0;
    }
    const int64_t slices = std::clamp(topk::divide_up(n_ubatch, topk::MIN_SLICE_QUERIES) + 1, GGML_TOPK_POOL_SLICES, topk::MAX_SLICES);
    // Each node enlarges the tables that ggml clears for every graph, so recurrent layers get none.
    const int64_t layers = std::count_if(model.layers.begin(), model.layers.end(), [](const llama_layer & layer) { return !layer.ssm_a; });
    return (uint32_t) (layers*slices*(topk::SCORE_SLICE_TENSORS + topk::GATHER_SLICE_TENSORS));
}
