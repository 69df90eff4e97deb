// deepseek41 picks in two levels: one indexer picks candidate blocks of cells by their best score, and later ones pick
// cells within those blocks. Several matrices as large as the scores lie between each indexer and its top-k.

#include "glue/graph/match.h"

#include <string_view>

namespace topk {
namespace {

// A slice holds the maxima and their bias, beside the scratch in which the library finds them.
constexpr int64_t MATRICES = 2, SHARE_OF_SCRATCH = 4;
// With 64 heads each, so many queries still share each read of a key widely.
constexpr int64_t LEAST_QUERIES = 16;

bool is_known_indexer(const ggml_tensor * node) { return node && ggml_topk_is_indexer(node) && is_known(node); }

// The scores of which `sum` has the best of each block, plus the input that makes each query keep its newest. Else null.
ggml_tensor * match_maxima(ggml_tensor * sum, int32_t & block_size) {
    ggml_tensor * pool = behind(sum, { GGML_OP_ADD, GGML_OP_RESHAPE }), * padded = behind(pool, { GGML_OP_POOL_1D });
    if (!padded) {
        return nullptr;
    }
    const bool    pads   = is_concat(padded, 0) && is_filled(padded->src[1], -INFINITY);
    ggml_tensor * rows   = pads ? padded->src[0] : padded;
    ggml_tensor * scores = behind(rows, { GGML_OP_RESHAPE }), * pins = base_of(sum->src[1]);

    block_size = pool->op_params[1];
    const int32_t maxima[] = { GGML_OP_POOL_MAX, block_size, block_size, 0 };
    const bool    known    = is_known_indexer(scores) && memcmp(pool->op_params, maxima, sizeof(maxima)) == 0 && rows->ne[0] == scores->ne[0] &&
                             has_shape(sum, { (scores->ne[0] + block_size - 1)/block_size, scores->ne[1], 1, scores->ne[3] }) &&
                             is_input(pins) && pins->name == std::string_view("cand_pin") && pins->type == GGML_TYPE_F32 &&
                             ggml_are_same_shape(pins, sum) && ggml_are_same_shape(sum->src[1], sum) && ggml_is_contiguous(sum->src[1]) &&
                             ggml_are_same_shape(scores->src[3], scores) && ggml_is_contiguous(scores->src[3]);
    return known ? scores : nullptr;
}

} // namespace

// Zeros are scattered into rows of -inf, and each block's number is repeated for its cells.
candidates match_candidates(ggml_tensor * sum) {
    ggml_tensor * scores = behind(sum, { GGML_OP_ADD });
    ggml_tensor * cut    = is_known_indexer(scores) ? behind(sum->src[1], { GGML_OP_RESHAPE, GGML_OP_CONT }) : nullptr;
    ggml_tensor * spread = behind(cut, { GGML_OP_VIEW, GGML_OP_RESHAPE }), * scatter = behind(spread, { GGML_OP_REPEAT });
    if (!is_filled(behind(scatter, { GGML_OP_SET_ROWS }), 0.0f) || !is_filled(scatter->src[2], -INFINITY)) {
        return {};
    }
    ggml_tensor * blocks = scatter->src[1], * picks = base_of(behind(blocks, { GGML_OP_RESHAPE, GGML_OP_CONT }) ? blocks->src[0]->src[0] : blocks);

    const int64_t cells = scores->ne[0], rows = ggml_nrows(scores), size = spread->ne[0], all = (cells + size - 1)/size;
    const bool    known = picks->op == GGML_OP_TOP_K && has_shape(picks, { blocks->ne[0], scores->ne[1], 1, scores->ne[3] }) &&
                          ggml_nelements(blocks) == ggml_nelements(picks) && has_shape(scatter, { 1, all, rows, 1 }) &&
                          has_shape(spread, { size, all, rows, 1 }) && has_shape(cut, { cells, rows, 1, 1 }) && cut->view_offs == 0 &&
                          cut->nb[1] == spread->nb[2] && ggml_are_same_shape(sum->src[1], scores);
    return known ? candidates{ scores, picks, size } : candidates{};
}

step_result rewrite_candidates(graph_pass & pass, ggml_tensor * top_k) {
    int32_t       block_size = 0;
    ggml_tensor * scores     = match_maxima(behind(top_k, { GGML_OP_TOP_K }), block_size);
    if (!scores) {
        return {};
    }
    // llama.cpp picks the blocks in the first layer that reads them. We do so in their own, whose queries are then freed.
    const auto own_picks = std::find_if(pass.nodes().begin(), pass.nodes().end(), [&](const ggml_tensor * node) {
        return node == top_k || (node->op == GGML_OP_TOP_K && node->src[0] == scores);
    });
    if (*own_picks == top_k) {
        return Outcome::unknown_pattern;
    }
    pass.place = own_picks - pass.nodes().begin();
    pass.need_room();
    // The pins run the streams together, so with several a slice is of whole streams.
    const int     axis = top_k->ne[3] > 1 ? 3 : 1;
    const int64_t rows = top_k->ne[axis], queries_a_row = ggml_nrows(top_k)/rows;
    ggml_tensor * sum  = top_k->src[0], * keys = uncopied(scores->src[1]);

    const auto new_maxima = [&](int64_t first, int64_t count) {
        ggml_tensor * q       = pass.slice(scores->src[0], std::max(axis, 2), first, count);
        ggml_tensor * weights = pass.slice(scores->src[2], axis, first, count);
        ggml_tensor * maxima  = ggml_topk_new_node(pass.ctx, ggml_topk_node::scores, { sum->ne[0], weights->ne[1], 1, weights->ne[3] },
                { q, axis == 3 ? pass.slice(keys, 3, first, count) : keys, weights, scores->src[3] }, GGML_TYPE_F32);
        maxima->op_params[GGML_TOPK_NODE_FIRST_ROW]  = (int32_t) (first*queries_a_row);
        maxima->op_params[GGML_TOPK_NODE_BLOCK_SIZE] = block_size;
        add_source(maxima, pass.layer_scratch());
        return maxima;
    };
    if (!pass.devices().take(new_maxima(0, 1), scores)) {
        return Outcome::no_library;
    }

    const int64_t budget = ggml_topk_indexer_bytes()/SHARE_OF_SCRATCH;
    const int64_t step   = ggml_topk_glue_slice_rows(rows, axis == 1 ? LEAST_QUERIES : 1, MATRICES*ggml_nbytes(sum)/rows, budget);
    ggml_tensor * blocks = pass.join_slices(axis, 0, rows, step, [&](int64_t first, int64_t count) {
        ggml_tensor * maxima = new_maxima(first, count), * pins = base_of(sum->src[1]);
        pins = count < rows ? pass.expand(pins, maxima, first*queries_a_row) : pins;
        return ggml_top_k(pass.ctx, ggml_add(pass.ctx, maxima, pins), (int) top_k->ne[0]);
    });
    pass.start_before(own_picks[1], blocks);
    pass.replace(top_k, ggml_reshape(pass.ctx, blocks, top_k));
    pass.copied_readers[scores]++;
    return Outcome::fused;
}

} // namespace topk
