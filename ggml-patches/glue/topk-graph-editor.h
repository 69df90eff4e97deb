// Edits a built graph: nodes change in place, and whatever is then no longer needed is dropped.
#pragma once

#include "ggml-impl.h"

#include <algorithm>
#include <vector>

namespace topk {

using tensors = std::vector<ggml_tensor *>;

inline bool is_view(const ggml_tensor * node) {
    return node->op == GGML_OP_VIEW || node->op == GGML_OP_RESHAPE || node->op == GGML_OP_PERMUTE || node->op == GGML_OP_TRANSPOSE;
}

inline bool is_input(const ggml_tensor * tensor) {
    return (tensor->flags & GGML_TENSOR_FLAG_INPUT) != 0;
}

// Whether `tensor` lies in memory that outlives the graph, as a cache does.
inline bool is_persistent(const ggml_tensor * tensor) {
    return (tensor->view_src ? tensor->view_src : tensor)->buffer != nullptr;
}

class graph_editor {
public:
    graph_editor(ggml_context * ctx, ggml_cgraph * graph) : ctx(ctx), graph(graph), order(graph->nodes, graph->nodes + graph->n_nodes) {
        // llama.cpp fills most inputs whether or not a node reads them
        std::copy_if(graph->leafs, graph->leafs + graph->n_leafs, std::back_inserter(roots), [&](const ggml_tensor * leaf) {
            return is_input(leaf) || readers(leaf) == 0;
        });
        std::copy_if(order.begin(), order.end(), std::back_inserter(roots), [&](const ggml_tensor * node) {
            const bool writes_cache = !is_view(node) && is_persistent(node);
            return (node->flags & GGML_TENSOR_FLAG_OUTPUT) || writes_cache || readers(node) == 0;
        });
    }

    ggml_context * const ctx;

    // These three tell of the graph as of the last commit.
    const tensors & nodes() const { return order; }
    bool contains(ggml_tensor * tensor) const { return ggml_hash_contains(&graph->visited_hash_set, tensor); }
    int  readers(const ggml_tensor * tensor) const { return graph->use_counts[ggml_hash_find(&graph->visited_hash_set, tensor)]; }

    // The context holds as many tensors as the graph does nodes, and ggml aborts when either is full.
    bool has_room_for(int64_t count) const { return ggml_used_mem(ctx) + count*ggml_tensor_overhead() <= ggml_get_mem_size(ctx); }

    // Turns `node` into `heir`, which has the same layout and no reader yet. It keeps its name and its readers.
    void replace(ggml_tensor * node, ggml_tensor * heir) {
        GGML_ASSERT(heir->type == node->type && ggml_are_same_shape(heir, node) && ggml_is_contiguous(heir) && heir->view_offs == 0);
        heir->flags = node->flags;
        *node       = *ggml_set_name(heir, node->name);
        for (size_t i = 0; node->view_src && i < order.size(); i++) {
            if (order[i]->view_src == node) {
                order[i]->view_src = node->view_src;
            }
        }
    }

    // A new node that is `node` in all but its address.
    ggml_tensor * duplicate(const ggml_tensor * node) const {
        ggml_tensor * copy = ggml_dup_tensor(ctx, node);
        *copy              = *node;
        return copy;
    }

    // Lets `input` leave the graph if nothing reads it.
    void release(const ggml_tensor * input) { roots.erase(std::remove(roots.begin(), roots.end(), input), roots.end()); }

    // Lists the nodes anew. Old ones keep their order, and a new one comes just before its first reader. Leaves keep
    // their order too, since ggml reuses the last graph's memory plan for them by their places in the list.
    void commit() {
        // Expanding marks every node to be computed, but a graph may hold branches that are not.
        std::vector<int32_t> flags(order.size());
        std::transform(order.begin(), order.end(), flags.begin(), [](const ggml_tensor * node) { return node->flags; });

        tensors all(graph->leafs, graph->leafs + graph->n_leafs);
        all.insert(all.end(), order.begin(), order.end());

        ggml_graph_clear(graph);
        expand(roots);
        all.erase(std::remove_if(all.begin(), all.end(), [&](ggml_tensor * tensor) { return !contains(tensor); }), all.end());
        ggml_graph_clear(graph);
        expand(all);

        for (size_t i = 0; i < order.size(); i++) {
            order[i]->flags = flags[i];
        }
        order.assign(graph->nodes, graph->nodes + graph->n_nodes);
    }

private:
    ggml_cgraph * graph;
    tensors       order;
    tensors       roots; // what the graph keeps for its own sake

    void expand(const tensors & all) {
        for (ggml_tensor * tensor : all) {
            ggml_build_forward_expand(graph, tensor);
        }
    }
};

} // namespace topk
