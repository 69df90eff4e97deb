// Drops the matrix of scores between a lightning indexer and its top-k.

#include "glue/graph/match.h"

namespace topk {
namespace {

// ggml_top_k_mask takes the scores only to skip the picks at -inf. It skips a pick of -1 too. Returns those masks, or
// nothing if the scores have another reader.
std::optional<tensors> match(graph_pass & pass, const ggml_tensor * top_k) {
    const ggml_tensor * scores = top_k->src[0];
    const int           others = pass.readers(scores) - pass.copied_readers[scores] - 1;

    tensors masks;
    for (size_t i = pass.place; i < pass.nodes().size() && (int) masks.size() < others; i++) {
        if (ggml_tensor * node = pass.nodes()[i]; is_top_k_mask(node) && node->src[MASK_PICKS] == top_k && node->src[MASK_SCORES] == scores) {
            masks.push_back(node);
        }
    }
    const bool only_masks = others == 0 || ((int) masks.size() == others && others == pass.readers(top_k));
    return only_masks && !(scores->flags & GGML_TENSOR_FLAG_OUTPUT) ? std::optional(masks) : std::nullopt;
}

// If the keys of `fused` are rows gathered from a cache, as pooled keys are, makes it read them there.
void read_by_row(graph_pass & pass, ggml_tensor * fused) {
    const ggml_tensor * keys = fused->src[1];
    if (keys->op != GGML_OP_RESHAPE || !is(keys->src[0], GGML_OP_GET_ROWS) || keys->ne[3] != 1) {
        return;
    }
    ggml_tensor * cache = keys->src[0]->src[0], * rows = keys->src[0]->src[1];
    if (is_persistent(cache) && ggml_is_matrix(cache) && cache->ne[0] == keys->ne[0] && ggml_is_contiguous(rows)) {
        fused->src[1] = ggml_permute(pass.ctx, cache, 0, 2, 1, 3);
        fused->op_params[GGML_TOPK_NODE_ROWS] = add_source(fused, rows);
    }
}

// Scores and selects in one node, from the cache itself if it can. Null if the layer's devices do not take it.
ggml_tensor * fuse(graph_pass & pass, const layer_devices & devices, const candidates & among, int64_t k, bool drop_masked) {
    for (const bool in_place : { true, false }) {
        ggml_tensor * fused = ggml_topk_new_indexer(pass.ctx, among.scores, k, drop_masked);
        if (among.blocks) {
            fused->op_params[GGML_TOPK_NODE_CANDIDATES] = add_source(fused, among.blocks);
            fused->op_params[GGML_TOPK_NODE_BLOCK_SIZE] = (int32_t) among.size;
        }
        if (in_place) {
            fused->src[1] = uncopied(fused->src[1]);
            read_by_row(pass, fused);
        }
        if (devices.take(fused, among.scores)) {
            add_source(fused, pass.copied_readers[among.scores] ? pass.layer_scratch() : pass.new_scratch(ggml_topk_indexer_bytes()));
            return fused;
        }
    }
    return nullptr;
}

// ggml's scoring and a top-k, for `step` queries at a time.
ggml_tensor * slice(graph_pass & pass, ggml_tensor * scores, int64_t k, bool drop_masked, int64_t step) {
    return pass.join_slices(1, 0, scores->ne[1], step, [&](int64_t first, int64_t count) {
        ggml_tensor * mask = pass.shared(scores->src[3], "slice", first*scores->ne[1] + count, [&] {
            return pass.slice(scores->src[3], 1, first, count);
        });
        ggml_tensor * part = ggml_lightning_indexer(
                pass.ctx, pass.slice(scores->src[0], 2, first, count), scores->src[1], pass.slice(scores->src[2], 1, first, count), mask);
        ggml_tensor * picks = ggml_top_k(pass.ctx, part, (int) k);
        return drop_masked ? pass.drop_masked(picks, part) : picks;
    });
}

} // namespace

step_result rewrite_indexer(graph_pass & pass, ggml_tensor * top_k) {
    if (top_k->op != GGML_OP_TOP_K) {
        return {};
    }
    const candidates among  = ggml_topk_is_indexer(top_k->src[0]) ? candidates{ top_k->src[0], nullptr, 0 } : match_candidates(top_k->src[0]);
    ggml_tensor *    scores = among.scores;
    if (!scores) {
        return {};
    }
    // The library picks no cell outside the candidates, so they must hold k even if one is the cache's short last block.
    const int64_t k = top_k->ne[0], queries = scores->ne[1];
    const bool    too_few = among.blocks && (among.blocks->ne[0] - 1)*among.size + (scores->ne[0] - 1) % among.size + 1 < k;
    if (!is_known(top_k) || !is_known(scores) || too_few) {
        return Outcome::unknown_pattern;
    }
    const auto masks = match(pass, top_k);
    if (!masks) {
        return Outcome::scores_read;
    }
    pass.need_room();

    const layer_devices devices = pass.devices();
    ggml_tensor *       picks   = fuse(pass, devices, among, k, !masks->empty());
    const Outcome       outcome = picks ? Outcome::fused : Outcome::sliced;
    if (!picks) {
        // Without the library, attention needs a whole mask, so slices of the scores would save little.
        if (among.blocks || !devices.take(top_k, scores) || !ggml_backend_dev_supports_op(devices.own, scores)) {
            return Outcome::no_library;
        }
        const int64_t step = ggml_topk_glue_slice_rows(queries, MIN_SLICE_QUERIES, ggml_nbytes(scores)/queries, ggml_topk_indexer_bytes());
        if (step >= queries) {
            return outcome;
        }
        picks = slice(pass, scores, k, !masks->empty(), step);
    }
    // Making a copy may find the graph full, so all are made before anything is replaced.
    tensors unscored;
    for (const ggml_tensor * mask : *masks) {
        unscored.emplace_back(pass.copy_of(mask))->src[MASK_SCORES] = nullptr;
    }
    for (size_t i = 0; i < unscored.size(); i++) {
        pass.replace((*masks)[i], unscored[i]);
        pass.live_picks.insert(top_k);
    }
    pass.replace(top_k, picks);
    return outcome;
}

} // namespace topk
