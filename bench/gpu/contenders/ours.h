// What the benchmarks' calls of ggml-topk share.
#pragma once

#include "ggml-topk.h"

#include <cstdio>

inline ggml_topk_exec exec_on_cuda(uint32_t flags, void * stream, void * scratch) {
    ggml_topk_exec exec = {};
    exec.size = sizeof exec;
    exec.backend = GGML_TOPK_BACKEND_CUDA;
    exec.flags = flags;
    exec.stream = stream;
    exec.scratch = scratch;
    return exec;
}

// Prints the cause if not.
inline bool succeeded(ggml_topk_status status) {
    if (status != GGML_TOPK_OK) fprintf(stderr, "ggml-topk: %s\n", ggml_topk_last_error());
    return status == GGML_TOPK_OK;
}
