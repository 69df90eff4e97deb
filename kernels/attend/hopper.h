// Attention with Hopper's warpgroup products: 64 heads a block, whose values are the start of their keys.
//
// The scorers, a warpgroup, keep most of the heads in registers, which spares shared memory's bandwidth. Two
// more warpgroups, the summers, load the tiles, and each keeps half of the totals. All meet once a tile. At
// meeting n:
//  - tile n is ready to be scored;
//  - the products of tile n - 1 are under way, and its softmax follows;
//  - the weights of tile n - 2 are ready, and its values are summed during that softmax.
// The last 64 numbers of a head or a key are its tail. A key's tail is no value, so a tile's weights take
// their place.
#pragma once

#include "heads.h"
#include "loader.h"

namespace ggml_topk {
namespace {

class HopperAttention {
public:
    TOPK_DEVICE explicit HopperAttention(const AttendCall& call) : call(call), staging(call.staging) {}

    TOPK_DEVICE void run() const {
        // What is read from one lane, the compiler knows to be the same in all. Warpgroups are slow without
        // that.
        if (const u32 warpgroup = warp_read(thread_index() / WARPGROUP, 0); warpgroup == 0) {
            set_registers<184>();
            score();
        } else {
            set_registers<160>();
            staging.converts ? sum<true>(warpgroup - 1) : sum<false>(warpgroup - 1);
        }
    }

private:
    static constexpr u32 KEY = 576, VALUE = 512, HEADS = 64, CELLS = HOPPER_TILE_CELLS,
                         TAIL_STEPS = (KEY - VALUE) / 16;
    // The weights fill the tails of eight keys at a time.
    static constexpr u32 TAIL_PITCH = 16 * HEADS, WEIGHT_PITCH = 16 * KEY;
    static constexpr u32 WARPGROUP = 4 * WARP;

    const AttendCall& call;
    const Staging& staging;

    // Returns the cells of the tile that is ready, which only the summers know.
    TOPK_DEVICE static u32 meet(bool has_cell = false) {
        return group_count(PIPELINE, HOPPER_THREADS, has_cell);
    }
    TOPK_DEVICE static u32 first_head() { return thread_index() % WARPGROUP / WARP * 16; }
    TOPK_DEVICE char* tile_at(u32 tile) const { return shared_memory() + turn_of(staging.tiles, tile); }
    // The heads' tails. After the last tile, each head's sum takes their place.
    TOPK_DEVICE char* tails() const { return shared_at<char>(staging.tails_offset); }
    TOPK_DEVICE PartSum& sum_of(u32 second) const {
        return reinterpret_cast<PartSum*>(tails())[first_head() + own_head(second)];
    }
    TOPK_DEVICE float& factor_of(u32 tile, u32 second) const {
        return shared_at<float>(staging.exchange_offset)[tile % 2 * HEADS + first_head() + own_head(second)];
    }

    TOPK_DEVICE void score() const {
        const Roster<CELLS, WARPGROUP> roster(call);
        const bool has_tails = call.cells.shape.formats[0].size == KEY;
        Quad q[VALUE / 16], tail[TAIL_STEPS];
        Softmax softmax;
        // The last two tiles are free until the first meeting.
        const u32 staged = turn_of(staging.tiles, staging.tiles.count - 2);
        const Task task = Task::of(call);
        await_previous_kernel();
        stage_heads<KEY, VALUE, 2>(task, shared_at<char>(staged), first_head(), 8, first_head() + 16);
        warp_sync(); // only a fence, as the lanes also meet to load matrices
        const u32 own = staged + tile_offset<KEY>(first_head() + lane_index() % 16, lane_index() / 16);
        TOPK_UNROLL
        for (u32 step = 0; step < KEY / 16; ++step)
            (step < VALUE / 16 ? q[step % (VALUE / 16)] : tail[step % TAIL_STEPS]) =
                warp_load_matrices(shared_at<char>(tile_move<KEY>(own, 0, 2 * step)));
        put_left<TAIL_PITCH>(tails(), tail);
        publish_tile();
        TOPK_NO_UNROLL
        for (u32 tile = 0, next = meet(); const u32 live = warp_read(next, 0); ++tile) {
            float dots[CELLS / 8][4], factors[2];
            Quad weights[CELLS / 16];
            char* const key_tails = tile_at(tile) + tile_offset<KEY>(0, VALUE / 8);
            start_key_products<KEY>(dots, q, tile_at(tile));
            if (has_tails) start_tail_products<KEY, TAIL_PITCH, TAIL_STEPS>(dots, tails(), key_tails);
            next = meet();
            await_products(dots);
            softmax.weigh(call, roster.terms(tile), live, dots, weights, factors);
            group_sync(FIRST_SCORERS, WARPGROUP); // no scorer still reads the tails that the weights replace
            put_left<WEIGHT_PITCH>(key_tails, weights);
            for (u32 second = 0; second < 2; ++second) factor_of(tile, second) = factors[second];
            publish_tile();
        }
        softmax.finish();
        for (u32 second = 0; second < 2; ++second) sum_of(second) = softmax.heads[second];
        meet();
        prefetch_next_block(call, thread_index(), WARPGROUP);
    }

