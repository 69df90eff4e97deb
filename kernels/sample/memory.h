// The sampler's shared memory, after that of the selection, and the block-wide sort and prefix sum that live
// in it.
#pragma once

#include "../primitives/sort.h"
#include "../primitives/block.h"
#include "math.h"

namespace ggml_topk {
namespace {

// Two sums that share one prefix sum.
struct alignas(16) Sums {
    u64 first, second;

    TOPK_DEVICE Sums operator+(Sums other) const { return {first + other.first, second + other.second}; }
};

// In pieces whose sums fit a word.
TOPK_DEVICE u64 warp_total(u64 value) {
    constexpr u32 PIECE = 22, MASK = (1 << PIECE) - 1;
    const u64 low = warp_sum(u32(value) & MASK), middle = warp_sum(u32(value >> PIECE) & MASK);
    return low + (middle << PIECE) + (u64(warp_sum(u32(value >> 2 * PIECE))) << 2 * PIECE);
}

TOPK_DEVICE Sums warp_total(Sums sums) { return {warp_total(sums.first), warp_total(sums.second)}; }

struct PrefixSums {
    Sums through; // this thread
    Sums total;
};

// What a token may weigh: its mass at temperature 1, its mass at the row's temperature, or 1.
enum Weight : u32 { TOP_P_MASS, DRAW_MASS, COUNT };

// A row's settings, in the form that the stages use.
struct Settings {
    Decay decays[2]; // for TOP_P_MASS and DRAW_MASS
    double uniform;
    u64 next_step; // of the generator
    u32 limit;     // the most tokens that top-k leaves
    u32 least_kept;
    float top_p, log_min_p, divisor;
    bool draws_by_id;

    TOPK_DEVICE bool has_top_p() const { return top_p < 1; }
    TOPK_DEVICE Scale scale(Weight weight, float top, const u32* powers = nullptr) const {
        return {decays[weight], top, powers};
    }
    // The lowest rank that min-p keeps.
    TOPK_DEVICE Rank min_p_threshold(float top) const { return Rank(key_of(top + log_min_p)) << 32; }
};

// The part of fixed size.
struct Notes {
    Sums warp_sums[MAX_WARPS];
    u32 warp_lows[MAX_WARPS], warp_highs[MAX_WARPS];
    Settings settings;
    Rank threshold;
    struct {
        u64 need; // the weight that is wanted from the bin
        u32 bin, count;
    } crossing;
    bool in_doubt;
    u32 touched, listed, held, groups, survivors, start, part;
};

static_assert(sizeof(Notes) <= NOTES_BYTES);

struct SampleMemory {
    const Sampling& sampling;
    char* const memory = shared_memory();

    template <class T> TOPK_DEVICE T* at(u32 offset) const { return reinterpret_cast<T*>(memory + offset); }
    TOPK_DEVICE Notes& notes() const { return *at<Notes>(sampling.offsets.notes); }
    // These three have an item for each thread, and the first two for each token of a shortlist.
    TOPK_DEVICE Rank* sorted() const { return at<Rank>(sampling.offsets.sorted); }
    TOPK_DEVICE u64* masses() const { return at<u64>(sampling.offsets.masses); }
    TOPK_DEVICE u32* counts() const { return at<u32>(sampling.offsets.counts); }
    // A bit for each token, and after them a count for each quad of bits.
    TOPK_DEVICE u32* filter() const { return at<u32>(sampling.offsets.filter); }
    TOPK_DEVICE u32* claims() const { return at<u32>(sampling.offsets.claims); }
    TOPK_DEVICE u32* powers() const { return at<u32>(sampling.offsets.powers); }
    // The numbers of the `groups` that a pass reads.
    TOPK_DEVICE u16* groups() const { return at<u16>(sampling.offsets.groups); }
    // The `listed` ranks, in no order.
    TOPK_DEVICE Rank* list() const { return at<Rank>(sampling.offsets.list); }
    // For a shortlist, the `touched` tokens' new ranks.
    TOPK_DEVICE Rank* touched() const { return at<Rank>(sampling.offsets.touched); }

    TOPK_DEVICE void add_to_list(Rank rank) const { list()[shared_add(&notes().listed, 1)] = rank; }

