// A sampler chain in plain terms. Only private/samplers.inc knows llama.cpp's private types.
#pragma once

#include "glue/ggml/common.h"
#include "glue/sampling/hooks.h"

#include <memory>
#include <unordered_map>

struct llama_topk_penalties {
    int32_t window;
    float   repeat, frequency, presence;

    const std::unordered_map<llama_token, int> * counts; // of the tokens in the window
};

// One sampler of a chain.
struct llama_topk_stage {
    enum kind_t { bias, penalties, dry, top_k, top_p, min_p, temperature, dist, greedy, other };

    kind_t          kind       = other;
    llama_sampler * sampler    = nullptr;
    bool            on_backend = false;
    int32_t         k          = 0; // of top-k
    float           value      = 0; // p, or the temperature
    size_t          min_keep   = 0;

    const std::vector<llama_logit_bias> * biases  = nullptr;
    llama_topk_penalties                  penalty = {};
};

using llama_topk_stages = std::vector<llama_topk_stage>;

// The samplers of `chain` that do something. Empty if it is not a chain.
llama_topk_stages llama_topk_read_chain(const llama_sampler * chain);

// Applies a bias, penalties, DRY or a temperature to a whole row of logits.
void llama_topk_move_logits(const llama_topk_stage & stage, std::vector<float> & row);

// The number that `dist` will draw next. Its generator does not advance.
double llama_topk_peek_uniform(const llama_sampler * dist);

// Tokens that include all that `grammar` allows next. Nothing if it is not llama.cpp's own kind, or may allow any.
std::optional<std::vector<llama_token>> llama_topk_plausible_tokens(llama_sampler * grammar);
std::optional<std::vector<llama_token>> llama_topk_tokens_by_prefix(struct llama_grammar & grammar); // leaves it as it was

void llama_topk_move_to_host(llama_sampler * chain);
void llama_topk_add_time(llama_sampler * chain, int64_t microseconds);

// The stages from some point on, as far as they are the library's and in its order.
struct llama_topk_match {
    ggml_topk_sample_params params;
    size_t                  after_cuts;     // the first stage past top-k, top-p and min-p
    bool                    draws = false;  // the rest is at most a temperature, then the draw or the greedy pick
    llama_sampler *         dist  = nullptr;

    llama_topk_match(const llama_topk_stages & stages, size_t first);

    bool is_greedy() const { return draws && params.temperature <= 0; }
};

// Under a grammar: how many of the row's best tokens to start from.
int32_t llama_topk_first_batch(const llama_topk_match & match);

// A list by id, on which the matched cuts give what they would on all of `row` under `grammar`. Empty if nothing is legal.
// `best` are the row's best tokens, in their order.
std::vector<llama_token_data> llama_topk_legal_tokens(
        llama_sampler * grammar, const llama_topk_match & match, const float * row, int32_t n_vocab, std::vector<llama_token_data> best);

// Calls the library on the calling thread, for logits in host memory.
class llama_topk_host {
public:
    template <typename Desc, typename Query, typename Entry>
    bool run(const Desc & desc, Query scratch_size, Entry entry) {
        ggml_topk_exec exec = ggml_topk_exec_on(GGML_TOPK_BACKEND_CPU);
        if (!ggml_topk_accepted(scratch_size(&desc, &exec, &exec.scratch_size), "logits")) {
            return false;
        }
        if (exec.scratch_size >= n_blocks*sizeof(block)) {
            n_blocks = exec.scratch_size/sizeof(block) + 1;
            scratch.reset(new block[n_blocks]);
        }
        exec.scratch = scratch.get();
        return ggml_topk_accepted(entry(&desc, &exec), "logits");
    }

private:
    struct alignas(GGML_TOPK_SCRATCH_ALIGNMENT) block {
        char bytes[GGML_TOPK_SCRATCH_ALIGNMENT];
    };
    std::unique_ptr<block[]> scratch;
    size_t                   n_blocks = 0;
};

// What the glue remembers of a chain, until llama.cpp frees it.
struct llama_topk_state {
    llama_topk_host         host;
    std::vector<float>      row;         // the last logits, with the biases and penalties applied
    ggml_topk_sample_params params = {}; // what turns `row` into the unlisted candidates

    bool               allows_unlisted = false;
    ggml_backend_dev_t device          = nullptr; // of backend sampling
    ggml_tensor *      settings        = nullptr; // the fused node's input in the current graph, if it has one
    bool               returns_row     = false;   // that graph gives the token and the raw logits, and no list

    const char * reported = nullptr;
};

llama_topk_state & llama_topk_state_of(const llama_sampler * chain);

// Logs what is done with this kind of chain, unless that has been logged before.
void llama_topk_report(const llama_sampler * chain, const char * route);
