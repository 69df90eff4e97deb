// Hooks that need nothing of llama.cpp's but its public API: what the log shows, and the server's n_probs.
#pragma once

#include "llama.h"

#include <cstring>
#include <string>
#include <vector>

// Logs the version, and the devices that run the library.
void llama_topk_report_start();

// The library's part of llama_print_system_info.
std::string llama_topk_system_info();

// Whether a message to the log is one of the few lines in which the glue says what it does.
inline bool llama_topk_is_report(ggml_log_level level, const char * text) {
    return level == GGML_LOG_LEVEL_INFO && strncmp(text, "ggml-topk", strlen("ggml-topk")) == 0;
}

// Fills `cur` with the best `n_top` of output `idx`, then `token` if it is not among them. Their probabilities are
// over the whole vocabulary. False leaves the work to llama.cpp.
LLAMA_API bool llama_topk_probabilities(
        llama_context * ctx, int32_t idx, size_t n_top, llama_token token, std::vector<llama_token_data> & cur);

// A stand-in for the server's get_token_probabilities, which is `upstream`.
template <typename Upstream>
auto llama_topk_probabilities_or(Upstream upstream, size_t n_top, llama_token token) {
    return [=](llama_context * ctx, int idx, auto... more) {
        std::vector<llama_token_data> cur;
        return llama_topk_probabilities(ctx, idx, n_top, token, cur) ? cur : upstream(ctx, idx, more...);
    };
}
