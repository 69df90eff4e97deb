// MiniMax M3 picks blocks of positions by their best score, with a list for each KV head. It builds both steps of
// ggml's plain ops, over several matrices that have a number for each head, token and cell.

#include "glue/graph/match.h"

#include <algorithm>

namespace topk {
namespace {

// A slice holds the maxima, and their bias.
constexpr int64_t MATRICES = 2;
// With fewer in a slice of dense attention, ggml's on the CPU no longer shares a key among queries.
constexpr int64_t LEAST_QUERIES = 64;

ggml_tensor * unshaped(ggml_tensor * tensor) { return tensor && tensor->op == GGML_OP_RESHAPE ? tensor->src[0] : tensor; }

// Whether `view` is consecutive rows of an input, in that shape.
bool is_rows_of_input(const ggml_tensor * view, const int64_t (&ne)[4]) {
    const ggml_tensor * input = base_of(view);
    return is_input(input) && ggml_is_matrix(input) && input->ne[0] == ne[0] && view->view_offs % input->nb[1] == 0 &&
           ggml_is_contiguous(view) && has_shape(view, ne);
}

int64_t first_row(const ggml_tensor * view) { return view->view_offs/base_of(view)->nb[1]; }

// Each layer has its own view of an input, and each view would be uploaded.
ggml_tensor * shared_view(graph_pass & pass, ggml_tensor * view) {
    return pass.shared(base_of(view), "view", view->view_offs, [&] { return view; });
}

// The picks are the top k of max over each block of (keys[rows] . q + mask), plus the bias. That keeps the newest block.
struct block_scores {
    ggml_tensor * product;
    ggml_tensor * keys; // [size, cells, streams]
    ggml_tensor * rows; // [positions, streams]
    ggml_tensor * q;    // [size, heads, tokens, streams], in some shape
    ggml_tensor * mask; // [positions, 1, tokens, streams]
    ggml_tensor * bias; // [blocks, 1, tokens, streams]
};

std::optional<block_scores> match_scores(ggml_tensor * top_k, int32_t block_size) {
    ggml_tensor * pool    = behind(top_k, { GGML_OP_TOP_K, GGML_OP_ADD });
    ggml_tensor * masked  = behind(pool, { GGML_OP_POOL_2D });
    ggml_tensor * product = unshaped(behind(masked, { GGML_OP_ADD }));
    ggml_tensor * gather  = unshaped(behind(product, { GGML_OP_MUL_MAT }));
    if (!behind(gather, { GGML_OP_GET_ROWS })) {
        return {};
    }
    const block_scores found = { product, gather->src[0], gather->src[1], product->src[1], masked->src[1], top_k->src[0]->src[1] };

    const auto [positions, heads, tokens, streams] = masked->ne;
    const int32_t maxima[] = { GGML_OP_POOL_MAX, block_size, 1, block_size, 1, 0, 0 };
    const bool    known    = memcmp(pool->op_params, maxima, sizeof(maxima)) == 0 && positions % block_size == 0 &&
                             has_shape(product, { positions, heads*tokens, 1, streams }) && (tokens == 1 || streams == 1) &&
                             is_persistent(found.keys) && ggml_is_contiguous(found.q) && found.q->type == GGML_TYPE_F32 &&
                             is_rows_of_input(found.rows, { positions, streams, 1, 1 }) &&
                             is_rows_of_input(found.mask, { positions, 1, tokens, streams }) &&
                             is_rows_of_input(found.bias, { positions/block_size, 1, tokens, streams });
    return known ? std::optional(found) : std::nullopt;
}

// The best score of each block, for `count` tokens of each stream. To the library each head is a query, and
// q . key is max(q . key, 0) - max(-q . key, 0).
ggml_tensor * new_maxima(graph_pass & pass, const block_scores & found, int64_t heads, int64_t first, int64_t count) {
    ggml_context * ctx  = pass.ctx;
    ggml_tensor *  mask = base_of(found.mask);
    const int64_t  size = found.q->ne[0], streams = found.mask->ne[3], queries = heads*count;

    ggml_tensor * q = pass.slice(ggml_reshape_4d(ctx, found.q, size, 1, heads*found.mask->ne[2], streams), 2, heads*first, queries);
    ggml_tensor * signs = pass.shared(mask, "signs", queries, [&] {
        return ggml_repeat_4d(ctx, ggml_arange(ctx, -1.0f, 2.0f, 2.0f), 2, queries, 1, streams);
    });
    // The heads of a token share its row of bits.
    const int64_t token  = first_row(found.mask) + first, tokens = count*streams;
    ggml_tensor * owners = pass.shared(mask, "owners", token*mask->ne[1] + tokens, [&] {
        ggml_tensor * each = ggml_reshape_2d(ctx, ggml_arange(ctx, (float) token, (float) (token + tokens), 1.0f), 1, tokens);
        return ggml_cast(ctx, ggml_repeat_4d(ctx, each, heads, tokens, 1, 1), GGML_TYPE_I32);
    });

    ggml_tensor * maxima = ggml_topk_new_node(ctx, ggml_topk_node::scores, { found.bias->ne[0], heads, count, streams },
            { ggml_concat(ctx, ggml_neg(ctx, q), q, 1), ggml_permute(ctx, found.keys, 0, 2, 3, 1), signs, pass.bits_of(mask) }, GGML_TYPE_F32);
    maxima->op_params[GGML_TOPK_NODE_ROWS]       = add_source(maxima, shared_view(pass, found.rows));
    maxima->op_params[GGML_TOPK_NODE_SEQUENCES]  = add_source(maxima, owners);
    maxima->op_params[GGML_TOPK_NODE_BLOCK_SIZE] = pass.batch.block_size;
    add_source(maxima, pass.layer_scratch());
    return maxima;
}

// Whether `scale` makes `value` of every finite number.
bool makes_constant(const ggml_tensor * scale, float value) {
    return scale && is(scale, GGML_OP_SCALE) && ggml_get_op_params_f32(scale, 0) == 0.0f && ggml_get_op_params_f32(scale, 1) == value;
}

// The picks [k, heads, tokens] of which `spread` is the mask [cells, tokens, heads]: zeros are scattered into rows of
// -inf, and each cell looks up its block. Null if it is not that.
ggml_tensor * match_mask(ggml_tensor * spread, ggml_tensor *& block_of_cell, int64_t & blocks) {
    const auto [cells, tokens, heads, one] = spread->ne;

    ggml_tensor * lookup   = behind(spread, { GGML_OP_RESHAPE, GGML_OP_CONT, GGML_OP_TRANSPOSE });
    ggml_tensor * by_head  = behind(lookup, { GGML_OP_GET_ROWS, GGML_OP_CONT, GGML_OP_TRANSPOSE, GGML_OP_RESHAPE, GGML_OP_CONT });
    ggml_tensor * by_token = unpermuted(by_head, { 0, 2, 1, 3 });
    ggml_tensor * scatter  = behind(by_token, { GGML_OP_RESHAPE });
    ggml_tensor * zeros    = behind(scatter, { GGML_OP_SET_ROWS, GGML_OP_RESHAPE });
    if (!makes_constant(zeros, 0.0f) || !makes_constant(behind(scatter->src[2], { GGML_OP_RESHAPE, GGML_OP_REPEAT, GGML_OP_CPY }), -1e30f)) {
        return nullptr;
    }
    ggml_tensor * picks = unshaped(scatter->src[1]);
    block_of_cell = lookup->src[1];
    blocks        = scatter->ne[1];
    const bool known = scatter->type == GGML_TYPE_F16 && has_shape(scatter, { 1, blocks, heads*tokens, 1 }) &&
                       has_shape(by_token, { blocks, heads, tokens, one }) && is_rows_of_input(block_of_cell, { cells, 1, 1, 1 }) &&
                       picks->op == GGML_OP_TOP_K && has_shape(picks, { picks->ne[0], heads, tokens, 1 });
    return known ? picks : nullptr;
}

// Heads of zeros score 0 where a query sees a cell, and -inf elsewhere.
ggml_tensor * new_unpacked(graph_pass & pass, ggml_tensor * attention, ggml_tensor * keys, int64_t first, int64_t count) {
    ggml_context * ctx  = pass.ctx;
    ggml_tensor *  mask = attention->src[3];
    const int64_t  size = keys->ne[0], streams = mask->ne[3];

    // A fill takes only its shape from its source.
    ggml_tensor * zeros   = ggml_fill(ctx, ggml_view_1d(ctx, base_of(attention->src[0]), size*count*streams, 0), 0.0f);
    ggml_tensor * weights = ggml_reshape_4d(ctx, ggml_view_1d(ctx, zeros, count*streams, 0), 1, count, 1, streams);
    ggml_tensor * scores  = ggml_topk_new_node(ctx, ggml_topk_node::scores, { mask->ne[0], count, 1, streams },
            { ggml_reshape_4d(ctx, zeros, size, 1, count, streams), keys, weights, pass.bits_of(mask) }, GGML_TYPE_F32);
    scores->op_params[GGML_TOPK_NODE_FIRST_ROW] = (int32_t) first;
    return scores;
}

} // namespace

step_result rewrite_block_scores(graph_pass & pass, ggml_tensor * top_k) {
    if (!pass.batch.block_size || top_k->op != GGML_OP_TOP_K) {
        return {};
    }
    const auto found = match_scores(top_k, pass.batch.block_size);
    if (!found) {
        return Outcome::unknown_pattern;
    }
    pass.need_room();
    const int64_t k = top_k->ne[0], heads = top_k->ne[1], tokens = top_k->ne[2];
    if (!pass.devices().take(new_maxima(pass, *found, heads, 0, 1), found->product)) {
        return Outcome::no_library;
    }
    const int64_t step = ggml_topk_glue_slice_rows(tokens, MIN_SLICE_QUERIES, MATRICES*ggml_nbytes(top_k->src[0])/tokens, ggml_topk_indexer_bytes());
    pass.replace(top_k, pass.join_slices(2, 0, tokens, std::min(step, pass.batch.stream_tokens), [&](int64_t first, int64_t count) {
        ggml_tensor * maxima = new_maxima(pass, *found, heads, first, count), * bias = shared_view(pass, found->bias);
        if (count < tokens && pass.batch.keeps_one_block) {
            ggml_tensor * like = ggml_reshape_3d(pass.ctx, ggml_view_1d(pass.ctx, maxima, bias->ne[0]*count, 0), bias->ne[0], 1, count);
            bias = pass.expand(base_of(bias), like, first_row(bias) + first);
        } else if (count < tokens) {
            bias = pass.shared(bias, "slice", first, [&] { return pass.slice(bias, 2, first, count); });
        }
        return ggml_top_k(pass.ctx, ggml_add(pass.ctx, maxima, bias), (int) k);
    }));
    return Outcome::fused;
}

// To ggml's attention each KV head is a stream, and each of the batch's streams has a node of its own.
bool match_blocks(graph_pass & pass, ggml_tensor * node, sparse_attention & found) {
    ggml_tensor * sum = pass.batch.block_size && is(node, GGML_OP_FLASH_ATTN_EXT) ? behind(node->src[3], { GGML_OP_CPY, GGML_OP_RESHAPE }) : nullptr;
    if (!behind(sum, { GGML_OP_ADD }) || pass.place + 2 >= pass.nodes().size()) {
        return false;
    }
    found        = {};
    found.flash  = true;
    found.q      = behind(unpermuted(node->src[0], { 0, 2, 3, 1 }), { GGML_OP_RESHAPE });
    found.scale  = ggml_get_op_params_f32(node, 0);
    found.result = pass.nodes()[pass.place + 2];

    cell_list &   list = found.lists[0];
    ggml_tensor * seen = sum->src[1], * mask = behind(seen, { GGML_OP_VIEW, GGML_OP_CPY }), * block_of_cell = nullptr;
    int64_t       blocks = 0;
    list.keys    = unpermuted(node->src[1], { 0, 3, 1, 2 });
    list.values  = unpermuted(node->src[2], { 0, 3, 1, 2 });
    list.picks   = match_mask(sum->src[0], block_of_cell, blocks);
    list.by_head = true;
    if (!found.q || !list.keys || !list.values || !list.picks || !mask || !is_plain_mask(mask)) {
        return false;
    }
    const auto [cells, tokens, heads, one] = sum->ne;
    const int64_t stream   = first_row(block_of_cell);
    const bool    is_plain = !node->src[4] && ggml_get_op_params_f32(node, 1) == 0.0f && ggml_get_op_params_f32(node, 2) == 0.0f;
    if (!is_plain || found.q->type != GGML_TYPE_F32 || found.q->ne[2] != tokens || !has_shape(node->src[3], { cells, tokens, one, heads }) ||
        !has_shape(seen, { mask->ne[0], mask->ne[1], 1, 1 }) || !ggml_is_contiguous(seen) || seen->view_offs != stream*base_of(seen)->nb[3] ||
        !is_readable(found.q) || !is_readable(list.keys) || !is_readable(list.values) || list.keys->ne[1] != heads || list.keys->ne[3] != 1 ||
        unpermuted(behind(found.result, { GGML_OP_CONT }), { 0, 1, 3, 2 }) != node) {
        return false;
    }

    pass.need_room();
    block_table & table = pass.blocks;
    if (!table.cells) {
        table = { base_of(block_of_cell), ggml_new_tensor_3d(pass.ctx, GGML_TYPE_I32, pass.batch.block_slots, blocks, mask->ne[3]), mask };
        ggml_set_input(ggml_set_name(table.cells, "cells of blocks"));
    }
    const auto of_stream = [&](ggml_tensor * input, int axis) {
        return input->ne[axis] == 1 ? input : pass.shared(input, "stream", stream, [&] { return pass.slice(input, axis, stream, 1); });
    };
    list.blocks      = of_stream(table.cells, 2);
    list.mask        = of_stream(pass.bits_of(mask), 3);
    found.value_size = list.values->ne[0];
    return table.block_of_cell == base_of(block_of_cell) && table.cells->ne[1] == blocks;
}

// The first layers attend to every cell, and would keep llama.cpp's whole mask on the card. This step runs
// ggml's attention on slices of the queries, and makes each slice's mask from the bits that the other layers read.
step_result rewrite_dense_attention(graph_pass & pass, ggml_tensor * node) {
    if (!pass.blocks.used || pass.batch.is_small() || node->op != GGML_OP_FLASH_ATTN_EXT || node->src[3] != pass.blocks.mask) {
        return {};
    }
    ggml_tensor * q = node->src[0], * keys = unswapped(node->src[1]), * mask = node->src[3];
    if (!is_known(node) || !keys || q->type != GGML_TYPE_F32 || keys->ne[2] != mask->ne[0] || mask->ne[1] != q->ne[1] || mask->ne[3] != q->ne[3]) {
        return Outcome::unknown_pattern;
    }
    pass.need_room();
    if (!pass.devices().take(new_unpacked(pass, node, keys, 0, 1), node)) {
        return Outcome::no_library;
    }
    const int64_t queries = q->ne[1];
    const int64_t step    = ggml_topk_glue_slice_rows(queries, LEAST_QUERIES, 2*ggml_nbytes(mask)/queries, ggml_topk_indexer_bytes());
    pass.replace(node, pass.join_slices(2, 0, queries, step, [&](int64_t first, int64_t count) {
        // In two halves, the scores take no more memory than their mask.
        ggml_tensor * own = pass.join_slices(1, first, count, (step + 1)/2, [&](int64_t from, int64_t half) {
            return ggml_cast(pass.ctx, new_unpacked(pass, node, keys, from, half), mask->type);
        });
        ggml_tensor * part = ggml_flash_attn_ext(pass.ctx, pass.slice(q, 1, first, count), node->src[1], node->src[2], own, 1.0f, 0.0f, 0.0f);
        memcpy(part->op_params, node->op_params, sizeof(part->op_params));
        part->src[4] = node->src[4];
        // On a GPU its result also holds a quantised cache as f16. A copy lets that go before the next slice needs as much.
        return count < queries ? ggml_set_name(ggml_cont(pass.ctx, part), "slice of attention") : part;
    }));
    return Outcome::sliced;
}

} // namespace topk
