// The hooks that run the pass over llama.cpp's graphs.
#pragma once

#include <cstdint>

struct ggml_backend_buffer_type;
struct llama_context;
struct llama_memory_context_i;
struct llama_model;
struct llm_graph_params;
class llm_graph_result;

// Whether the pass runs over this model's graphs.
bool llama_topk_rewrites(const llama_model & model);

// Whether the device of that memory runs the library.
bool llama_topk_runs_in(ggml_backend_buffer_type * type);

// Replaces what the library serves in a model's graph, which is built but not yet allocated.
void llama_topk_rewrite_graph(const llama_model & model, const llm_graph_params & params);

// Logs what was done to the graph of a whole batch in a full cache, once memory is reserved for it. A graph that is only
// tried, as by --fit, is not reported.
void llama_topk_report_graph(const llama_context & context, const llm_graph_result & graph, uint32_t n_tokens, bool only_tried);

// After a graph that pooled a cache in slices, ggml drops its plan of memory for one that only just fits. It would wait
// for the devices and plan again at every 256 cells, so this reserves the largest graph anew.
void llama_topk_restore_plan(llama_context & context);

// A batch of up to 32 tokens has another graph, in which deepseek41 gathers by itself. llama.cpp counts on a whole
// batch needing more, which no longer holds. So this reserves such a graph before that of a whole batch.
void llama_topk_reserve_small_batch(llama_context & context, uint32_t n_tokens, uint32_t n_seqs, const llama_memory_context_i * memory, bool only_tried);

// Adds the nodes that slices may need in a graph of up to `n_ubatch` tokens.
void llama_topk_add_nodes(uint32_t & n_nodes, const llama_model & model, uint32_t n_ubatch);
