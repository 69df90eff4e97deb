// Sampling from logits in host memory. llama.cpp would make a record of every token and run each sampler over all of
// them. Here a chain runs in three steps:
//
//   1. The samplers that move logits (bias, penalties, DRY) run on just the tokens that they can move.
//   2. The library makes the cuts (top-k, top-p, min-p) on the row.
//   3. llama.cpp's own samplers finish a short list. From a long one the library draws, with llama.cpp's uniform.

#include "glue/sampling/chain.h"
#include "llama-cpp.h"

#include <cmath>

namespace {

using stage      = llama_topk_stage;
using candidates = std::vector<llama_token_data>;

// Up to these lengths, a list costs llama.cpp's samplers less than the read of the row costs the library.
constexpr int32_t SHORT_TOP_K = 1024, SHORT_LIST = 256;

// The probability of a token that stands for an unlisted result.
constexpr float UNLISTED = -1;

// The first stage that is no mere change to the logits. A temperature counts as one, unless the draw follows it.
size_t first_cut(const llama_topk_stages & stages) {
    size_t i = 0;
    for (; i < stages.size(); i++) {
        const stage & next   = stages[i];
        const bool    scales = next.kind == stage::temperature && next.value > 0 && !llama_topk_match(stages, i).draws;
        if (next.kind != stage::bias && next.kind != stage::penalties && next.kind != stage::dry && !scales) {
            break;
        }
    }
    return i;
}

// Copies the logits into `row`, and applies the stages before `end` to them.
void move_logits(const llama_topk_stages & stages, size_t end, const float * logits, int32_t n_vocab, std::vector<float> & row) {
    row.assign(logits, logits + n_vocab);
    for (size_t i = 0; i < end; i++) {
        llama_topk_move_logits(stages[i], row);
    }
}

// One row, and the library's calls on it.
struct selector {
    llama_topk_host & host;
    const float *     row;
    int32_t           n_vocab;

    // The best k: best first if `sorted`, and otherwise by ascending id.
    bool top_k(int32_t k, bool sorted, candidates & cur) const {
        std::vector<llama_token> ids(k);
        ggml_topk_desc desc;
        ggml_topk_desc_init(&desc, sizeof(desc), GGML_TOPK_TYPE_F32, 1, n_vocab, k);
        desc.order   = sorted ? GGML_TOPK_ORDER_VALUE : GGML_TOPK_ORDER_INDEX;
        desc.input   = row;
        desc.indices = ids.data();
        if (!host.run(desc, ggml_topk_scratch_size, ggml_backend_topk)) {
            return false;
        }
        cur.clear();
        for (const llama_token id : ids) {
            cur.push_back({ id, row[id], 0.0f });
        }
        return true;
    }

