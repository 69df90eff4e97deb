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

inline ggml_tensor * base_of(ggml_tensor * tensor) {
    return tensor->view_src ? tensor->view_src : tensor;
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

    // These two tell of the graph as the model built it, until the commit.
    const tensors & nodes() const { return order; }
    int readers(const ggml_tensor * tensor) const { return graph->use_counts[ggml_hash_find(&graph->visited_hash_set, tensor)]; }

    // Whether the committed graph has `tensor`.
    bool contains(ggml_tensor * tensor) const { return ggml_hash_contains(&graph->visited_hash_set, tensor); }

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

    static ggml_tensor * add_source(ggml_tensor * node, ggml_tensor * source) {
        ggml_tensor ** unused = std::find(std::begin(node->src), std::end(node->src), nullptr);
        GGML_ASSERT(unused != std::end(node->src));
        *unused = source;
        return node;
    }

    // A new node that is `node` in all but its address.
    ggml_tensor * duplicate(const ggml_tensor * node) const {
        ggml_tensor * copy = ggml_dup_tensor(ctx, node);
        *copy              = *node;
        return copy;
    }

    // Lets `input` leave the graph if nothing reads it.
    void release(const ggml_tensor * input) { roots.erase(std::remove(roots.begin(), roots.end(), input), roots.end()); }

    // Keeps `node` in the graph, with its memory, but does not compute it.
    void skip(ggml_tensor * node) { skipped.push_back(node); }

    // The tensors that are needed now, each after its sources.
    tensors needed() const {
        tensors found;
        for (ggml_tensor * root : roots) {
            mark(root, found);
        }
        for (ggml_tensor * tensor : found) {
            tensor->flags &= ~MARK;
        }
        return found;
    }

    // Lists the nodes anew. Old ones keep their order, and a new one comes just before its first reader. Leaves keep
    // their order too, since ggml reuses the last graph's memory plan for them by their places in the list.
    void commit() {
        tensors kept;
        for (ggml_tensor * root : roots) {
            mark(root, kept);
        }
        tensors old(graph->leafs, graph->leafs + graph->n_leafs);
        old.insert(old.end(), order.begin(), order.end());
        // Expanding marks every node to be computed, but the model may have built branches that are not.
        std::copy_if(order.begin(), order.end(), std::back_inserter(skipped), [](const ggml_tensor * node) {
            return !(node->flags & GGML_TENSOR_FLAG_COMPUTE);
        });

        ggml_graph_clear(graph);
        for (ggml_tensor * tensor : old) {
            if (tensor->flags & MARK) {
                ggml_build_forward_expand(graph, tensor);
            }
        }
        for (ggml_tensor * tensor : kept) {
            tensor->flags &= ~MARK;
        }
        for (ggml_tensor * node : skipped) {
            node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
        }
    }

private:
    // A flag that ggml does not use. It is cheaper than a set, and the pass runs for every batch of a prompt.
    static constexpr int32_t MARK = 1 << 30;

    ggml_cgraph * graph;
    tensors       order;
    tensors       roots; // what the graph keeps for its own sake
    tensors       skipped;

    static void mark(ggml_tensor * tensor, tensors & marked) {
        if (!(tensor->flags & MARK)) {
            tensor->flags |= MARK;
            for (ggml_tensor * source : tensor->src) {
                if (source) {
                    mark(source, marked);
                }
            }
            marked.push_back(tensor);
        }
    }
};

} // namespace topk
