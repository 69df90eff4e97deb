// The library's fused ops as tagged GGML_OP_CUSTOM nodes. A patched backend knows the tag, and never calls the node's
// function. GPU backends without the patch decline custom nodes, and so does the patched RPC client.
#pragma once

#include "ggml-backend.h"
#include "glue/ggml/common.h"

enum class ggml_topk_node : int32_t {
    // src[0]  a row of logits
    // src[1]  a ggml_topk_node_settings, then the biases, then the penalties
    // src[2]  the uniform, unless the chain is greedy
    // result  the token, then the listed ids, their logits and their probabilities
    sample = 0x6b706f74, // "topk"
    // src[0]  a row of logits
    // result  the best ids, then their log-probabilities among themselves
    draft,
    // src     q, k, weights and mask, as for GGML_OP_LIGHTNING_INDEXER. An i32 mask holds bits
    //         GGML_TOPK_NODE_ROWS, the row of k that holds each cell's key, as for GGML_OP_GET_ROWS
    //         GGML_TOPK_NODE_CANDIDATES, the blocks of GGML_TOPK_NODE_BLOCK_SIZE cells that each query is kept to
    // result  the top k of its scores, as for GGML_OP_TOP_K
    indexer,
    // src     the same, but the mask has a whole batch, of which this reads the rows from GGML_TOPK_NODE_FIRST_ROW on
    //         GGML_TOPK_NODE_SEQUENCES, the row of the mask that each query reads
    // result  the best score of each block
    scores,
    // src     as its ggml_topk_attention_params say
    // result  [value size, heads, queries, streams], as for GGML_OP_FLASH_ATTN_EXT
    attend,
    // src     the same, without q and sinks
    // result  [slots, numbers a cell, queries, streams], which holds the arrays of ggml_topk_gathered_offsets.
    //         The mask is f16, whatever the node's type
    gather,
    // Computes nothing. As the last source of another node, it lends that node a part of the compute buffer.
    scratch,
    // src     as for gather, with one list for one query of each stream
    // result  each pick's line in the working set
    fetch,
    // src     a matrix of a mapped cache's rows, new rows of that type, their places as for GGML_OP_SET_ROWS, the working set
    // result  src[0]
    store,
    // src     the places at which the graph writes a mapped cache, all its keys, and perhaps all its values
    // result  scratch that ends with a working set, to which it copies the first GGML_TOPK_NODE_PRELOADED cells of a stream
    preload,
};

// A node's op_params, past those of GGML_OP_CUSTOM.
enum { GGML_TOPK_NODE_TAG = 8, GGML_TOPK_NODE_BIASES, GGML_TOPK_NODE_PENALTIES };
enum { GGML_TOPK_NODE_OPTIONS = GGML_TOPK_NODE_TAG + 1, GGML_TOPK_NODE_FIRST_ROW, GGML_TOPK_NODE_BLOCK_SIZE,
       GGML_TOPK_NODE_ROWS, GGML_TOPK_NODE_SEQUENCES, GGML_TOPK_NODE_CANDIDATES }; // these three are optional sources' places
enum { GGML_TOPK_NODE_PRELOADED = GGML_TOPK_NODE_TAG + 1, GGML_TOPK_NODE_STREAM, GGML_TOPK_NODE_HEADS };
enum { GGML_TOPK_NODE_CAPACITY = GGML_MAX_OP_PARAMS/sizeof(int32_t) - 1 }; // of its working set
static_assert(sizeof(ggml_custom_op_params) <= GGML_TOPK_NODE_TAG*sizeof(int32_t), "the op_params overlap");

static inline bool ggml_topk_is(const ggml_tensor * node, ggml_topk_node kind) {
    return node->op == GGML_OP_CUSTOM && node->op_params[GGML_TOPK_NODE_TAG] == (int32_t) kind;
}

static inline bool ggml_topk_reads_cells(const ggml_tensor * node) {
    return ggml_topk_is(node, ggml_topk_node::attend) || ggml_topk_is(node, ggml_topk_node::gather);
}

// The cells of one cache that each query reads.
template <typename Tensor>
struct ggml_topk_list_of {
    Tensor keys;   // [key size, KV heads, cells, streams]. None if the list is unused
    Tensor values; // the same. None if each value is the start of its key
    Tensor picks;  // a packed row for each query of each stream. None for every cell
    Tensor blocks; // optional: [block size, blocks], the cells that each pick stands for
    Tensor mask;   // optional: [cells, queries, 1, streams] in f16, or as bits in i32
};

