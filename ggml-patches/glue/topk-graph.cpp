// One pass over every model's graph. Unlike a backend's fusion it runs before allocation, so a tensor that it drops
// takes no memory.

#include "topk-graph.h"

#include "llama-graph.h"
#include "llama-model.h"
#include "topk-graph-pass.h"

#include <mutex>
#include <set>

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

// Runs a step on every node that is computed. Returns its outcomes, as in "3 fused, 1 left alone (why)".
std::string run_step(graph_pass & pass, const char * (*step)(graph_pass &, ggml_tensor *)) {
    std::map<std::string, int> outcomes;
    for (size_t i = 0; i < pass.nodes().size(); i++) {
        ggml_tensor * node = pass.nodes()[i];
        pass.place         = i;
        if (const char * outcome = node->flags & GGML_TENSOR_FLAG_COMPUTE ? step(pass, node) : nullptr) {
            outcomes[outcome]++;
        }
    }
    std::string text;
    for (const auto & [outcome, count] : outcomes) {
        text += (text.empty() ? "" : ", ") + std::to_string(count) + " " + outcome;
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

    const auto selects    = [](const ggml_tensor * node) { return node->op == GGML_OP_TOP_K; };
    const auto is_trained = [](const ggml_tensor * node) { return (node->flags & GGML_TENSOR_FLAG_PARAM) != 0; };
    ggml_tensor ** end    = graph->nodes + graph->n_nodes;
    // With auto_fa, llama.cpp builds the graph only to see whether the devices have ggml's flash attention.
    // The library's nodes have no gradients.
    if (std::none_of(graph->nodes, end, selects) || params.cparams.auto_fa || std::any_of(graph->nodes, end, is_trained) ||
            !ggml_topk_enabled()) {
        return;
    }
    topk::graph_pass pass(params.res->get_ctx(), graph);
    pass.devices = [&] { return topk::devices_of(topk::layer_of(pass), model, params); };

    std::string line;
    const auto  run = [&](const std::string & subject, auto step) {
        const std::string outcomes = topk::run_step(pass, step);
        if (!outcomes.empty()) {
            line += (line.empty() ? "" : "; ") + subject + ": " + outcomes;
        }
        return !outcomes.empty();
    };
    run("candidate blocks", topk::rewrite_candidates);
    run("indexers", topk::rewrite_indexer);
    run("sparse attention", topk::rewrite_attention);
    run("attention to a compressed cache", topk::rewrite_dense_attention);
    [[maybe_unused]] bool has_pools = false;
#ifdef GGML_TOPK_POOLS
    has_pools = model.hparams.indexer_kpool > 0;
    if (has_pools && run("pooling", topk::rewrite_pooling)) {
        topk::lost_plans.insert(params.sched);
    }
#endif
    if (line.empty()) {
        return;
    }
    pass.commit();
#ifdef GGML_TOPK_MASK_BITS
    // the hooks know only causal masks, and a bit cannot hold ALiBi's terms
    if (params.cparams.causal_attn && !model.hparams.use_alibi) {
        topk::pack_masks(pass, has_pools);
    }
#endif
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
    const int64_t slices = std::min(topk::divide_up(n_ubatch, topk::MIN_SLICE_QUERIES) + 1, topk::MAX_SLICES);
    return (uint32_t) (model.layers.size()*slices*(topk::SCORE_SLICE_TENSORS + topk::GATHER_SLICE_TENSORS));
}
