// llama-server's n_probs.

#include "glue/sampling/chain.h"

#include <cmath>

bool llama_topk_probabilities(
        llama_context * ctx, int32_t idx, size_t n_top, llama_token token, std::vector<llama_token_data> & cur) {
    const int32_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));
    if (n_top == 0 || n_top > (size_t) n_vocab || llama_get_sampled_logits_ith(ctx, idx)) {
        return false;
    }
    const float *            logits = llama_get_logits_ith(ctx, idx);
    std::vector<llama_token> ids(n_top);
    std::vector<float>       logprobs(n_top);

    ggml_topk_draft_desc desc;
    ggml_topk_draft_desc_init(&desc, sizeof(desc), GGML_TOPK_TYPE_F32, 1, n_vocab, n_top);
    desc.normalize = GGML_TOPK_NORMALIZE_ROW;
    desc.input     = logits;
    desc.ids       = ids.data();
    desc.logprobs  = logprobs.data();
    if (!llama_topk_host().run(desc, ggml_topk_draft_scratch_size, ggml_topk_draft)) {
        return false;
    }

    cur.clear();
    for (size_t i = 0; i < n_top; i++) {
        cur.push_back({ ids[i], logits[ids[i]], expf(logprobs[i]) });
    }
    if (token >= 0 && token < n_vocab && std::find(ids.begin(), ids.end(), token) == ids.end()) {
        cur.push_back({ token, logits[token], cur[0].p*expf(logits[token] - cur[0].logit) });
    }
    return true;
}
