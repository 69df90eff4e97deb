// From a node of a graph to a call of the library. Every backend's hooks go through ggml_topk_visit.
#pragma once

#include "ggml-topk-features.h"
#include "ggml-topk-tensor.h"
#include "glue/ggml/describe-sparse.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <optional>

// The top dst->ne[0] of each row of `src`. Empty if the library should not get the call.
static inline std::optional<ggml_topk_desc> ggml_topk_describe_top_k(const ggml_tensor * src, const ggml_tensor * dst, uint32_t order) {
    ggml_topk_desc desc;
    if (!ggml_topk_enabled() || ggml_topk_desc_init_tensor(&desc, src, dst) != GGML_TOPK_OK) {
        return {};
    }
    desc.order = order;
    return desc;
}

static inline ggml_topk_sample_desc ggml_topk_describe_sample(const ggml_tensor * node) {
    const ggml_tensor * settings = node->src[1];
    const ggml_tensor * uniform  = node->src[2];

    ggml_topk_sample_desc desc;
    ggml_topk_sample_desc_init(&desc, sizeof(desc), GGML_TOPK_TYPE_F32, 1, node->src[0]->ne[0]);
    desc.input         = node->src[0]->data;
    desc.bias_count    = node->op_params[GGML_TOPK_NODE_BIASES];
    desc.penalty_count = node->op_params[GGML_TOPK_NODE_PENALTIES];
    desc.listed        = (int32_t) (node->ne[0]/3);

    const size_t biases    = sizeof(ggml_topk_node_settings);
    const size_t penalties = biases + desc.bias_count*sizeof(ggml_topk_bias);
    desc.params    = ggml_topk_data<ggml_topk_sample_params>(settings);
    desc.biases    = ggml_topk_data<ggml_topk_bias>(settings, biases);
    desc.penalties = ggml_topk_data<ggml_topk_penalty>(settings, penalties);
    desc.uniforms  = uniform ? ggml_topk_data<float>(uniform)
                             : ggml_topk_data<float>(settings, offsetof(ggml_topk_node_settings, greedy_uniform));

    const size_t token = sizeof(int32_t), list = desc.listed*sizeof(int32_t);
    desc.tokens = ggml_topk_data<int32_t>(node);
    desc.ids    = ggml_topk_data<int32_t>(node, token);
    desc.logits = ggml_topk_data<float>(node, token + list);
    desc.probs  = ggml_topk_data<float>(node, token + 2*list);
    return desc;
}

static inline ggml_topk_draft_desc ggml_topk_describe_draft(const ggml_tensor * node) {
    ggml_topk_draft_desc desc;
    ggml_topk_draft_desc_init(&desc, sizeof(desc), GGML_TOPK_TYPE_F32, 1, node->src[0]->ne[0], node->ne[0]/2);
    desc.normalize = GGML_TOPK_NORMALIZE_WINNERS;
    desc.input     = node->src[0]->data;
    desc.ids       = ggml_topk_data<int32_t>(node);
    desc.logprobs  = ggml_topk_data<float>(node, desc.k*sizeof(int32_t));
    return desc;
}

// False where ggml's own code is the better choice, and no refusal is worth a warning.
template <typename Desc>
static bool ggml_topk_preferred(const Desc &, const ggml_topk_exec &) {
    return true;
}

static inline bool ggml_topk_preferred(const ggml_topk_indexer_desc & desc, const ggml_topk_exec & exec) {
    // GGML_TOPK_INDEXER=always also takes a GPU that has room only for the slow kernel
    const int when = ggml_topk_setting_indexer.get();

    // The support query sees strides, but no addresses. On a GPU, keys may start wherever a packed row would.
    const bool aligned = (uintptr_t) desc.keys % std::gcd<size_t>(16, ggml_row_size((ggml_type) desc.key_type, desc.head_size)) == 0;

    bool in_halves = false;
    return when != GGML_TOPK_SCORE_NEVER && ggml_topk_indexer_support(&desc, &exec, &in_halves) == GGML_TOPK_OK &&
           (exec.backend == GGML_TOPK_BACKEND_CPU || (aligned && (in_halves || when == GGML_TOPK_SCORE_ALWAYS)));
}

static inline bool ggml_topk_preferred(const ggml_topk_attend_desc & desc, const ggml_topk_exec & exec) {
    return ggml_topk_attend_support(&desc, &exec) == GGML_TOPK_OK;
}

// Returns use(descriptor, scratch query, entry, its GGML_TOPK_OP_*), or false for a node that is not the library's.
template <typename Use>
static bool ggml_topk_visit(const ggml_tensor * node, Use use) {
    const auto indexer = [&] {
        const auto desc = ggml_topk_describe_indexer(node);
        return desc && use(*desc, ggml_topk_indexer_scratch_size, ggml_topk_indexer, GGML_TOPK_OP_INDEXER);
    };
    if (node->op == GGML_OP_TOP_K && GGML_TOPK_HAS_TOP_K && ggml_topk_has_only(node, 1, 0)) {
        const auto desc = ggml_topk_describe_top_k(node->src[0], node, GGML_TOPK_ORDER_INDEX);
        return desc && use(*desc, ggml_topk_scratch_size, ggml_backend_topk, GGML_TOPK_OP_TOP_K);
    }
    if (ggml_topk_is_indexer(node)) {
        return GGML_TOPK_HAS_SCORES && ggml_topk_has_only(node, 4, 0) && ggml_topk_enabled() && indexer();
    }
    if (node->op == GGML_OP_CUSTOM) {
        switch ((ggml_topk_node) node->op_params[GGML_TOPK_NODE_TAG]) {
            case ggml_topk_node::sample:
                return use(ggml_topk_describe_sample(node), ggml_topk_sample_scratch_size, ggml_topk_sample, GGML_TOPK_OP_SAMPLE);
            case ggml_topk_node::draft:
                return use(ggml_topk_describe_draft(node), ggml_topk_draft_scratch_size, ggml_topk_draft, GGML_TOPK_OP_DRAFT);
            case ggml_topk_node::indexer:
            case ggml_topk_node::scores:
                return indexer();
            case ggml_topk_node::attend:
                return use(ggml_topk_describe_attend(node), ggml_topk_attend_scratch_size, ggml_topk_attend, GGML_TOPK_OP_ATTEND);
            case ggml_topk_node::gather:
                return use(ggml_topk_describe_gather(node), ggml_topk_gather_scratch_size, ggml_topk_gather, GGML_TOPK_OP_GATHER);
            case ggml_topk_node::fetch:
                return use(ggml_topk_describe_fetch(node), ggml_topk_fetch_scratch_size, ggml_topk_fetch, GGML_TOPK_OP_HOST_CACHE);
            case ggml_topk_node::store:
                return use(ggml_topk_describe_store(node), ggml_topk_store_scratch_size, ggml_topk_store, GGML_TOPK_OP_HOST_CACHE);
            case ggml_topk_node::preload:
                return !ggml_topk_preloads(node) ||
                       use(ggml_topk_describe_preload(node), ggml_topk_store_scratch_size, ggml_topk_store, GGML_TOPK_OP_HOST_CACHE);
            case ggml_topk_node::scratch:
                return true;
        }
    }
    return false;
}

// Whether `status` must end the graph. ggml's own code cannot run a fused node, and would hide a fault of the device
// or of the library.
static inline bool ggml_topk_is_fatal(ggml_topk_status status, const ggml_tensor * node) {
    return status != GGML_TOPK_OK &&
           (node->op == GGML_OP_CUSTOM || status == GGML_TOPK_ERROR_DEVICE || status == GGML_TOPK_ERROR_INTERNAL);
}
