// What the hooks in llama.cpp's graphs and caches call.
#pragma once

#include "ggml-cpp.h"
#include "llama-graph.h"

#include <map>
#include <optional>

struct llama_model;
struct llm_attn_mask;
class llama_kv_cells;
class llama_kv_cache_msa;

// ==== The pass: graph.cpp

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

// ==== Masks: masks.cpp, and blocks.cpp for MiniMax M3. A hook fills the bits of a mask at once, where llama.cpp would fill
// 16 for each cell and token. It returns true if llama.cpp's own code need not run.

// For a causal batch and a cache without a window: a token sees the cells of its sequence up to its own position.
bool llama_topk_fill_causal_mask(
        const llm_attn_mask & mask, const llama_ubatch & ubatch, bool causal, llama_swa_type window,
        const std::vector<llama_kv_cells> & streams, const std::vector<uint32_t> & seq_to_stream);

// Token i sees the first `visible[i]` cells.
bool llama_topk_fill_prefix_mask(const ggml_tensor * mask, const std::vector<int32_t> & visible);

// A token sees the positions of its sequence up to its own.
bool llama_topk_fill_position_mask(const ggml_tensor * mask, const llama_ubatch & ubatch, const llama_kv_cache_msa & cache);

// llama.cpp reserves memory for the positions of an empty cache, and so grows its buffer later. This gives a full one's.
std::optional<uint32_t> llama_topk_reserved_positions(const llama_kv_cache_msa & cache, bool reserving);

// ==== -nkvo: nkvo.cpp. It moves only a sparse model's sparse caches to the host, and leaves their layers on the card.

// If this context is to have such caches, has llama.cpp create its memory as for the card. KV caches then get no
// memory yet, for as long as the result lives.
std::shared_ptr<void> llama_topk_defer_caches(const llama_model & model, const llama_cparams & cparams);

// A buffer for the tensors of `ctx` if they are deferred, and else null.
ggml_backend_buffer_t llama_topk_deferred_buffer(ggml_context * ctx, ggml_backend_buffer_type_t type, bool no_alloc, const char * name);

// Builds the graph of a whole batch, and gives each deferred cache the memory that suits how it is read.
void llama_topk_place_caches(llama_context & context, const llama_memory_context_i * memory);

// Corrects llama.cpp's count of those `buffers`, so that --fit charges each byte to where it lies.
void llama_topk_count_caches(std::map<ggml_backend_buffer_type_t, size_t> & bytes,
                             const std::vector<std::pair<ggml_context_ptr, ggml_backend_buffer_ptr>> & buffers);

// Logs what -nkvo would free, if that is much.
void llama_topk_advise_nkvo(llama_context & context, bool only_tried);
