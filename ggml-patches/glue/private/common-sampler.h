// The hooks in common/sampling.cpp. Part of that file, after the definition of common_sampler.
#pragma once

#include "glue/sampling/hooks.h"

#include <utility>

static void common_topk_allow_unlisted(const common_sampler * sampler) {
    if (sampler) {
        llama_topk_allow_unlisted(sampler->chain);
    }
}

// If the grammar refuses the drawn token, llama.cpp draws again with the grammar first. Where the library cannot, setting
// `grammar_first` and returning nothing has llama.cpp do just that.
static std::optional<llama_token> common_topk_draw(common_sampler & sampler, llama_context * ctx, int idx, bool has_grammar, bool & grammar_first) {
    const auto timer = sampler.tm();
    const auto drawn = [&] { return sampler.cur_p.data[sampler.cur_p.selected].id; };
    if (!has_grammar || !grammar_first) {
        if (!llama_topk_sample(sampler.chain, nullptr, ctx, idx, sampler.cur, sampler.cur_p)) {
            return {};
        }
        llama_token_data       token = { drawn(), 1.0f, 0.0f };
        llama_token_data_array alone = { &token, 1, -1, false };
        if (has_grammar) {
            llama_sampler_apply(sampler.grmr, &alone);
        }
        if (token.logit != -INFINITY) {
            return token.id;
        }
    }
    grammar_first = true;
    return llama_topk_sample(sampler.chain, sampler.grmr, ctx, idx, sampler.cur, sampler.cur_p) ? std::optional(drawn()) : std::nullopt;
}

static std::optional<llama_token> common_topk_sample(common_sampler & sampler, llama_context * ctx, int idx, bool & grammar_first) {
    constexpr auto FEATURE = llama_topk_feature::tools_sampler;
    // Set while a comparison calls common_sampler_sample.
    thread_local std::optional<llama_topk_turn> given;

    const bool forced      = sampler.rbudget && common_reasoning_budget_get_state(sampler.rbudget) == REASONING_BUDGET_FORCING;
    const bool has_grammar = grammar_should_apply(&sampler);
    if (forced) {
        return {};
    }
    llama_synchronize(ctx); // the timer must not count the wait for the model
    const llama_topk_turn turn = given ? *std::exchange(given, {}) : llama_topk_chain_turn(FEATURE, sampler.chain, ctx, idx, has_grammar + 2*grammar_first + 4*!sampler.rbudget);
    if (turn != llama_topk_turn::both) {
        return turn == llama_topk_turn::ours ? common_topk_draw(sampler, ctx, idx, has_grammar, grammar_first) : std::nullopt;
    }

    const common_sampler_ptr clone(common_sampler_clone(&sampler));
    given = llama_topk_turn::ours;
    common_sampler_sample(clone.get(), ctx, idx, grammar_first);
    given = llama_topk_turn::upstream;
    const llama_token token = common_sampler_sample(&sampler, ctx, idx, grammar_first);
    llama_topk_note_comparison(FEATURE, llama_topk_agree(*common_sampler_get_candidates(clone.get(), false), sampler.cur_p) &&
                                        token == sampler.cur_p.data[sampler.cur_p.selected].id);
    return token;
}
