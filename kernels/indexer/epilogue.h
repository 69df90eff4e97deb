// What a scorer of many queries does with its scores. An epilogue has the members of `StoreEpilogue`.
#pragma once

#include "../platform/mma.h"
#include "group.h"

namespace ggml_topk {
namespace {

// The cell at a place of the sample. Scrambling keeps a periodic row from biasing the sample.
TOPK_DEVICE u32 sampled_cell(u32 place) {
    const u32 mixed = place * 0x9e3779b9;
    return place << SAMPLE_SHIFT | (mixed ^ mixed >> 15) * 0x85ebca6b >> (32 - SAMPLE_SHIFT);
}

// The lowest rank that passes, and the lowest score that can: up to that rank's cell, and past it.
struct alignas(16) Threshold {
    Rank rank;
    float tie, above_tie;

    TOPK_DEVICE static Threshold of(Rank rank) {
        return {rank, value_of(key_in(rank)), value_of(key_in(rank) + 1)};
    }
};

// What a block keeps in shared memory for each query.
struct Query {
    Threshold threshold;
    RowMask mask;
};

static_assert(sizeof(Query) == QUERY_BYTES);

struct ManyGroup : Group {
    const ManyCall& many;

    TOPK_DEVICE explicit ManyGroup(const ManyCall& many) : Group(many.scoring), many(many) {}

    TOPK_DEVICE Query* states() const { return shared_at<Query>(many.queries_offset); }
    TOPK_DEVICE u32* list_count(u32 query) const {
        return many.lists.counts + (first_row + query) * COUNT_PITCH;
    }
};

// Writes the scores. A sample's are packed, and it empties the lists for the sifting that follows.
struct StoreEpilogue {
    // Whether it can do without the cells that no query sees.
    static constexpr bool IGNORES_UNSEEN = false;

    const ManyGroup& group;

    // Whether the block has anything to do.
    TOPK_DEVICE bool has_work() const { return true; }
    // The cell from which on a query has no use for a score of -inf.
    TOPK_DEVICE u32 masked_end(u32) const { return NO_CELL; }

    // One thread calls this for each query, before the block's barrier.
    TOPK_DEVICE Threshold begin_query(u32 query) const {
        if (group.many.lists.counts && group.part == 0) *group.list_count(query) = 0;
        return {};
    }

    // Each warp calls these: before a tile, before a panel's MMAs, with that panel's scores, and last.
    TOPK_DEVICE void begin_tile() const {}
    template <class Scores> TOPK_DEVICE void begin_panel(u32) const {}
    template <class Scores> TOPK_DEVICE void put(const Scores& own, u32) const {
        const u32 shift = group.call.columns == Columns::sampled ? SAMPLE_SHIFT : 0;
        TOPK_UNROLL
        for (u32 j = 0, query = own.first_query; j < Scores::QUERIES; ++j, ++query) {
            if (query >= group.queries) continue;
            const float* scores = own.scores + j * Scores::CELLS;
            TOPK_UNROLL
            for (u32 i = 0; i < Scores::CELLS; ++i)
                if (own.cells[i] != NO_CELL) *group.score_at(query, own.cells[i] >> shift) = scores[i];
        }
    }
    TOPK_DEVICE void end() const {}
};

} // namespace
} // namespace ggml_topk
