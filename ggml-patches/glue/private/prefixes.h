// Refuses whole groups of tokens by their first characters. llama.cpp's grammar still decides each token that is left.
#pragma once

#include <cstdint>
#include <optional>
#include <vector>

struct llama_grammar;
struct llama_model;

// It leaves `grammar` as it was.
std::optional<std::vector<int32_t>> llama_topk_tokens_by_prefix(llama_grammar & grammar);

void llama_topk_forget_vocabulary(const llama_model * model);
