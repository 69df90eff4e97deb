// The hook at the end of llama_model::build_graph.
#pragma once

struct llama_model;
struct llm_graph_params;

// Replaces what the library serves in a model's graph, which is built but not yet allocated.
void llama_topk_rewrite_graph(const llama_model & model, const llm_graph_params & params);
