// The epilogue that lists the cells which pass their row's threshold. `src/ops/indexer/sift.rs` has the
// steps.
#pragma once

#include "epilogue.h"

namespace ggml_topk {
namespace {

struct SiftEpilogue {
    static constexpr bool IGNORES_UNSEEN = true;

    const ManyGroup& group;
    const Shortlists& lists = group.many.lists;
    u32 queued = 0;       // the candidates in this warp's queue
    Threshold early = {}; // that of a lane's only query, which is loaded while the MMAs run

    // A rescue has work if the sampled threshold failed its only query.
    TOPK_DEVICE bool has_work() const {
        if (!group.many.rescues) return true;
        const u32 count = *group.list_count(0);
        return count > lists.capacity || (count < lists.k && key_in(sampled_threshold(0)) != NAN_KEY);
    }

    TOPK_DEVICE u32 masked_end(u32 query) const {
        if (group.many.rescues) return NO_CELL;
        if (!group.from.visibility.mask) return 0;
        const Rank rank = sampled_threshold(query);
        return key_in(rank) > MASKED_KEY ? 0 : key_in(rank) == MASKED_KEY ? index_in(rank) + 1 : NO_CELL;
    }

    TOPK_DEVICE Threshold begin_query(u32 query) const {
        if (!group.many.rescues) return Threshold::of(sampled_threshold(query));
        *group.list_count(query) = 0;
        return Threshold::of(sure_threshold(query));
    }

    TOPK_DEVICE void begin_tile() {
        if (TOPK_RARELY(group.many.rescues)) make_room();
    }

    template <class Scores> TOPK_DEVICE void begin_panel(u32 panel) {
        if (Scores::QUERIES > 1) return;
        const auto [word] =
            load_now(reinterpret_cast<const Vec128*>(&threshold(Scores::first_query_of(panel))));
        early = {Rank(word[1]) << 32 | word[0], float_from(word[2]), float_from(word[3])};
    }

    template <class Scores> TOPK_DEVICE void put(const Scores& own, u32 first_cell) {
        if constexpr (Scores::COUNT <= 2) {
            TOPK_UNROLL
            for (u32 i = 0; i < Scores::COUNT; ++i) {
                const Rank rank = rank_of(key_of(own.scores[i]), own.cells[i]);
                enqueue((own.seen >> i & 1) & (rank >= early.rank), own.first_query, rank);
            }
        } else {
            put_many(own, first_cell);
        }
    }

    // A place in a list takes a round trip to L2, so the queue asks for all of its places at once.
    TOPK_DEVICE void end() {
        u32 places[QUEUE_LANE_PLACES];
        warp_sync();
        TOPK_UNROLL
        for (u32 i = 0, item = lane_index(); i < QUEUE_LANE_PLACES; ++i, item += WARP)
            places[i] =
                item < queued ? global_sum(group.list_count(queue().queries[item]), 1) : lists.capacity;
        TOPK_UNROLL
        for (u32 i = 0, item = lane_index(); i < QUEUE_LANE_PLACES; ++i, item += WARP)
            if (places[i] < lists.capacity) list(queue().queries[item])[places[i]] = queue().ranks[item];
        warp_fence();
        queued = 0;
    }

private:
    struct Queue {
        Rank ranks[QUEUE_LANE_PLACES * WARP];
        u32 queries[QUEUE_LANE_PLACES * WARP];
    };
    static_assert(sizeof(Queue) == QUEUE_LANE_BYTES * WARP);

    TOPK_DEVICE Queue& queue() const { return shared_at<Queue>(group.many.queues_offset)[warp_index()]; }
    TOPK_DEVICE Threshold& threshold(u32 query) const { return group.states()[query].threshold; }
    TOPK_DEVICE Rank* list(u32 query) const {
        return lists.ranks + u64(group.first_row + query) * lists.capacity;
    }

    // A threshold that no winner is below: every number passes, and the row's first k cells.
    TOPK_DEVICE Rank sure_threshold(u32 query) const {
        return rank_of(NAN_KEY, group.row_mask(query).cells.start + lists.k - 1);
    }

    TOPK_DEVICE Rank sampled_threshold(u32 query) const {
        const u32 last = (group.first_row + query + 1) * lists.depth - 1,
                  key = key_of(lists.sample_scores[last]);
        return key == NAN_KEY ? sure_threshold(query) : rank_of(key, sampled_cell(lists.sample_places[last]));
    }

    TOPK_DEVICE void enqueue(bool passes, u32 query, Rank rank) {
        const u32 place = warp_append(passes, queued);
        if (passes) queue().ranks[place] = rank, queue().queries[place] = query;
        if (queued > (QUEUE_LANE_PLACES - 1) * WARP) end();
    }

    // Where a lane has many scores, one comparison drops most. The lanes then take their others one at a
    // time, and compare ranks.
    template <class Scores> TOPK_DEVICE void put_many(const Scores& own, u32 first_cell) {
        constexpr u32 CELLS = Scores::CELLS;
        u32 passing = 0;
        TOPK_UNROLL
        for (u32 query = 0; query < Scores::QUERIES; ++query) {
            const Threshold lowest = Scores::QUERIES == 1 ? early : threshold(own.first_query + query);
            const float bound = first_cell <= index_in(lowest.rank) ? lowest.tie : lowest.above_tie;
            TOPK_UNROLL
            for (u32 i = query * CELLS; i < (query + 1) * CELLS; ++i)
                set_if_at_least(passing, 1u << i, own.scores[i], bound);
            // Everything ties with NaN or beats it.
            passing |= bound != bound ? ((1u << CELLS) - 1) << query * CELLS : 0;
        }
        TOPK_NO_UNROLL
        for (passing &= own.seen; warp_ballot(passing); passing &= passing - 1) {
            const u32 i = lowest_bit(passing | 1u << (Scores::COUNT - 1)),
                      query = own.first_query + i / CELLS;
            const Rank rank = rank_of(key_of(item_of(own.scores, i)), item_of(own.cells, i));
            enqueue(passing && rank >= threshold(query).rank, query, rank);
        }
    }

    // For a warp that has a row to itself. If the next tile might not fit, it finds the list's k-th best rank
    // a bit at a time, and keeps only the best k. That is slow, but needs no memory.
    TOPK_DEVICE void make_room() {
        const u32 listed = uniform(lane_index() == 0 ? global_sum(group.list_count(0), 0) : 0);
        if (listed + queued + WARP <= lists.capacity) return;
        note(Arm::rescue);
        Rank* const ranks = list(0);
        Rank lowest = 0;
        for (Rank bit = Rank(1) << 63; bit; bit /= 2) {
            u32 passing = 0;
            for (u32 i = lane_index(); i < listed; i += WARP) passing += ranks[i] >= (lowest | bit);
            lowest |= warp_sum(passing) >= lists.k ? bit : 0;
        }
        u32 kept = 0;
        for (u32 first = 0, i = lane_index(); first < listed; first += WARP, i += WARP) {
            const Rank rank = i < listed ? ranks[i] : 0;
            warp_fence();
            const u32 place = warp_append(rank >= lowest, kept);
            if (rank >= lowest) ranks[place] = rank;
        }
        if (lane_index() == 0) *group.list_count(0) = kept, threshold(0) = Threshold::of(lowest);
        warp_fence();
    }
};

} // namespace
} // namespace ggml_topk
