#include "glue/graph/match.h"

#include <algorithm>
#include <cmath>

namespace topk {
namespace {

// The steps from a mask back to its top-k, in the longest idiom.
constexpr int MASK_DEPTH = 24;

bool depends_on_top_k(const ggml_tensor * tensor, int depth) {
    if (!tensor || depth == 0 || tensor->op == GGML_OP_MUL_MAT) {
        return false;
    }
    return tensor->op == GGML_OP_TOP_K || std::any_of(std::begin(tensor->src), std::end(tensor->src), [&](const ggml_tensor * source) {
        return source != tensor && depends_on_top_k(source, depth - 1);
    });
}

// The earliest tensor with the same packed rows as `tensor`.
ggml_tensor * same_rows(ggml_tensor * tensor) {
    while (tensor->op == GGML_OP_RESHAPE || tensor->op == GGML_OP_VIEW || is(tensor, GGML_OP_CONT)) {
        ggml_tensor * source = tensor->src[0];
        const bool    packed = ggml_is_contiguous(tensor) && ggml_is_contiguous(source);
        if (!packed || source->ne[0] != tensor->ne[0] || ggml_nrows(source) != ggml_nrows(tensor)) {
            break;
        }
        tensor = source;
    }
    return tensor;
}

bool is_filled_with(const ggml_tensor * tensor, float value) {
    while (ggml_topk_is_view(tensor) || is(tensor, GGML_OP_REPEAT)) {
        tensor = tensor->src[0];
    }
    return is_filled(tensor, value);
}

// The mask of releases and devices without ggml_top_k_mask: zeros scattered into rows of -inf, which may be longer
// than the cache to make room for dead picks. Returns the picks, or null.
ggml_tensor * scattered_picks(ggml_tensor * mask) {
    ggml_tensor * view = same_rows(mask);
    view               = is(view, GGML_OP_CONT) ? view->src[0] : view;
    if (view->op != GGML_OP_VIEW || !is(view->src[0], GGML_OP_SET_ROWS)) {
        return nullptr;
    }
    const ggml_tensor * scatter = view->src[0];
    const bool each_row = scatter->ne[0] == 1 && view->view_offs == 0 && view->ne[0] == mask->ne[0] && view->ne[2] == 1 &&
                          view->nb[1] == scatter->nb[2] && (view->ne[3] == 1 || view->nb[3] == view->ne[1]*view->nb[1]);
    return each_row && is_filled_with(scatter->src[0], 0.0f) && is_filled_with(scatter->src[2], -INFINITY) ? scatter->src[1] : nullptr;
}

// Reads `list`'s picks and base mask from the `mask` that was made of them. `extra` receives more cells of each query.
bool match_picks(ggml_tensor * mask, cell_list & list, ggml_tensor *& extra) {
    ggml_tensor * made = same_rows(mask);
    if (is_top_k_mask(made)) {
        list.mask   = is_filled_with(made->src[MASK_BASE], 0.0f) ? nullptr : made->src[MASK_BASE];
        list.picks  = made->src[MASK_PICKS];
        list.scores = made->src[MASK_SCORES];
        list.blocks = made->src[MASK_BLOCKS];
        extra       = made->src[MASK_EXTRA];
    } else if (is(made, GGML_OP_ADD)) {
        list.mask  = made->src[1];
        list.picks = scattered_picks(made->src[0]);
    } else {
        list.picks = scattered_picks(made);
    }
    return list.picks != nullptr;
}

// Whether a list's tensors have the shapes that ggml_topk_list_of states. Steps over their needless copies.
bool settle(cell_list & list, const ggml_tensor * q) {
    const auto is_table = [](const ggml_tensor * table) { return table->type == GGML_TYPE_I32 && ggml_is_contiguous(table); };
    const auto is_cache = [&](const ggml_tensor * cache) { return is_readable(cache) && cache->ne[3] == q->ne[3]; };
    const auto is_mask  = [&](const ggml_tensor * mask) {
        return ggml_is_contiguous(mask) && mask->ne[0] == list.keys->ne[2] && mask->ne[1] == q->ne[2] && mask->ne[2] == 1 &&
               mask->ne[3] == q->ne[3];
    };
    list.picks = list.picks ? same_rows(list.picks) : nullptr;
    list.mask  = list.mask ? same_rows(list.mask) : nullptr;
    return is_cache(list.keys) && (!list.values || is_cache(list.values)) && (!list.mask || is_mask(list.mask)) &&
           (!list.picks || (is_table(list.picks) && ggml_nrows(list.picks) == q->ne[2]*q->ne[3])) &&
           (!list.blocks || is_table(list.blocks));
}

bool match_lists(ggml_tensor * keys, ggml_tensor * values, ggml_tensor * mask, sparse_attention & found) {
    const bool values_in_keys = values == keys ||
        (values->op == GGML_OP_VIEW && values->src[0] == keys && values->view_offs == keys->view_offs && ggml_are_same_stride(values, keys));

    auto & [picked, second] = found.lists;
    ggml_tensor * extra = nullptr;
    if (is_concat(mask, 0)) {
        // a recent window, and then the cache that is picked from, or read whole
        const bool whole = is_input(mask->src[1]);
        picked.mask      = whole ? mask->src[1] : nullptr;
        if (!is_concat(keys, 2) || !values_in_keys || !(whole || match_picks(mask->src[1], picked, extra)) || extra) {
            return false;
        }
        second.keys = keys->src[0];
        second.mask = mask->src[0];
        picked.keys = uncopied(keys->src[1])->type == second.keys->type ? uncopied(keys->src[1]) : keys->src[1];
    } else {
        if (!match_picks(mask, picked, extra)) {
            return false;
        }
        picked.keys   = keys;
        picked.values = values_in_keys ? nullptr : values;
        if (extra) {
            second = { { picked.keys, picked.values, extra, nullptr, picked.mask }, nullptr };
        }
    }
    return settle(picked, found.q) && (!second.keys || settle(second, found.q));
}

} // namespace

ggml_tensor * unswapped(ggml_tensor * tensor) {
    while (is_copy(tensor)) {
        tensor = tensor->src[0];
    }
    return unpermuted(tensor, { 0, 2, 1, 3 });
}

bool is_sparse_attention(const ggml_tensor * node) {
    return ends_attention(node) && depends_on_top_k(node->op == GGML_OP_MUL_MAT ? node->src[1]->src[1] : node->src[3], MASK_DEPTH);
}

const ggml_tensor * first_of_two_masks(const ggml_tensor * node) {
    const ggml_tensor * mask = node->op == GGML_OP_FLASH_ATTN_EXT ? node->src[3] : nullptr;
    return mask && is_concat(mask, 0) && is_input(mask->src[0]) && is_input(mask->src[1]) ? mask->src[0] : nullptr;
}

step_result match_attention(ggml_tensor * node, sparse_attention & found) {
    found        = {};
    found.result = node;
    found.flash  = node->op == GGML_OP_FLASH_ATTN_EXT;
    const ggml_tensor * softmax = found.flash ? node : node->src[1];
    const bool          alibi   = ggml_get_op_params_f32(softmax, 1) != 0.0f;
    ggml_tensor *q, *keys, *values, *mask;
    if (found.flash) {
        if (const bool soft_cap = ggml_get_op_params_f32(node, 2) != 0.0f; soft_cap) {
            return Outcome::unknown_pattern;
        }
        std::tie(q, keys, values, mask, found.sinks) = std::tie(node->src[0], node->src[1], node->src[2], node->src[3], node->src[4]);
        found.most_visible = ggml_get_op_params_i32(node, 4);
    } else {
        const ggml_tensor * logits = softmax->src[0], * transposed = node->src[0];
        if (!is(logits, GGML_OP_MUL_MAT)) {
            return Outcome::unknown_pattern;
        }
        if (!is(transposed, GGML_OP_CONT) || transposed->src[0]->op != GGML_OP_TRANSPOSE) {
            return Outcome::transposed_values;
        }
        std::tie(keys, q, values)   = std::tie(logits->src[0], logits->src[1], transposed->src[0]->src[0]);
        std::tie(mask, found.sinks) = std::tie(softmax->src[1], softmax->src[2]);
    }
    found.q     = unswapped(q);
    found.scale = ggml_get_op_params_f32(softmax, 0);
    keys        = unswapped(keys);
    values      = unswapped(values);
    if (alibi || !is_known(node) || !is_known(softmax) || !found.q || !keys || !values || found.q->type != GGML_TYPE_F32 || !is_readable(found.q)) {
        return Outcome::unknown_pattern;
    }
    found.value_size = values->ne[0];
    return match_lists(keys, values, mask, found) ? step_result() : Outcome::unknown_pattern;
}

} // namespace topk
