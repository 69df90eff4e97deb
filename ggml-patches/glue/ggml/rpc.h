// The RPC client needs no library: it only keeps the fused nodes off the wire.
#pragma once

#include "ggml.h"

// A custom node holds the address of a function in this process.
static inline bool ggml_topk_must_stay_local(const ggml_tensor * node) {
    return node->op == GGML_OP_CUSTOM;
}
