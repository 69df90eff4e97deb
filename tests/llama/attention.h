// The result of each layer's attention, by whatever route. Upstream's graph is compared with these and then given them,
// so that rounding does not grow from layer to layer, and a fault in one row shows.
#pragma once

#include "../ggml/device.h"
#include "glue/graph/pass.h"

#include <cmath>

class AttentionResults {
public:
    double error = 0; // the largest, as a share of its row's largest number

    static bool wants(const ggml_tensor * node) {
        const bool is_dense = node->op == GGML_OP_FLASH_ATTN_EXT ? !reads_gathered(node) : node->op == GGML_OP_MUL_MAT && strncmp(node->name, "kqv-", 4) == 0;
        return is_dense || is_slices(node) || is_attend(node) || is_rotation(node);
    }

    void keep(const ggml_tensor * node) {
        if (is_rotation(node)) return void(results.back() = download<float>(node));
        // It joins the last two.
        if (node->op == GGML_OP_CONCAT) results.resize(results.size() - 2);
        const auto numbers = download<float>(node);
        std::vector<float> & result = results.emplace_back(numbers.size());
        for_rows(node, [&](size_t own, size_t kept) { std::copy_n(&numbers[own], node->ne[0], &result[kept]); });
    }

    void give_to(ggml_tensor * node) {
        require(used < results.size() && results[used].size() == size_t(ggml_nelements(node)), "upstream's graph attends as often");
        const std::vector<float> & result = results[used++];
        auto numbers = download<float>(node);
        for_rows(node, [&](size_t own, size_t kept) {
            float difference = 0, size = 0;
            for (int64_t i = 0; i < node->ne[0]; i++) {
                require(std::isfinite(result[kept + i]), "attention is finite");
                difference = std::max(difference, std::abs(numbers[own + i] - result[kept + i]));
                size = std::max({size, std::abs(numbers[own + i]), std::abs(result[kept + i])});
                numbers[own + i] = result[kept + i];
            }
            error = std::max<double>(error, size > 0 ? difference / size : 0);
        });
        ggml_backend_tensor_set(node, numbers.data(), 0, ggml_nbytes(node));
    }

private:
    std::vector<std::vector<float>> results;
    size_t used = 0;

    static bool is_attend(const ggml_tensor * node) { return ggml_topk_is(node, ggml_topk_node::attend); }

    static bool is_rotation(const ggml_tensor * node) { return strcmp(node->name, "rotated attention") == 0; }

    // A source on another device is a copy, which keeps only its name.
    static bool reads_gathered(const ggml_tensor * node) {
        if (node->op == GGML_OP_FLASH_ATTN_EXT) return strstr(node->src[2]->name, "gathered");
        return node->op == GGML_OP_MUL_MAT && strstr(node->src[0]->name, "gathered (view) (transposed)");
    }

    static bool is_slices(const ggml_tensor * node) {
        return node->op == GGML_OP_CONCAT ? strstr(node->src[0]->name, "slice of attention") != nullptr : node->op == GGML_OP_RESHAPE && reads_gathered(node->src[0]);
    }

    // Without flash attention, ggml has the heads and the queries the other way round. MiniMax M3 has the KV heads last.
    template <typename Visit> static void for_rows(const ggml_tensor * node, Visit visit) {
        const int64_t * ne = node->ne;
        const bool by_head = strncmp(node->name, "msa_fattn", 9) == 0;
        for (int64_t row = 0; row < ggml_nrows(node); row++) {
            const int64_t i1 = row % ne[1], i2 = row / ne[1] % ne[2], i3 = row / (ne[1] * ne[2]);
            const int64_t kept = node->op == GGML_OP_MUL_MAT ? (i3 * ne[1] + i1) * ne[2] + i2 : by_head ? (i2 * ne[3] + i3) * ne[1] + i1 : row;
            visit(row * ne[0], kept * ne[0]);
        }
    }
};
