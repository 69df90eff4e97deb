// ggml's scheduler waits for the GPU before and after it uploads each input, and a sparse-attention model has many
// small ones. Here they are queued, with one wait for them all. Part of ggml-backend.cpp.
#pragma once

#include "topk-node.h"

#include <algorithm>

// The graph pass gives this flag to the inputs of the graphs that it rewrites.
constexpr int32_t GGML_TOPK_QUEUED_INPUT = 1 << 27;

// True if `input` is on its way to `copy`. is_copied(tensor) tells whether the scheduler uploads an input of `split`.
template <typename Split, typename IsCopied>
static bool ggml_topk_queue_input(ggml_backend_t backend, const Split & split, ggml_tensor * input, ggml_tensor * copy, IsCopied is_copied) {
    const auto is_queued = [&](ggml_tensor * tensor) {
        const ggml_tensor * base = tensor->view_src ? tensor->view_src : tensor;
        return (base->flags & GGML_TOPK_QUEUED_INPUT) && ggml_backend_buffer_is_host(base->buffer) && is_copied(tensor);
    };
    if (!is_queued(input) || !ggml_topk_runs_node_of(ggml_backend_get_device(backend))) {
        return false;
    }
    ggml_backend_tensor_set_async(backend, copy, input->data, 0, ggml_nbytes(input));

    // The host may overwrite its inputs once the last has arrived.
    ggml_tensor ** end = split.inputs + split.n_inputs;
    if (std::none_of(std::find(split.inputs, end, input) + 1, end, is_queued)) {
        ggml_backend_synchronize(backend);
    }
    return true;
}
