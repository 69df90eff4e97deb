// Replaces attention over a mask of picks: by the library's attend, or else by its gather and ggml's attention.

#include "glue/graph/match.h"

#include <algorithm>
#include <utility>

namespace topk {
namespace {

// Brings the lists to the form that the library's nodes take.
void prepare_lists(graph_pass & pass, sparse_attention & found) {
    for (cell_list & list : found.lists) {
        if (list.scores && !pass.live_picks.count(list.picks)) {
            list.picks = pass.shared(list.picks, "live", 0, [&] { return pass.drop_masked(list.picks, list.scores); });
        }
        if (list.mask && list.mask->type == GGML_TYPE_F32) {
            list.mask = pass.shared(list.mask, "f16", 0, [&] { return ggml_cast(pass.ctx, list.mask, GGML_TYPE_F16); });
        }
    }
}

// A window's cache has room for a whole batch, but a query sees few of its cells. This lists up to `count` of them.
void list_window(graph_pass & pass, const layer_devices & devices, cell_list & window, int64_t count) {
    window.picks = pass.shared(window.mask, "window", count, [&] { return ggml_top_k(pass.ctx, window.mask, (int) count); });
    window.picks = ggml_topk_runs_on(devices.own, window.picks) ? window.picks : nullptr;
}

// It keeps the range that the cache has in ggml's own attention, where flash attention narrows f32 to f16.
ggml_type gathered_type(const sparse_attention & found) {
    const cell_list & list = found.lists[0];
    const ggml_type   keys = list.keys->type, values = (list.values ? list.values : list.keys)->type;
    if (keys == GGML_TYPE_BF16 || values == GGML_TYPE_BF16) {
        return keys == values || found.flash ? GGML_TYPE_BF16 : GGML_TYPE_F32;
    }
    return !found.flash && (keys == GGML_TYPE_F32 || values == GGML_TYPE_F32) ? GGML_TYPE_F32 : GGML_TYPE_F16;
}

// Of one cell: its keys, its values and its place in the mask.
int64_t gathered_numbers(const sparse_attention & found) {
    const cell_list & list = found.lists[0];
    return (list.keys->ne[0] + (list.values ? found.value_size : 0) + 1)*list.keys->ne[1];
}

// An attend or gather node with these operands.
ggml_tensor * new_node(graph_pass & pass, ggml_topk_node kind, const int64_t (&ne)[4], const sparse_attention & found, int64_t first_query) {
    const bool    attends = kind == ggml_topk_node::attend;
    ggml_tensor * node    = ggml_topk_new_node(pass.ctx, kind, ne, {}, attends ? GGML_TYPE_F32 : gathered_type(found));
    const auto    place   = [&](ggml_tensor * operand) { return operand ? add_source(node, operand) : uint8_t(0); };

    ggml_topk_attention_params params = {};
    params.scale       = found.scale;
    params.value_size  = (uint16_t) found.value_size;
    params.first_query = (int32_t) first_query;
    params.by_head     = found.lists[0].by_head;
    params.q           = place(attends ? found.q : nullptr);
    // The scheduler would place the node by its weights, and so move a cache to follow the sinks. A view hides them.
    params.sinks       = place(attends && found.sinks ? ggml_view_1d(pass.ctx, found.sinks, found.sinks->ne[0], 0) : nullptr);
    for (int i = 0; i < 2; i++) {
        const cell_list & list = found.lists[i];
        params.lists[i] = { place(list.keys), place(list.values), place(list.picks), place(list.blocks), place(list.mask) };
    }
    params.store_in(node);
    return node;
}

ggml_tensor * new_gather(graph_pass & pass, const sparse_attention & found, int64_t first, int64_t count) {
    const int64_t slots = GGML_PAD(found.lists[0].slots() + found.lists[1].slots(), CELL_PADDING);
    return new_node(pass, ggml_topk_node::gather, { slots, gathered_numbers(found), count, found.q->ne[3] }, found, first);
}

// ggml's attention over the gathered cells of `count` queries of each stream. To ggml, each list of picks is a stream.
ggml_tensor * attend_to_gathered(graph_pass & pass, const ggml_tensor * original, const sparse_attention & found, int64_t first, int64_t count) {
    ggml_context * ctx      = pass.ctx;
    ggml_tensor *  gathered = ggml_set_name(new_gather(pass, found, first, count), "gathered");

    const int64_t lists = found.lists[0].per_query();
    const int64_t key_size = found.q->ne[0], heads = found.q->ne[1]/lists, streams = found.q->ne[3], rows = count*streams*lists;
    const int64_t slots = gathered->ne[0], kv_heads = found.lists[0].keys->ne[1]/lists, group = heads/kv_heads;
    const auto    array = [&](int64_t size, int64_t pitch, size_t offset) {
        const size_t row = pitch*ggml_element_size(gathered);
        return ggml_view_4d(ctx, gathered, size, slots, kv_heads, rows, row, row*slots, row*slots*kv_heads, offset);
    };
    const ggml_topk_gathered_offsets offsets(gathered);
    ggml_tensor * keys   = array(key_size, key_size, 0);
    ggml_tensor * values = found.lists[0].values ? array(found.value_size, found.value_size, offsets.values) : array(found.value_size, key_size, 0);

    // the KV heads share their picks, so the first one's mask serves all
    const size_t  mask_row = slots*sizeof(ggml_fp16_t);
    ggml_tensor * mask     = ggml_topk_part_of(ctx, gathered, GGML_TYPE_F16, offsets.mask, slots*kv_heads*rows);
    mask = ggml_view_4d(ctx, mask, slots, 1, 1, rows, mask_row, mask_row, mask_row*kv_heads, 0);
    mask = kv_heads > 1 ? ggml_cont(ctx, mask) : mask;

    ggml_tensor * q = pass.slice(found.q, 2, first, count);
    q = streams > 1 ? ggml_cont(ctx, q) : q;

    ggml_tensor * result;
    if (found.flash) {
        q      = ggml_view_4d(ctx, q, key_size, 1, heads, rows, q->nb[2]/lists, q->nb[1], q->nb[2]/lists, 0);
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
    return ggml_set_name(ggml_reshape_4d(ctx, result, found.value_size, found.q->ne[1], count, streams), "slice of attention");
}

// The product, if `rotated` is what llama_mul_mat_hadamard returned for a contiguous tensor.
const ggml_tensor * hadamard_in(const ggml_tensor * rotated) {
    constexpr int HADAMARD = 1;

    const ggml_tensor * product = rotated->op == GGML_OP_RESHAPE ? rotated->src[0] : nullptr;
    return product && product->op == GGML_OP_MUL_MAT && ggml_topk_has_only(product, 2, 2) && product->op_params[PRODUCT_HINT] == HADAMARD &&
           product->src[1]->op == GGML_OP_RESHAPE ? product : nullptr;
}

ggml_tensor * rotate(ggml_context * ctx, const ggml_tensor * product, ggml_tensor * numbers, const char * name) {
    const int64_t size    = product->ne[0];
    ggml_tensor * rotated = ggml_mul_mat(ctx, product->src[0], ggml_reshape_2d(ctx, numbers, size, ggml_nelements(numbers)/size));
    memcpy(rotated->op_params, product->op_params, sizeof(rotated->op_params));
    return ggml_reshape(ctx, ggml_set_name(rotated, name), numbers);
}

// With a quantised cache, deepseek41 stores its window rotated, and its compressed rows not. For every batch it rotates
// and quantises all of those rows again. A Hadamard rotation is its own inverse, and changes no dot product, so attention
// can work on unrotated numbers: only the window and the result need rotating.
//
// Makes `found` read the compressed rows where they lie, and returns the product by which to rotate its result, or
// null. It does so only for q8_0: coarser types need their window rotated.
const ggml_tensor * undo_rotation(ggml_context * ctx, sparse_attention & found) {
    auto & [picked, window] = found.lists;
    if (!found.flash || !window.keys || !is_copy(picked.keys)) {
        return nullptr;
    }
    // The view parts q into streams.
    const bool          is_whole = found.q->op == GGML_OP_VIEW && ggml_is_contiguous(found.q) && ggml_nbytes(found.q) == ggml_nbytes(found.q->src[0]);
    const ggml_tensor * of_rows = hadamard_in(picked.keys->src[0]), * of_q = is_whole ? hadamard_in(found.q->src[0]) : nullptr;
    if (!of_rows || !of_q || of_rows->src[0] != of_q->src[0] || found.value_size % of_q->ne[0] != 0) {
        return nullptr;
    }
    ggml_tensor * rows = uncopied(of_rows->src[1]->src[0]);
    const bool    fits = is_persistent(rows) && ggml_are_same_shape(rows, picked.keys) && rows->view_offs % 16 == 0;
    if (!fits || rows->type != GGML_TYPE_Q8_0 || window.keys->type != rows->type) {
        return nullptr;
    }
    picked.keys = rows;
    window.keys = ggml_cast(ctx, rotate(ctx, of_q, ggml_cast(ctx, window.keys, GGML_TYPE_F32), "unrotated window"), rows->type);
    found.q     = ggml_reshape(ctx, of_q->src[1], found.q);
    return of_q;
}

Outcome rewrite(graph_pass & pass, ggml_tensor * node) {
    const int setting = ggml_topk_setting_attention.get();
    if (setting == GGML_TOPK_ATTEND_NEVER) {
        return Outcome::turned_off;
    }
    sparse_attention found;
    if (const step_result why_not = match_blocks(pass, node, found) ? step_result() : match_attention(node, found)) {
        return *why_not;
    }
    pass.need_room();
    const layer_devices devices  = pass.devices();
    const int64_t       queries  = found.q->ne[2];
    const ggml_tensor * rotation = undo_rotation(pass.ctx, found);

    // A query of a non-causal batch sees all of that batch, beyond its window.
    auto & [picked, window] = found.lists;
    int64_t seen = 0, more = 0;
    if (window.keys && !window.picks) {
        seen = pass.windows.emplace(window.mask, found.most_visible - picked.slots()).first->second;
        seen = seen <= window.keys->ne[2] ? std::max<int64_t>(seen, 0) : 0;
        more = seen && (!pass.batch.causal || pass.batch.new_masks) ? std::min(queries, window.keys->ne[2] - seen) : 0;
        // Under unknown rules any query may, so every graph lists as many, the reserved one too.
        seen += pass.batch.new_masks ? std::exchange(more, 0) : 0;
    }
    prepare_lists(pass, found);
    if (seen) {
        list_window(pass, devices, window, seen);
    }
    ggml_tensor * result = new_node(pass, ggml_topk_node::attend, { found.value_size, found.q->ne[1], queries, found.q->ne[3] }, found, 0);

    // From a cache that could not be mapped, the CPU gathers for a small batch. A large one uploads it.
    const host_cache * on_host = host_cache::of(picked.keys);
    const bool         by_cpu  = on_host && !on_host->is_mapped() && pass.batch.is_small() && picked.picks;

    Attention facts = {};
    facts.card          = devices.card();
    facts.over_link     = on_host || cache_group::of(base_of(picked.keys)->buffer); // or about to be placed there
    facts.fuses         = setting != GGML_TOPK_ATTEND_GATHER && !by_cpu && devices.take(result, node);
    facts.gathers       = (!facts.fuses || facts.card != Card::timed) && devices.take(new_gather(pass, found, 0, 1), node);
    facts.forced        = setting != GGML_TOPK_ATTEND_AUTO;
    facts.on_cpu        = devices.is_cpu;
    facts.flash         = found.flash;
    facts.picked        = picked.picks != nullptr;
    facts.by_head       = picked.by_head;
    facts.heads_per_key = found.q->ne[1]/picked.keys->ne[1];
    facts.queries       = queries;
    facts.streams       = picked.by_head ? pass.batch.tokens/queries : found.q->ne[3];
    facts.cells         = picked.keys->ne[2];
    facts.slots         = picked.slots() + window.slots();
    facts.more_slots    = more;
    facts.slot_bytes    = gathered_numbers(found)*ggml_type_size(gathered_type(found));
    facts.most_tokens   = pass.batch.most_tokens;
    facts.stream_tokens = pass.batch.stream_tokens;
    const Route route = ggml_topk_glue_route_attention(facts);

    if (route.outcome == Outcome::fused) {
        // The list stays a source, so that the graph keeps its form and its plan of memory.
        if (more) {
            auto params           = ggml_topk_attention_params::of(result);
            params.lists[1].picks = 0;
            params.store_in(result);
        }
        add_source(result, picked.by_head ? pass.layer_scratch() : pass.new_scratch(std::max<size_t>(GGML_TOPK_SCRATCH_BYTES, route.scratch)));
    } else if (route.outcome == Outcome::gathered) {
        if (more) {
            list_window(pass, devices, window, seen + more);
        }
        result = pass.join_slices(2, 0, queries, route.step, [&](int64_t first, int64_t count) {
            return attend_to_gathered(pass, node, found, first, count);
        });
    } else {
        return route.outcome;
    }
    result = rotation ? rotate(pass.ctx, rotation, result, "rotated attention") : result;
    result = found.flash ? result : ggml_cont(pass.ctx, ggml_permute(pass.ctx, result, 0, 2, 1, 3));
    pass.replace(found.result, picked.by_head ? ggml_reshape(pass.ctx, result, found.result) : result);
    pass.blocks.used |= picked.by_head;
    return route.outcome;
}

} // namespace

step_result rewrite_attention(graph_pass & pass, ggml_tensor * node) {
    return is_sparse_attention(node) ? rewrite(pass, node) : step_result();
}

// For the layers that attend to a window, which rewrite_attention has found, and to all of a compressed cache.
step_result rewrite_compressed_attention(graph_pass & pass, ggml_tensor * node) {
    return pass.windows.count(first_of_two_masks(node)) ? rewrite(pass, node) : step_result();
}

} // namespace topk
