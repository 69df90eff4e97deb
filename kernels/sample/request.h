// One row of the sampler: what its settings mean, and its outputs. `src/ops/sample/rules.rs` is its twin.
//
// Each test is written so that a NaN turns its stage off, or makes the draw greedy.
#pragma once

#include "memory.h"

namespace ggml_topk {
namespace {

// The rank below which tokens are -inf or NaN, and never survive.
constexpr Rank VALID = Rank(MASKED_KEY + 1) << 32;

TOPK_DEVICE float logit_in(Rank rank) { return value_of(key_in(rank)); }

// A bias or a penalty.
struct Pair {
    u32 id, word;
};

// A row's two lists as one, with the biases first.
struct PairList {
    const Pair *biases, *penalties;
    u32 bias_count;

    TOPK_DEVICE Pair operator[](u32 place) const {
        const bool is_bias = place < bias_count;
        return (is_bias ? biases : penalties)[is_bias ? place : place - bias_count];
    }
};

struct Request {
    const Sampling& sampling;
    const u64 row;
    const u32 cols;

    TOPK_DEVICE SampleParams params() const {
        return *advance(sampling.buffers.params, row, sampling.buffers.params_stride);
    }

    TOPK_DEVICE const u8* cells() const {
        return advance(sampling.buffers.input, row, sampling.buffers.input_stride);
    }

    TOPK_DEVICE u32 pairs() const { return sampling.biases + sampling.penalties; }

    TOPK_DEVICE PairList pair_list() const {
        const SampleBuffers& buffers = sampling.buffers;
        return {reinterpret_cast<const Pair*>(advance(buffers.biases, row, buffers.biases_stride)),
                reinterpret_cast<const Pair*>(advance(buffers.penalties, row, buffers.penalties_stride)),
                sampling.biases};
    }
    TOPK_DEVICE Pair pair_at(u32 place) const { return pair_list()[place]; }

    TOPK_DEVICE float applied(const SampleParams& params, float logit, u32 place, Pair pair) const {
        return place < sampling.biases ? logit + float_from(pair.word)
                                       : penalised(params, logit, i32(pair.word));
    }

    TOPK_DEVICE static float penalised(const SampleParams& params, float logit, i32 count) {
        const float repeat = params.repeat_penalty == 0 ? 1 : params.repeat_penalty;
        // Adding zero rounds each product by itself, as the host does, where a compiler would contract it.
        const float scaled = logit <= 0 ? fmaf(logit, repeat, 0) : logit / repeat;
        const float term = fmaf(float(count), params.frequency_penalty, 0) + params.presence_penalty;
        return count > 0 ? scaled - term : logit;
    }

    // For one thread.
    TOPK_DEVICE Settings settings() const {
        const SampleBuffers& buffers = sampling.buffers;
        const SampleParams given = params();
        Settings settings;
        if (buffers.generators) {
            const auto [seed, step] = buffers.generators[row];
            settings.uniform = double(mix(mix(seed, 1), step) >> 11) * 0x1p-53;
            settings.next_step = step + 1;
        } else {
            settings.uniform = buffers.uniforms[row];
        }
        const bool greedy = !(given.temperature > 0);
        settings.limit = greedy ? 1 : given.top_k > 0 ? least(u32(given.top_k), cols) : cols;
        settings.least_kept = u32(most(given.min_keep, 1));
        settings.top_p = given.top_p;
        settings.log_min_p = given.min_p > 0 ? float(series_log(least(given.min_p, 2.0f))) : -INFINITY;
        settings.divisor = greedy ? 1 : least(given.temperature, 3.40282347e38f);
        settings.decays[TOP_P_MASS] = Decay::of(1, 63 - bit_width(settings.limit));
        settings.decays[DRAW_MASS] = Decay::of(1 / double(settings.divisor), 63 - bit_width(settings.limit));
        settings.draws_by_id = given.top_k <= 0 && !settings.has_top_p();
        return settings;
    }

    TOPK_DEVICE void put_token(u32 token, u32 survivors) const {
        sampling.buffers.tokens[row] = i32(token);
        if (Generator* generators = sampling.buffers.generators)
            generators[row].step = SampleMemory{sampling}.notes().settings.next_step;
        if (sampling.buffers.counts) sampling.buffers.counts[row] = i32(survivors);
    }

    TOPK_DEVICE void put_survivor(u32 slot, Rank rank, float divisor, double weight, u64 total) const {
        if (slot < sampling.listed)
            put(slot, index_in(rank), logit_in(rank) / divisor + 0.0f, float(weight / double(total)));
    }

    TOPK_DEVICE void pad(u32 survivors) const {
        TOPK_NO_UNROLL
        for (u32 slot = survivors + thread_index(); slot < sampling.listed; slot += block_size())
            put(slot, ~0u, -INFINITY, 0);
    }

    TOPK_DEVICE void put_nothing() const {
        if (thread_index() == 0) put_token(~0u, 0);
        pad(0);
    }

private:
    TOPK_DEVICE void put(u32 slot, u32 id, float logit, float probability) const {
        const SampleBuffers& buffers = sampling.buffers;
        const u64 place = row * sampling.listed + slot;
        if (buffers.ids) buffers.ids[place] = i32(id);
        if (buffers.logits) buffers.logits[place] = logit;
        if (buffers.probs) buffers.probs[place] = probability;
    }
};

} // namespace
} // namespace ggml_topk
