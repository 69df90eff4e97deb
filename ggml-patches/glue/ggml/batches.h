// ggml gives a batch of writes to the buffer of the first tensor, if all have its type. A mapped cache has a GPU's type
// but methods of its own, so these divide a batch where the methods change. They return whether they did the writes.
#pragma once

#include "ggml-backend-impl.h"

#include <algorithm>

// How many tensors have the methods of the first.
static size_t ggml_topk_count_alike(ggml_tensor * const * tensors, size_t count) {
    const auto setter = [](const ggml_tensor * tensor) { return (tensor->view_src ? tensor->view_src : tensor)->buffer->iface.set_tensor; };
    return std::find_if(tensors, tensors + count, [&](const ggml_tensor * tensor) { return setter(tensor) != setter(tensors[0]); }) - tensors;
}

// Calls `write(first, count)` for each run of tensors with the same methods, unless there is only one.
template <typename Write>
static bool ggml_topk_write_in_runs(ggml_tensor * const * tensors, size_t count, Write write) {
    if (ggml_topk_count_alike(tensors, count) == count) {
        return false;
    }
    for (size_t first = 0, alike; first < count; first += alike) {
        write(first, alike = ggml_topk_count_alike(tensors + first, count - first));
    }
    return true;
}

static bool ggml_topk_set_in_runs(ggml_tensor * const * tensors, const void * data, const size_t * offsets, const size_t * sizes,
                                  const size_t * data_offsets, size_t count) {
    return ggml_topk_write_in_runs(tensors, count, [&](size_t first, size_t alike) {
        ggml_backend_tensor_set_n(tensors + first, data, offsets + first, sizes + first, data_offsets + first, alike);
    });
}

static bool ggml_topk_copy_in_runs(const ggml_tensor * const * from, ggml_tensor * const * to, size_t count) {
    return ggml_topk_write_in_runs(to, count, [&](size_t first, size_t alike) { ggml_backend_tensor_copy_n(from + first, to + first, alike); });
}
