// Reads llama.cpp's samplers, whose types are private to llama-sampler.cpp. Included at the end of that file.
// hooks.txt lists each private name that is used here.

#include "ggml-topk-features.h"
#include "glue/sampling/chain.h"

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
    if (const auto * bias = LLAMA_TOPK_AS(logit_bias, sampler)) {
        stage found  = as(stage::bias);
        found.biases = &bias->logit_bias;
        return found;
    }
    if (const auto * own = LLAMA_TOPK_AS(penalties, sampler)) {
        stage found   = as(stage::penalties);
        found.penalty = { own->penalty_last_n, own->penalty_repeat, own->penalty_freq, own->penalty_present, &own->token_count };
        return found;
    }
    return as(sampler->iface == &llama_sampler_dry_i    ? stage::dry :
              sampler->iface == &llama_sampler_dist_i   ? stage::dist :
              sampler->iface == &llama_sampler_greedy_i ? stage::greedy : stage::other);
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

void llama_topk_move_logits(const llama_topk_stage & stage, std::vector<float> & row) {
    const auto has = [&](llama_token id) { return (size_t) id < row.size(); };
    if (stage.kind == llama_topk_stage::temperature) {
        std::transform(row.begin(), row.end(), row.begin(), [by = stage.value](float logit) { return logit/by; });
        return;
    }
    // On a partial list, llama.cpp's own code would search all biases for each candidate.
    if (stage.kind == llama_topk_stage::bias) {
        for (const llama_logit_bias & bias : *stage.biases) {
            if (has(bias.token)) {
                row[bias.token] += bias.bias;
            }
        }
        return;
    }

    // Penalties and DRY move only tokens that they remember, so llama.cpp's own code runs on those. One may come twice.
    const auto *                  dry     = LLAMA_TOPK_AS(dry, stage.sampler);
    const auto &                  history = dry ? dry->last_tokens : ((const llama_sampler_penalties *) stage.sampler->ctx)->prev;
    std::vector<llama_token_data> tokens;
    tokens.reserve(history.size());
    for (size_t i = 0; i < history.size(); i++) {
        if (const llama_token id = history.rat(i); has(id)) {
            tokens.push_back({ id, row[id], 0.0f });
        }
    }
    llama_token_data_array array = { tokens.data(), tokens.size(), -1, false };
    llama_sampler_apply(stage.sampler, &array);
    for (const llama_token_data & token : tokens) {
        row[token.id] = token.logit;
    }
}

double llama_topk_peek_uniform(const llama_sampler * dist) {
    auto generator = ((const llama_sampler_dist *) dist->ctx)->rng;
    return std::uniform_real_distribution<double>(0, 1)(generator);
}

std::optional<std::vector<llama_token>> llama_topk_plausible_tokens([[maybe_unused]] llama_sampler * sampler) {
#if GGML_TOPK_HAS_GRAMMAR_PREFIXES
    if (const auto * own = LLAMA_TOPK_AS(grammar, sampler); own && own->grammar) {
        return llama_topk_tokens_by_prefix(*own->grammar);
    }
#endif
    return {};
}

void llama_topk_move_to_host(llama_sampler * chain) {
    for (auto & entry : ((llama_sampler_chain *) chain->ctx)->samplers) {
        entry.is_backend = false;
    }
}

void llama_topk_add_time(llama_sampler * chain, int64_t microseconds) {
    ((llama_sampler_chain *) chain->ctx)->t_sample_us += microseconds;
}
