// ggml-topk through its C API: top-k for `entrants.py`, whose setting is the flags, and the calls of `sparse.py`.
#include "contender.h"
#include "ggml-topk.h"

#include <cstdio>

// It gives `entry` exactly the scratch that `query` asks for. A `_desc_init` that failed shows here too.
template <class AnyCall, class Desc, class Query, class Entry>
static int64_t run(const AnyCall & call, uint32_t flags, const Desc & desc, Query query, Entry entry) {
    ggml_topk_exec exec = {};
    exec.size = sizeof exec;
    exec.backend = GGML_TOPK_BACKEND_CUDA;
    exec.flags = flags;
    exec.stream = call.stream;
    exec.scratch = call.scratch;
    if (query(&desc, &exec, &exec.scratch_size) == GGML_TOPK_OK && entry(&desc, &exec) == GGML_TOPK_OK) return exec.scratch_size;
    fprintf(stderr, "ggml-topk: %s\n", ggml_topk_last_error());
    return FAILED;
}

static int64_t top_k(const Call & call, uint32_t order) {
    ggml_topk_desc desc = {};
    ggml_topk_desc_init(&desc, sizeof desc, call.type, call.rows, call.cols, call.k);
    desc.order = order;
    desc.input = call.input;
    desc.input_strides[0] = call.row_bytes;
    desc.indices = call.indices;
    return run(call, call.setting, desc, ggml_topk_scratch_size, ggml_backend_topk);
}

CONTENDER(any_order) { return top_k(call, GGML_TOPK_ORDER_ANY); }
CONTENDER(index_order) { return top_k(call, GGML_TOPK_ORDER_INDEX); }

struct SparseCall {
    const void *q, *keys, *values;
    const float * weights;
    int32_t * picks;
    void *result, *scratch, *stream;
    int32_t queries, heads, kv_heads, cells, k, key_size, value_size, block_size, key_type, q_type, flags;
    float scale;
};

EXPORTED int64_t attend(const SparseCall & call) {
    ggml_topk_attend_desc desc = {};
    ggml_topk_attend_desc_init(&desc, sizeof desc, call.key_type, call.key_size, call.value_size, call.heads, call.kv_heads,
                               call.queries, call.cells, call.k, call.scale);
    desc.q_type = desc.result_type = call.q_type;
    desc.q = call.q;
    desc.result = call.result;
    ggml_topk_list & list = desc.cells.lists[0];
    list.keys = call.keys;
    list.values = call.values;
    list.picks = call.picks;
    list.block_size = call.block_size;
    return run(call, call.flags, desc, ggml_topk_attend_scratch_size, ggml_topk_attend);
}

EXPORTED int64_t indexer(const SparseCall & call) {
    ggml_topk_indexer_desc desc = {};
    ggml_topk_indexer_desc_init(&desc, sizeof desc, call.key_type, call.heads, call.queries, call.cells, call.k);
    desc.order = GGML_TOPK_ORDER_INDEX;
    desc.q = static_cast<const float *>(call.q);
    desc.keys = call.keys;
    desc.weights = call.weights;
    desc.indices = call.picks;
    return run(call, call.flags, desc, ggml_topk_indexer_scratch_size, ggml_topk_indexer);
}
