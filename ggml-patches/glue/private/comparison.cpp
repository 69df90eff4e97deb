#include "glue/private/comparison.h"

#include "ggml-topk-features.h"
#include "glue/ggml/common.h"

#include <cmath>
#include <map>
#include <mutex>
#include <unordered_map>

namespace {

constexpr uint64_t PERIOD = 32;

// In the order of llama_topk_feature.
struct {
    const char *                 name;
    std::atomic<bool>            differs = false;
    std::map<uint64_t, uint64_t> calls   = {}; // by kind
} features[] = { { "sparse-attention" }, { "quick-masks" }, { "pools" }, { "blocks" }, { "sampler" }, { "tools-sampler" }, { "grammar-prefixes" }, { "n-probs" } };

std::mutex mutex;

} // namespace

bool llama_topk_is_compared(llama_topk_feature feature) {
    const std::string word = std::string(" ") + features[(int) feature].name + " ";
    // The tools' sampler runs the other.
    return strstr(GGML_TOPK_CHANGED_FEATURES, word.c_str()) || ggml_topk_setting_compare.get() ||
           (feature == llama_topk_feature::tools_sampler && llama_topk_is_compared(llama_topk_feature::sampler));
}

llama_topk_turn llama_topk_next_turn(llama_topk_feature feature, uint64_t kind, uint64_t first) {
    if (features[(int) feature].differs || !ggml_topk_enabled()) {
        return llama_topk_turn::upstream;
    }
    if (!llama_topk_is_compared(feature)) {
        return llama_topk_turn::ours;
    }
    const std::lock_guard<std::mutex> lock(mutex);
    const uint64_t call = ++features[(int) feature].calls[kind];
    return call <= first || call % PERIOD == 0 || ggml_topk_setting_compare.get() ? llama_topk_turn::both : llama_topk_turn::ours;
}

void llama_topk_note_comparison(llama_topk_feature feature, bool same) {
    if (!same && !features[(int) feature].differs.exchange(true)) {
        GGML_LOG_WARN("ggml-topk: %s differs from this llama.cpp's own code, which runs from now on. Update ggml-topk to regain its speed\n",
                      features[(int) feature].name);
    }
}

bool llama_topk_agree(const llama_token_data_array & ours, const llama_token_data_array & upstream) {
    // llama.cpp sums a whole vocabulary in single precision, so its cuts and its draw may end this much probability away.
    constexpr double ROUNDING = 5e-3;

    std::unordered_map<llama_token, double> excess;
    std::for_each(ours.data, ours.data + ours.size, [&](const llama_token_data & token) { excess[token.id] += token.p; });
    std::for_each(upstream.data, upstream.data + upstream.size, [&](const llama_token_data & token) { excess[token.id] -= token.p; });
    // At a temperature of 0 one token is left, and its probability is whatever an earlier sampler wrote.
    const auto has_one = [](const llama_token_data_array & all) {
        return std::count_if(all.data, all.data + all.size, [](const llama_token_data & token) { return token.logit > -INFINITY; }) == 1;
    };
    const bool greedy   = has_one(ours) && has_one(upstream);
    double     distance = 0;
    for (const auto & [id, p] : excess) {
        distance += greedy ? 0 : std::abs(p)/2;
    }
    if (distance > ROUNDING || ours.selected < 0 || upstream.selected < 0) {
        return distance <= ROUNDING && ours.selected == upstream.selected;
    }

    const llama_token_data * end = upstream.data + upstream.size, * theirs = upstream.data + upstream.selected;
    const llama_token_data * own = std::find_if<const llama_token_data *>(upstream.data, end, [&](const llama_token_data & token) {
        return token.id == ours.data[ours.selected].id;
    });
    double span = 0;
    std::for_each(std::min(own, theirs), std::max(own, theirs), [&](const llama_token_data & token) { span += token.p; });
    return own != end && (own->logit == theirs->logit || (!greedy && span > 0 && span <= ROUNDING));
}
