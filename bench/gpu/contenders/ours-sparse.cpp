// ggml-topk's attention and indexer through the C API, for `sparse.py`.
#include "ours.h"

struct SparseCall {
    const void *q, *keys, *values;
    const float * weights;
    int32_t * picks;
    void *result, *scratch, *stream;
    int32_t queries, heads, kv_heads, cells, k, key_size, value_size, block_size, key_type, q_type, flags;
    float scale;
};

template <class Desc, class Entry> static bool run(const SparseCall & call, const Desc & desc, Entry entry) {
    ggml_topk_exec exec = exec_on_cuda(call.flags, call.stream, call.scratch);
    exec.scratch_size = 32000000;
    return succeeded(entry(&desc, &exec));
}

extern "C" __attribute__((visibility("default"))) bool attend(const SparseCall & call) {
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
    return run(call, desc, ggml_topk_attend);
}

// Its rows are `keys`, which are `key_size` floats apart.
extern "C" __attribute__((visibility("default"))) bool top_k(const SparseCall & call) {
    ggml_topk_desc desc = {};
    ggml_topk_desc_init(&desc, sizeof desc, GGML_TOPK_TYPE_F32, call.queries, call.cells, call.k);
    desc.input = call.keys;
    desc.input_strides[0] = sizeof(float) * call.key_size;
    desc.indices = call.picks;
    return run(call, desc, ggml_backend_topk);
}

extern "C" __attribute__((visibility("default"))) bool indexer(const SparseCall & call) {
    ggml_topk_indexer_desc desc = {};
    ggml_topk_indexer_desc_init(&desc, sizeof desc, call.key_type, call.heads, call.queries, call.cells, call.k);
    desc.order = GGML_TOPK_ORDER_INDEX;
    desc.q = static_cast<const float *>(call.q);
    desc.keys = call.keys;
    desc.weights = call.weights;
    desc.indices = call.picks;
    return run(call, desc, ggml_topk_indexer);
}
