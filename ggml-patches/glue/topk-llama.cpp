#include "topk-llama.h"

#include "topk-host.h"
#include "topk-node.h"

#include <algorithm>
#include <cmath>

// The backends that hold the library, as in "CUDA, CPU".
static std::string llama_topk_backends() {
    std::string names;
    for (size_t i = 0; i < ggml_backend_reg_count(); i++) {
        ggml_backend_reg_t backend = ggml_backend_reg_get(i);
        if (ggml_backend_reg_dev_count(backend) > 0 && ggml_backend_reg_get_proc_address(backend, GGML_TOPK_NODE_PROC)) {
            names += (names.empty() ? "" : ", ") + std::string(ggml_backend_reg_name(backend));
        }
    }
    return names.empty() ? "no backend" : names;
}

void llama_topk_report_start() {
    const std::string backends = llama_topk_backends();
    GGML_LOG_INFO("ggml-topk %s: %s %s\n", ggml_topk_version(),
                  ggml_topk_enabled() ? "runs on" : "GGML_TOPK_DISABLE turns it off on", backends.c_str());
}

std::string llama_topk_system_info() {
    return "GGML_TOPK : VERSION = " + std::string(ggml_topk_version()) + " | BACKENDS = " + llama_topk_backends() +
           " | ENABLED = " + (ggml_topk_enabled() ? "1" : "0") + " | ";
}

bool llama_topk_probabilities(
        llama_context * ctx, int32_t idx, size_t n_top, llama_token token, std::vector<llama_token_data> & cur) {
    const int32_t n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));
    if (!ggml_topk_enabled() || n_top == 0 || n_top > (size_t) n_vocab || llama_get_sampled_logits_ith(ctx, idx)) {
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
