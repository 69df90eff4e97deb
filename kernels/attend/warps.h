// Attention with the products of single warps, from sm_80, within 99 KB of shared memory.
//
// All heads of a query read the same cells, so the heads are the rows of each product. A block has up to four
// groups of sixteen heads, and SLICES warps share each group. For each tile:
//  1. Each warp multiplies its slice of the heads, which stays in its registers, by that slice of the keys.
//  2. A group's warps add up their products through shared memory, and each works out the same weights.
//  3. Each adds the weighted values to its slice of the totals.
// Any further warps of the block only help to load.
#pragma once

#include "heads.h"
#include "loader.h"

namespace ggml_topk {
namespace {

template <u32 KEY, u32 VALUE, u32 SLICES> class WarpAttention {
public:
    TOPK_DEVICE explicit WarpAttention(const AttendCall& call)
        : call(call), staging(call.staging), roster(call) {}

    TOPK_DEVICE void run() {
        const Loader<KEY, VALUE, CELLS> loader(roster, KEY > VALUE ? 1 : call.cells.shape.sides);
        const bool multiplies = 16 * group() < call.block_heads;
        const Task task = Task::of(call);
        roster.open(task);
        load_heads(task, multiplies);
        // The first turns only start loads.
        TOPK_NO_UNROLL
        for (i32 tile = -i32(staging.ahead); tile < 0 || roster.live(tile) > 0; ++tile) {
            const u32 next = tile + staging.ahead;
            if (tile >= 0) {
                await_copies_but(staging.ahead - 1);
                block_sync(); // this tile has landed, and no warp still reads the last
                if (staging.converts) {
                    loader.convert(tile, loader.locate(tile));
                    block_sync();
                }
            }
            roster.reach(next + 1, most(tile, 0));
            const auto load_next = [&] {
                if (roster.live(next) > 0) {
                    const char* const located = loader.locate(next);
                    staging.converts ? loader.land(next, located) : loader.copy(next, located);
                }
                end_copy_group();
            };
            // Two warps that multiply share a scheduler. One loads later, so that they take turns at its
            // tensor core.
            const bool attends = tile >= 0 && multiplies, loads_late = WIDE && attends && warp() >= 4;
            if (!loads_late) load_next();
            if (attends)
                attend_to(tile, [&] {
                    if (loads_late) load_next();
                });
            if (!WIDE && tile >= 0 && !multiplies) meet(); // with those that add their slices
        }
        prefetch_next_block(call, roster.loader, LOADER_THREADS);
        block_sync(); // the totals take the place of the tiles
        if (!multiplies) return;
        softmax.finish();
        put_totals(call, warp(), 16 * group(), slice() * (VALUE / SLICES), totals, softmax.heads);
    }

private:
    static constexpr u32 CELLS = WARP_TILE_CELLS, STEPS = KEY / 16 / SLICES, EIGHTS = VALUE / 8 / SLICES;
    // With 64 heads, every warp multiplies, and only the two of a group meet to add their slices. Otherwise
    // the whole block does: racecheck reports false races when some warps wait at one barrier while others
    // pass another.
    static constexpr bool WIDE = SLICES == 2 && KEY != VALUE;

    const AttendCall& call;
    const Staging& staging;
    Roster<CELLS> roster;
    Quad q[STEPS];
    float totals[EIGHTS][4] = {};
    Softmax softmax;

    TOPK_DEVICE static void meet() { block_sync(); }
    TOPK_DEVICE u32 lane() const { return roster.loader % WARP; }
    TOPK_DEVICE u32 warp() const { return roster.loader / WARP; }
    TOPK_DEVICE u32 group() const { return warp() / SLICES; }
    TOPK_DEVICE u32 slice() const { return warp() % SLICES; }

    // The heads pass through the tiles. The roster's first barrier comes before any load replaces them.
    TOPK_DEVICE void load_heads(const Task& task, bool multiplies) {
        constexpr u32 AT_ONCE = WIDE ? 2 : 1;
        stage_heads<KEY, VALUE, AT_ONCE>(task, roster.memory, 4 * AT_ONCE * warp(),
                                         AT_ONCE * LOADER_THREADS / 8, call.block_heads);
        block_sync();
        if (!multiplies) return;
        const u32 own = tile_offset<KEY>(16 * group() + lane() % 16, 2 * slice() + lane() / 16);
        TOPK_UNROLL
        for (u32 step = 0; step < STEPS; ++step)
            q[step] = warp_load_matrices(roster.memory + tile_move<KEY>(own, 0, 2 * step * SLICES));
    }

    template <class Interlude> TOPK_DEVICE void attend_to(u32 tile, Interlude interlude) {
        float dots[CELLS / 8][4] = {}, factors[2];
        Quad weights[CELLS / 16];
        const u32 turn = turn_of(staging.tiles, tile);
        multiply_keys(staging.tiles.offsets[0] + turn, dots);
        interlude();
        add_slices(dots);
        softmax.weigh(call, roster.terms(tile), roster.live(tile), dots, weights, factors);
        shrink(totals, factors);
        add_values(staging.tiles.offsets[1] + turn, weights);
    }

    // The slices take the steps in turn, so a shorter key shortens each alike.
    TOPK_DEVICE void multiply_keys(u32 keys, float (&dots)[CELLS / 8][4]) const {
        const u32 own = keys + tile_offset<KEY>(lane() / 16 * 8 + lane() % 8, 2 * slice() + lane() / 8 % 2);
        TOPK_UNROLL
        for (u32 step = 0; step < STEPS; ++step) {
            if (16 * step * SLICES == VALUE && call.cells.shape.formats[0].size == VALUE) break;
            TOPK_UNROLL
            for (u32 i = 0; i < CELLS / 16; ++i) {
                const Quad right =
                    warp_load_matrices(roster.memory + tile_move<KEY>(own, 16 * i, 2 * step * SLICES));
                warp_multiply(dots[2 * i], q[step], right.word[0], right.word[1]);
                warp_multiply(dots[2 * i + 1], q[step], right.word[2], right.word[3]);
            }
        }
    }

    // Every warp of a group adds in the same order, or in a pair, so all get the same bits.
    TOPK_DEVICE void add_slices(float (&dots)[CELLS / 8][4]) const {
        Four* const all = reinterpret_cast<Four*>(roster.memory + staging.exchange_offset) +
                          group() * SLICES * (CELLS / 8) * WARP + lane();
        const auto place = [&](u32 slice, u32 i) -> Four& { return all[(slice * (CELLS / 8) + i) * WARP]; };
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS / 8; ++i)
            place(slice(), i) = {dots[i][0], dots[i][1], dots[i][2], dots[i][3]};
        WIDE ? group_sync(FIRST_SCORERS + group(), SLICES * WARP) : meet();
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS / 8; ++i) {
            TOPK_UNROLL
            for (u32 other = 0; other < (SLICES == 2 ? 1 : SLICES); ++other) {
                const Four four = place(SLICES == 2 ? slice() ^ 1 : other, i);
                TOPK_UNROLL
                for (u32 j = 0; j < 4; ++j)
                    dots[i][j] = SLICES > 2 && other == 0 ? four.at[j] : dots[i][j] + four.at[j];
            }
        }
    }

    TOPK_DEVICE void add_values(u32 values, const Quad (&weights)[CELLS / 16]) {
        const u32 own = values + tile_offset<KEY>(lane() % 16, slice() * EIGHTS + lane() / 16);
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS / 16; ++i) {
            TOPK_UNROLL
            for (u32 eight = 0; eight < EIGHTS; eight += 2) {
                const Quad right = warp_load_transposed(roster.memory + tile_move<KEY>(own, 16 * i, eight));
                warp_multiply(totals[eight], weights[i], right.word[0], right.word[1]);
                warp_multiply(totals[eight + 1], weights[i], right.word[2], right.word[3]);
            }
        }
    }
};

} // namespace
} // namespace ggml_topk
