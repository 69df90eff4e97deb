// Rounding decides between close scores, so upstream's graph is given our picks before its logits are compared with ours.
#pragma once

#include "../ggml/winners.h"
#include "glue/ggml/node.h"

using Picks = std::vector<int32_t>;

inline bool picks_cells(const ggml_tensor * node) {
    // The top-k of a window's mask only lists its cells.
    return node->op == GGML_OP_TOP_K ? node->src[0]->type == GGML_TYPE_F32 : ggml_topk_is(node, ggml_topk_node::indexer);
}

// The largest difference, as a share of the largest logit.
inline double distance(const std::vector<float> & a, const std::vector<float> & b) {
    double difference = 0, size = 0;
    for (size_t i = 0; i < a.size(); i++) {
        require(std::isfinite(a[i]) && std::isfinite(b[i]), "the logits are finite");
        difference = std::max<double>(difference, std::abs(a[i] - b[i]));
        size = std::max<double>(size, std::abs(a[i]));
    }
    return difference / size;
}

// Puts `picks` in place of a top-k's own. That has no -1, so each becomes a cell that the row cannot see and has not picked.
inline void substitute(ggml_tensor * top_k, Picks picks) {
    require(picks.size() == size_t(ggml_nelements(top_k)), "both graphs pick as many");
    const auto scores = download<float>(top_k->src[0]);
    const int64_t k = top_k->ne[0], cols = top_k->src[0]->ne[0];
    for (int64_t row = 0; row < ggml_nrows(top_k); row++) {
        int32_t * first = &picks[row * k], cell = 0;
        for (int32_t * pick = first; pick < first + k; pick++) {
            for (; *pick == -1; cell++) {
                require(cell < cols, "a row has a -1 only for a cell that it cannot see");
                if (scores[row * cols + cell] == -INFINITY && !std::count(first, first + k, cell)) *pick = cell;
            }
        }
    }
    ggml_backend_tensor_set(top_k, picks.data(), 0, ggml_nbytes(top_k));
}

// Hands out the picks that were made, in their order: the slices of a batch follow one another.
struct Replay {
    const Picks & made;
    size_t used = 0;
    double miss = 0; // the most by which upstream's scores prefer another cell

    void give_to(ggml_tensor * top_k) {
        require(top_k->op == GGML_OP_TOP_K && used + ggml_nelements(top_k) <= made.size(), "upstream's graph picks as often");
        const Picks picks(made.begin() + used, made.begin() + used + ggml_nelements(top_k));
        used += picks.size();
        substitute(top_k, picks);
        const bool padded = std::count(picks.begin(), picks.end(), -1) > 0;
        miss = std::max(miss, worst_miss(picks, download<float>(top_k->src[0]), ggml_nrows(top_k), padded));
    }
};
