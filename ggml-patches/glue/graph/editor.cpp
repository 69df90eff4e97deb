#include "glue/graph/editor.h"

#include <algorithm>
#include <string_view>
#include <utility>

namespace topk {

// A cast is its own second source, which is no reader.
int graph_editor::readers(const ggml_tensor * tensor) const {
    return contains(tensor) ? graph->use_counts[ggml_hash_find(&graph->visited_hash_set, tensor)] - (tensor->src[1] == tensor) : 0;
}

// The context holds as many tensors as the graph does nodes.
void graph_editor::need_room() const {
    constexpr size_t SPARE_TENSORS = 64;
    if (ggml_used_mem(ctx) + SPARE_TENSORS*ggml_tensor_overhead() > ggml_get_mem_size(ctx)) {
        throw graph_full();
    }
}

ggml_tensor * graph_editor::copy_of(const ggml_tensor * node) const {
    need_room();
    return &(*ggml_dup_tensor(ctx, node) = *node);
}

// One commit. ggml itself lists the nodes anew, so its counts of readers hold. Leaves keep their order, since ggml
// reuses the last graph's plan of memory for them by their places.
class transaction {
public:
    explicit transaction(graph_editor & editor)
        : editor(editor), graph(editor.graph), leaves(graph->leafs, graph->leafs + graph->n_leafs) {}

    bool run() {
        for (ggml_tensor * node : editor.order) {
            redirect(node);
            if (!is_computed(node)) {
                idle.push_back(node);
            }
        }
        for (const auto & [node, heir] : editor.heirs) {
            gained[heir] += editor.readers(node);
            adopt(heir);
        }
        for (const auto & [node, heir] : editor.heirs) {
            lose_sources(node);
        }
        if (list_nodes() && is_valid()) {
            for (ggml_tensor * node : editor.ignored) {
                ignore(heir_of(node));
            }
            return true;
        }
        for (const auto & [place, former] : undo) {
            *place = former;
        }
        editor.heirs.clear();
        editor.early_nodes.clear();
        dropped.clear();
        list_nodes();
        return false;
    }

private:
    graph_editor & editor;
    ggml_cgraph *  graph;
    tensors        leaves, idle;

    std::unordered_set<const ggml_tensor *>               added, dropped;
    std::unordered_map<const ggml_tensor *, int>          gained, ignoring; // readers
    std::vector<std::pair<ggml_tensor **, ggml_tensor *>> undo;

    ggml_tensor * heir_of(ggml_tensor * tensor) const {
        const auto found = editor.heirs.find(tensor);
        return found == editor.heirs.end() ? tensor : found->second;
    }

    void redirect(ggml_tensor * node) {
        const auto point = [&](ggml_tensor *& place, ggml_tensor * to) {
            if (place != to) {
                undo.emplace_back(&place, std::exchange(place, to));
            }
        };
        for (ggml_tensor *& source : node->src) {
            point(source, source ? heir_of(source) : nullptr);
        }
        point(node->view_src, node->view_src ? base_of(heir_of(node->view_src)) : nullptr);
    }

    void adopt(ggml_tensor * node) {
        if (editor.contains(node) || !added.insert(node).second) {
            return;
        }
        redirect(node);
        for (ggml_tensor * source : node->src) {
            if (source && source != node) {
                gained[source]++;
                adopt(source);
            }
        }
    }

    bool stays_unread(const ggml_tensor * tensor) const {
        const bool writes_cache = tensor->op != GGML_OP_NONE && !ggml_topk_is_view(tensor) && is_persistent(tensor);
        return (tensor->flags & GGML_TENSOR_FLAG_OUTPUT) || writes_cache || (is_input(tensor) && !editor.released.count(tensor));
    }

    void lose_sources(const ggml_tensor * node) {
        for (const ggml_tensor * source : node->src) {
            if (source && source != node && editor.readers(source) + --gained[source] == 0 && !stays_unread(source)) {
                dropped.insert(source);
                lose_sources(source);
            }
        }
    }

    // False if a new node has drawn an old one forward, as a read of a cache before its write might be.
    bool list_nodes() {
        bool in_order = true;
        ggml_graph_clear(graph);
        for (ggml_tensor * leaf : leaves) {
            if (!dropped.count(leaf)) {
                ggml_build_forward_expand(graph, leaf);
            }
        }
        for (ggml_tensor * node : editor.order) {
            if (const auto early = editor.early_nodes.find(node); early != editor.early_nodes.end()) {
                ggml_build_forward_expand(graph, early->second);
            }
            if (node = heir_of(node); !dropped.count(node)) {
                in_order &= !editor.contains(node);
                ggml_build_forward_expand(graph, node);
            }
        }
        for (ggml_tensor * node : idle) {
            heir_of(node)->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
        }
        return in_order;
    }

    bool is_valid() const {
        const auto is_gone  = [&](const ggml_tensor * tensor) { return !editor.contains(tensor); };
        const auto inherits = [&](const auto & pair) {
            const auto & [node, heir] = pair;
            return is_gone(node) && !(node->flags & GGML_TENSOR_FLAG_OUTPUT) && heir->type == node->type && heir->view_offs == node->view_offs &&
                   ggml_are_same_shape(heir, node) && ggml_are_same_stride(heir, node);
        };
        const auto is_sound = [&](const ggml_tensor * node) {
            const ggml_tensor * base = base_of(node);
            const auto is_idle = [](const ggml_tensor * source) { return source && source->op != GGML_OP_NONE && !is_computed(source); };
            return is_gone(node) || (!is_gone(base) && !base->view_src && node->view_offs + ggml_nbytes(node) <= ggml_nbytes(base) &&
                                     (!is_computed(node) || std::none_of(std::begin(node->src), std::end(node->src), is_idle)));
        };
        return std::all_of(dropped.begin(), dropped.end(), is_gone) && std::all_of(editor.heirs.begin(), editor.heirs.end(), inherits) &&
               std::all_of(added.begin(), added.end(), is_sound);
    }

    void ignore(ggml_tensor * node) {
        if (!node || node->op == GGML_OP_NONE || ++ignoring[node] != editor.readers(node) || stays_unread(node)) {
            return;
        }
        node->flags &= ~GGML_TENSOR_FLAG_COMPUTE;
        // llama-imatrix reads what weights multiply, even if the product is skipped.
        if (node->op != GGML_OP_MUL_MAT || !is_persistent(node->src[0])) {
            std::for_each(std::begin(node->src), std::end(node->src), [&](ggml_tensor * source) { ignore(source == node ? nullptr : source); });
        }
    }
};

// Only an image reads inp_embd, and only an image fills it. A view of it would give images a graph of another size.
void graph_editor::guard_unread_inputs() {
    for (ggml_tensor * leaf : tensors(graph->leafs, graph->leafs + graph->n_leafs)) {
        if (is_input(leaf) && readers(leaf) == 0 && leaf->name != std::string_view("inp_embd")) {
            need_room();
            ggml_build_forward_expand(graph, ggml_view_1d(ctx, leaf, 0, 0));
        }
    }
}

bool graph_editor::commit() {
    const bool valid = heirs.empty() || transaction(*this).run();
    order.assign(graph->nodes, graph->nodes + graph->n_nodes);
    heirs.clear();
    early_nodes.clear();
    ignored.clear();
    return valid;
}

} // namespace topk