// The op_params of an attend or gather node, after its tag. It has more kinds of operand than a node has sources, so
// each is given by its place among the sources, counted from 1.
struct ggml_topk_attention_params {
    float                      scale;
    int32_t                    first_query; // of each stream's picks and masks
    uint16_t                   value_size;
    uint8_t                    q;           // [key size, heads, queries, streams]
    uint8_t                    sinks;
    ggml_topk_list_of<uint8_t> lists[2];
    uint8_t                    working_set; // if the first list's cache is mapped: a tensor that ends with its working set
    bool                       forget  : 1;
    bool                       by_head : 1; // the first list has a row of picks for each KV head of each query

    static ggml_topk_attention_params of(const ggml_tensor * node) {
        ggml_topk_attention_params params;
        memcpy(&params, node->op_params + GGML_TOPK_NODE_TAG + 1, sizeof(params));
        return params;
    }

    void store_in(ggml_tensor * node) const { memcpy(node->op_params + GGML_TOPK_NODE_TAG + 1, this, sizeof(*this)); }
};
static_assert((GGML_TOPK_NODE_TAG + 1)*sizeof(int32_t) + sizeof(ggml_topk_attention_params) <= GGML_TOPK_NODE_CAPACITY*sizeof(int32_t), "no room");

static inline ggml_tensor * ggml_topk_operand(const ggml_tensor * node, uint8_t place) {
    return place ? node->src[place - 1] : nullptr;
}

static inline ggml_topk_list_of<ggml_tensor *> ggml_topk_list_in(const ggml_tensor * node, int i) {
    const auto [keys, values, picks, blocks, mask] = ggml_topk_attention_params::of(node).lists[i];
    const auto operand = [&](uint8_t place) { return ggml_topk_operand(node, place); };
    return { operand(keys), operand(values), operand(picks), operand(blocks), operand(mask) };
}

// Of an indexer, fused or not: the source whose place is in that one of its op_params, or null.
static inline ggml_tensor * ggml_topk_optional(const ggml_tensor * node, int param) {
    return node->op == GGML_OP_CUSTOM ? ggml_topk_operand(node, (uint8_t) node->op_params[param]) : nullptr;
}

// Where a gather node's values and mask begin, in bytes. Its keys come first.
struct ggml_topk_gathered_offsets {
    size_t values, mask;

    explicit ggml_topk_gathered_offsets(const ggml_tensor * node) {
        const ggml_tensor * keys = ggml_topk_list_in(node, 0).keys;
        const size_t bytes_a_number = ggml_nbytes(node)/node->ne[1]*keys->ne[1];
        values = keys->ne[0]*bytes_a_number;
        mask   = ggml_nbytes(node) - bytes_a_number;
    }
};

// What a working set holds of each cell, or of each of its KV heads.
struct ggml_topk_line {
    size_t  offset; // of the keys in their row
    size_t  key_bytes, value_bytes;
    int64_t heads = 1; // the lines of a cell

    size_t bytes() const { return key_bytes + value_bytes; }

    bool operator==(const ggml_topk_line & other) const {
        return offset == other.offset && key_bytes == other.key_bytes && value_bytes == other.value_bytes && heads == other.heads;
    }

    // Where the keys and the values begin in one array that starts with the state, and its size.
    auto layout(int64_t capacity, int64_t cells) const {
        struct { size_t keys, values, size; } all = {};
        GGML_ASSERT(ggml_topk_working_set_state_size(capacity, cells*heads, &all.keys) == GGML_TOPK_OK);
        all.keys   = GGML_PAD(all.keys, 256);
        all.values = GGML_PAD(all.keys + capacity*key_bytes, 256);
        all.size   = GGML_PAD(all.values + capacity*value_bytes, 256);
        return all;
    }
};

// The scratch node among the sources of `node`, if it has at least `size` bytes.
static inline const ggml_tensor * ggml_topk_lent_scratch(const ggml_tensor * node, size_t size) {
    for (const ggml_tensor * source : node->src) {
        const bool lends = source && (ggml_topk_is(source, ggml_topk_node::scratch) || ggml_topk_is(source, ggml_topk_node::preload));
        if (lends && ggml_nbytes(source) >= size) {
            return source;
        }
    }
    return nullptr;
}

