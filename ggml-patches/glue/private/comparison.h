// The glue stands in for a few of llama.cpp's functions. Where `apply` found that one has changed, the two are compared
// as they run, and llama.cpp's takes over for good at the first difference.
#pragma once

#include "llama.h"

enum class llama_topk_feature { sparse_attention, quick_masks, pools, blocks, sampler, tools_sampler, grammar_prefixes, n_probs };

// Whose code runs. With both, llama.cpp's result is the one that counts.
enum class llama_topk_turn { ours, both, upstream };

LLAMA_API bool llama_topk_is_compared(llama_topk_feature feature);

// The `first` calls of each `kind` are compared, and then every 32nd.
LLAMA_API llama_topk_turn llama_topk_next_turn(llama_topk_feature feature, uint64_t kind, uint64_t first);

LLAMA_API void llama_topk_note_comparison(llama_topk_feature feature, bool same);

// Whether two lists of candidates hold the same probabilities and select the same token, apart from rounding.
LLAMA_API bool llama_topk_agree(const llama_token_data_array & ours, const llama_token_data_array & upstream);