    // Draws `token`, and lists up to `listed` survivors, best first. Returns the number of all survivors, or 0.
    int32_t sample(const ggml_topk_sample_params & params, float uniform, int32_t listed, llama_token & token, candidates & cur) const {
        std::vector<llama_token> ids(listed);
        std::vector<float>       probs(listed);
        int32_t                  count = 0;

        ggml_topk_sample_desc desc;
        ggml_topk_sample_desc_init(&desc, sizeof(desc), GGML_TOPK_TYPE_F32, 1, n_vocab);
        desc.input    = row;
        desc.params   = &params;
        desc.uniforms = &uniform;
        desc.tokens   = &token;
        desc.counts   = &count;
        desc.listed   = listed;
        desc.ids      = ids.data();
        desc.probs    = probs.data();
        if (!host.run(desc, ggml_topk_sample_scratch_size, ggml_topk_sample)) {
            return 0;
        }
        cur.clear();
        for (int32_t i = 0; i < std::min(count, listed); i++) {
            cur.push_back({ ids[i], row[ids[i]], probs[i] });
        }
        return count;
    }
};

void leave_unlisted(llama_topk_state & state, const ggml_topk_sample_params & params, llama_token token, candidates & cur,
                    llama_token_data_array & result) {
    state.params = params;
    cur.assign(1, { token, state.row[token], UNLISTED });
    result = { cur.data(), 1, 0, false };
}

// Has `dist` take one number from its generator, as it does for any list of several tokens.
void advance(llama_sampler * dist) {
    llama_token_data       two[2] = {};
    llama_token_data_array array  = { two, 2, -1, false };
    llama_sampler_apply(dist, &array);
}

bool run_stages(llama_sampler * chain, const llama_topk_stages & stages, llama_sampler * grammar, const float * logits, int32_t n_vocab,
                candidates & cur, llama_token_data_array & result) {
    const size_t           first = first_cut(stages);
    const llama_topk_match match(stages, first);
    const auto &           params = match.params;
    const bool             cuts   = match.after_cuts > first;
    if ((!cuts && !match.draws) || ggml_topk_sample_params_check(&params) != GGML_TOPK_OK) {
        llama_topk_report(chain, "left to llama.cpp, since a sampler needs every token");
        return false;
    }
    llama_topk_report(chain, "on the CPU");

    llama_topk_state & state = llama_topk_state_of(chain);
    if (first > 0) {
        move_logits(stages, first, logits, n_vocab, state.row);
    }
    const selector select = { state.host, first > 0 ? state.row.data() : logits, n_vocab };

    const bool lists_top_k = params.top_k > 0 && (params.top_k <= SHORT_TOP_K || !match.draws);
    int32_t    count       = grammar ? llama_topk_first_batch(match) : lists_top_k ? params.top_k : 1;
    bool       sorted      = false;
    if (!grammar && !lists_top_k && !match.is_greedy()) {
        // With no `dist` only the count is wanted, and any uniform will do.
        llama_token token;
        count = select.sample(params, match.dist ? (float) llama_topk_peek_uniform(match.dist) : 0.5f, 0, token, cur);
        if (match.dist && count > std::max(SHORT_LIST, params.min_keep)) {
            advance(match.dist);
            if (first == 0) {
                state.row.assign(logits, logits + n_vocab);
            }
            leave_unlisted(state, params, token, cur, result);
            return true;
        }
        // Top-k and top-p leave llama.cpp's list sorted. Min-p alone leaves it by id, unless min_keep overrides it, so
        // that stage runs again to decide.
        sorted = params.top_k > 0 || params.top_p < 1;
    }
    if (count == 0 || !select.top_k(std::min(count, n_vocab), sorted || grammar, cur)) {
        return false;
    }
    if (grammar && (cur = llama_topk_legal_tokens(grammar, match, select.row, n_vocab, cur)).empty()) {
        return false;
    }

    result = { cur.data(), cur.size(), -1, sorted };
    for (size_t i = sorted ? match.after_cuts : first; i < stages.size(); i++) {
        llama_sampler_apply(stages[i].sampler, &result);
    }
    return true;
}

// Samples from a clone, and has llama.cpp sample from `chain` through a wrapper, which sees its candidates.
std::optional<llama_token> compare(llama_sampler * chain, llama_context * ctx, int32_t idx) {
    struct state {
        llama_sampler *        chain;
        candidates             cur;
        llama_token_data_array ours;
        llama_token            agreed = LLAMA_TOKEN_NULL;
    } both = { chain, {}, {} };

    const llama_sampler_ptr clone(llama_sampler_clone(chain));
    if (!llama_topk_sample(clone.get(), nullptr, ctx, idx, both.cur, both.ours)) {
        return {};
    }
    llama_topk_list(clone.get(), both.cur, both.ours);

    llama_sampler_i methods = {};
    methods.accept = [](llama_sampler * self, llama_token token) { llama_sampler_accept(((state *) self->ctx)->chain, token); };
    methods.apply  = [](llama_sampler * self, llama_token_data_array * theirs) {
        state & both = *(state *) self->ctx;
        llama_sampler_apply(both.chain, theirs);
        both.agreed = llama_topk_agree(both.ours, *theirs) ? theirs->data[theirs->selected].id : LLAMA_TOKEN_NULL;
    };
    llama_sampler     wrapper = { &methods, &both };
    const llama_token token   = llama_sampler_sample(&wrapper, ctx, idx);
    llama_topk_note_comparison(llama_topk_feature::sampler, token == both.agreed);
    return token;
}

} // namespace

