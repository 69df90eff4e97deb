// Preloaded into one of llama.cpp's programs, this adds the stand-in devices, and plants the fault that FAULT names.
#include "llama.h"
#include "stand-in.h"

#include <dlfcn.h>

static bool is_fault(const char * name) { return getenv("FAULT") && strcmp(getenv("FAULT"), name) == 0; }

template <typename Function> static Function * original(Function *, const char * name) { return reinterpret_cast<Function *>(dlsym(RTLD_NEXT, name)); }

static void spoil(ggml_tensor * node) {
    if (!ggml_topk_is(node, ggml_topk_node::attend)) return;
    auto params = ggml_topk_attention_params::of(node);
    if (is_fault("scale")) params.scale = -std::abs(params.scale);
    if (is_fault("picks")) params.lists[0].picks = 0; // the first cells, in their place
    params.store_in(node);
}

extern "C" {

void llama_backend_init() {
    stand_in::add_devices();
    original(llama_backend_init, __func__)();
}

ggml_status ggml_backend_sched_graph_compute_async(ggml_backend_sched_t sched, ggml_cgraph * graph) {
    if (is_fault("abort") && !ggml_topk_enabled() && graph->nodes[0]->ne[1] > 200) GGML_ABORT("out of memory");
    std::for_each(graph->nodes, graph->nodes + graph->n_nodes, spoil);
    return original(ggml_backend_sched_graph_compute_async, __func__)(sched, graph);
}

llama_context * llama_init_from_model(llama_model * model, llama_context_params params) {
    if (is_fault("full") && !ggml_topk_enabled() && params.n_ctx > 1024) return nullptr;
    return original(llama_init_from_model, __func__)(model, params);
}

// The patched sampler starts from another seed.
llama_sampler * llama_sampler_init_dist(uint32_t seed) {
    static int made = 0;
    return original(llama_sampler_init_dist, __func__)(seed + (is_fault("draw") && made++ % 2 == 0));
}

}
