#include "topk-chain.h"

#include "topk-sampling.h"

#include <climits>
#include <mutex>
#include <set>
#include <string>
#include <unordered_map>

llama_topk_match::llama_topk_match(const llama_topk_stages & stages, size_t first) : params() {
    using stage = llama_topk_stage;
    params.top_p = params.temperature = params.repeat_penalty = 1;

    size_t     next = first;
    const auto take = [&](stage::kind_t kind) { return next < stages.size() && stages[next].kind == kind ? &stages[next++] : nullptr; };

    const stage * top_k = take(stage::top_k);
    const stage * top_p = take(stage::top_p);
    const stage * min_p = take(stage::min_p);
    // the library has one min_keep for both
    if (top_p && min_p && top_p->min_keep != min_p->min_keep) {
        min_p = nullptr;
        next--;
    }
    params.top_k    = top_k ? top_k->k : 0;
    params.top_p    = top_p ? top_p->value : 1;
    params.min_p    = min_p ? min_p->value : 0;
    params.min_keep = (int32_t) std::min<size_t>(top_p ? top_p->min_keep : min_p ? min_p->min_keep : 0, INT32_MAX);
    after_cuts      = next;

    const stage * temperature = take(stage::temperature);
    if (next + 1 == stages.size() && (stages[next].kind == stage::dist || stages[next].kind == stage::greedy)) {
        draws              = true;
        dist               = stages[next].kind == stage::dist ? stages[next].sampler : nullptr;
        params.temperature = !dist ? 0 : temperature ? temperature->value : 1;
    }
}

std::vector<ggml_topk_penalty> llama_topk_count_history(const llama_sampler * sampler) {
    const std::vector<llama_token> history = llama_topk_read_history(sampler);

    // A hash table, at most a quarter full, of places in `tokens`. Unlike a count for each token of the vocabulary, it
    // stays in the cache.
    int bits = 2;
    while ((size_t) 1 << bits < 4*history.size()) {
        bits++;
    }
    std::vector<int32_t>           places((size_t) 1 << bits, -1);
    std::vector<ggml_topk_penalty> tokens;
    tokens.reserve(history.size());
    for (const llama_token id : history) {
        size_t slot = (uint32_t) id*0x9e3779b1u >> (32 - bits);
        while (places[slot] >= 0 && tokens[places[slot]].id != id) {
            slot = (slot + 1) & (places.size() - 1);
        }
        if (places[slot] < 0) {
            places[slot] = (int32_t) tokens.size();
            tokens.push_back({ id, 0 });
        }
        tokens[places[slot]].count++;
    }
    return tokens;
}

namespace {

struct registry {
    std::mutex                                                  mutex;
    std::unordered_map<const llama_sampler *, llama_topk_state> states;
    std::set<std::string>                                       reports;
};

// Never destroyed, since a program may free its chains as it exits.
registry & the_registry() {
    static registry * instance = new registry;
    return *instance;
}

} // namespace

llama_topk_state & llama_topk_state_of(const llama_sampler * chain) {
    const std::lock_guard<std::mutex> lock(the_registry().mutex);
    return the_registry().states[chain];
}

void llama_topk_forget(const llama_sampler * chain) {
    const std::lock_guard<std::mutex> lock(the_registry().mutex);
    the_registry().states.erase(chain);
}

void llama_topk_allow_unlisted(llama_sampler * chain) {
    llama_topk_state_of(chain).allows_unlisted = true;
}

void llama_topk_report(const llama_sampler * chain, const char * route) {
    llama_topk_state & state = llama_topk_state_of(chain);
    if (state.reported == route) {
        return;
    }
    state.reported = route;

    std::string line;
    for (const llama_topk_stage & stage : llama_topk_read_chain(chain)) {
        // llama.cpp puts a sign before the name of a sampler that was offered to a backend
        const char * name = llama_sampler_name(stage.sampler);
        line += (line.empty() ? "" : ", ") + std::string(name + (*name == '+' || *name == '-'));
    }
    line += std::string(": ") + route;

    const std::lock_guard<std::mutex> lock(the_registry().mutex);
    if (the_registry().reports.insert(line).second) {
        GGML_LOG_INFO("ggml-topk: sampler chain %s\n", line.c_str());
    }
}
