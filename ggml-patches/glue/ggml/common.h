// What all hooks share. Compiled as part of ggml and of llama.cpp.
#pragma once

#include "ggml-impl.h"
#include "ggml-topk.h"
#include "glue/ggml/settings.h"

#include <algorithm>
#include <atomic>
#include <cstring>

// GGML_TOPK_DISABLE=1 restores ggml's own code.
static inline bool ggml_topk_enabled() {
    return !ggml_topk_setting_disable.get();
}

// Releases differ in their ops. One that this ggml lacks is GGML_OP_COUNT, which no node has.
static inline ggml_op ggml_topk_op_named(const char * name) {
    int op = 0;
    while (op < GGML_OP_COUNT && strcmp(ggml_op_name((ggml_op) op), name) != 0) {
        op++;
    }
    return (ggml_op) op;
}

static inline bool ggml_topk_is_view(const ggml_tensor * node) {
    return node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

static inline bool ggml_topk_is_indexer(const ggml_tensor * node) {
    static const ggml_op indexer = ggml_topk_op_named("LIGHTNING_INDEXER");
    return node->op == indexer;
}

// Whether `node` has no sources and no op_params past these. A later ggml may give an op more, whose meaning is unknown here.
static inline bool ggml_topk_has_only(const ggml_tensor * node, int sources, int params) {
    const auto is_unset = [](auto item) { return !item; };
    return std::all_of(node->src + sources, node->src + GGML_MAX_SRC, is_unset) &&
           std::all_of(node->op_params + params, std::end(node->op_params), is_unset);
}

static inline ggml_topk_exec ggml_topk_exec_on(uint32_t backend) {
    ggml_topk_exec exec = {};
    exec.size    = sizeof(exec);
    exec.backend = backend;
    return exec;
}

// True if `status` is success. ggml's code breaks ties differently, so the first refusal of each kind is reported.
inline bool ggml_topk_accepted(ggml_topk_status status, const char * what) {
    static std::atomic<uint32_t> reported;
    const uint32_t kind = 1u << status % 32;
    if (status != GGML_TOPK_OK && !(reported.fetch_or(kind) & kind)) {
        GGML_LOG_WARN("ggml-topk declined '%s', and will not report the like again: %s\n", what, ggml_topk_last_error());
    }
    return status == GGML_TOPK_OK;
}
