// The hooks of sparse attention.
#pragma once

#include <cstdint>

struct llama_model;
struct llm_graph_params;

// Replaces what the library serves in a model's graph, which is built but not yet allocated.
void llama_topk_rewrite_graph(const llama_model & model, const llm_graph_params & params);

// The nodes that the rewriting may add to a graph of up to `n_ubatch` tokens.
uint32_t llama_topk_extra_nodes(const llama_model & model, uint32_t n_ubatch);