static inline bool ggml_topk_preloads(const ggml_tensor * node) {
    return ggml_topk_is(node, ggml_topk_node::preload) && node->op_params[GGML_TOPK_NODE_PRELOADED] > 0;
}

struct ggml_topk_node_settings {
    ggml_topk_sample_params params;
    alignas(8) float        greedy_uniform;
};

// Pinned host memory, and the address at which a device's kernels find it.
struct ggml_topk_mapping {
    void * host, * device;
    void (*free)(void * host);
};

// What a patched backend adds to ggml's interface. Only a GPU's has the last two.
struct ggml_topk_backend_i {
    bool              (*runs_node)(ggml_backend_dev_t device, const ggml_tensor * node);
    ggml_topk_mapping (*map)(ggml_backend_dev_t device, size_t size); // new memory of that kind, or nulls
    uint32_t          (*mma)(ggml_backend_dev_t device);              // its GGML_TOPK_MMA_*
};

// Such a backend's answer to ggml_backend_reg_get_proc_address.
#define GGML_TOPK_BACKEND_PROC "ggml_backend_topk_interface"
static inline void * ggml_topk_proc_address(const char * name, ggml_topk_backend_i & methods) {
    return strcmp(name, GGML_TOPK_BACKEND_PROC) == 0 ? &methods : nullptr;
}

// Nulls unless the backend of `device` is patched.
static inline ggml_topk_backend_i ggml_topk_backend_of(ggml_backend_dev_t device) {
    ggml_backend_reg_t reg     = device ? ggml_backend_dev_backend_reg(device) : nullptr;
    const void *       methods = reg ? ggml_backend_reg_get_proc_address(reg, GGML_TOPK_BACKEND_PROC) : nullptr;
    return methods ? *(const ggml_topk_backend_i *) methods : ggml_topk_backend_i{};
}

// supports_op cannot be asked instead: the CPU and an unpatched RPC client say yes to everything.
static inline bool ggml_topk_runs_on(ggml_backend_dev_t device, const ggml_tensor * node) {
    const auto runs = ggml_topk_backend_of(device).runs_node;
    return runs && ggml_topk_enabled() && runs(device, node);
}

static inline ggml_tensor * ggml_topk_new_node(
        ggml_context * ctx, ggml_topk_node kind, const int64_t (&ne)[4], std::initializer_list<ggml_tensor *> sources,
        ggml_type type = GGML_TYPE_I32) {
    const auto unpatched = [](ggml_tensor *, int, int, void *) { GGML_ABORT("this backend was built without ggml-topk"); };
    ggml_tensor * node = ggml_custom_4d(ctx, type, ne[0], ne[1], ne[2], ne[3], nullptr, 0, unpatched, GGML_N_TASKS_MAX, nullptr);
    std::copy(sources.begin(), sources.end(), node->src);
    node->op_params[GGML_TOPK_NODE_TAG] = (int32_t) kind;
    return node;
}

// `count` numbers of `type`, from byte `offset` of a node whose result holds several arrays.
static inline ggml_tensor * ggml_topk_part_of(ggml_context * ctx, ggml_tensor * node, ggml_type type, size_t offset, int64_t count) {
    ggml_tensor * part = ggml_new_tensor_1d(ctx, type, count);
    part->op        = GGML_OP_VIEW;
    part->src[0]    = part->view_src = node;
    part->view_offs = offset;
    memcpy(part->op_params, &offset, sizeof(offset));
    return part;
}

// The cells that an indexer scores, fused or not.
static inline int64_t ggml_topk_indexer_cells(const ggml_tensor * node) {
    const ggml_tensor * rows = ggml_topk_optional(node, GGML_TOPK_NODE_ROWS);
    return rows ? rows->ne[0] : node->src[1]->ne[2];
}

// ggml_top_k of the indexer's `score`, from its sources. With `drop_masked`, a pick whose score is -inf is -1.
static inline ggml_tensor * ggml_topk_new_indexer(ggml_context * ctx, ggml_tensor * score, int64_t k, bool drop_masked) {
    ggml_tensor * node = ggml_topk_new_node(ctx, ggml_topk_node::indexer, { k, score->ne[1], 1, score->ne[3] }, {});
    std::copy_n(score->src, 4, node->src);
    node->op_params[GGML_TOPK_NODE_OPTIONS] = drop_masked ? GGML_TOPK_INDEXER_DROP_MASKED : 0;
    return node;
}
