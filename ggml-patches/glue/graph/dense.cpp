// MiniMax M3's first layers attend to every cell, and would keep llama.cpp's whole mask on the card. This step runs
// ggml's attention on slices of the queries, and makes each slice's mask from the bits that the other layers read.

#include "glue/graph/match.h"

namespace topk {
namespace {

// With fewer, ggml's attention on the CPU no longer shares a key among queries.
constexpr int64_t LEAST_QUERIES = 64;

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
