// Reads llama.cpp's samplers, whose types are private to llama-sampler.cpp. Included at the end of that file.
// hooks.txt lists each private name that is used here.

#include "topk-chain.h"

// The settings of `sampler` if it is of that kind, else null.
#define LLAMA_TOPK_AS(kind, sampler) \
    ((sampler)->iface == &llama_sampler_##kind##_i ? (llama_sampler_##kind *) (sampler)->ctx : nullptr)

static llama_topk_stage llama_topk_read_stage(llama_sampler * sampler, bool on_backend) {
    using stage = llama_topk_stage;
    const auto as = [&](stage::kind_t kind, int32_t k = 0, float value = 0, size_t min_keep = 0) {
        return stage{ kind, sampler, on_backend, k, value, min_keep };
    };
    if (const auto * top_k = LLAMA_TOPK_AS(top_k, sampler)) {
        return as(stage::top_k, top_k->k);
    }
    if (const auto * top_p = LLAMA_TOPK_AS(top_p, sampler)) {
        return as(stage::top_p, 0, top_p->p, top_p->min_keep);
    }
    if (const auto * min_p = LLAMA_TOPK_AS(min_p, sampler)) {
        return as(stage::min_p, 0, min_p->p, min_p->min_keep);
    }
    if (const auto * fixed = LLAMA_TOPK_AS(temp, sampler)) {
        return as(stage::temperature, 0, fixed->temp);
    }
    if (const auto * dynamic = LLAMA_TOPK_AS(temp_ext, sampler); dynamic && dynamic->delta <= 0) {
        return as(stage::temperature, 0, dynamic->temp);
    }
    return as(sampler->iface == &llama_sampler_logit_bias_i ? stage::bias :
              sampler->iface == &llama_sampler_penalties_i  ? stage::penalties :
              sampler->iface == &llama_sampler_dry_i        ? stage::dry :
              sampler->iface == &llama_sampler_dist_i       ? stage::dist :
              sampler->iface == &llama_sampler_greedy_i     ? stage::greedy : stage::other);
}

llama_topk_stages llama_topk_read_chain(const llama_sampler * chain) {
    llama_topk_stages stages;
    if (const auto * settings = LLAMA_TOPK_AS(chain, chain)) {
        for (const auto & entry : settings->samplers) {
            if (entry.ptr->iface != &llama_sampler_empty_i) {
                stages.push_back(llama_topk_read_stage(entry.ptr, entry.is_backend));
            }
        }
    }
    return stages;
}

const std::vector<llama_logit_bias> & llama_topk_read_biases(const llama_sampler * bias) {
    return ((const llama_sampler_logit_bias *) bias->ctx)->logit_bias;
}

llama_topk_penalties llama_topk_read_penalties(const llama_sampler * penalties) {
    const auto & settings = *(const llama_sampler_penalties *) penalties->ctx;
    return { settings.penalty_last_n, settings.penalty_repeat, settings.penalty_freq, settings.penalty_present };
}

std::vector<llama_token> llama_topk_read_history(const llama_sampler * sampler) {
    const auto *             dry     = LLAMA_TOPK_AS(dry, sampler);
    const auto &             history = dry ? dry->last_tokens : ((const llama_sampler_penalties *) sampler->ctx)->prev;
    std::vector<llama_token> tokens(history.size());
    for (size_t i = 0; i < tokens.size(); i++) {
        tokens[i] = history.rat(i);
    }
    return tokens;
}

double llama_topk_peek_uniform(const llama_sampler * dist) {
    auto generator = ((const llama_sampler_dist *) dist->ctx)->rng;
    return std::uniform_real_distribution<double>(0, 1)(generator);
}

void llama_topk_move_to_host(llama_sampler * chain) {
    for (auto & entry : ((llama_sampler_chain *) chain->ctx)->samplers) {
        entry.is_backend = false;
    }
}

void llama_topk_add_time(llama_sampler * chain, int64_t microseconds) {
    ((llama_sampler_chain *) chain->ctx)->t_sample_us += microseconds;
}