    template <bool CONVERTS> TOPK_DEVICE void sum(u32 half) const {
        Roster<CELLS, WARPGROUP> roster(call);
        const Loader<KEY, VALUE, CELLS, WARPGROUP> loader(roster, 1);
        // Two tiles of halves are in flight. There is room for only one to land, so the second waits in L2.
        const char* located = nullptr;
        const auto look_ahead = [&](i32 tile) {
            if (CONVERTS && tile >= -1 && roster.live(tile + 1))
                loader.land(tile + 1, located = loader.locate(tile + 1));
            if (CONVERTS) end_copy_group();
            roster.reach(tile + 3, most(tile - 1, 0));
            if (!CONVERTS) located = roster.live(tile + 2) ? loader.locate(tile + 2) : nullptr;
            if (CONVERTS && roster.live(tile + 2)) loader.prefetch_rows(loader.locate(tile + 2));
        };
        const auto copy_ahead = [&](i32 tile) {
            if (!CONVERTS && roster.live(tile + 2)) loader.copy(tile + 2, located);
            if (!CONVERTS) end_copy_group();
        };
        const auto hand_over = [&](u32 tile) {
            await_copies_but(CONVERTS ? 0 : 1);
            if (CONVERTS && roster.live(tile)) {
                warp_sync(); // the row's other lanes have seen their copies land
                loader.convert(tile, located);
            }
            publish_tile();
            meet(roster.loader < roster.live(tile));
        };

        roster.open(Task::of(call));
        TOPK_NO_UNROLL
        for (i32 tile = -2; tile < 2; ++tile) {
            if (tile >= 0) hand_over(tile);
            look_ahead(tile);
            copy_ahead(tile);
        }
        float totals[VALUE / 2 / 8][4] = {};
        TOPK_NO_UNROLL
        for (u32 tile = 2; roster.live(tile - 2) > 0; ++tile) {
            hand_over(tile);
            start_values(tile - 2, half, totals);
            look_ahead(tile);
            await_products(totals);
            group_sync(LOADERS, LOADER_THREADS); // no summer still reads the tile that is replaced next
            copy_ahead(tile);
        }
        const PartSum sums[2] = {sum_of(0), sum_of(1)};
        put_totals(call, roster.loader / WARP, first_head(), half * (VALUE / 2), totals, sums);
    }

    TOPK_DEVICE void start_values(u32 tile, u32 half, float (&totals)[VALUE / 2 / 8][4]) const {
        const float factors[2] = {factor_of(tile, 0), factor_of(tile, 1)};
        const char* const weights = tile_at(tile) + tile_offset<KEY>(0, VALUE / 8);
        const char* const values = tile_at(tile) + half * tile_offset<KEY>(0, VALUE / 2 / 8);
        shrink(totals, factors);
        start_value_products<KEY, WEIGHT_PITCH, CELLS / 16>(totals, weights, values);
    }
};

} // namespace
} // namespace ggml_topk