bool llama_topk_sample(llama_sampler * chain, llama_sampler * grammar, llama_context * ctx, int32_t idx, candidates & cur, llama_token_data_array & result) {
    llama_topk_stages stages = llama_topk_read_chain(chain);
    if (stages.empty()) {
        return false;
    }
    const int32_t     n_vocab = llama_vocab_n_tokens(llama_model_get_vocab(llama_get_model(ctx)));
    const float *     sampled = llama_get_sampled_logits_ith(ctx, idx);
    const llama_token token   = llama_get_sampled_token_ith(ctx, idx);
    if (sampled) {
        // A backend ran some of the chain. What it left is of use only if that is still a whole row.
        if (grammar || llama_get_sampled_logits_count_ith(ctx, idx) != (uint32_t) n_vocab || llama_get_sampled_candidates_count_ith(ctx, idx) > 0) {
            return false;
        }
        if (llama_topk_state & state = llama_topk_state_of(chain); state.returns_row) {
            // The penalties change with the next accepted token, so the row cannot wait until it is listed.
            const size_t first = first_cut(stages);
            move_logits(stages, first, sampled, n_vocab, state.row);
            leave_unlisted(state, llama_topk_match(stages, first).params, std::max(token, 0), cur, result);
            return true;
        }
    }

    const float * logits = token != LLAMA_TOKEN_NULL ? nullptr : sampled ? sampled : llama_get_logits_ith(ctx, idx);
    stages.erase(stages.begin(), std::find_if(stages.begin(), stages.end(), [](const stage & s) { return !s.on_backend; }));
    if (stages.empty() || !logits || !ggml_topk_enabled()) {
        return false;
    }
    const int64_t start = ggml_time_us();
    const bool    ran   = run_stages(chain, stages, grammar, logits, n_vocab, cur, result);
    llama_topk_add_time(chain, ggml_time_us() - start);
    GGML_ASSERT((!ran || result.selected >= 0) && "the chain selects no token");
    return ran;
}

void llama_topk_list(llama_sampler * chain, candidates & cur, llama_token_data_array & result) {
    if (result.size != 1 || cur.empty() || cur[0].p != UNLISTED) {
        return;
    }
    llama_topk_state & state  = llama_topk_state_of(chain);
    const selector     select = { state.host, state.row.data(), (int32_t) state.row.size() };

    candidates  all;
    llama_token ignored;
    if (const int32_t count = state.row.empty() ? 0 : select.sample(state.params, 0.5f, 0, ignored, all)) {
        select.sample(state.params, 0, count, ignored, all);
    }
    const auto drawn = std::find_if(all.begin(), all.end(), [&](const auto & entry) { return entry.id == cur[0].id; });
    // a copy of a sampler has the token but not its row, and a row of -inf has no survivor
    if (drawn == all.end()) {
        cur[0].p = 1;
        result   = { cur.data(), 1, 0, true };
        return;
    }
    for (llama_token_data & entry : all) {
        entry.logit /= state.params.temperature;
    }
    const int64_t selected = drawn - all.begin();
    cur    = std::move(all);
    result = { cur.data(), cur.size(), selected, true };
}

std::optional<llama_token> llama_topk_sample_and_accept(llama_sampler * chain, llama_context * ctx, int32_t idx) {
    const llama_topk_turn turn = llama_topk_chain_turn(llama_topk_feature::sampler, chain, ctx, idx, 0);
    if (turn == llama_topk_turn::both) {
        return compare(chain, ctx, idx);
    }
    candidates             cur;
    llama_token_data_array result;
    if (turn == llama_topk_turn::upstream || !llama_topk_sample(chain, nullptr, ctx, idx, cur, result)) {
        return {};
    }
    llama_sampler_accept(chain, result.data[result.selected].id);
    return result.data[result.selected].id;
}
