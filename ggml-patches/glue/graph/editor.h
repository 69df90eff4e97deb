// The one place that changes a built graph. Replacements are built apart from it, and applied together.
#pragma once

#include "glue/ggml/common.h"

#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace topk {

using tensors = std::vector<ggml_tensor *>;

inline bool is_input(const ggml_tensor * tensor) { return (tensor->flags & GGML_TENSOR_FLAG_INPUT) != 0; }
inline bool is_computed(const ggml_tensor * node) { return (node->flags & GGML_TENSOR_FLAG_COMPUTE) != 0; }

template <typename Tensor>
Tensor * base_of(Tensor * tensor) { return tensor->view_src ? tensor->view_src : tensor; }

// Whether `tensor` lies in memory that outlives the graph, as a cache does.
inline bool is_persistent(const ggml_tensor * tensor) { return base_of(tensor)->buffer != nullptr; }

struct graph_full {};

class graph_editor {
public:
    graph_editor(ggml_context * ctx, ggml_cgraph * graph) : ctx(ctx), graph(graph), order(graph->nodes, graph->nodes + graph->n_nodes) {}

    ggml_context * const ctx;

    // These three tell of the graph as it was built, or last committed.
    const tensors & nodes() const { return order; }
    bool contains(const ggml_tensor * tensor) const { return ggml_hash_contains(&graph->visited_hash_set, const_cast<ggml_tensor *>(tensor)); }
    int  readers(const ggml_tensor * tensor) const;

    // Throws graph_full unless a few dozen more tensors fit. ggml would abort instead.
    void need_room() const;

    // A new node that is `node` in all but its address. It may be changed until it is committed.
    ggml_tensor * copy_of(const ggml_tensor * node) const;

    // `heir` takes the place, the name and the readers of `node`. It has the same layout, and needs no later node.
    void replace(ggml_tensor * node, ggml_tensor * heir) { heirs[node] = ggml_set_name(heir, node->name); }

    // The new node `early` will run before `node`, and not just before its first reader. It needs no later node.
    void start_before(const ggml_tensor * node, ggml_tensor * early) { early_nodes.emplace(node, early); }

    // Lets `input` leave the graph if nothing reads it. Others stay, since llama.cpp fills most whether or not they are read.
    void release(const ggml_tensor * input) { released.insert(input); }

    // One reader will not look at `node`. Once none does, it keeps its memory but is not computed, and so on for its sources.
    void ignore(ggml_tensor * node) { ignored.push_back(node); }

    // Applies all that, and drops what has lost its readers. If the result is not valid, changes nothing and returns false.
    bool commit();

    // ggml reuses a plan of memory without checking the size of an input that no node reads, and llama.cpp fills it all
    // the same. This gives each a view as its reader.
    void guard_unread_inputs();

private:
    ggml_cgraph * graph;
    tensors       order, ignored;

    std::unordered_map<const ggml_tensor *, ggml_tensor *> heirs, early_nodes;
    std::unordered_set<const ggml_tensor *>                released;

    friend class transaction;
};

} // namespace topk
