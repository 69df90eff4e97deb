// llama-server's n_probs.
#pragma once

#include "glue/private/comparison.h"

#include <vector>

// Fills `cur` with the best `n_top` of output `idx`, then `token` if it is not among them. Their probabilities are
// over the whole vocabulary. False leaves the work to llama.cpp.
LLAMA_API bool llama_topk_probabilities(
        llama_context * ctx, int32_t idx, size_t n_top, llama_token token, std::vector<llama_token_data> & cur);

// A stand-in for the server's get_token_probabilities, which is `upstream`.
template <typename Upstream>
auto llama_topk_probabilities_or(Upstream upstream, size_t n_top, llama_token token) {
    return [=](llama_context * ctx, int idx, auto... more) {
        const llama_topk_turn         turn = llama_topk_next_turn(llama_topk_feature::n_probs, 0, 32);
        std::vector<llama_token_data> ours;
        const bool served = turn != llama_topk_turn::upstream && llama_topk_probabilities(ctx, idx, n_top, token, ours);
        if (served && turn == llama_topk_turn::ours) {
            return ours;
        }
        std::vector<llama_token_data> theirs = upstream(ctx, idx, more...);
        if (served) {
            llama_topk_note_comparison(llama_topk_feature::n_probs, theirs.size() >= n_top &&
                                       llama_topk_agree({ ours.data(), n_top, 0, true }, { theirs.data(), n_top, 0, true }));
        }
        return theirs;
    };
}
