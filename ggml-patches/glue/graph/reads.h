// How a rewritten graph reads its caches.
#pragma once

#include "glue/graph/pass.h"

namespace topk {

inline bool is_cache(const ggml_tensor * tensor) {
    return tensor && is_persistent(tensor) && ggml_backend_buffer_get_usage(base_of(tensor)->buffer) != GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

// A node that reads only the rows of a cache that a list names.
struct picked_rows {
    ggml_tensor * node;           // attend or gather; or a fused indexer or GGML_OP_GET_ROWS, whose rows are scored
    ggml_tensor * keys, * values; // views of the caches. `values` may be null
    ggml_tensor * scored;         // the list of those rows, or null
    int64_t       slots;          // the most cells that a query names
    bool          by_head = false; // a line holds every KV head's row, so a working set would hold several times what is read
};

// In the order of their nodes.
std::vector<picked_rows> find_picked_rows(const tensors & nodes);

// The caches that -nkvo should move, given the graph of a whole batch in a full cache.
std::vector<sparse_cache> find_sparse_caches(const tensors & nodes);

inline ggml_topk_line line_of(const picked_rows & rows) {
    const auto bytes = [&](const ggml_tensor * view) { return !view ? 0 : ggml_row_size(view->type, view->ne[0])*(rows.scored ? 1 : view->ne[1]); };
    return { rows.keys->view_offs % base_of(rows.keys)->nb[1], bytes(rows.keys), bytes(rows.values) };
}

} // namespace topk
