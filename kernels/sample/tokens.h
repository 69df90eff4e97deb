// A row after its biases and penalties, for a block that has no scratch to store it in.
//
// A token that a pair names is touched. Its pair's thread supplies its logit, and a filter hides its cell.
// Only where the filter's bits and the pairs disagree in number can a token have several pairs, and only
// there is the list searched.
#pragma once

#include "../primitives/candidates.h"
#include "../primitives/row.h"
#include "bins.h"

namespace ggml_topk {
namespace {

template <class Type> class Tokens {
public:
    TOPK_DEVICE Tokens(const Request& request, SampleMemory memory) : request(request), memory(memory) {}

    // Fills the cleared filter. A barrier must follow before it is used.
    TOPK_DEVICE void mark_touched() const {
        each_pair([&](u32, u32 id) {
            prefetch(cells() + id);
            shared_or(memory.filter() + bit_of(id) / 32, 1u << bit_of(id) % 32);
            shared_add(memory.claims() + bit_of(id) / 128, 1);
        });
    }

    // Removes the touched tokens from the candidates that pass `threshold`.
    TOPK_DEVICE void drop_touched(Candidates& candidates, Rank threshold) const {
        if (pairs() == 0) return;
        u32 marked = 0, next = 1;
        candidates.each([&](Rank rank) {
            const bool passes = rank >= threshold;
            marked |= is_marked(passes ? index_in(rank) : 0) && passes ? next : 0;
            next *= 2;
        });
        if (TOPK_RARELY(is_folded())) marked = confirmed(candidates, marked);
        candidates.each_place([&](Rank& rank, u32) { rank = marked & 1 ? 0 : rank, marked /= 2; });
    }

    // Calls `visit(rank)` once in the block for each touched token.
    template <class Visit> TOPK_DEVICE void each_touched(Visit visit) const {
        if (thread_index() >= pairs()) return;
        const SampleParams params = request.params();
        each_pair([&](u32 own, u32 id) {
            float logit = Type::widen(cells()[id]);
            const u32 quad = bit_of(id) / 128;
            const Vec128 bits = vec128_at(memory.filter() + 4 * quad);
            u32 marks = 0;
            TOPK_UNROLL
            for (const u32 word : bits.word) marks += count_bits(word);
            const bool alone = marks == memory.claims()[quad];

            TOPK_NO_UNROLL
            for (u32 place = alone ? own : 0; place < (alone ? own + 1 : pairs()); ++place) {
                const Pair pair = request.pair_at(place);
                if (pair.id != id) continue;
                if (place < own) return;
                logit = request.applied(params, logit, place, pair);
            }
            visit(rank_of(key_of(logit), id));
        });
    }

    template <class Visit> TOPK_DEVICE void each(const Span span, Visit visit) const {
        each_passing([&](Rank rank) { return span.holds(rank); }, visit);
    }

    // All the tokens that may survive. If there are none, its ends are crossed.
    TOPK_DEVICE Span valid() const {
        u32 low = ~0u, high = 0;
        // Only a token that moves a bound needs a visit.
        const auto moves = [&](Rank rank) {
            return rank >= VALID && (key_in(rank) < low || key_in(rank) > high);
        };
        each_passing(moves,
                     [&](Rank rank) { low = least(low, key_in(rank)), high = most(high, key_in(rank)); });
        memory.reduce_bounds(low, high);
        return Span::of_ranks(rank_of(low, request.cols - 1), rank_of(high, 0));
    }

    // Calls `visit(rank)` once in the block for each token that passes `test(rank)`.
    template <class Test, class Visit> TOPK_DEVICE void each_passing(Test test, Visit visit) const {
        constexpr u32 IN_FLIGHT = 16;
        const u32 cols = request.cols, step = block_size();
        const auto rank_at = [&](u32 id) {
            return rank_of(key_of(Type::widen(cells()[least(id, cols - 1)])), id);
        };
        TOPK_NO_UNROLL
        for (u32 start = thread_index(); start < cols; start += IN_FLIGHT * step) {
            u32 passing = 0;
            TOPK_UNROLL
            for (u32 i = 0; i < IN_FLIGHT; ++i) passing |= u32(test(rank_at(start + i * step))) << i;
            // Reading these again, from the cache, leaves one copy of the visit's code.
            for (; passing; passing &= passing - 1) {
                const u32 id = start + lowest_bit(passing) * step;
                const Rank rank = rank_at(id);
                if (id < cols && !(pairs() > 0 && is_marked(id) && (!is_folded() || is_named(id))))
                    visit(rank);
            }
        }
        each_touched([&](Rank rank) {
            if (test(rank)) visit(rank);
        });
    }

private:
    const Request& request;
    const SampleMemory memory;

    TOPK_DEVICE u32 pairs() const { return request.pairs(); }

    TOPK_DEVICE const typename Type::Cell* cells() const {
        return reinterpret_cast<const typename Type::Cell*>(request.cells());
    }

    // Calls `visit(place, id)` for this thread's pairs that name a token.
    template <class Visit> TOPK_DEVICE void each_pair(Visit visit) const {
        TOPK_NO_UNROLL
        for (u32 place = thread_index(); place < pairs(); place += block_size()) {
            if (const u32 id = request.pair_at(place).id; id < request.cols) visit(place, id);
        }
    }

    // Whether the filter is too small for a bit a token. Its size is then a power of two.
    TOPK_DEVICE bool is_folded() const { return request.cols > 32 * request.sampling.filter_words; }
    TOPK_DEVICE u32 bit_of(u32 id) const {
        return id & (is_folded() ? 32 * request.sampling.filter_words - 1 : ~0u);
    }
    TOPK_DEVICE bool is_marked(u32 id) const { return memory.filter()[bit_of(id) / 32] >> id % 32 & 1; }

    TOPK_DEVICE bool is_named(u32 id) const {
        u32 place = 0;
        TOPK_NO_UNROLL
        while (place < pairs() && request.pair_at(place).id != id) ++place;
        return place < pairs();
    }

    // Of a bit for each of this thread's candidates, those that a pair names.
    TOPK_DEVICE u32 confirmed(const Candidates& candidates, u32 marked) const {
        for (u32 left = marked; left; left &= left - 1) {
            u32 id = 0, next = 1, bit = left & (0 - left);
            candidates.each([&](Rank rank) { id = next == bit ? index_in(rank) : id, next *= 2; });
            if (!is_named(id)) marked ^= bit;
        }
        return marked;
    }
};

} // namespace
} // namespace ggml_topk
