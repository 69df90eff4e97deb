// How a rewritten graph reads its caches.
#pragma once

#include "glue/graph/pass.h"

namespace topk {

inline bool is_cache(const ggml_tensor * tensor) {
    return tensor && is_persistent(tensor) && ggml_backend_buffer_get_usage(base_of(tensor)->buffer) != GGML_BACKEND_BUFFER_USAGE_WEIGHTS;
}

inline host_cache * mapped_cache(const ggml_tensor * tensor) {
    host_cache * cache = host_cache::of(tensor);
    return cache && cache->is_mapped() ? cache : nullptr;
}

// A node that reads only the rows of a cache that a list names, or only a part of each row.
struct picked_rows {
    ggml_tensor * node;           // attend or gather; or an indexer of ours or GGML_OP_GET_ROWS, which count as scoring
    ggml_tensor * keys, * values; // views of the caches. `values` may be null
    ggml_tensor * scored;         // the list of those rows, or null if all are scored or none
    int64_t       slots;          // the most lines that a query needs
    int64_t       heads = 1;      // if each KV head has its own picks, their number

    ggml_tensor * picks         = nullptr; // attention's
    ggml_tensor * values_gather = nullptr; // the GGML_OP_GET_ROWS of `values`

    bool is_scored() const { return !ggml_topk_reads_cells(node); }
};

// Those of `node`, if it is a GGML_OP_GET_ROWS of a cache's cells, or of their KV heads.
std::optional<picked_rows> gathered_by(ggml_tensor * node);

// Those of attention and the indexers, in the order of their nodes.
std::vector<picked_rows> find_picked_rows(const tensors & nodes);

// The caches that -nkvo should move, given the graph of a whole batch in a full cache of that many sequences.
std::vector<sparse_cache> find_sparse_caches(const tensors & nodes, int sequences);

inline ggml_topk_line line_of(const picked_rows & rows) {
    const auto bytes = [&](const ggml_tensor * view) { return !view ? 0 : ggml_row_size(view->type, view->ne[0])*(rows.scored ? 1 : view->ne[1]/rows.heads); };
    return { rows.keys->view_offs % base_of(rows.keys)->nb[1], bytes(rows.keys), bytes(rows.values), rows.heads };
}

} // namespace topk
