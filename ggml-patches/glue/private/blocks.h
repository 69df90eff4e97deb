// The inputs of MiniMax M3, which picks blocks of positions.
#pragma once

#include "glue/graph/pass.h"
#include "llama-graph.h"

class llama_kv_cache_msa;
struct llama_model;

// Tells the pass of the blocks, if that batch has any.
void llama_topk_describe_blocks(const llama_model & model, const llm_graph_params & params, topk::batch & batch);

// Fills the table for each batch, after llama.cpp's own inputs.
llm_graph_input_ptr llama_topk_block_lister(const llm_graph_params & params, const topk::block_table & table, int block_size);

// llama.cpp reserves memory for the positions of an empty cache, and so grows its buffer later. This gives a full one's.
std::optional<uint32_t> llama_topk_reserved_positions(const llama_kv_cache_msa & cache, bool reserving);

// A token sees the positions of its sequence up to its own. True if llama.cpp's own code need not run.
bool llama_topk_fill_position_mask(const ggml_tensor * mask, const llama_ubatch & ubatch, const llama_kv_cache_msa & cache);
