// ggml-topk through its C API. The setting is the flags.
#include "contender.h"
#include "ours.h"

static int64_t top_k(const Call & call, uint32_t order) {
    ggml_topk_exec exec = exec_on_cuda(call.setting, call.stream, call.scratch);

    ggml_topk_desc desc;
    ggml_topk_status status = ggml_topk_desc_init(&desc, sizeof desc, call.type, call.rows, call.cols, call.k);
    desc.order = order;
    desc.input = call.input;
    desc.indices = call.indices;
    if (status == GGML_TOPK_OK) status = ggml_topk_scratch_size(&desc, &exec, &exec.scratch_size);
    if (status == GGML_TOPK_OK) status = ggml_backend_topk(&desc, &exec);
    return succeeded(status) ? int64_t(exec.scratch_size) : FAILED;
}

CONTENDER(any_order) { return top_k(call, GGML_TOPK_ORDER_ANY); }
CONTENDER(index_order) { return top_k(call, GGML_TOPK_ORDER_INDEX); }
