// Has a graph write its mapped caches with store nodes, and read them through working sets. Any node that is left
// alone still gets the right rows, straight over the link.

#include "glue/graph/reads.h"

#include <set>

namespace topk {
namespace {

bool on_host(const ggml_tensor * cache) { return ggml_backend_buffer_is_host(base_of(cache)->buffer); }

bool fit(const picked_rows & rows, int64_t lines) { return std::min(rows.slots, ggml_nrows(base_of(rows.keys))*rows.heads) <= lines; }

bool can_store(const ggml_tensor * node) {
    const ggml_tensor * cache = base_of(node);
    return is(node, GGML_OP_SET_ROWS) && node->src[1]->type == GGML_TYPE_I64 && ggml_is_vector(node->src[1]) && ggml_is_contiguous(node->src[1]) &&
           ggml_is_matrix(node) && node->ne[1] == ggml_nrows(cache) && node->nb[1] == cache->nb[1] && !(node->flags & GGML_TENSOR_FLAG_OUTPUT);
}

// ggml converts the rows on the card. Its own scatter would write them over the link a few bytes at a time.
// A store drops the rows from one working set, so each has its own.
ggml_tensor * new_stores(graph_pass & pass, const ggml_tensor * write, const host_cache & cache) {
    ggml_tensor * store = write->src[2], * rows = ggml_cast(pass.ctx, write->src[0], write->type);
    for (const working_set & set : cache.working_sets) {
        store = ggml_topk_new_node(pass.ctx, ggml_topk_node::store, write->ne, { store, rows, write->src[1], set.memory }, write->type);
        store->op_params[GGML_TOPK_NODE_CAPACITY] = (int32_t) set.capacity;
        store->op_params[GGML_TOPK_NODE_HEADS]    = (int32_t) set.line.heads;
        store->view_src  = write->view_src;
        store->view_offs = write->view_offs;
        std::copy_n(write->nb, GGML_MAX_DIMS, store->nb);
    }
    return store;
}

// The line of each scored key.
ggml_tensor * new_fetch(graph_pass & pass, const picked_rows & rows, const working_set & set) {
    // A new view, since the graph makes that of the values only after it has gathered the keys.
    const auto by_cell = [&](ggml_tensor * view) {
        return ggml_view_4d(pass.ctx, base_of(view), view->ne[0], 1, view->ne[1], view->ne[2], view->nb[1], view->nb[1], view->nb[2], view->view_offs);
    };
    ggml_tensor * keys  = rows.node->op == GGML_OP_CUSTOM ? rows.keys : by_cell(rows.keys);
    const int64_t cells = rows.scored ? rows.scored->ne[0] : keys->ne[2];
    ggml_tensor * lines = ggml_topk_new_node(pass.ctx, ggml_topk_node::fetch, { cells, 1, 1, keys->ne[3] },
                                             { keys, set.memory, rows.scored, rows.values ? by_cell(rows.values) : nullptr });

    ggml_topk_attention_params params = {};
    params.value_size      = (uint16_t) (rows.values ? rows.values : keys)->ne[0];
    params.lists[0].keys   = 1;
    params.working_set     = 2;
    params.lists[0].picks  = rows.scored ? 3 : 0;
    params.lists[0].values = rows.values ? 4 : 0;
    params.store_in(lines);
    lines->op_params[GGML_TOPK_NODE_CAPACITY] = (int32_t) set.capacity;
    return lines;
}

// What the lines hold of the cache that `view` is of: [numbers, lines].
ggml_tensor * rows_in(graph_pass & pass, const working_set & set, const ggml_tensor * view) {
    const auto   layout = set.line.layout(set.capacity, ggml_nrows(base_of(view)));
    const size_t offset = base_of(view) == host_cache::of(view)->values ? layout.values : layout.keys;
    return ggml_reshape_2d(pass.ctx, ggml_topk_part_of(pass.ctx, set.memory, view->type, offset, view->ne[0]*set.capacity), view->ne[0], set.capacity);
}

// Has ggml's own gathers find their rows in their lines.
void gather_lines(graph_pass & pass, const picked_rows & rows, const working_set & set) {
    ggml_tensor * lines = ggml_reshape_1d(pass.ctx, new_fetch(pass, rows, set), rows.slots);
    for (ggml_tensor * node : { rows.node, rows.values_gather }) {
        if (node) {
            pass.replace(node, ggml_reshape(pass.ctx, ggml_get_rows(pass.ctx, rows_in(pass, set, node->src[0]), lines), node));
        }
    }
}

// An indexer that finds its keys in their lines.
ggml_tensor * score_lines(graph_pass & pass, const picked_rows & rows, const working_set & set) {
    const auto    fetch = [&] { return new_fetch(pass, rows, set); };
    ggml_tensor * lines = rows.scored ? fetch() : pass.shared(rows.keys, "lines", 0, fetch);
    ggml_tensor * heir  = pass.copy_of(rows.node);
    heir->src[1] = ggml_reshape_3d(pass.ctx, rows_in(pass, set, rows.keys), rows.keys->ne[0], 1, set.capacity);
    if (rows.scored) {
        heir->src[heir->op_params[GGML_TOPK_NODE_ROWS] - 1] = lines;
    }
    heir->op_params[GGML_TOPK_NODE_ROWS] = add_source(heir, lines);
    return heir;
}

// What a GPU does on quantised weights while a byte crosses the link. Cards from an RTX 3060 on PCIe 3 to an H100 on
// PCIe 5 do a few thousand.
constexpr int64_t OPERATIONS_A_BYTE = 4000;

// The work that a prompt's rows can cross the link beside.
struct earlier_work {
    const ggml_tensor * first      = nullptr;
    int64_t             operations = 0;
};

// It goes back from `reader` to the last layer's staging, or to weights that take the link or lie on another device.
earlier_work work_before(const graph_pass & pass, const ggml_tensor * reader, const ggml_tensor * keys) {
    earlier_work work;
    for (auto node = std::find(pass.nodes().rbegin(), pass.nodes().rend(), reader) + 1; node != pass.nodes().rend(); node++) {
        const ggml_tensor * operand = (*node)->src[0];
        if (ggml_topk_is(*node, ggml_topk_node::indexer)) {
            // Its tensor cores are about four times as quick.
            work.operations += ggml_nelements(operand)*ggml_topk_indexer_cells(*node)/2;
        } else if (ggml_topk_reads_cells(*node) && std::any_of(std::begin((*node)->src), std::end((*node)->src), mapped_cache)) {
            break;
        } else if (operand && is_persistent(operand) && !is_cache(operand) && ((*node)->op == GGML_OP_MUL_MAT || (*node)->op == GGML_OP_MUL_MAT_ID)) {
            if (ggml_backend_buffer_get_type(base_of(operand)->buffer) != ggml_backend_buffer_get_type(keys->buffer)) {
                break;
            }
            work = { *node, work.operations + 2*operand->ne[0]*ggml_nelements(*node) };
        }
    }
    return work;
}

// The memory of a prompt's working set. If it can, it starts to copy the cache while earlier layers run, as far as that
// stays hidden.
ggml_tensor * new_staging(graph_pass & pass, const picked_rows & rows, int64_t capacity, size_t bytes) {
    ggml_tensor * keys = base_of(rows.keys), * values = rows.values ? base_of(rows.values) : nullptr;
    tensors       places;
    for (const ggml_tensor * node : pass.nodes()) {
        if (node->view_src == keys && !ggml_topk_is_view(node)) {
            places.push_back(node->src[1]);
        }
    }
    const ggml_topk_line line      = line_of(rows);
    const earlier_work   work      = work_before(pass, rows.node, keys);
    const bool           has_whole = line == ggml_topk_line{ 0, keys->nb[1]/line.heads, values ? values->nb[1]/line.heads : 0, line.heads };
    if (!work.first || !has_whole || places.size() != 1 || places[0]->op != GGML_OP_NONE) {
        return pass.new_scratch(bytes);
    }
    const int64_t hidden = work.operations/OPERATIONS_A_BYTE/(line.bytes()*line.heads);
    ggml_tensor * node = ggml_topk_new_node(pass.ctx, ggml_topk_node::preload, { (int64_t) (bytes/sizeof(int32_t)), 1, 1, 1 }, { places[0], keys, values });
    node->op_params[GGML_TOPK_NODE_CAPACITY]  = (int32_t) capacity;
    node->op_params[GGML_TOPK_NODE_STREAM]    = (int32_t) (rows.keys->view_offs/keys->nb[2]);
    node->op_params[GGML_TOPK_NODE_HEADS]     = (int32_t) line.heads;
    node->op_params[GGML_TOPK_NODE_PRELOADED] = pass.batch.is_small() ? 0 : (int32_t) std::min({ hidden, capacity/line.heads, rows.keys->ne[2] });
    pass.start_before(work.first, node);
    return node;
}

// A small batch uses the layer's own working set. A prompt would only flush that, so it gets a larger one in the
// compute buffer, which lasts for the slices and streams of one layer.
ggml_tensor * attend_to_lines(graph_pass & pass, const picked_rows & rows, const working_set & own) {
    ggml_tensor * heir   = pass.copy_of(rows.node);
    auto          params = ggml_topk_attention_params::of(heir);
    const auto    use    = [&](ggml_tensor * memory, int64_t lines) {
        const uint8_t place = add_source(heir, memory);
        params.working_set  = fit(rows, lines) ? place : 0;
        heir->op_params[GGML_TOPK_NODE_CAPACITY] = (int32_t) lines;
    };
    use(own.memory, own.capacity);

    const int64_t cells    = ggml_nrows(base_of(rows.keys));
    const int64_t capacity = std::min<int64_t>(cells*rows.heads, ggml_topk_staging_bytes()/own.line.bytes());
    if (capacity > own.capacity && pass.batch.most_tokens > MIN_SLICE_QUERIES) {
        // It follows attention's scratch in one tensor, which small batches have too, so that all keep one plan of memory.
        ggml_tensor ** scratch = std::find(std::begin(heir->src), std::end(heir->src), ggml_topk_lent_scratch(heir, 0));
        bool           is_new  = false;
        ggml_tensor *  staging = pass.shared(pass.batch.block_size ? base_of(rows.keys) : rows.keys, "staging", 0, [&] {
            is_new = true;
            const size_t bytes = (*scratch ? GGML_PAD(ggml_nbytes(*scratch), 256) : 0) + own.line.layout(capacity, cells).size;
            return new_staging(pass, rows, capacity, bytes);
        });
        *scratch = staging;
        if (!pass.batch.is_small()) {
            use(staging, capacity);
            params.forget = is_new && !ggml_topk_preloads(staging);
        }
    }
    params.store_in(heir);
    return heir;
}

// deepseek41 and MiniMax M3 gather a small batch's picks by themselves. A gather of values follows that of their keys.
void add_own_gathers(const tensors & nodes, std::vector<picked_rows> & picked) {
    const auto stream_of = [](const ggml_tensor * view) { return view->view_offs/base_of(view)->nb[2]; };
    for (ggml_tensor * node : nodes) {
        const auto rows = mapped_cache(node->src[0]) ? gathered_by(node) : std::nullopt;
        if (!rows || std::any_of(picked.begin(), picked.end(), [&](const picked_rows & each) { return each.node == node; })) {
            continue;
        }
        if (base_of(rows->keys) != mapped_cache(rows->keys)->values) {
            picked.push_back(*rows);
        } else if (!picked.empty() && picked.back().scored == rows->scored && picked.back().heads == rows->heads &&
                   stream_of(picked.back().keys) == stream_of(rows->keys)) {
            picked.back().values        = rows->keys;
            picked.back().values_gather = node;
        }
    }
}

} // namespace

void use_working_sets(graph_pass & pass) {
    tensors                      writes;
    std::set<const host_cache *> untracked = { nullptr };
    for (ggml_tensor * node : pass.nodes()) {
        if (!ggml_topk_is_view(node) && mapped_cache(node)) {
            writes.push_back(node);
            untracked.insert(can_store(node) ? nullptr : mapped_cache(node));
        }
    }
    for (ggml_tensor * write : writes) {
        if (const host_cache * cache = mapped_cache(write); !untracked.count(cache)) {
            pass.need_room();
            pass.replace(write, new_stores(pass, write, *cache));
        }
    }
    std::vector<picked_rows> picked = find_picked_rows(pass.nodes());
    add_own_gathers(pass.nodes(), picked);
    for (const picked_rows & rows : picked) {
        const host_cache * cache = mapped_cache(rows.keys);
        if (untracked.count(cache) || (rows.values && mapped_cache(rows.values) != cache)) {
            continue;
        }
        for (const working_set & set : cache->working_sets) {
            if (set.line == line_of(rows) && (!rows.is_scored() || fit(rows, set.capacity))) {
                pass.need_room();
                if (rows.node->op == GGML_OP_GET_ROWS) {
                    gather_lines(pass, rows, set);
                } else {
                    pass.replace(rows.node, rows.is_scored() ? score_lines(pass, rows, set) : attend_to_lines(pass, rows, set));
                }
            }
        }
    }
}

// The scheduler would otherwise feel free to run such a node elsewhere, on a copy of the whole cache. That is right only
// for a large batch and a cache that no GPU can reach. A layer may also share the cache of one on another GPU.
std::vector<pinned_node> pin_readers(const graph_pass & pass) {
    const bool               several_gpus = pass.batch.devices.size() > 2;
    std::vector<pinned_node> pinned;
    for (ggml_tensor * node : pass.nodes()) {
        const auto must_stay = [&](ggml_tensor * source) {
            const ggml_tensor * cache = source ? uncopied(base_of(source)) : nullptr;
            return mapped_cache(source) || (pass.batch.is_small() && is_cache(cache) && (several_gpus || on_host(cache)));
        };
        ggml_tensor * const * source = node->view_src ? std::end(node->src) : std::find_if(std::begin(node->src), std::end(node->src), must_stay);
        if (source == std::end(node->src)) {
            continue;
        }
        const ggml_tensor * cache  = base_of(uncopied(base_of(*source)));
        ggml_backend_dev_t  device = on_host(cache) ? pass.batch.devices.back() : ggml_backend_buft_get_device(ggml_backend_buffer_get_type(cache->buffer));
        if (pass.batch.devices.size() > 1 && ggml_backend_dev_supports_op(device, node)) {
            pinned.push_back({ node, device });
            if (const ggml_tensor * scratch = ggml_topk_lent_scratch(node, 0)) {
                pinned.push_back({ const_cast<ggml_tensor *>(scratch), device });
            }
        }
    }
    return pinned;
}

} // namespace topk