    // Fills `sorted` with the best of the list, and returns its size. It starts and ends with a barrier.
    TOPK_DEVICE u32 sort_list() const {
        block_sync();
        const u32 count = notes().listed;
        sort(list(), count);
        return count;
    }

    // The most ranks that `sort` orders by comparing every pair.
    TOPK_DEVICE static u32 most_compared() { return least(4 * FEW, block_size()); }

    // Fills `sorted` with the best of `ranks`. It ends with a barrier.
    TOPK_DEVICE void sort(Rank* ranks, u32 count) const {
        if (TOPK_RARELY(count > most_compared())) {
            sort_best_first(ranks, count);
            if (thread_index() < count) sorted()[thread_index()] = ranks[thread_index()];
        } else {
            // Four lanes count the ranks that beat each one.
            const u32 lane = lane_index();
            TOPK_NO_UNROLL
            for (u32 first = warp_index() * WARP / 4; first < count; first += block_size() / 4) {
                const Rank own = ranks[least(first + lane / 4, count - 1)];
                u32 better = 0;
                for (u32 other = lane % 4; other < count; other += 4) better += ranks[other] > own;
                better += warp_read(better, lane ^ 1);
                sorted()[better + warp_read(better, lane ^ 2)] = own;
            }
        }
        block_sync();
    }

    // A barrier must follow before any of it is used.
    TOPK_DEVICE void clear() const {
        TOPK_NO_UNROLL
        for (u32 word = 4 * thread_index(); word < sampling.filter_words / 4 * 5; word += 4 * block_size())
            vec128_at(filter() + word) = {};
        if (thread_index() == 0)
            notes().touched = notes().listed = notes().held = notes().groups = notes().survivors = 0;
    }

    // Over the first `threads`; the others must offer zeros. Another barrier must come between two calls.
    TOPK_DEVICE PrefixSums prefix_sum(Sums own, u32 threads = block_size()) const {
        const bool takes_part = warp_index() * WARP < threads;
        if (takes_part) {
            TOPK_UNROLL
            for (u32 step = 1; step < WARP; step *= 2) {
                const Sums lower = {read_below(own.first, step), read_below(own.second, step)};
                if (lane_index() >= step) own = own + lower;
            }
            if (lane_index() == WARP - 1) notes().warp_sums[warp_index()] = own;
        }
        block_sync();
        PrefixSums sums = {own, {}};
        if (threads > 8 * WARP) {
            const Sums warp = lane_index() * WARP < threads ? notes().warp_sums[lane_index()] : Sums{};
            return {own + warp_total(lane_index() < warp_index() ? warp : Sums{}), warp_total(warp)};
        }
        TOPK_NO_UNROLL
        for (u32 warp = 0; takes_part && warp * WARP < threads; ++warp) {
            if (warp == warp_index()) sums.through = own + sums.total;
            sums.total = sums.total + notes().warp_sums[warp];
        }
        return sums;
    }

    // For `sample_draw`, whose few warps leave room for the two masses' totals to follow each other. A
    // barrier must come before any other sum.
    TOPK_DEVICE Sums block_total(Sums own, Weight mass) const {
        static_assert(2 * DRAW_THREADS <= MAX_THREADS);
        Sums* const warp_sums = notes().warp_sums + mass * warp_count();
        own = warp_total(own);
        if (lane_index() == 0) warp_sums[warp_index()] = own;
        block_sync();
        return warp_total(lane_index() < warp_count() ? warp_sums[lane_index()] : Sums{});
    }

    // The lowest and the highest of the threads' keys. It costs a barrier.
    TOPK_DEVICE void reduce_bounds(u32& low, u32& high) const {
        low = warp_min(low), high = warp_max(high);
        if (lane_index() == 0) notes().warp_lows[warp_index()] = low, notes().warp_highs[warp_index()] = high;
        block_sync();
        const u32 warp = least(lane_index(), warp_count() - 1);
        low = warp_min(notes().warp_lows[warp]), high = warp_max(notes().warp_highs[warp]);
    }

private:
    TOPK_DEVICE static u64 read_below(u64 value, u32 distance) {
        const u64 high = warp_read_below(u32(value >> 32), distance);
        return high << 32 | warp_read_below(u32(value), distance);
    }
};

} // namespace
} // namespace ggml_topk
