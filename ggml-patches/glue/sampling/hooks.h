// What the hooks in llama.cpp's sampling call. A function that returns false leaves the work to llama.cpp's own code.
#pragma once

#include "glue/private/comparison.h"

#include <algorithm>
#include <optional>
#include <vector>

// Applies `grammar`, unless it is null, and then `chain` to output `idx`. `result` points into `cur`, and has a token
// selected. A long list of candidates is left unlisted: `result` then holds that token alone, until llama_topk_list.
LLAMA_API bool llama_topk_sample(
        llama_sampler * chain, llama_sampler * grammar, llama_context * ctx, int32_t idx, std::vector<llama_token_data> & cur,
        llama_token_data_array & result);

// Completes the chain's last `result`, if that was left unlisted.
LLAMA_API void llama_topk_list(llama_sampler * chain, std::vector<llama_token_data> & cur, llama_token_data_array & result);

// Says that the chain's outputs are read through the functions above, so a backend need not list its candidates.
LLAMA_API void llama_topk_allow_unlisted(llama_sampler * chain);

// Whose code samples output `idx`. `kind` holds whatever tells calls apart beside the chain.
LLAMA_API llama_topk_turn llama_topk_chain_turn(
        llama_topk_feature feature, const llama_sampler * chain, llama_context * ctx, int32_t idx, uint64_t kind);

std::optional<llama_token> llama_topk_sample_and_accept(llama_sampler * chain, llama_context * ctx, int32_t idx);

void llama_topk_forget(const llama_sampler * chain);
void llama_topk_forget_vocabulary(const llama_model * model);

// A chain's backend sampling, as one node.
void llama_topk_backend_init(llama_sampler * chain, ggml_backend_buffer_type_t buft);
bool llama_topk_backend_apply(llama_sampler * chain, ggml_context * ctx, ggml_cgraph * graph, llama_sampler_data & data);
bool llama_topk_backend_set_input(llama_sampler * chain);

// The library says -1 for "no token", where llama.cpp expects some token with no probability.
inline void llama_topk_replace_padding(
        llama_token * sampled, llama_token * candidates, const std::vector<uint32_t> & counts, size_t n_rows, size_t n_vocab) {
    for (size_t row = 0; row < std::min(n_rows, counts.size()); row++) {
        llama_token * list = candidates + row*n_vocab;
        for (size_t count = counts[row]; count > 0 && list[count - 1] == -1; count--) {
            list[count - 1] = 0;
            if (count == 1) {
                sampled[row] = 0;
            }
        }
    }
}

// Fills `cur` with the best `n_top` of output `idx`, then `token` if it is not among them. Their probabilities are
// over the whole vocabulary.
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
