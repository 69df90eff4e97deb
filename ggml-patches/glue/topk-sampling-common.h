// The hook in common_sampler_sample. Part of common/sampling.cpp, after the definition of common_sampler.
#pragma once

#include "topk-sampling.h"

// If the grammar refuses the drawn token, llama.cpp draws again with the grammar first. Setting `grammar_first` and
// returning false has it do just that.
static bool common_topk_sample(common_sampler & sampler, llama_context * ctx, int idx, bool & grammar_first, llama_token & token) {
    const bool forced      = sampler.rbudget && common_reasoning_budget_get_state(sampler.rbudget) == REASONING_BUDGET_FORCING;
    const bool has_grammar = grammar_should_apply(&sampler);
    if (forced || (has_grammar && grammar_first)) {
        return false;
    }

    llama_synchronize(ctx); // the timer must not count the wait for the model
    const auto timer = sampler.tm();
    if (!llama_topk_sample(sampler.chain, ctx, idx, sampler.cur, sampler.cur_p)) {
        return false;
    }
    token = sampler.cur_p.data[sampler.cur_p.selected].id;
    if (!has_grammar) {
        return true;
    }

    llama_token_data       drawn = { token, 1.0f, 0.0f };
    llama_token_data_array alone = { &drawn, 1, -1, false };
    llama_sampler_apply(sampler.grmr, &alone);
    grammar_first = drawn.logit == -INFINITY;
    return !grammar_first;
}
