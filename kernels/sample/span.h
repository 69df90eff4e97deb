// A run of tokens, in the order of their ranks or of their ids.
#pragma once

#include "../primitives/rank.h"

namespace ggml_topk {
namespace {

// A token's position is its rank or, for a draw in id order, its inverted id above its key. This turns one
// into the other.
TOPK_DEVICE u64 turn(u64 rank, bool by_id) { return by_id ? rank << 32 | rank >> 32 : rank; }

// The tokens whose positions are from `high` down to `low`, and whose ranks are at least `lowest`.
struct Span {
    u64 low, high;
    Rank lowest;
    u64 by_id; // a flag, this wide because clang would copy the padding through memory

    TOPK_DEVICE static Span of_ranks(Rank low, Rank high) { return {low, high, low, false}; }
    TOPK_DEVICE static Span of_ids(Rank lowest, u32 cols) {
        return {turn(rank_of(NO_KEY, cols - 1), true), ~u64(0), lowest, true};
    }

    TOPK_DEVICE bool holds(Rank rank) const {
        return rank >= lowest && turn(rank, by_id) - low <= high - low;
    }
    // Quick tests, which a token or a group must pass if the span holds it or any of it.
    TOPK_DEVICE bool may_hold(float logit) const {
        return logit >= value_of(key_in(by_id ? lowest : most(low, lowest))) &&
               logit <= (by_id ? INFINITY : value_of(key_in(high)));
    }
    TOPK_DEVICE bool may_meet(Rank worst, Rank best) const {
        return best >= lowest && turn(best, by_id) >= low && turn(worst, by_id) <= high;
    }
    TOPK_DEVICE bool covers(const Span& other) const {
        return by_id == other.by_id && low <= other.low && other.high <= high;
    }
    // Whether its tokens differ in their ids alone, or are ordered by them.
    TOPK_DEVICE bool runs_by_id() const { return by_id || key_in(low) == key_in(high); }
};

// The tokens that pass a threshold, with cheaper tests than a span's.
struct AtLeast {
    Rank threshold;

    TOPK_DEVICE bool holds(Rank rank) const { return rank >= threshold; }
    TOPK_DEVICE bool may_hold(float logit) const { return logit >= value_of(key_in(threshold)); }
    TOPK_DEVICE bool may_meet(Rank, Rank best) const { return best >= threshold; }
};

} // namespace
} // namespace ggml_topk
