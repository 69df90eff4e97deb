#pragma once

#include "glue/sampling/chain.h"

#include <optional>

// How many of the row's best tokens to start from.
int32_t llama_topk_first_batch(const llama_topk_match & match);

// A list by id, on which the matched cuts give what they would on all of `row` under `grammar`. Empty if nothing is legal.
// `best` are the row's best tokens, in their order.
std::vector<llama_token_data> llama_topk_legal_tokens(
        llama_sampler * grammar, const llama_topk_match & match, const float * row, int32_t n_vocab, std::vector<llama_token_data> best);

// Tokens that include all that `grammar` allows next. Nothing if it is not llama.cpp's own kind, or may allow any.
std::optional<std::vector<llama_token>> llama_topk_plausible_tokens(llama_sampler * grammar);
