// Edits a built graph: nodes change in place, and whatever is then no longer needed is dropped.
#pragma once

#include "ggml-impl.h"

#include <algorithm>
#include <map>
#include <utility>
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

// It runs for every batch of a prompt, so it follows ggml's counts of readers and does not walk the graph's edges.
class graph_editor {
public:
    graph_editor(ggml_context * ctx, ggml_cgraph * graph) : ctx(ctx), graph(graph), order(graph->nodes, graph->nodes + graph->n_nodes) {}

    ggml_context * const ctx;

    // These three tell of the graph as it was built, or last committed.
    const tensors & nodes() const { return order; }
    int  readers(const ggml_tensor * tensor) const { return use_count(tensor); }
    bool contains(ggml_tensor * tensor) const { return !is_dropped(tensor) && ggml_hash_contains(&graph->visited_hash_set, tensor); }

    // The context holds as many tensors as the graph does nodes, and ggml aborts when either is full.
    bool has_room_for(int64_t count) const { return ggml_used_mem(ctx) + count*ggml_tensor_overhead() <= ggml_get_mem_size(ctx); }

    // The sources of a node of the graph may change only through this. A new one must need no later node.
    ggml_tensor ** edit_sources(ggml_tensor * node) {
        if (!(node->flags & EDITED)) {
            node->flags |= EDITED;
            former_sources.insert(former_sources.end(), std::begin(node->src), std::end(node->src));
        }
        return node->src;
    }

    // Turns `node` into `heir`, which has the same layout and no reader yet. It keeps its name and its readers.
    void replace(ggml_tensor * node, ggml_tensor * heir) {
        GGML_ASSERT(heir->type == node->type && ggml_are_same_shape(heir, node) && ggml_is_contiguous(heir) && heir->view_offs == 0);
        edit_sources(node);
        heir->flags = node->flags;
        has_new_views |= heir->view_src != nullptr;
        *node       = *ggml_set_name(heir, node->name);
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
        copy->flags       &= ~EDITED;
        return copy;
    }

    // Lets `input` leave the graph if nothing reads it. Others stay, since llama.cpp fills most whether or not they are read.
    void release(ggml_tensor * input) { released.push_back(input); }

    // Keeps `node` in the graph, with its memory, but does not compute it.
    void skip(ggml_tensor * node) { skipped.push_back(node); }

    // One reader of `node` will not look at it. Once none does, it is skipped, and so on for its sources.
    void ignore(ggml_tensor * node) {
        if (node && node->op != GGML_OP_NONE && ++idle_readers[node] == readers(node) && !stays_unread(node)) {
            skip(node);
            // llama-imatrix reads what weights multiply, even if the product is skipped.
            if (node->op != GGML_OP_MUL_MAT || !is_persistent(node->src[0])) {
                std::for_each(std::begin(node->src), std::end(node->src), [&](ggml_tensor * source) { ignore(source); });
            }
        }
    }

    // Old nodes keep their order, and a new one comes just before its first reader. Leaves keep their order too, since
    // ggml reuses the last graph's memory plan for them by their places in the list.
    void commit() {
        tensors listed;
        listed.reserve(order.size());
        for (ggml_tensor * node : order) {
            if (node->flags & EDITED) {
                adopt_sources(node, listed);
            }
            listed.push_back(node);
        }
        for (ggml_tensor * source : std::exchange(former_sources, {})) {
            lose_reader(source);
        }
        order.clear();
        for (ggml_tensor * node : listed) {
            // ggml allows no view of a view.
            if (has_new_views && node->view_src && node->view_src->view_src) {
                node->view_src = node->view_src->view_src;
            }
            if (!is_dropped(node)) {
                order.push_back(node);
            }
        }
        has_new_views  = false;
        graph->n_nodes = (int) (std::copy(order.begin(), order.end(), graph->nodes) - graph->nodes);
        graph->n_leafs = (int) (std::remove_if(graph->leafs, graph->leafs + graph->n_leafs, is_dropped) - graph->leafs);
        for (ggml_tensor * node : skipped) {
            node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
        }
    }

private:
    // Flags that ggml does not use.
    static constexpr int32_t EDITED = 1 << 30, DROPPED = 1 << 28;

    ggml_cgraph * graph;
    tensors       order, former_sources, released, skipped;
    bool          has_new_views = false;
    std::map<const ggml_tensor *, int> idle_readers;

    static bool is_dropped(const ggml_tensor * tensor) { return (tensor->flags & DROPPED) != 0; }

    int32_t & use_count(const ggml_tensor * tensor) const { return graph->use_counts[ggml_hash_find(&graph->visited_hash_set, tensor)]; }

    // Counts `node` as a reader of its sources, and lists the nodes that the graph lacked for them.
    void adopt_sources(ggml_tensor * node, tensors & listed) {
        const int known = graph->n_nodes;
        for (ggml_tensor * source : node->src) {
            if (source) {
                ggml_build_forward_expand(graph, source);
                use_count(source)++;
            }
        }
        listed.insert(listed.end(), graph->nodes + known, graph->nodes + graph->n_nodes);
        node->flags &= ~EDITED;
    }

    bool stays_unread(const ggml_tensor * tensor) const {
        const bool writes_cache = tensor->op != GGML_OP_NONE && !is_view(tensor) && is_persistent(tensor);
        const bool is_filled    = is_input(tensor) && std::find(released.begin(), released.end(), tensor) == released.end();
        return (tensor->flags & GGML_TENSOR_FLAG_OUTPUT) || writes_cache || is_filled;
    }

    void lose_reader(ggml_tensor * tensor) {
        if (tensor && --use_count(tensor) == 0 && !stays_unread(tensor)) {
            tensor->flags |= DROPPED;
            for (ggml_tensor * source : tensor->src) {
                lose_reader(source);
            }
        }
    }
};

} // namespace topk
