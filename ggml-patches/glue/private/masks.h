// Fills the bits of a mask at once, where llama.cpp would fill 16 for each cell and token. Each hook returns true if
// llama.cpp's own code need not run.
#pragma once

#include "llama-graph.h"
#include "llama-kv-cells.h"

// For a causal batch and a cache without a window: a token sees the cells of its sequence up to its own position.
bool llama_topk_fill_causal_mask(
        const llm_attn_mask & mask, const llama_ubatch & ubatch, bool causal, llama_swa_type window,
        const std::vector<llama_kv_cells> & streams, const std::vector<uint32_t> & seq_to_stream);

// Token i sees the first `visible[i]` cells.
bool llama_topk_fill_prefix_mask(const ggml_tensor * mask, const std::vector<int32_t> & visible);
