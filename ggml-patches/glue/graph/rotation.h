// With a quantised cache, deepseek41 stores its window rotated, and its compressed rows not. For every batch it rotates
// and quantises all of those rows again. A Hadamard rotation is its own inverse, and changes no dot product, so attention
// can work on unrotated numbers: only the window and the result need rotating.
#pragma once

#include "glue/graph/match.h"

namespace topk {

class rotation {
public:
    // Finds it only for q8_0: coarser types need their window rotated.
    static std::optional<rotation> of(const sparse_attention & found) {
        const auto & [picked, window] = found.lists;
        if (!found.flash || !window.keys || !is_copy(picked.keys)) {
            return {};
        }
        // The view parts q into streams.
        const bool          is_whole = found.q->op == GGML_OP_VIEW && ggml_is_contiguous(found.q) && ggml_nbytes(found.q) == ggml_nbytes(found.q->src[0]);
        const ggml_tensor * of_rows = product_in(picked.keys->src[0]), * of_q = is_whole ? product_in(found.q->src[0]) : nullptr;
        if (!of_rows || !of_q || of_rows->src[0] != of_q->src[0] || found.value_size % of_q->ne[0] != 0) {
            return {};
        }
        ggml_tensor * rows = uncopied(of_rows->src[1]->src[0]);
        const bool    fits = is_persistent(rows) && ggml_are_same_shape(rows, picked.keys) && rows->view_offs % 16 == 0;
        return fits && rows->type == GGML_TYPE_Q8_0 && window.keys->type == rows->type ? std::optional(rotation(of_q, rows)) : std::nullopt;
    }

    // Makes `found` read the compressed rows where they lie. Its result then needs `apply`.
    void undo(ggml_context * ctx, sparse_attention & found) const {
        auto & [picked, window] = found.lists;
        picked.keys = rows;
        window.keys = ggml_cast(ctx, apply(ctx, ggml_cast(ctx, window.keys, GGML_TYPE_F32), "unrotated window"), rows->type);
        found.q     = ggml_reshape(ctx, product->src[1], found.q);
    }

    ggml_tensor * apply(ggml_context * ctx, ggml_tensor * numbers, const char * name) const {
        const int64_t size    = product->ne[0];
        ggml_tensor * rotated = ggml_mul_mat(ctx, product->src[0], ggml_reshape_2d(ctx, numbers, size, ggml_nelements(numbers)/size));
        memcpy(rotated->op_params, product->op_params, sizeof(rotated->op_params));
        return ggml_reshape(ctx, ggml_set_name(rotated, name), numbers);
    }

private:
    rotation(const ggml_tensor * product, ggml_tensor * rows) : product(product), rows(rows) {}

    // The product, if `rotated` is what llama_mul_mat_hadamard returned for a contiguous tensor.
    static const ggml_tensor * product_in(const ggml_tensor * rotated) {
        constexpr int HADAMARD = 1;

        const ggml_tensor * product = rotated->op == GGML_OP_RESHAPE ? rotated->src[0] : nullptr;
        return product && product->op == GGML_OP_MUL_MAT && ggml_topk_has_only(product, 2, 2) && product->op_params[PRODUCT_HINT] == HADAMARD &&
               product->src[1]->op == GGML_OP_RESHAPE ? product : nullptr;
    }

    const ggml_tensor * product; // that rotates q
    ggml_tensor *       rows;
};

} // namespace topk
