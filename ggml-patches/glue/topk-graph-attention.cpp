// Replaces attention over a mask of picks: by the library's attend, or else by its gather and ggml's attention.

#include "topk-graph-match.h"

namespace topk {
namespace {

// ggml's flash attention kernels want a multiple of this many cells.
constexpr int64_t CELL_PADDING = 256;
// Gathering writes each pick and reads it again for each query, where dense attention shares its reads. It is used
// once the cache has this many cells for each slot.
constexpr int64_t GATHER_SPARSITY = 4;
// Tensor cores work on at least this many heads of a KV head at once, and the CPU on half as many.
constexpr int64_t HEADS_AT_ONCE = 16;
// From this many queries, ggml's flash attention on the CPU works in tiles, unless it must convert the cache.
constexpr int64_t CPU_TILE_QUERIES = 64;
// The most tensors that a layer adds before any slice.
constexpr int64_t LAYER_TENSORS = 24;

// Brings the lists to the form that the library's nodes take.
void prepare_lists(graph_pass & pass, sparse_attention & found) {
    // A window's cache has room for a whole batch, but each query sees only a few cells of it.
    if (cell_list & second = found.lists[1]; second.keys && !second.picks) {
        const int64_t  window = found.most_visible - found.lists[0].slots();
        ggml_tensor *& picks  = pass.window_picks[second.mask];
        if (!picks && window > 0 && window <= second.keys->ne[2]) {
            picks = ggml_top_k(pass.ctx, second.mask, (int) window);
        }
        second.picks = picks;
    }
    for (cell_list & list : found.lists) {
        if (list.scores) {
            list.picks = pass.shared(list.picks, "live", 0, [&] { return pass.drop_masked(list.picks, list.scores); });
        }
        if (list.mask && list.mask->type != GGML_TYPE_F16) {
            list.mask = pass.shared(list.mask, "f16", 0, [&] { return ggml_cast(pass.ctx, list.mask, GGML_TYPE_F16); });
        }
    }
}

// An attend or gather node with these operands.
ggml_tensor * new_node(graph_pass & pass, ggml_topk_node kind, const int64_t (&ne)[4], const sparse_attention & found, int64_t first_query) {
    tensors    sources;
    const auto place = [&](ggml_tensor * operand) {
        if (operand && std::find(sources.begin(), sources.end(), operand) == sources.end()) {
            sources.push_back(operand);
        }
        return (uint8_t) (operand ? std::find(sources.begin(), sources.end(), operand) - sources.begin() + 1 : 0);
    };
    const bool attends = kind == ggml_topk_node::attend;

    ggml_topk_attention_params params = {};
    params.scale       = found.scale;
    params.value_size  = (int32_t) found.value_size;
    params.first_query = (int32_t) first_query;
    params.q           = place(attends ? found.q : nullptr);
    // The scheduler would place the node by its weights, and so move a cache to follow the sinks. A view hides them.
    params.sinks       = place(attends && found.sinks ? ggml_view_1d(pass.ctx, found.sinks, found.sinks->ne[0], 0) : nullptr);
    for (int i = 0; i < 2; i++) {
        const cell_list & list = found.lists[i];
        params.lists[i] = { place(list.keys), place(list.values), place(list.picks), place(list.blocks), place(list.mask) };
    }
    ggml_tensor * node = ggml_topk_new_node(pass.ctx, kind, ne, sources.data(), (int) sources.size(), attends ? GGML_TYPE_F32 : GGML_TYPE_F16);
    params.store_in(node);
    return node;
}

int64_t padded_slots(const sparse_attention & found) {
    return GGML_PAD(found.lists[0].slots() + found.lists[1].slots(), CELL_PADDING);
}

ggml_tensor * new_gather(graph_pass & pass, const sparse_attention & found, int64_t first, int64_t count) {
    const cell_list & list    = found.lists[0];
    const int64_t     numbers = (list.keys->ne[0] + (list.values ? found.value_size : 0) + 1)*list.keys->ne[1];
    return new_node(pass, ggml_topk_node::gather, { padded_slots(found), numbers, count, found.q->ne[3] }, found, first);
}

// ggml's attention over the gathered cells of `count` queries of each stream. To ggml, each query is a stream.
ggml_tensor * attend_to_gathered(graph_pass & pass, const ggml_tensor * original, const sparse_attention & found, int64_t first, int64_t count) {
    ggml_context * ctx      = pass.ctx;
    ggml_tensor *  gathered = new_gather(pass, found, first, count);

    const int64_t key_size = found.q->ne[0], heads = found.q->ne[1], streams = found.q->ne[3], rows = count*streams;
    const int64_t slots = gathered->ne[0], kv_heads = found.lists[0].keys->ne[1], group = heads/kv_heads;
    const auto    array = [&](int64_t size, int64_t pitch, size_t offset) {
        const size_t row = pitch*sizeof(ggml_fp16_t);
        return ggml_view_4d(ctx, gathered, size, slots, kv_heads, rows, row, row*slots, row*slots*kv_heads, offset);
    };
    const ggml_topk_gathered_offsets offsets(gathered);
    ggml_tensor * keys   = array(key_size, key_size, 0);
    ggml_tensor * values = found.lists[0].values ? array(found.value_size, found.value_size, offsets.values) : array(found.value_size, key_size, 0);

    // the KV heads share their picks, so the first one's mask serves all
    const size_t  mask_row = slots*sizeof(ggml_fp16_t);
    ggml_tensor * mask     = ggml_view_4d(ctx, gathered, slots, 1, 1, rows, mask_row, mask_row, mask_row*kv_heads, offsets.mask);
    mask = kv_heads > 1 ? ggml_cont(ctx, mask) : mask;

    ggml_tensor * q = pass.slice(found.q, 2, first, count);
    q = streams > 1 ? ggml_cont(ctx, q) : q;

    ggml_tensor * result;
    if (found.flash) {
        q      = ggml_view_4d(ctx, q, key_size, 1, heads, rows, q->nb[2], q->nb[1], q->nb[2], 0);
        result = ggml_flash_attn_ext(ctx, q, keys, values, mask, found.scale, 0.0f, 0.0f);
        ggml_flash_attn_ext_add_sinks(result, found.sinks);
        constexpr int PRECISION = 3;
        result->op_params[PRECISION] = original->op_params[PRECISION];
    } else {
        q = ggml_view_4d(ctx, q, key_size, group, kv_heads, rows, q->nb[1], q->nb[1]*group, q->nb[2], 0);
        ggml_tensor * logits = ggml_mul_mat(ctx, keys, q);
        memcpy(logits->op_params, original->src[1]->src[0]->op_params, sizeof(logits->op_params)); // its precision
        ggml_tensor * weights = ggml_soft_max_ext(ctx, ggml_reshape_4d(ctx, logits, slots, 1, heads, rows), mask, found.scale, 0.0f);
        ggml_soft_max_add_sinks(weights, found.sinks);
        result = ggml_mul_mat(ctx, ggml_cont(ctx, ggml_transpose(ctx, values)), ggml_reshape(ctx, weights, logits));
    }
    return ggml_reshape_4d(ctx, result, found.value_size, heads, count, streams);
}

bool is_shallow(const sparse_attention & found) {
    return found.lists[0].keys->ne[2] < GATHER_SPARSITY*padded_slots(found);
}

bool is_large_batch(const sparse_attention & found) {
    return found.q->ne[2]*found.q->ne[3] > MIN_SLICE_QUERIES;
}

// Whether ggml's attention is better than gathering. Without flash attention, a large batch in a shallow cache would
// need more memory than gathering had reserved, so such a batch is never gathered.
bool prefers_dense(const sparse_attention & found) {
    return is_shallow(found) || (is_large_batch(found) && !found.flash);
}

int64_t heads_per_key(const sparse_attention & found) {
    return found.q->ne[1]/found.lists[0].keys->ne[1];
}

// With few heads to a key, ggml's attention beats attend for a large batch in a shallow cache: it shares each key among
// queries too. On the CPU it does so only in tiles, and leads only while most cells are picked.
bool dense_beats_attend(const sparse_attention & found, const layer_devices & devices) {
    if (is_host(devices.own) && devices.helpers.empty() && found.flash) {
        const ggml_tensor * keys = found.lists[0].keys;
        return keys->type == GGML_TYPE_F16 && found.q->ne[2] >= CPU_TILE_QUERIES && keys->ne[2] <= padded_slots(found)*3/2;
    }
    return is_shallow(found) && is_large_batch(found);
}

// A graph whose nodes change makes ggml plan its memory again for each batch. So this keeps both attentions at any
// depth, with one result, and computes one. Returns the outcome, or null if it does not know `node`'s mask.
const char * keep_both(graph_pass & pass, ggml_tensor * node, ggml_tensor * attend, const sparse_attention & found, bool use_dense) {
    tensors masks;
    for (ggml_tensor * mask = node->src[3]; found.flash && mask; mask = mask->src[0]) {
        masks.push_back(mask);
    }
    // They may be cut short, so nothing else may read them.
    const auto is_own_mask = [&](const ggml_tensor * mask) {
        const bool known = mask->op == GGML_OP_RESHAPE || is_top_k_mask(mask) || mask->op == GGML_OP_FILL || mask->op == GGML_OP_NONE;
        return known && !is_input(mask) && !is_persistent(mask) && pass.readers(mask) == 1;
    };
    const auto is_own_view = [&](const ggml_tensor * cache) { return is_view(cache) && pass.readers(cache) == 1; };
    if (masks.empty() || !std::all_of(masks.begin(), masks.end(), is_own_mask) || !is_own_view(node->src[1]) || !is_own_view(node->src[2])) {
        return nullptr;
    }
    ggml_tensor * dense = pass.duplicate(node);
    attend->view_src    = dense;
    pass.replace(node, pass.add_source(attend, dense));
    if (use_dense) {
        pass.skip(node);
        return "left to ggml (the cache is shallow)";
    }
    // The idle nodes hold the memory of the deepest cache that they serve.
    const int64_t cells = std::min(found.lists[0].keys->ne[2], GATHER_SPARSITY*padded_slots(found));
    dense->src[1]->ne[1] = dense->src[2]->ne[1] = cells;
    for (ggml_tensor * mask : masks) {
        mask->ne[0] = cells;
        for (int axis = 1; axis < GGML_MAX_DIMS; axis++) {
            mask->nb[axis] = mask->nb[axis - 1]*mask->ne[axis - 1];
        }
        pass.skip(mask);
    }
    pass.skip(dense);
    return "fused";
}

// In MLA, a permute, a product, a permute and a copy follow flash attention. On a GPU that copy divides in 64 bits for
// each number, so a repeat to the same shape is quicker.
void quicken_copy_of_heads(graph_pass & pass) {
    ggml_tensor * copy = pass.nodes()[std::min(pass.place + 4, pass.nodes().size() - 1)];
    if (copy->op == GGML_OP_CONT && copy->src[0]->op == GGML_OP_PERMUTE && base_of(copy->src[0])->op == GGML_OP_MUL_MAT &&
            ggml_are_same_shape(copy, copy->src[0]) && ggml_is_contiguous_rows(copy->src[0])) {
        copy->op = GGML_OP_REPEAT;
    }
}

const char * rewrite(graph_pass & pass, ggml_tensor * node) {
    const int route = ggml_topk_setting_attention.get();
    if (route == GGML_TOPK_ATTEND_NEVER) {
        return "left alone (GGML_TOPK_ATTENTION)";
    }
    sparse_attention found;
    if (const char * why_not = match_attention(node, found)) {
        return why_not;
    }
    if (!pass.has_room_for(LAYER_TENSORS)) {
        return "left alone (the graph is full)";
    }
    const layer_devices devices = pass.devices();
    if (route == GGML_TOPK_ATTEND_AUTO && is_host(devices.own) && heads_per_key(found) < HEADS_AT_ONCE/2) {
        return "left alone (too few heads share a key)";
    }
    prepare_lists(pass, found);

    const int64_t queries = found.q->ne[2], streams = found.q->ne[3];
    const auto    install = [&](ggml_tensor * result) {
        pass.replace(node, found.flash ? result : ggml_cont(pass.ctx, ggml_permute(pass.ctx, result, 0, 2, 1, 3)));
        if (!is_host(devices.own)) {
            quicken_copy_of_heads(pass);
        }
    };

    ggml_tensor * attend = new_node(pass, ggml_topk_node::attend, { found.value_size, found.q->ne[1], queries, streams }, found, 0);
    if (route != GGML_TOPK_ATTEND_GATHER && devices.take(attend, node)) {
        pass.lend_scratch(attend, GGML_TOPK_SCRATCH_BYTES);
        if (route == GGML_TOPK_ATTEND_AUTO && heads_per_key(found) < HEADS_AT_ONCE) {
            const bool one_device = devices.helpers.empty() && ggml_backend_dev_supports_op(devices.own, node);
            const bool use_dense  = dense_beats_attend(found, devices);
            if (const char * outcome = one_device ? keep_both(pass, node, attend, found, use_dense) : nullptr) {
                return outcome;
            }
            if (use_dense) {
                return "left alone (too few heads share a key)";
            }
        }
        install(attend);
        return "fused";
    }
    if (!devices.take(new_gather(pass, found, 0, 1), node)) {
        return "left alone (the library does not gather these cells on the device)";
    }
    if (!found.lists[0].picks || (route == GGML_TOPK_ATTEND_AUTO && prefers_dense(found))) {
        return "left alone (gathering would not pay)";
    }
    const int64_t step = std::max(divide_up(MIN_SLICE_QUERIES, streams), divide_up(queries, MAX_SLICES));
    if (!pass.has_room_for(divide_up(queries, step)*GATHER_SLICE_TENSORS + 2)) {
        return "left alone (the graph is full)";
    }
    install(pass.join_slices(2, 0, queries, step, [&](int64_t first, int64_t count) {
        return attend_to_gathered(pass, node, found, first, count);
    }));
    return "gathered";
}

} // namespace

const char * rewrite_attention(graph_pass & pass, ggml_tensor * node) {
    return is_sparse_attention(node) ? rewrite(pass, node) : nullptr;
}

const char * rewrite_dense_attention(graph_pass & pass, ggml_tensor * node) {
    return pass.window_picks.count(first_of_two_masks(node)) ? rewrite(pass, node) : nullptr;
}

} // namespace topk
