// Reads sparse attention out of the nodes that llama.cpp builds for it.
#pragma once

#include "glue/graph/pass.h"

namespace topk {

struct cell_list : ggml_topk_list_of<ggml_tensor *> {
    ggml_tensor * scores; // if set, the picks whose score is -inf do not count

    int64_t slots() const { return !keys ? 0 : !picks ? keys->ne[2] : picks->ne[0]*(blocks ? blocks->ne[0] : 1); }
};

struct sparse_attention {
    bool          flash;
    ggml_tensor * q; // [key size, heads, queries, streams]
    ggml_tensor * sinks;
    float         scale;
    int64_t       value_size;
    int64_t       most_visible; // a bound on the cells that a query sees in all lists, or 0. It holds only for a causal batch
    cell_list     lists[2];
};

// Whether `node` is flash attention, or a softmax's product with the values.
inline bool ends_attention(const ggml_tensor * node) {
    return node->op == GGML_OP_FLASH_ATTN_EXT || (node->op == GGML_OP_MUL_MAT && node->src[1]->op == GGML_OP_SOFT_MAX);
}

// Whether `node` ends an attention whose mask depends on a top-k.
bool is_sparse_attention(const ggml_tensor * node);

// If `node` is flash attention over two caches, each with an input mask, returns the first one's mask. Else null.
const ggml_tensor * first_of_two_masks(const ggml_tensor * node);

// Fills `found` for either kind of node. If the pattern is not exactly known, returns why.
step_result match_attention(ggml_tensor * node, sparse_attention & found);

} // namespace topk
