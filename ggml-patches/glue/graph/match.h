// Reads sparse attention, and its indexers, out of the nodes that llama.cpp builds for it.
#pragma once

#include "glue/graph/pass.h"

#include <algorithm>

namespace topk {

struct cell_list : ggml_topk_list_of<ggml_tensor *> {
    ggml_tensor * scores;          // if set, the picks whose score is -inf do not count
    bool          by_head = false; // each KV head has its own picks

    int64_t slots() const { return !keys ? 0 : !picks ? keys->ne[2] : picks->ne[0]*(blocks ? blocks->ne[0] : 1); }
    int64_t per_query() const { return by_head ? keys->ne[1] : 1; }
};

struct sparse_attention {
    bool          flash;
    ggml_tensor * result; // the node to replace
    ggml_tensor * q;      // [key size, heads, queries, streams]
    ggml_tensor * sinks;
    float         scale;
    int64_t       value_size;
    int64_t       most_visible; // a bound on the cells that a query sees in all lists, or 0. It holds only for a causal batch
    cell_list     lists[2];
};

// The tensor from which `ops` make `tensor`, last op first, each from its first source. Null if one differs.
inline ggml_tensor * behind(ggml_tensor * tensor, std::initializer_list<ggml_op> ops) {
    for (const ggml_op op : ops) {
        tensor = tensor && is(tensor, op) ? tensor->src[0] : nullptr;
    }
    return tensor;
}

inline bool is_filled(const ggml_tensor * tensor, float value) { return tensor && is(tensor, GGML_OP_FILL) && ggml_get_op_params_f32(tensor, 0) == value; }

inline bool is_concat(const ggml_tensor * tensor, int axis) {
    return is(tensor, GGML_OP_CONCAT) && ggml_get_op_params_i32(tensor, 0) == axis;
}

inline bool has_shape(const ggml_tensor * tensor, const int64_t (&ne)[4]) { return std::equal(ne, ne + 4, tensor->ne); }

// The tensor that `tensor` is that permutation of. Else null.
inline ggml_tensor * unpermuted(ggml_tensor * tensor, const int32_t (&axes)[4]) {
    return tensor && tensor->op == GGML_OP_PERMUTE && memcmp(tensor->op_params, axes, sizeof(axes)) == 0 ? tensor->src[0] : nullptr;
}

// llama.cpp swaps the heads and the cells of each operand of attention. Returns the operand before that, or null.
ggml_tensor * unswapped(ggml_tensor * tensor);

// Whether the library can read `tensor` in place. Its support queries see strides, but no addresses.
inline bool is_readable(const ggml_tensor * tensor) {
    return tensor->nb[0] == ggml_type_size(tensor->type) && tensor->view_offs % 16 == 0;
}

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

// The same for MiniMax M3's batches, and false for any other pattern. For one token it gathers the cells by itself.
bool match_blocks(graph_pass & pass, ggml_tensor * node, sparse_attention & found);

// The blocks of `size` cells that an indexer's queries are kept to.
struct candidates {
    ggml_tensor * scores, * blocks;
    int64_t       size;
};

// Those of `sum`, if it is an indexer's scores plus -inf outside the blocks that a top-k has picked. Else nulls.
candidates match_candidates(ggml_tensor * sum);

} // namespace topk
