// What is measured of a session, and how it is judged.
#pragma once

#include "check/session.h"

struct common_params_sampling;

// The tokens that follow a depth, for its logits or its sampling.
constexpr int CHECKED_TOKENS = 160;

// Their logits: most in batches of `batch`, and the last few in batches of `last_batch`.
std::vector<float> logits_of(session & run, int batch, int last_batch);

// A callback of ggml's scheduler that rounds each result of attention to 8 bits, which is about ggml's own error there.
// A device may give the same bits at every batch size, which would hide how far rounding moves this model.
bool round_attention(ggml_tensor * node, bool ask, void *);

// Of one run's logits from upstream's, in the mean over the tokens.
struct distance {
    double divergence; // Kullback-Leibler, in nats
    double same_best;  // the share of tokens

    distance(const std::vector<float> & upstream, const std::vector<float> & other, int shift = 0);
};

struct logits_check {
    distance ours, noise;
    double   allowed; // of our divergence

    logits_check(const std::vector<float> & ours, const std::vector<float> & upstream, const std::vector<float> & upstream_again);
    bool passed() const { return ours.divergence <= allowed; }
};

struct sampling_check {
    int    tokens = 0, different = 0, allowed = 0;
    double microseconds[2] = {}; // by side

    // Both sides draw from the same logits, with the same seed.
    sampling_check(session & run, common_params_sampling settings);
    bool passed() const { return different <= allowed; }
};

// Tokens a second of each of `runs`, in steps of `count`, which start from the `depth` that `state` holds and add at
// most `room`. It is the median of `rounds`.
std::vector<double> speeds(const std::vector<session *> & runs, const std::string & state, int depth, int room, int count, int rounds);
