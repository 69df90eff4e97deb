// A generated sparse-attention model, with its top-k set to TOP_K, at a CONTEXT well above that.
//
//   topk-sparse DEVICE MODEL ARCHITECTURE TOP_K CONTEXT picks     the fused graph against the unfused one
//   topk-sparse DEVICE MODEL ARCHITECTURE TOP_K CONTEXT buffer    llama.cpp's compute buffer, patched and not
#include "../ggml/winners.h"
#include "model.h"
#include "topk-glue.h"

#include <functional>
#include <string>

using Picks = std::vector<int32_t>;
using Watcher = std::function<void(ggml_tensor *)>;

// Runs a prompt and a few single tokens, shows `watch` each node that picks, and returns the logits.
static std::vector<float> run(llama_model * model, int length, Watcher watch) {
    constexpr int SINGLE_STEPS = 8;
    llama_context_params params = context_params;
    params.n_ctx = params.n_batch = length;
    // Without flash attention, deepseek41 scores with matrix products.
    char name[32] = "";
    llama_model_meta_val_str(model, "general.architecture", name, sizeof name);
    if (strcmp(name, "deepseek41") == 0) params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
    params.cb_eval_user_data = &watch;
    params.cb_eval = [](ggml_tensor * node, bool asking, void * watcher) {
        if (!asking) (*static_cast<Watcher *>(watcher))(node);
        return node->op == GGML_OP_TOP_K || is_fused(node);
    };
    const llama_context_ptr context(llama_init_from_model(model, params));
    require(context != nullptr, "the context starts");

    const int vocabulary = llama_vocab_n_tokens(llama_model_get_vocab(model));
    std::vector<llama_token> batch;
    std::vector<float> logits;
    Random random;
    for (llama_pos position = 0; position < length; position++) {
        batch.push_back(random.between(0, vocabulary - 1));
        if (position + 1 + SINGLE_STEPS < length) continue;
        decode(context.get(), batch);
        const float * row = llama_get_logits_ith(context.get(), -1);
        logits.insert(logits.end(), row, row + vocabulary);
        batch.clear();
    }
    return logits;
}

// The largest difference, as a share of the largest logit.
static double distance(const std::vector<float> & a, const std::vector<float> & b) {
    double difference = 0, size = 0;
    for (size_t i = 0; i < a.size(); i++) {
        require(std::isfinite(a[i]) && std::isfinite(b[i]), "the logits are finite");
        difference = std::max<double>(difference, std::abs(a[i] - b[i]));
        size = std::max<double>(size, std::abs(a[i]));
    }
    return difference / size;
}

static void upload(ggml_tensor * node, const Picks & picks) {
    require(picks.size() == size_t(ggml_nelements(node)), "both graphs pick as many");
    ggml_backend_tensor_set(node, picks.data(), 0, ggml_nbytes(node));
}

static bool picks(llama_model * model, int length, bool fuses) {
    constexpr double SAME_LOGITS = 1e-6;

    std::vector<Picks> made;
    int fused = 0;
    const auto logits = run(model, length, [&](ggml_tensor * node) {
        made.push_back(download<int32_t>(node));
        fused += is_fused(node);
    });

    // With ggml's own scoring, each layer's scores judge those picks, which then take the place of its own.
    set_setting("GGML_TOPK_INDEXER", "never");
    size_t nodes = 0;
    int selective = 0;
    double miss = 0;
    const auto replayed = run(model, length, [&](ggml_tensor * node) {
        require(!is_fused(node) && nodes < made.size(), "the unfused graph has the same picking nodes");
        const auto scores = download<float>(node->src[0]);
        require(holds_winners(node, scores, Promise::IndexOrder), "top-k keeps the contract");
        const Picks & theirs = made[nodes++];
        upload(node, theirs);
        miss = std::max(miss, worst_miss(theirs, scores, ggml_nrows(node), std::count(theirs.begin(), theirs.end(), -1) > 0));
        selective += node->ne[0] < node->src[0]->ne[0];
    });

    // The logits are evidence only if other picks change them.
    const auto misled = run(model, length, [&](ggml_tensor * node) {
        Picks first(ggml_nelements(node));
        for (size_t slot = 0; slot < first.size(); slot++) first[slot] = slot % node->ne[0];
        upload(node, first);
    });

    const double same = distance(logits, replayed), other = distance(logits, misled);
    printf("%d of %zu nodes fused, %d selective; worst miss %.1e; logits off by %.1e, and by %.1e with other picks\n",
           fused, made.size(), selective, miss, same, other);
    return (fused > 0) == fuses && nodes == made.size() && selective > 0 && miss <= ROUNDING && same <= SAME_LOGITS &&
           other > SAME_LOGITS;
}

static bool buffer(llama_model * model, int length, ggml_backend_dev_t device) {
    struct Reserved {
        std::string line;
        double mebibytes = 0;
    };
    const auto reserve = [&](const char * disable) {
        set_setting("GGML_TOPK_DISABLE", disable);
        Reserved reserved = {ggml_backend_dev_name(device) + std::string(" compute buffer size =")};
        llama_log_set([](ggml_log_level, const char * text, void * data) {
            Reserved & reserved = *static_cast<Reserved *>(data);
            if (const char * found = strstr(text, reserved.line.c_str())) reserved.mebibytes = atof(found + reserved.line.size());
        }, &reserved);
        llama_context_params params = context_params;
        params.n_ctx = length;
        params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_ENABLED;
        require(llama_context_ptr(llama_init_from_model(model, params)) != nullptr, "the context starts");
        llama_log_set(nullptr, nullptr);
        return reserved.mebibytes;
    };
    const double ours = reserve("0"), upstream = reserve("1");
    printf("compute buffer: ours %.1f MiB, upstream %.1f MiB: %.0f%% less\n", ours, upstream, 100 * (1 - ours / upstream));
    return ours > 0 && ours <= upstream;
}

int main(int argc, char ** argv) {
    require(argc == 7, "usage: topk-sparse DEVICE MODEL ARCHITECTURE TOP_K CONTEXT picks|buffer");
    ggml_backend_dev_t device = find_device(argv[1]);

    llama_model_kv_override top_k[2] = {};
    snprintf(top_k->key, sizeof top_k->key, "%s.attention.indexer.top_k", argv[3]);
    top_k->tag = LLAMA_KV_OVERRIDE_TYPE_INT;
    top_k->val_i64 = atoi(argv[4]);
    llama_model_params params = llama_model_default_params();
    params.kv_overrides = top_k;
    const llama_model_ptr model = load_model(device, argv[2], params);

    const int length = atoi(argv[5]);
    printf("%-15s ", argv[3]);
    const bool fuses = !is_remote(device) && ggml_topk_op_named("LIGHTNING_INDEXER") != GGML_OP_COUNT;
    return !(strcmp(argv[6], "buffer") == 0 ? buffer(model.get(), length, device) : picks(model.get(), length, fuses));
}
