// Sampling under a grammar is a top-k under a predicate. llama.cpp tests the whole vocabulary. Here its grammar is offered
// tokens best first, in growing batches, until the chain's result can no longer change.

#include "glue/rust.h"
#include "glue/sampling/chain.h"

#include <array>
#include <cmath>
#include <string_view>

namespace {

using candidates = std::vector<llama_token_data>;

// The first batch is at least this long, and each of the next two this many times as long as the last. Then come all the rest.
constexpr size_t FIRST_BATCH = 64, GROWTH = 8, LAST_BATCH = 4096;

bool is_better(const llama_token_data & a, const llama_token_data & b) {
    return a.logit > b.logit || (a.logit == b.logit && a.id < b.id);
}

struct search {
    llama_sampler *          grammar;
    const llama_topk_match & match;
    candidates               legal = {}, refused = {};

    void offer(llama_token_data * first, size_t count) {
        llama_token_data_array array = { first, count, -1, false };
        llama_sampler_apply(grammar, &array);
        std::for_each(first, first + count, [&](const llama_token_data & token) {
            if (token.logit != -INFINITY || refused.size() < least()) {
                (token.logit == -INFINITY ? refused : legal).push_back(token);
            }
        });
    }

    // In llama.cpp's list, refused tokens make up a top-k, and a draw from one token alone may take no random number.
    size_t least() const { return std::max({ match.params.top_k, match.params.min_keep, 2 }); }

    // The batches so far were sorted, and `unseen` tokens of up to `bound` are left.
    bool is_settled(size_t unseen, float bound) const {
        std::vector<float> logits(legal.size());
        std::transform(legal.begin(), legal.end(), logits.begin(), [](const llama_token_data & token) { return token.logit; });
        return (match.is_greedy() && match.params.top_k <= 0 && !legal.empty()) ||
               topk::ggml_topk_glue_is_settled(&match.params, { logits.data(), logits.size() }, unseen, bound);
    }

    void offer_rest(candidates rest) {
        size_t done = 0;
        for (size_t count = FIRST_BATCH*GROWTH; count <= LAST_BATCH && 2*count < rest.size() - done; count *= GROWTH) {
            std::nth_element(rest.begin() + done, rest.begin() + done + count, rest.end(), is_better);
            std::sort(rest.begin() + done, rest.begin() + done + count, is_better);
            offer(&rest[done], count);
            done += count;
            if (is_settled(rest.size() - done, rest[done].logit)) {
                return;
            }
        }
        offer(rest.data() + done, rest.size() - done);
    }

    // Starts again, and offers every token by its id.
    void offer_row(const float * row, int32_t n_vocab) {
        legal.clear();
        refused.clear();
        std::array<llama_token_data, 1024> batch;
        for (llama_token first = 0; first < n_vocab; first += batch.size()) {
            const int32_t count = std::min<int32_t>(batch.size(), n_vocab - first);
            for (int32_t i = 0; i < count; i++) {
                batch[i] = { first + i, row[first + i], 0.0f };
            }
            offer(batch.data(), count);
        }
    }
};

} // namespace

candidates llama_topk_legal_tokens(llama_sampler * grammar, const llama_topk_match & match, const float * row, int32_t n_vocab, candidates best) {
    search                 found = { grammar, match };
    const llama_token_data last  = best.back();
    found.offer(best.data(), best.size());

    const bool settled = found.is_settled(n_vocab - best.size(), last.logit);
    // llguidance has a mask by now, so a test costs less than a place in a sort.
    if (!settled && grammar->iface->name && std::string_view(llama_sampler_name(grammar)) == "llguidance") {
        found.offer_row(row, n_vocab);
    } else if (!settled) {
        candidates rest;
        const auto add = [&](llama_token id) {
            if (const llama_token_data token = { id, row[id], 0.0f }; is_better(last, token) && token.logit > -INFINITY) {
                rest.push_back(token);
            }
        };
        if (const auto plausible = llama_topk_plausible_tokens(grammar)) {
            std::for_each(plausible->begin(), plausible->end(), add);
        } else {
            rest.reserve(n_vocab);
            for (llama_token id = 0; id < n_vocab; id++) {
                add(id);
            }
        }
        found.offer_rest(std::move(rest));
    }

    for (size_t i = 0; !found.legal.empty() && found.legal.size() < found.least() && i < found.refused.size(); i++) {
        found.legal.push_back(found.refused[i]);
    }
    const auto by_id = [](const llama_token_data & a, const llama_token_data & b) { return a.id < b.id; };
    if (!std::is_sorted(found.legal.begin(), found.legal.end(), by_id)) {
        std::sort(found.legal.begin(), found.legal.end(), by_id);
    }
    return std::move(found.legal);
}

int32_t llama_topk_first_batch(const llama_topk_match & match) {
    return (int32_t) std::clamp<int64_t>(int64_t(match.params.top_k)*3/2, FIRST_BATCH, LAST_BATCH);
}
