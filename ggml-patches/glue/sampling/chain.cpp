#include "glue/sampling/chain.h"

#include "glue/report.h"

#include <climits>
#include <mutex>
#include <string>

llama_topk_match::llama_topk_match(const llama_topk_stages & stages, size_t first) {
    using stage = llama_topk_stage;
    ggml_topk_sample_params_init(&params);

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

// The states of all chains, and a lock on them. They are never destroyed, since a program may free its chains as it exits.
static auto lock_states() {
    static auto * mutex  = new std::mutex;
    static auto * states = new std::unordered_map<const llama_sampler *, llama_topk_state>;
    return std::make_pair(std::unique_lock<std::mutex>(*mutex), states);
}

llama_topk_state & llama_topk_state_of(const llama_sampler * chain) {
    const auto [lock, states] = lock_states();
    return (*states)[chain];
}

void llama_topk_forget(const llama_sampler * chain) {
    const auto [lock, states] = lock_states();
    states->erase(chain);
}

// llama.cpp's own code could not read such outputs, and may have to run.
void llama_topk_allow_unlisted(llama_sampler * chain) {
    llama_topk_state_of(chain).allows_unlisted = !llama_topk_is_compared(llama_topk_feature::tools_sampler);
}

llama_topk_turn llama_topk_chain_turn(llama_topk_feature feature, const llama_sampler * chain, llama_context * ctx, int32_t idx, uint64_t kind) {
    if (!llama_topk_is_compared(feature)) {
        return llama_topk_next_turn(feature, 0, 0);
    }
    // A comparison runs on a clone, which has no part on a backend.
    const llama_topk_stages stages = llama_topk_read_chain(chain);
    const auto is_alone = [](const llama_topk_stage & stage) { return stage.on_backend || (stage.sampler->ctx && !stage.sampler->iface->clone); };
    if (stages.empty() || std::any_of(stages.begin(), stages.end(), is_alone) || llama_get_sampled_token_ith(ctx, idx) != LLAMA_TOKEN_NULL) {
        return llama_topk_turn::upstream;
    }
    for (const llama_topk_stage & stage : stages) {
        kind = (kind*31 + stage.kind)*31 + (stage.value > 0) + 2*(stage.k > 1024) + 4*(stage.min_keep > 1);
    }
    return llama_topk_next_turn(feature, kind, 32);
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
    llama_topk_log_once(GGML_LOG_LEVEL_INFO, "sampler chain " + line + ": " + route);
}
