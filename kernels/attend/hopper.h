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
        await_previous_kernel();
        // What is read from one lane, the compiler knows to be the same in all. Warpgroups are slow without
        // that.
        if (const u32 warpgroup = warp_read(thread_index() / WARPGROUP, 0); warpgroup == 0) {
            set_registers<184>();
            score();
        } else {
            set_registers<160>();
            sum(warpgroup - 1);
        }
    }

private:
    static constexpr u32 KEY = 576, VALUE = 512, HEADS = 64, CELLS = HOPPER_TILE_CELLS,
                         TAIL_STEPS = (KEY - VALUE) / 16;
    // The weights fill the tails of eight keys at a time.
    static constexpr u32 TAIL_PITCH = 16 * HEADS, WEIGHT_PITCH = 16 * KEY;
    static constexpr u32 WARPGROUP = 4 * WARP, SUMMERS = HOPPER_THREADS - WARPGROUP;

    const AttendCall& call;
    const Staging& staging;

    TOPK_DEVICE static void meet() { group_sync(PIPELINE, HOPPER_THREADS); }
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

    // Copies this warp's heads, in whole lines, to the last two tiles, which are free until the first
    // meeting. Returns where the block's heads start.
    TOPK_DEVICE u32 stage_heads() const {
        const Task task(call, HEADS);
        const u32 start = turn_of(staging.tiles, staging.tiles.count - 2), octet = lane_index() % ROW_LANES;
        const u32 last_chunk = call.cells.shape.formats[0].size / 64 - 1;
        with_format(call.q_format, [&](auto type) {
            using Type = Plain<decltype(type)>;
            // Eight rows at a time are as many loads as the registers hold.
            TOPK_NO_UNROLL
            for (u32 first = first_head() + lane_index() / ROW_LANES; first < first_head() + 16; first += 8) {
                Quad halves[2][KEY / 64];
                TOPK_UNROLL
                for (u32 i = 0; i < 2 * KEY / 64; ++i) {
                    const u32 chunk = i / 2 < VALUE / 64 ? i / 2 : last_chunk;
                    halves[i % 2][i / 2] =
                        Type::halves(head_of(task, first + i % 2 * 4) + chunk * Type::CHUNK_BYTES, octet);
                }
                TOPK_UNROLL
                for (u32 i = 0; i < 2 * KEY / 64; ++i)
                    *shared_at<Quad>(start + tile_offset<KEY>(first + i % 2 * 4, octet) +
                                     i / 2 * tile_offset<KEY>(0, 8)) = halves[i % 2][i / 2];
            }
        });
        warp_sync();
        return start;
    }

    TOPK_DEVICE void score() const {
        const Roster<CELLS, WARPGROUP> roster(staging);
        const bool has_tails = call.cells.shape.formats[0].size == KEY;
        Quad q[VALUE / 16], tail[TAIL_STEPS];
        Softmax softmax;
        const u32 own = stage_heads() + tile_offset<KEY>(first_head() + lane_index() % 16, lane_index() / 16);
        TOPK_UNROLL
        for (u32 step = 0; step < KEY / 16; ++step)
            (step < VALUE / 16 ? q[step % (VALUE / 16)] : tail[step % TAIL_STEPS]) =
                warp_load_matrices(shared_at<char>(tile_move<KEY>(own, 0, 2 * step)));
        put_left<TAIL_PITCH>(tails(), tail);
        publish_tile();
        meet();
        TOPK_NO_UNROLL
        for (u32 tile = 0; const u32 live = warp_read(roster.census().live[tile % 4], 0); ++tile) {
            float dots[CELLS / 8][4], factors[2];
            Quad weights[CELLS / 16];
            char* const key_tails = tile_at(tile) + tile_offset<KEY>(0, VALUE / 8);
            start_key_products<KEY>(dots, q, tile_at(tile));
            if (has_tails) start_tail_products<KEY, TAIL_PITCH, TAIL_STEPS>(dots, tails(), key_tails);
            meet();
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
    }

    TOPK_DEVICE void sum(u32 half) const {
        float totals[VALUE / 2 / 8][4] = {};
        Roster<CELLS, WARPGROUP> roster(staging);
        const Loader<KEY, CELLS, WARPGROUP> loader(call, roster);
        // The first turns only start loads, and the last two only sum.
        TOPK_NO_UNROLL
        for (i32 tile = -i32(staging.ahead); tile < 2 || roster.live(tile - 2) > 0; ++tile) {
            roster.reach<2>(call, HEADS, tile + staging.ahead + staging.prefetch + 1, most(tile - 2, 0));
            if (tile >= 0) {
                loader.await_oldest();
                if (staging.converts) {
                    warp_sync(); // the row's other lanes have seen their copies land
                    loader.convert(tile);
                    warp_sync(); // and have read them
                    loader.start(tile + staging.ahead);
                }
                if (roster.loader() == 0) roster.census().live[tile % 4] = roster.live(tile);
                publish_tile();
                meet();
                if (tile >= 2) add_values(tile - 2, half, totals);
                group_sync(LOADERS, SUMMERS); // no summer still reads the tile that the next loads replace
            }
            if (tile < 0 || !staging.converts) loader.start(tile + staging.ahead);
        }
        const PartSum sums[2] = {sum_of(0), sum_of(1)};
        put_totals(Task(call, HEADS), first_head(), half * (VALUE / 2), totals, sums);
    }

    TOPK_DEVICE void add_values(u32 tile, u32 half, float (&totals)[VALUE / 2 / 8][4]) const {
        const float factors[2] = {factor_of(tile, 0), factor_of(tile, 1)};
        shrink(totals, factors);
        start_value_products<KEY, WEIGHT_PITCH, CELLS / 16>(
            totals, tile_at(tile) + tile_offset<KEY>(0, VALUE / 8),
            tile_at(tile) + half * tile_offset<KEY>(0, VALUE / 2 / 8));
        await_products(totals);
    }
};

} // namespace
} // namespace ggml_topk
