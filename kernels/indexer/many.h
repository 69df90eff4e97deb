// Scores many queries on tensor cores. A block stores its group's heads in shared memory once. After that its
// warps never meet: each loads a tile of keys straight into registers, and multiplies it by one panel of
// heads after another.
#pragma once

#include "../platform/tensor.h"
#include "group.h"
#if defined(TOPK_HAS_TENSOR_CORES)
#include "lane-sums.h"
#include "walk.h"
#endif

namespace ggml_topk {
namespace {

#if defined(TOPK_HAS_TENSOR_CORES)
// A lane's sums, on their way to memory or to the sieve.
template <class Sums> struct LaneScores : Sums {
    using Sums::CELLS, Sums::COUNT, Sums::QUERIES;
    using Sums::first_query, Sums::first_query_of, Sums::scores, Sums::Sums;

    // A lane with one query can ask for its bar before the products.
    TOPK_DEVICE static Bar early_bar(const Sieve& sieve, u32 panel) {
        if (QUERIES > 1) return {};
        const Quad bits =
            load_now(reinterpret_cast<const Quad*>(&sieve.queries()[first_query_of(panel)].bar));
        return {Rank(bits.word[1]) << 32 | bits.word[0], float_from(bits.word[2]), float_from(bits.word[3])};
    }

    // Writes them, or passes them through the sieve. PLAIN says that the tile is.
    template <bool PLAIN>
    TOPK_DEVICE void put(const Group& group, Sieve& sieve, const WarpTile& tile, float factor,
                         const Bar& own_bar) {
        u32 cells[CELLS], seen = 0;
        float factors[CELLS];
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS; ++i) {
            cells[i] = Sums::of_cell(i, tile.cell);
            factors[i] = float_from(Sums::of_cell(i, bits_of(factor)));
            seen |= cells[i] != ABSENT ? (QUERIES == 1 ? 1 : 0x1111) << i : 0;
        }
        if (PLAIN || tile.is_plain()) {
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i) scores[i] = group.score(scores[i], factors[i % CELLS]);
        } else if (tile.uniform && !tile.open) {
            for (float& score : scores) score = group.masked_score(0, 0, tile.term);
            seen = tile.term == UNSEEN ? 0 : seen;
        } else {
            Sight::Look looks[COUNT];
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i)
                looks[i] = sieve.queries()[first_query + i / CELLS].sight.look(cells[i % CELLS]);
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i) {
                const u32 term = looks[i].term(cells[i % CELLS]);
                scores[i] = group.masked_score(scores[i], factors[i % CELLS], term);
                seen &= ~(u32(term == UNSEEN) << i);
            }
        }
        if (group.call.pass >= ScorePass::sift) return sift(sieve, cells, tile.first, seen, own_bar);
        write(group, cells);
    }

private:
    TOPK_DEVICE void write(const Group& group, const u32 (&cells)[CELLS]) const {
        const u32 shift = group.call.pass == ScorePass::sample ? SAMPLE_SHIFT : 0;
        TOPK_UNROLL
        for (u32 query = 0; query < QUERIES; ++query) {
            if (first_query + query >= group.queries) continue;
            const float* own = scores + query * CELLS;
            if constexpr (CELLS == 4) {
                if (group.call.tiling.writes_vectors && cells[3] != ABSENT) {
                    *reinterpret_cast<Quad*>(group.score_at(first_query + query, cells[0] >> shift)) = {
                        bits_of(own[0]), bits_of(own[1]), bits_of(own[2]), bits_of(own[3])};
                    continue;
                }
            }
            TOPK_UNROLL
            for (u32 i = 0; i < CELLS; ++i)
                if (cells[i] != ABSENT) *group.score_at(first_query + query, cells[i] >> shift) = own[i];
        }
    }

    TOPK_DEVICE void sift(Sieve& sieve, const u32 (&cells)[CELLS], u32 first_cell, u32 seen,
                          const Bar& own_bar) const {
        if constexpr (COUNT <= 2) {
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i) {
                const Rank rank = rank_of(key_of(scores[i]), cells[i]);
                sieve.add((seen >> i & 1) & (rank >= own_bar.threshold), first_query, rank);
            }
        } else {
            sift_many(sieve, cells, first_cell, seen, own_bar);
        }
    }

    // Where a lane has many scores, one comparison drops most. The lanes then take their others one at a
    // time, and compare ranks.
    TOPK_DEVICE void sift_many(Sieve& sieve, const u32 (&cells)[CELLS], u32 first_cell, u32 seen,
                               const Bar& own_bar) const {
        u32 passing = 0;
        TOPK_UNROLL
        for (u32 query = 0; query < QUERIES; ++query) {
            const Bar bar = QUERIES == 1 ? own_bar : sieve.queries()[first_query + query].bar;
            const float bound = first_cell <= index_in(bar.threshold) ? bar.tie : bar.above_tie;
            TOPK_UNROLL
            for (u32 i = query * CELLS; i < (query + 1) * CELLS; ++i)
                set_if_at_least(passing, 1u << i, scores[i], bound);
            // Everything ties with NaN or beats it.
            passing |= bound != bound ? ((1u << CELLS) - 1) << query * CELLS : 0;
        }
        TOPK_NO_UNROLL
        for (passing &= seen; warp_ballot(passing); passing &= passing - 1) {
            const u32 i = lowest_bit(passing | 1u << (COUNT - 1)), query = first_query + i / CELLS;
            const Rank rank = rank_of(key_of(choose<0, COUNT>(scores, i)), choose<0, CELLS>(cells, i));
            sieve.add(passing && rank >= sieve.queries()[query].bar.threshold, query, rank);
        }
    }

    // Registers cannot be indexed, so a tree of selections finds item `i % SIZE`.
    template <u32 FIRST, u32 SIZE, class T, u32 ALL>
    TOPK_DEVICE static T choose(const T (&items)[ALL], u32 i) {
        if constexpr (SIZE == 1) {
            return items[FIRST];
        } else {
            const T lower = choose<FIRST, SIZE / 2>(items, i),
                    upper = choose<FIRST + SIZE / 2, SIZE / 2>(items, i);
            return i & SIZE / 2 ? upper : lower;
        }
    }
};

