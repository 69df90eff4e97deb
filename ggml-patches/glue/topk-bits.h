// An input mask as one bit a cell. The graph pass pairs llama.cpp's mask with such a tensor, and the hooks where
// llama.cpp fills its masks fill that too. If no node reads the mask itself any more, they skip llama.cpp's code.
#pragma once

#include "ggml.h"

#include <cstdint>
#include <cstring>
#include <vector>

struct llama_ubatch;
class llama_kv_cells;

// The pass gives this flag to the i32 inputs that have views. Others can be pointed at memory that is already filled.
constexpr int32_t LLAMA_TOPK_HAS_VIEWS = 1 << 29;

// An input has no use for its op_params.
inline void llama_topk_pair_bits(ggml_tensor * mask, ggml_tensor * bits) {
    memcpy(mask->op_params, &bits, sizeof(bits));
}

// I32 [words, queries, 1, streams], or null.
inline ggml_tensor * llama_topk_bits_of(const ggml_tensor * mask) {
    ggml_tensor * bits = nullptr;
    if (mask) {
        memcpy(&bits, mask->op_params, sizeof(bits));
    }
    return bits;
}

// Lets `token` see the cells from `first` up to `end`, and no others.
void llama_topk_fill_range(const ggml_tensor * bits, size_t token, size_t first, size_t end);

// Each hook returns true if `mask` itself needs no filling.

// A token sees the cells of its sequence up to its own position.
bool llama_topk_fill_causal_bits(
        const ggml_tensor * mask, const llama_ubatch & ubatch, const std::vector<llama_kv_cells> & streams,
        const std::vector<uint32_t> & seq_to_stream, bool has_window);

// Token i sees the first `visible[i]` cells.
bool llama_topk_fill_prefix_bits(const ggml_tensor * mask, const std::vector<int32_t> & visible);
