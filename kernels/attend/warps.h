// Attention with the products of single warps, from sm_80, within 99 KB of shared memory.
//
// All heads of a query read the same cells, so the heads are the rows of each product. A block has GROUPS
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

template <u32 KEY, u32 VALUE, u32 GROUPS, u32 SLICES> class WarpAttention {
public:
    TOPK_DEVICE explicit WarpAttention(const AttendCall& call) : call(call), staging(call.staging) {}

    TOPK_DEVICE void run() {
        Roster<CELLS> roster(staging);
        const Loader<KEY, CELLS> loader(call, roster);
        const bool multiplies = warp_index() < GROUPS * SLICES;
        await_previous_kernel();
        if (multiplies) load_heads<SLICES>(task(), 16 * group(), slice(), q);
        // The first turns only start loads.
        TOPK_NO_UNROLL
        for (i32 tile = -i32(staging.ahead); tile < 0 || roster.live(tile) > 0; ++tile) {
            if (tile >= 0) {
                loader.await_oldest();
                block_sync(); // this tile has landed, and no warp still reads the last
                if (staging.converts) {
                    loader.convert(tile);
                    block_sync();
                }
            }
            roster.template reach<4>(call, 16 * GROUPS, tile + staging.ahead + staging.prefetch + 1,
                                     most(tile, 0));
            loader.start(tile + staging.ahead);
            if (tile >= 0 && multiplies) attend_to(tile, roster);
        }
        if (!multiplies) return;
        softmax.finish();
        put_totals(task(), 16 * group(), slice() * (VALUE / SLICES), totals, softmax.heads);
    }

private:
    static constexpr u32 CELLS = WARP_TILE_CELLS, STEPS = KEY / 16 / SLICES, EIGHTS = VALUE / 8 / SLICES;

    const AttendCall& call;
    const Staging& staging;
    Quad q[STEPS];
    float totals[EIGHTS][4] = {};
    Softmax softmax;

    TOPK_DEVICE Task task() const { return Task(call, 16 * GROUPS); }
    TOPK_DEVICE static u32 group() { return warp_index() % GROUPS; }
    TOPK_DEVICE static u32 slice() { return warp_index() / GROUPS; }

    TOPK_DEVICE void attend_to(u32 tile, const Roster<CELLS>& roster) {
        float dots[CELLS / 8][4] = {}, factors[2];
        Quad weights[CELLS / 16];
        multiply_keys(staging.tiles.offsets[0] + turn_of(staging.tiles, tile), dots);
        add_slices(dots);
        softmax.weigh(call, roster.terms(tile), roster.live(tile), dots, weights, factors);
        shrink(totals, factors);
        add_values(staging.tiles.offsets[1] + turn_of(staging.tiles, tile), weights);
    }

    // The slices take the steps in turn, so a shorter key shortens each alike.
    TOPK_DEVICE void multiply_keys(u32 keys, float (&dots)[CELLS / 8][4]) const {
        const u32 lane = lane_index(), steps = call.cells.shape.formats[0].size / 16;
        const u32 own = keys + tile_offset<KEY>(lane / 16 * 8 + lane % 8, 2 * slice() + lane / 8 % 2);
        const char* const memory = shared_memory();
        TOPK_UNROLL
        for (u32 step = 0; step < STEPS; ++step) {
            if (step * SLICES % 4 == 0 && step > 0 && step * SLICES >= steps) break;
            TOPK_UNROLL
            for (u32 i = 0; i < CELLS / 16; ++i) {
                const Quad right =
                    warp_load_matrices(memory + tile_move<KEY>(own, 16 * i, 2 * step * SLICES));
                warp_multiply(dots[2 * i], q[step], right.word[0], right.word[1]);
                warp_multiply(dots[2 * i + 1], q[step], right.word[2], right.word[3]);
            }
        }
    }

    // Every warp of a group adds in the same order, or in a pair, so all get the same bits.
    TOPK_DEVICE void add_slices(float (&dots)[CELLS / 8][4]) const {
        struct alignas(16) Four {
            float at[4];
        };
        Four* const all =
            shared_at<Four>(staging.exchange_offset) + group() * SLICES * (CELLS / 8) * WARP + lane_index();
        const auto place = [&](u32 slice, u32 i) -> Four& { return all[(slice * (CELLS / 8) + i) * WARP]; };
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS / 8; ++i)
            place(slice(), i) = {dots[i][0], dots[i][1], dots[i][2], dots[i][3]};
        group_sync(FIRST_SCORERS + group(), SLICES * WARP);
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
        const u32 own = values + tile_offset<KEY>(lane_index() % 16, slice() * EIGHTS + lane_index() / 16);
        const char* const memory = shared_memory();
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS / 16; ++i) {
            TOPK_UNROLL
            for (u32 eight = 0; eight < EIGHTS; eight += 2) {
                const Quad right = warp_load_transposed(memory + tile_move<KEY>(own, 16 * i, eight));
                warp_multiply(totals[eight], weights[i], right.word[0], right.word[1]);
                warp_multiply(totals[eight + 1], weights[i], right.word[2], right.word[3]);
            }
        }
    }
};

} // namespace
} // namespace ggml_topk
