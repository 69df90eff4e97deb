#include "glue/graph/reads.h"

#include "glue/graph/match.h"

#include <set>
#include <utility>

namespace topk {
namespace {

// Ours or ggml's.
bool is_any_indexer(const ggml_tensor * node) {
    return ggml_topk_is(node, ggml_topk_node::indexer) || ggml_topk_is(node, ggml_topk_node::scores) || ggml_topk_is_indexer(node);
}

// Whether the cells of `view`, which lie along `axis` before its streams, are a cache's own rows from the start of a stream,
// each cut into `heads`.
bool has_own_cells(const ggml_tensor * view, int axis, int64_t heads = 1) {
    const ggml_tensor * cache = base_of(view);
    return is_cache(view) && view->nb[axis]*heads == cache->nb[1] && view->view_offs % cache->nb[2] < view->nb[axis] &&
           (view->ne[axis + 1] == 1 || view->nb[axis + 1] == cache->nb[2]);
}

std::optional<picked_rows> attended_by(ggml_tensor * node) {
    const cell_list first  = { ggml_topk_list_in(node, 0), nullptr, ggml_topk_attention_params::of(node).by_head };
    const cell_list second = { ggml_topk_list_in(node, 1), nullptr };
    if (!first.picks || !has_own_cells(first.keys, 2) || (first.values && !has_own_cells(first.values, 2))) {
        return {};
    }
    const int64_t slots = first.per_query()*first.slots() + (second.keys == first.keys ? second.slots() : 0);
    return picked_rows{ node, first.keys, first.values, nullptr, slots, first.per_query(), first.picks };
}

std::optional<picked_rows> scored_by(ggml_tensor * indexer) {
    ggml_tensor * keys = indexer->src[1];
    if (indexer->op == GGML_OP_CUSTOM && has_own_cells(keys, 2)) {
        // Blocks are scored by all their rows.
        if (ggml_tensor * rows = ggml_topk_optional(indexer, GGML_TOPK_NODE_ROWS)) {
            return ggml_topk_is(indexer, ggml_topk_node::scores) ? std::nullopt : std::optional(picked_rows{ indexer, keys, nullptr, rows, rows->ne[0] });
        }
        // In deepseek41, attention's keys take up the rest of the row.
        if (keys->ne[0] < base_of(keys)->ne[0]) {
            return picked_rows{ indexer, keys, nullptr, nullptr, ggml_nrows(base_of(keys)) };
        }
    }
    return gathered_by(base_of(keys));
}

// The caches whose numbers `operands` are made of, within a few of ggml's ops.
std::set<ggml_tensor *> caches_behind(const tensors & operands) {
    constexpr int DEPTH = 14;

    std::set<ggml_tensor *> caches, layer(operands.begin(), operands.end());
    for (int depth = 0; depth < DEPTH && !layer.empty(); depth++) {
        for (ggml_tensor * tensor : std::exchange(layer, {})) {
            if (is_cache(tensor)) {
                caches.insert(base_of(tensor));
            } else if (tensor && tensor->op != GGML_OP_CUSTOM && tensor->type != GGML_TYPE_I32) {
                layer.insert(std::begin(tensor->src), std::end(tensor->src));
            }
        }
    }
    return caches;
}

// The keys of an indexer, or the scores of a model that makes them of products.
tensors scoring_operands(const ggml_tensor * node) {
    return { is_any_indexer(node) ? node->src[1] : node->op == GGML_OP_TOP_K && node->src[0]->op == GGML_OP_ADD ? node->src[0] : nullptr };
}

// The keys and values of sparse attention, by whatever route.
tensors attention_operands(const ggml_tensor * node) {
    if (ggml_topk_reads_cells(node)) {
        const auto list = ggml_topk_list_in(node, 0);
        return list.picks ? tensors{ list.keys, list.values } : tensors{};
    }
    if (!is_sparse_attention(node)) {
        return {};
    }
    return node->op == GGML_OP_MUL_MAT ? tensors{ node->src[1]->src[0]->src[0], node->src[0] } : tensors{ node->src[1], node->src[2] };
}

// Layers may share a cache, and some of them their picks too. Where each stream has nodes of its own, the first's count.
// Each holds what `tokens` tokens need in all of those layers.
std::vector<working_set> working_sets_of(const ggml_tensor * cache, const std::vector<picked_rows> & picked, int tokens) {
    std::vector<working_set>      sets;
    std::set<const ggml_tensor *> counted;
    for (const picked_rows & rows : picked) {
        if (base_of(rows.keys) == cache) {
            auto set = std::find_if(sets.begin(), sets.end(), [&](const auto & each) { return each.line == line_of(rows); });
            set      = set != sets.end() ? set : sets.insert(set, { line_of(rows), 0 });
            const bool adds = rows.picks ? counted.insert(base_of(rows.picks)).second : set->capacity == 0;
            set->capacity += adds && rows.keys->view_offs < cache->nb[2] ? rows.slots*tokens : 0;
        }
    }
    for (working_set & set : sets) {
        set.capacity = std::clamp<int64_t>(set.capacity, 1, ggml_nrows(cache)*set.line.heads);
    }
    return sets;
}

} // namespace

std::optional<picked_rows> gathered_by(ggml_tensor * node) {
    if (!is(node, GGML_OP_GET_ROWS) || !ggml_is_matrix(node->src[1]) || !ggml_is_contiguous(node->src[1])) {
        return {};
    }
    const int64_t heads = base_of(node->src[0])->nb[1]/node->src[0]->nb[1];
    if (!has_own_cells(node->src[0], 1, heads)) {
        return {};
    }
    return picked_rows{ node, node->src[0], nullptr, node->src[1], ggml_nelements(node->src[1]), heads };
}

std::vector<picked_rows> find_picked_rows(const tensors & nodes) {
    std::vector<picked_rows> found;
    for (ggml_tensor * node : nodes) {
        const auto rows = ggml_topk_reads_cells(node) ? attended_by(node) : is_any_indexer(node) ? scored_by(node) : std::nullopt;
        // The slices of an indexer share their gather.
        if (rows && (found.empty() || found.back().node != rows->node)) {
            found.push_back(*rows);
        }
    }
    return found;
}

std::vector<sparse_cache> find_sparse_caches(const tensors & nodes, int sequences) {
    const std::vector<picked_rows> picked = find_picked_rows(nodes);

    std::set<std::pair<const ggml_tensor *, const ggml_tensor *>> few_rows; // a node, and such a source
    for (const picked_rows & rows : picked) {
        few_rows.insert({ { rows.node, rows.keys }, { rows.node, rows.values } });
    }
    std::set<const ggml_tensor *> read_whole, listed;
    for (const ggml_tensor * node : nodes) {
        for (const ggml_tensor * source : node->src) {
            const bool harmless = ggml_topk_is_view(node) || node->op == GGML_OP_SET_ROWS || node->op == GGML_OP_GET_ROWS;
            if (is_cache(source) && !harmless && !few_rows.count({ node, source })) {
                read_whole.insert(base_of(source));
            }
        }
    }

    std::vector<sparse_cache> found;
    for (const picked_rows & rows : picked) {
        ggml_tensor * keys = base_of(rows.keys), * values = rows.values ? base_of(rows.values) : nullptr;
        if (!read_whole.count(keys) && !read_whole.count(values) && !listed.count(keys) && keys != values) {
            listed.insert({ keys, values });
            // Real models find 93% of their picks among their last four lists' worth. Every pooled key is scored for every token.
            found.push_back({ rows.scored ? sparse_cache::scored : sparse_cache::attended, keys, values,
                              working_sets_of(keys, picked, rows.scored ? 1 : 3 + std::min(sequences, 5)) });
        }
    }
    // Every token scores these, so they stay on the card even if attention's rows lie beside them.
    for (const ggml_tensor * node : nodes) {
        for (const ggml_tensor * cache : caches_behind(scoring_operands(node))) {
            listed.insert(cache);
        }
    }
    for (const ggml_tensor * node : nodes) {
        for (ggml_tensor * cache : caches_behind(attention_operands(node))) {
            if (listed.insert(cache).second) {
                found.push_back({ sparse_cache::read_whole, cache, nullptr, {} });
            }
        }
    }
    return found;
}

} // namespace topk
