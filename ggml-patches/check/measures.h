// What is measured of a session, and how it is judged.
#pragma once

#include "check/session.h"
#include "sampling.h"

#include <algorithm>
#include <bitset>
#include <cmath>

// The tokens that follow a depth, for its logits or its sampling; and those of them that are generated one by one.
constexpr int CHECKED_TOKENS = 160, SINGLE_TOKENS = 32;

inline double median(std::vector<double> all) {
    std::sort(all.begin(), all.end());
    return (all[all.size()/2] + all[(all.size() - 1)/2])/2;
}

inline double log_of_sum(const float * first, const float * last) {
    const double most = *std::max_element(first, last);
    double       sum  = 0;
    std::for_each(first, last, [&](float logit) { sum += std::exp(logit - most); });
    return most + std::log(sum);
}

// Those of CHECKED_TOKENS: most in batches of `batch`, and the last few in batches of `last_batch`.
inline std::vector<float> logits_of(session & run, int batch, int last_batch) {
    std::vector<float> logits;
    for (int left = CHECKED_TOKENS, count; left > 0; left -= count) {
        count = left > SINGLE_TOKENS ? std::min(batch, left - SINGLE_TOKENS) : std::min(last_batch, left);
        run.step(count, &logits);
    }
    return logits;
}

// A callback of ggml's scheduler that rounds each result of attention to 8 bits, which is about ggml's own error there.
// A device may give the same bits at every batch size, which would hide how far rounding moves this model.
inline bool round_attention(ggml_tensor * node, bool ask, void *) {
    if (ask) {
        const bool attends = node->op == GGML_OP_FLASH_ATTN_EXT || (node->op == GGML_OP_MUL_MAT && node->src[1]->op == GGML_OP_SOFT_MAX);
        return attends && node->type == GGML_TYPE_F32;
    }
    std::vector<float> numbers(ggml_nelements(node));
    ggml_backend_tensor_get(node, numbers.data(), 0, ggml_nbytes(node));
    for (float & number : numbers) {
        number = ggml_bf16_to_fp32(ggml_fp32_to_bf16(number));
    }
    ggml_backend_tensor_set(node, numbers.data(), 0, ggml_nbytes(node));
    return true;
}

// Of one run's logits from upstream's, in the mean over the tokens.
struct distance {
    double divergence = 0; // Kullback-Leibler, in nats
    double same_best  = 0; // the share of tokens

    distance(const std::vector<float> & upstream, const std::vector<float> & other, int shift = 0) {
        const size_t size = upstream.size()/CHECKED_TOKENS;
        for (int token = 0; token < CHECKED_TOKENS; token++) {
            const float * p = &upstream[token*size], * q = &other[(token + shift) % CHECKED_TOKENS*size];
            const double  p_sum = log_of_sum(p, p + size), q_sum = log_of_sum(q, q + size);
            for (size_t i = 0; i < size; i++) {
                divergence += p[i] == -INFINITY ? 0 : std::exp(p[i] - p_sum)*((p[i] - p_sum) - (q[i] - q_sum))/CHECKED_TOKENS;
            }
            same_best += double(std::max_element(p, p + size) - p == std::max_element(q, q + size) - q)/CHECKED_TOKENS;
        }
    }
};

struct logits_check {
    distance ours, noise;
    double   allowed; // of our divergence

    // Rounding may turn a close pick or expert in our run and none in the noise's. So a small share of the divergence between
    // neighbouring tokens is allowed too.
    logits_check(const std::vector<float> & ours, const std::vector<float> & upstream, const std::vector<float> & upstream_again)
        : ours(upstream, ours), noise(upstream, upstream_again), allowed(4*noise.divergence + distance(upstream, upstream, 1).divergence/2000) {}

    bool passed() const { return ours.divergence <= allowed; }
};

struct sampling_check {
    int    tokens = 0, different = 0, allowed = 0;
    double microseconds[2] = {}; // by side

    // Both sides draw from the same logits, with the same seed.
    sampling_check(session & run, common_params_sampling settings) {
        const llama_model * model = llama_get_model(run.context());
        settings.seed             = settings.seed == LLAMA_DEFAULT_SEED ? 1 : settings.seed;
        settings.backend_sampling = false;
        const common_sampler_ptr samplers[] = { common_sampler_ptr(common_sampler_init(model, settings)), common_sampler_ptr(common_sampler_init(model, settings)) };

        std::vector<double> times[2];
        for (llama_token drawn[2] = {}; tokens < SINGLE_TOKENS; tokens++) {
            run.step(1);
            for (const side which : { side(tokens % 2), side(1 - tokens % 2) }) {
                choose(which);
                const auto start = std::chrono::steady_clock::now();
                drawn[which] = common_sampler_sample(samplers[which].get(), run.context(), -1);
                times[which].push_back(std::chrono::duration<double, std::micro>(std::chrono::steady_clock::now() - start).count());
            }
            // llama.cpp leaves the order of tied logits open.
            const float * logits = llama_get_logits_ith(run.context(), -1);
            different += logits[drawn[OURS]] != logits[drawn[UPSTREAM]];
            // No grammar takes a token after this one.
            for (int which = 0; which < 2 && !llama_vocab_is_eog(llama_model_get_vocab(model), drawn[UPSTREAM]); which++) {
                common_sampler_accept(samplers[which].get(), drawn[UPSTREAM], true);
            }
        }
        // With a short list a draw seldom falls at a token's edge. Over a long one, llama.cpp's sums round and ours do not.
        allowed = settings.top_k > 0 && settings.top_k <= 1024 ? 1 : tokens/2;
        for (const side which : { OURS, UPSTREAM }) {
            microseconds[which] = median(times[which]);
        }
    }

    bool passed() const { return different <= allowed; }
};

// Tokens a second of each of `runs`, in steps of `count`, which start from the `depth` that `state` holds and add at
// most `room`. It is the median of `rounds`.
inline std::vector<double> speeds(const std::vector<session *> & runs, const std::string & state, int depth, int room, int count, int rounds) {
    // llama.cpp builds its graph anew every 256 cells. A round spans that many, unless that takes over eight steps.
    const int steps = std::clamp(256/count, 1, 8);
    // The first steps of a shape build its graph and capture it.
    const int warm_steps = std::min(3, rounds*steps/2);

    std::vector<std::vector<double>> seconds(runs.size(), std::vector<double>(rounds));
    for (int step = -warm_steps; step < rounds*steps; step++) {
        for (size_t turn = 0; turn < runs.size(); turn++) {
            // ABBA BAAB and so on, so that neither side is always first to build a graph.
            const size_t i = (turn + std::bitset<32>(step).count()) % runs.size();
            if (step == -warm_steps || runs[i]->depth() + count > depth + room) {
                runs[i]->restore(state, depth);
                // These pool the restored cache, and reserve memory again.
                runs[i]->step(1), runs[i]->step(1);
            }
            const double taken = runs[i]->step(count);
            seconds[i][std::max(step, 0)/steps] += step < 0 ? 0 : taken/steps;
        }
    }
    std::vector<double> result;
    for (const std::vector<double> & each : seconds) {
        result.push_back(count/median(each));
    }
    return result;
}
