// Each row's threshold, and the way from a warp's scores to the rows' lists. `src/ops/indexer/sift.rs` has
// the steps.
#pragma once

#include "../platform/tensor.h"
#include "group.h"

namespace ggml_topk {
namespace {

// The cell at a place of the sample. Scrambling keeps a periodic row from biasing the sample.
TOPK_DEVICE u32 sampled_cell(u32 place) {
    const u32 mixed = place * 0x9e3779b9;
    return place << SAMPLE_SHIFT | (mixed ^ mixed >> 15) * 0x85ebca6b >> (32 - SAMPLE_SHIFT);
}

// A threshold, with the values that a score must reach if it may tie with it, and if not.
struct alignas(16) Bar {
    Rank threshold;
    float tie, above_tie;

    TOPK_DEVICE static Bar of(Rank threshold) {
        return {threshold, value_of(key_in(threshold)), value_of(key_in(threshold) + 1)};
    }
};

// What a block keeps in shared memory for each query.
struct Query {
    Bar bar;
    Sight sight;
};

static_assert(sizeof(Query) == QUERY_BYTES);

class Sieve {
public:
    TOPK_DEVICE explicit Sieve(const Group& group) : group(group), lists(group.call.lists) {}

    TOPK_DEVICE Query* queries() const { return shared_at<Query>(group.call.tiling.queries_offset); }
    TOPK_DEVICE u32* count(u32 query) const { return lists.counts + (group.first_row + query) * COUNT_PITCH; }

    // A threshold that no winner is below: every number passes, and the row's first k cells.
    TOPK_DEVICE Rank sure_threshold(u32 query) const {
        return rank_of(NAN_KEY, group.cells(query).start + lists.k - 1);
    }

    TOPK_DEVICE Rank sampled_threshold(u32 query) const {
        const u32 last = (group.first_row + query + 1) * lists.depth - 1,
                  key = key_of(lists.sample_scores[last]);
        return key == NAN_KEY ? sure_threshold(query) : rank_of(key, sampled_cell(lists.sample_places[last]));
    }

    // Whether the sampled threshold failed the group's only query.
    TOPK_DEVICE bool needs_rescue() const {
        return *count(0) > lists.capacity || (*count(0) < lists.k && key_in(sampled_threshold(0)) != NAN_KEY);
    }

    // Queues each lane's rank if it `passes`.
    TOPK_DEVICE void add(bool passes, u32 query, Rank rank) {
        const LaneMask lanes = warp_ballot(passes);
        if (passes) {
            const u32 place = queued + count_bits(lanes & lanes_below());
            queued_ranks()[place] = rank;
            queued_queries()[place] = query;
        }
        queued += count_bits(lanes);
        if (queued > QUEUE_PLACES - WARP) flush();
    }

    // A place in a list takes a round trip to L2, so the queue asks for all of its places at once.
    TOPK_DEVICE void flush() {
        u32 places[QUEUE_PLACES / WARP];
        warp_sync();
        TOPK_UNROLL
        for (u32 i = 0, item = lane_index(); i < QUEUE_PLACES / WARP; ++i, item += WARP)
            places[i] = item < queued ? global_add(count(queued_queries()[item]), 1) : lists.capacity;
        TOPK_UNROLL
        for (u32 i = 0, item = lane_index(); i < QUEUE_PLACES / WARP; ++i, item += WARP)
            if (places[i] < lists.capacity) list(queued_queries()[item])[places[i]] = queued_ranks()[item];
        warp_fence();
        queued = 0;
    }

    // For a warp that has a row to itself. If the next tile might not fit, it finds the list's k-th best rank
    // a bit at a time, and keeps only the best k. That is slow, but needs no memory.
    TOPK_DEVICE void make_room() {
        const u32 listed = warp_read(lane_index() == 0 ? global_add(count(0), 0) : 0, 0);
        if (listed + queued + WARP <= lists.capacity) return;
        note(Arm::rescue);
        Rank* const ranks = list(0);
        Rank threshold = 0;
        for (Rank bit = Rank(1) << 63; bit; bit /= 2) {
            u32 passing = 0;
            for (u32 i = lane_index(); i < listed; i += WARP) passing += ranks[i] >= (threshold | bit);
            threshold |= warp_sum(passing) >= lists.k ? bit : 0;
        }
        u32 kept = 0;
        for (u32 first = 0, i = lane_index(); first < listed; first += WARP, i += WARP) {
            const Rank rank = i < listed ? ranks[i] : 0;
            warp_fence();
            const LaneMask lanes = warp_ballot(rank >= threshold);
            if (rank >= threshold) ranks[kept + count_bits(lanes & lanes_below())] = rank;
            kept += count_bits(lanes);
        }
        if (lane_index() == 0) *count(0) = kept, queries()->bar = Bar::of(threshold);
        warp_fence();
    }

private:
    const Group& group;
    const Shortlists& lists;
    u32 queued = 0;

    TOPK_DEVICE Rank* list(u32 query) const {
        return lists.ranks + u64(group.first_row + query) * lists.capacity;
    }
    TOPK_DEVICE Rank* queued_ranks() const {
        return shared_at<Rank>(group.call.tiling.queues_offset + warp_index() * QUEUE_PLACES * 12);
    }
    TOPK_DEVICE u32* queued_queries() const { return reinterpret_cast<u32*>(queued_ranks() + QUEUE_PLACES); }
};

} // namespace
} // namespace ggml_topk
