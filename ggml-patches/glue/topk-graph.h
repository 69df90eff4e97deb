// The hooks of sparse attention.
#pragma once

#include <cstdint>

struct ggml_backend_sched;
struct llama_model;
struct llm_graph_params;

// Replaces what the library serves in a model's graph, which is built but not yet allocated.
void llama_topk_rewrite_graph(const llama_model & model, const llm_graph_params & params);

// True once after a graph that pooled a cache in slices. ggml then drops its plan of memory for one that only just
// fits, and would wait for the devices and plan again at every 256 cells, until the largest graph is reserved anew.
bool llama_topk_lost_plan(const ggml_backend_sched * sched);

// The nodes that the rewriting may add to a graph of up to `n_ubatch` tokens.
uint32_t llama_topk_extra_nodes(const llama_model & model, uint32_t n_ubatch);