// Fills the block's `Query` for each slot of its panels. A spare one sees nothing, and nothing passes its
// bar.
TOPK_DEVICE void store_queries(const Group& group, const Sieve& sieve, u32 panels) {
    const ScorePass pass = group.call.pass;
    TOPK_NO_UNROLL
    for (u32 query = thread_index(); query < panels * PANEL_HEADS >> group.call.tiling.head_shift;
         query += block_size()) {
        Query own = {{~Rank(0), INFINITY, INFINITY}, {}};
        if (query < group.queries) {
            own.sight = group.sight(query);
            if (pass == ScorePass::sift) own.bar = Bar::of(sieve.sampled_threshold(query));
            if (pass == ScorePass::rescue) own.bar = Bar::of(sieve.sure_threshold(query));
            if (pass == ScorePass::rescue || (pass == ScorePass::sample && group.part == 0))
                *sieve.count(query) = 0;
        }
        sieve.queries()[query] = own;
    }
}

// Nearly all tiles are plain, and get loops with no choice left in them.
TOPK_DEVICE void score_plain_tile(const Group& group, Sieve& sieve, const WarpTile& tile, const KeyTile& keys,
                                  bool grouped) {
    with_lane_sums(group.call.tiling.head_shift, [&](auto kind) TOPK_INLINE {
        using Own = LaneScores<typename decltype(kind)::Type>;
        const Panels heads(group);
        const u32 panels = warp_read(heads.panels(), 0);
        const auto each_panel = [&](auto multiply) TOPK_INLINE {
            TOPK_NO_UNROLL
            for (u32 panel = 0; panel < panels; ++panel) {
                const Bar bar = Own::early_bar(sieve, panel);
                HeadSums sums;
                multiply(panel, sums);
                Own(sums, panel).template put<true>(group, sieve, tile, keys.factor, bar);
            }
        };
        const char* const start = shared_memory();
        if (HAS_WARPGROUPS && grouped)
            return each_panel([&](u32 panel, HeadSums& sums)
                                  TOPK_INLINE { heads.multiply_grouped(keys, panel, start, sums); });
        each_panel([&](u32 panel, HeadSums& sums)
                       TOPK_INLINE { heads.multiply_alone<false>(keys, panel, sums); });
    });
}

TOPK_SIZED_KERNEL(MANY_THREADS, 1) score_many(const Scoring call) {
    const Group group(call);
    const Panels heads(group);
    Sieve sieve(group);
    const Walk walk(group);
    await_previous_kernel();
    if (call.pass == ScorePass::rescue && !sieve.needs_rescue()) return;
    if (!walk.begin(sieve)) return;
    store_queries(group, sieve, heads.panels());
    heads.store();
    publish_tile();
    block_sync();

    const bool grouped = HAS_WARPGROUPS && call.tiling.warpgroups;
    walk.each_tile(sieve.queries(), [&](const WarpTile& tile) TOPK_INLINE {
        const bool open = grouped ? warpgroup_any(tile.open) : tile.open;
        if (!open && !walk.wants_masked(tile.first)) return;
        if (TOPK_RARELY(call.pass == ScorePass::rescue)) sieve.make_room();
        KeyTile keys = {};
        if (open) {
            const u32 cell = group.is_wide() ? warp_read(tile.cell, lane_index() & ~2u) : tile.cell;
            keys.load(group, group.place(walk.readable(cell)));
            if (tile.contiguous && tile.first != ABSENT)
                walk.prefetch_terms(sieve.queries(), tile.first + walk.stride());
            const bool special = !tile.is_plain() || group.is_wide();
            if (!(grouped ? warpgroup_any(special) : special))
                return score_plain_tile(group, sieve, tile, keys, grouped);
        }
        TOPK_NO_UNROLL
        for (u32 panel = 0; panel < heads.panels(); ++panel) {
            HeadSums sums = {};
            if (open) heads.multiply(keys, panel, grouped, sums);
            with_lane_sums(call.tiling.head_shift, [&](auto kind) TOPK_INLINE {
                using Own = LaneScores<typename decltype(kind)::Type>;
                Own(sums, panel)
                    .template put<false>(group, sieve, tile, keys.factor, Own::early_bar(sieve, panel));
            });
        }
    });
    if (call.pass >= ScorePass::sift) sieve.flush();
}
#else
// Host code needs its name, and no plan for such a device launches it.
TOPK_SIZED_KERNEL(MANY_THREADS, 1) score_many(const Scoring) {}
#endif

} // namespace
} // namespace ggml_topk
