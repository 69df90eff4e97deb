// The sampler for any settings: each stage is a selection by weight, in passes over the unsorted row.
//
// A selection finds the token at which the running weight reaches a target. Each round narrows a range of
// positions, which are ranks, or ids for a draw in id order.
//  1. Add the range's tokens into a bin for each thread, first to last.
//  2. Keep the bin where the running weight crosses the target.
// Once the range has no more tokens than the block has threads, they are sorted, and each is its own bin.
#pragma once

#include "tokens.h"

namespace ggml_topk {
namespace {

// How a round deals the positions from `high` down to `low` into bins.
class Binning {
public:
    const u32 copies; // of each bin, so that the lanes of a warp do not all add to one word

    // Keys crowd into a few binades, so the first round goes by value instead.
    TOPK_DEVICE Binning(u64 low, u64 high, bool by_id, bool first_round)
        : copies(by_id || key_in(low) == key_in(high) ? 16 : 1), low(low), high(high),
          bins(block_size() / copies) {
        while ((high - low) >> shift >= bins) ++shift;
        const float spread = logit_in(high) - logit_in(low);
        if (first_round && !by_id && spread > 1e-30f && logit_in(high) < INFINITY)
            bins_per_logit = float(bins) / fminf(spread, 48);
    }

    TOPK_DEVICE u32 operator()(u64 position) const {
        if (bins_per_logit == 0) return u32((high - position) >> shift);
        return u32(fminf((logit_in(high) - logit_in(position)) * bins_per_logit, float(bins - 1)));
    }

