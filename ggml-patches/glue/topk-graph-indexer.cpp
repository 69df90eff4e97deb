// Drops the matrix of scores between a lightning indexer and its top-k.

#include "topk-graph-pass.h"

namespace topk {
namespace {

// Scores and selects in one node. Null if the layer's devices do not take it.
ggml_tensor * fuse(graph_pass & pass, const layer_devices & devices, ggml_tensor * scores, int64_t k, bool drop_masked) {
    ggml_tensor * fused = ggml_topk_new_indexer(pass.ctx, scores, k, drop_masked);
    for (ggml_tensor * keys : { uncopied(scores->src[1]), scores->src[1] }) {
        fused->src[1] = keys;
        if (devices.take(fused, scores)) {
            return pass.lend_scratch(fused, ggml_topk_indexer_bytes());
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

const char * rewrite_indexer(graph_pass & pass, ggml_tensor * top_k) {
    if (top_k->op != GGML_OP_TOP_K || !ggml_topk_is_indexer(top_k->src[0])) {
        return nullptr;
    }
    ggml_tensor * scores = top_k->src[0];

    // ggml_top_k_mask takes the scores only to skip the picks at -inf. It skips a pick of -1 too.
    tensors masks;
    if (pass.readers(scores) > 1) {
        std::copy_if(pass.nodes().begin(), pass.nodes().end(), std::back_inserter(masks), [&](const ggml_tensor * node) {
            return is_top_k_mask(node) && node->src[MASK_PICKS] == top_k && node->src[MASK_SCORES] == scores;
        });
    }
    const bool drop_masked = (int) masks.size() == pass.readers(top_k) && !masks.empty();
    if (pass.readers(scores) != 1 + (drop_masked ? (int) masks.size() : 0) || ((scores->flags | top_k->flags) & GGML_TENSOR_FLAG_OUTPUT)) {
        return "left alone (the model reads the scores)";
    }
    if (!pass.has_room_for(2)) {
        return "left alone (the graph is full)";
    }

    const layer_devices devices = pass.devices_of(pass.layer);
    ggml_tensor *       picks   = fuse(pass, devices, scores, top_k->ne[0], drop_masked);
    const char *        outcome = "fused";
    if (!picks) {
        const int64_t queries = scores->ne[1];
        const int64_t fitting = (int64_t) (ggml_topk_indexer_bytes()/(ggml_nbytes(scores)/queries));
        const int64_t step    = std::max({ fitting, MIN_SLICE_QUERIES, divide_up(queries, MAX_SLICES) });
        // Without the library's gather, attention would need the whole mask beside its slices.
        if (!devices.take(top_k, scores) || !ggml_backend_dev_supports_op(devices.own, scores)) {
            return "left alone (the device does not run the library)";
        }
        if (step >= queries) {
            return "scored by ggml";
        }
        if (!pass.has_room_for(divide_up(queries, step)*SCORE_SLICE_TENSORS)) {
            return "left alone (the graph is full)";
        }
        picks   = slice(pass, scores, top_k->ne[0], drop_masked, step);
        outcome = "scored by ggml in slices";
    }
    for (ggml_tensor * mask : masks) {
        mask->src[MASK_SCORES] = nullptr;
    }
    pass.replace(top_k, picks);
    return outcome;
}

} // namespace topk
