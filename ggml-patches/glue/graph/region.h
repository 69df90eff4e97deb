// Nodes that treat each of their rows on its own, so that a copy of them can compute a slice of the rows.
#pragma once

#include "glue/graph/pass.h"

#include <algorithm>
#include <functional>

namespace topk {

// A row is one query, one stream or one pool. The outermost axis of each node is a multiple of the rows.
class region {
public:
    using amender = std::function<ggml_tensor *(const ggml_tensor * node, ggml_tensor * copy)>;

    explicit region(int64_t rows) : rows(rows) {}

    const int64_t rows;
    tensors       nodes; // each after its sources

    bool has(const ggml_tensor * node) const { return std::count(nodes.begin(), nodes.end(), node); }
    bool fits(const ggml_tensor * node) const { return node->ne[ggml_n_dims(node) - 1] % rows == 0; }

    // Returns the last node's copy for `count` rows. outside(node, i) gives each source that is not in the region, and
    // amend(node, copy) what stands for a node's copy.
    template <typename Outside>
    ggml_tensor * copy(graph_pass & pass, int64_t count, Outside outside, const amender & amend = nullptr) const {
        std::map<const ggml_tensor *, ggml_tensor *> copies;
        for (const ggml_tensor * node : nodes) {
            ggml_tensor * copy = pass.copy_of(node);
            const int     axis = ggml_n_dims(node) - 1;
            copy->ne[axis] = node->ne[axis]/rows*count;
            std::fill(copy->nb + axis + 1, std::end(copy->nb), copy->nb[axis]*copy->ne[axis]);
            for (int i = 0; i < GGML_MAX_SRC; i++) {
                copy->src[i] = !node->src[i] ? nullptr : has(node->src[i]) ? copies[node->src[i]] : outside(node, i);
            }
            copy->view_src = node->view_src ? copies.at(node->view_src) : nullptr;
            copies[node]   = amend ? amend(node, copy) : copy;
        }
        return copies[nodes.back()];
    }
};

} // namespace topk