    // The positions in the bins before `bin`.
    TOPK_DEVICE u64 before(u32 bin) const {
        u64 count = 0;
        TOPK_NO_UNROLL
        for (u64 step = u64(1) << 63; step > 0; step /= 2) {
            if (count + step - 1 <= high - low && (*this)(high - (count + step - 1)) < bin) count += step;
        }
        return count;
    }

private:
    const u64 low, high;
    const u32 bins;
    u32 shift = 0;
    float bins_per_logit = 0;
};

template <class Type> class Passes {
public:
    TOPK_DEVICE Passes(const Request& request, SampleMemory memory)
        : request(request), memory(memory), tokens(request, memory), settings(memory.notes().settings) {}

    // The stages are turns of one loop, so that `select` is compiled once.
    TOPK_DEVICE void sample() {
        enum : u32 { TOP_K, TOP_P, MIN_KEEP, DRAW, LIST };
        survey();
        if (highest < lowest) return request.put_nothing();
        const float top = logit_in(highest);
        Rank threshold = settings.min_p_threshold(top);
        u64 total = 0;
        u32 listed = 0, unlisted = 0;

        TOPK_NO_UNROLL
        for (u32 stage = TOP_K; stage <= DRAW || unlisted > 0; ++stage) {
            Goal goal = {0, settings.top_p_scale(top), settings.top_p, false};
            if (stage == TOP_K) {
                if (settings.limit == request.cols) continue;
                goal.count = settings.limit;
            } else if (stage == TOP_P) {
                if (!settings.has_top_p()) continue;
            } else if (stage == MIN_KEEP) {
                if (settings.least_kept == 1 && key_in(threshold) <= key_in(highest)) continue;
                goal.count = settings.least_kept;
            } else if (stage == DRAW) {
                lowest = most(lowest, threshold);
                goal = {0, settings.draw_scale(top), settings.uniform, settings.draws_by_id};
            } else {
                goal.count = least(unlisted, block_size());
            }

            const Found found = select(goal);
            if (stage == TOP_K) lowest = found.rank;
            if (stage == TOP_P) threshold = most(threshold, found.rank);
            if (stage == MIN_KEEP) threshold = least(threshold, found.rank);
            if (stage == DRAW) {
                const u32 survivors = u32(found.total.second);
                if (thread_index() == 0) request.put_token(index_in(found.rank), survivors);
                request.pad(survivors);
                total = found.total.first, unlisted = least(survivors, request.sampling.listed);
            }
            if (stage >= LIST) {
                if (thread_index() < collect(found.rank, highest, false)) {
                    const Rank rank = memory.sorted()[thread_index()];
                    const double weight = settings.draw_scale(top).weight(logit_in(rank));
                    request.put_survivor(listed + thread_index(), rank, settings.divisor, weight, total);
                }
                listed += goal.count, unlisted -= goal.count, highest = found.rank - 1;
            }
        }
    }

private:
    // The last of the best `count`, or of all. If that is 0, where the mass reaches `fraction` of its total.
    struct Goal {
        u32 count;
        Scale scale;
        double fraction;
        bool by_id;

        TOPK_DEVICE u64 weight(Rank rank) const { return count > 0 ? 1 : scale.mass(logit_in(rank)); }
        TOPK_DEVICE u64 target(u64 total) const {
            return count > 0 ? least(total, u64(count)) : share(total, fraction);
        }
    };

    struct Found {
        Rank rank;
        Sums total; // the weight and the number of the tokens in play
    };

    const Request& request;
    const SampleMemory memory;
    const Tokens<Type> tokens;
    const Settings& settings;
    Rank lowest, highest; // the tokens in play

    TOPK_DEVICE void survey() {
        u32 low = ~0u, high = 0;
        // Only a token that moves a bound needs a visit.
        const auto moves = [&](Rank rank) {
            return rank >= VALID && (key_in(rank) < low || key_in(rank) > high);
        };
        tokens.each(moves,
                    [&](Rank rank) { low = least(low, key_in(rank)), high = most(high, key_in(rank)); });
        Notes& notes = memory.notes();
        low = warp_min(low), high = warp_max(high);
        if (lane_index() == 0) notes.warp_lows[warp_index()] = low, notes.warp_highs[warp_index()] = high;
        block_sync();
        const u32 warp = least(lane_index(), warp_count() - 1);
        lowest = rank_of(warp_min(notes.warp_lows[warp]), request.cols - 1);
        highest = rank_of(warp_max(notes.warp_highs[warp]), 0);
    }

    // From a rank to its position, and back.
    TOPK_DEVICE static u64 turn(u64 rank, bool by_id) { return by_id ? rank << 32 | rank >> 32 : rank; }

    template <class Visit> TOPK_DEVICE void each_within(u64 low, u64 high, bool by_id, Visit visit) const {
        tokens.each([&](Rank rank) { return rank >= lowest && turn(rank, by_id) - low <= high - low; },
                    visit);
    }

    // Sorts the positions of a range, and returns their number.
    TOPK_DEVICE u32 collect(u64 low, u64 high, bool by_id) const {
        if (thread_index() == 0) memory.notes().listed = 0;
        block_sync();
        each_within(low, high, by_id, [&](Rank rank) { memory.add_to_list(turn(rank, by_id)); });
        return memory.sort_list();
    }

    // Returns the weight and the count of this thread's bin. The platform adds only small amounts to words,
    // so a weight goes in three pieces, each of which takes the carry of the one below.
    TOPK_DEVICE Sums fill_bins(u64 low, u64 high, const Goal& goal, const Binning& binning) const {
        constexpr u32 PIECE = 30;
        const u32 own = thread_index(), bins = block_size();
        u32* pieces = reinterpret_cast<u32*>(memory.sorted());
        block_sync(); // all have read the last round's results
        pieces[own] = pieces[bins + own] = pieces[2 * bins + own] = memory.counts()[own] = 0;
        block_sync();
        each_within(low, high, goal.by_id, [&](Rank rank) {
            const u32 bin = binning(turn(rank, goal.by_id)) * binning.copies + (own & (binning.copies - 1));
            shared_count(memory.counts() + bin, true, memory.counts() + bin);
            u32* word = pieces + bin;
            TOPK_NO_UNROLL
            for (u64 rest = goal.weight(rank); rest > 0; word += bins) {
                const u32 piece = u32(rest) % (1u << PIECE);
                rest = (rest >> PIECE) + (shared_add(word, piece) > ~piece ? 1u << (32 - PIECE) : 0);
            }
        });
        block_sync();
        return {pieces[own] + ((pieces[bins + own] + (u64(pieces[2 * bins + own]) << PIECE)) << PIECE),
                memory.counts()[own]};
    }

    TOPK_DEVICE Found select(const Goal& goal) const {
        const bool by_id = goal.by_id;
        u64 low = by_id ? turn(rank_of(0, request.cols - 1), true) : lowest, high = by_id ? ~u64(0) : highest;
        u64 need = 0;
        Sums total = {};
        for (u32 count = request.cols;;) {
            if (!by_id && key_in(low) == key_in(high))
                low = most(low, rank_of(key_in(low), request.cols - 1));
            const Binning binning(low, high, by_id, need == 0);
            Sums own = {};
            if (count > block_size()) {
                own = fill_bins(low, high, goal, binning);
            } else if (thread_index() < collect(low, high, by_id)) {
                own = {goal.weight(turn(memory.sorted()[thread_index()], by_id)), 1};
            }

            const PrefixSums sums = memory.prefix_sum(own);
            if (need == 0) total = sums.total, need = goal.target(total.first);
            memory.masses()[thread_index()] = sums.through.first;
            memory.counts()[thread_index()] = u32(sums.through.second);
            if (sums.through.first - need < own.first) memory.notes().crossing = thread_index();
            block_sync();
            if (count <= block_size()) return {turn(memory.sorted()[memory.notes().crossing], by_id), total};

            const u32 bin = memory.notes().crossing / binning.copies, start = bin * binning.copies;
            count = memory.counts()[start + binning.copies - 1];
            if (bin > 0) need -= memory.masses()[start - 1], count -= memory.counts()[start - 1];
            low = high - binning.before(bin + 1) + 1;
            high -= binning.before(bin);
        }
    }
};

} // namespace
} // namespace ggml_topk
