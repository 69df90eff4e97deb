// Top-k on ggml's own tensors. It is inline, so it reads them as the ggml that it is compiled with lays them out.

#ifndef GGML_TOPK_TENSOR_H
#define GGML_TOPK_TENSOR_H

#include "ggml-topk.h"
#include "ggml.h"

// Describes the top `dst->ne[0]` of each row of `src`, in index order. The tensors need no data yet.
static inline ggml_topk_status ggml_topk_desc_init_tensor(ggml_topk_desc *desc, const struct ggml_tensor *src,
                                                          const struct ggml_tensor *dst) {
#define GGML_TOPK_NEED(condition, status, cause) \
    if (!(condition)) return ggml_topk_refuse(GGML_TOPK_ERROR_##status, cause)

    GGML_TOPK_NEED(desc, NULL_POINTER, "desc is null");
    desc->size = 0;
    GGML_TOPK_NEED(dst, NULL_POINTER, "dst is null");
    GGML_TOPK_NEED(src, NULL_POINTER, "the source of dst is null");
    const bool half = src->type == GGML_TYPE_F16 || src->type == GGML_TYPE_BF16;
    GGML_TOPK_NEED(half || src->type == GGML_TYPE_F32, UNSUPPORTED, "the source of dst is not f32, f16 or bf16");
    GGML_TOPK_NEED(src->nb[0] == (half ? 2u : 4u), UNSUPPORTED, "the cells of the source of dst are not adjacent");
    GGML_TOPK_NEED(dst->type == GGML_TYPE_I32, INVALID_ARGUMENT, "dst is not i32");
    GGML_TOPK_NEED(dst->ne[1] == src->ne[1] && dst->ne[2] == src->ne[2] && dst->ne[3] == src->ne[3], INVALID_ARGUMENT,
                   "dst and its source have different rows");
    GGML_TOPK_NEED(dst->nb[0] == 4 && dst->nb[2] == dst->nb[1] * (size_t) dst->ne[1] &&
                   dst->nb[3] == dst->nb[2] * (size_t) dst->ne[2], UNSUPPORTED,
                   "the rows of dst must be packed and evenly spaced");
#undef GGML_TOPK_NEED

    const uint32_t type = !half ? GGML_TOPK_TYPE_F32 : src->type == GGML_TYPE_F16 ? GGML_TOPK_TYPE_F16 : GGML_TOPK_TYPE_BF16;
    const ggml_topk_status status = ggml_topk_desc_init(desc, sizeof *desc, type, src->ne[1], src->ne[0], dst->ne[0]);
    desc->order = GGML_TOPK_ORDER_INDEX;
    desc->input = src->data;
    desc->indices = (int32_t *) dst->data;
    desc->indices_stride = (int64_t) dst->nb[1];
    for (int axis = 0; axis < 3; axis++) {
        desc->rows[axis] = src->ne[axis + 1];
        desc->input_strides[axis] = (int64_t) src->nb[axis + 1];
    }
    return status;
}

// The scratch of `ggml_backend_topk_tensor`.
static inline ggml_topk_status ggml_topk_tensor_scratch_size(const struct ggml_tensor *dst, const ggml_topk_exec *exec,
                                                             size_t *bytes) {
    ggml_topk_desc desc;
    const ggml_topk_status status = ggml_topk_desc_init_tensor(&desc, dst ? dst->src[0] : NULL, dst);
    return status == GGML_TOPK_OK ? ggml_topk_scratch_size(&desc, exec, bytes) : status;
}

// `ggml_backend_topk` for `dst` as `ggml_top_k` made it, in index order.
static inline ggml_topk_status ggml_backend_topk_tensor(struct ggml_tensor *dst, const ggml_topk_exec *exec) {
    ggml_topk_desc desc;
    const ggml_topk_status status = ggml_topk_desc_init_tensor(&desc, dst ? dst->src[0] : NULL, dst);
    return status == GGML_TOPK_OK ? ggml_backend_topk(&desc, exec) : status;
}

#endif
