// Attention with Hopper's wgmma: 64 heads a block, whose values are the start of their keys.
//
// The QK warpgroup keeps most of q in A fragments, which spares shared memory's bandwidth. Two PV warpgroups
// load the tiles, and each keeps half of the accumulators. All three pass one barrier a tile. At barrier n:
//  - tile n is ready for S = QK;
//  - the wgmmas of tile n - 1's S are under way, and its softmax follows;
//  - the weights P of tile n - 2 are ready, and its PV runs during that softmax.
// The 64 RoPE dimensions at the end of a key are not in V, so P reuses their shared memory.
#pragma once

#include "../platform/wgmma.h"
#include "loader.h"
#include "output.h"

namespace ggml_topk {
namespace {

class HopperAttention {
public:
    TOPK_DEVICE explicit HopperAttention(const AttendCall& call) : call(call), pipeline(call.pipeline) {}

    TOPK_DEVICE void run() const {
        if (const u32 warpgroup = uniform(thread_index() / WARPGROUP); warpgroup == 0) {
            set_registers<184>();
            run_qk();
        } else {
            set_registers<160>();
            pipeline.converts ? run_pv<true>(warpgroup - 1) : run_pv<false>(warpgroup - 1);
        }
    }

private:
    static constexpr u32 KEY = 576, VALUE = 512, HEADS = 4 * Mma::M, CELLS = HOPPER_TILE_CELLS;
    static constexpr u32 STEPS = VALUE / Mma::K, ROPE_STEPS = (KEY - VALUE) / Mma::K;
    static_assert(HOPPER_THREADS == WARPGROUP + LOADER_THREADS);
    static_assert(HEADS <= KEY - VALUE, "the weights of eight cells fit their RoPE dimensions");
    using Tile = Swizzled<KEY>;
    using PvRoster = Roster<CELLS, LOADER_THREADS, WARPGROUP>;
    using Accumulators = Mma::C[VALUE / 2 / Mma::N];

    const AttendCall& call;
    const Pipeline& pipeline;

    // Returns the cells of the tile that is ready, which only the PV warpgroups know.
    TOPK_DEVICE static u32 tile_barrier(bool has_cell = false) {
        return named_barrier_count(PIPELINE, HOPPER_THREADS, has_cell);
    }
    TOPK_DEVICE static u32 first_head() { return thread_index() % WARPGROUP / WARP * Mma::M; }
    TOPK_DEVICE static u32 own_head(u32 i) { return first_head() + Mma::row(lane_index(), i); }
    TOPK_DEVICE char* tile_at(u32 tile) const { return shared_memory() + turn_of(pipeline.tiles, tile); }
    TOPK_DEVICE SharedA<16 * KEY> weights_of(u32 tile) const {
        return {tile_at(tile) + Tile::offset(0, VALUE / 8)};
    }
    TOPK_DEVICE SharedA<16 * HEADS> q_rope() const { return {shared_at<char>(pipeline.rope_offset)}; }
    // After the last tile, each head's softmax takes the place of q's RoPE dimensions.
    TOPK_DEVICE SoftmaxState& softmax_of(u32 i) const {
        return shared_at<SoftmaxState>(pipeline.rope_offset)[own_head(i)];
    }
    TOPK_DEVICE float& factor_of(u32 tile, u32 i) const {
        return shared_at<float>(pipeline.exchange_offset)[tile % 2 * HEADS + own_head(i)];
    }

    TOPK_DEVICE void run_qk() const {
        const PvRoster roster(call);
        const bool has_rope = call.cells.shape.formats[0].size == KEY;
        Mma::A q[STEPS], rope[ROPE_STEPS];
        Softmax softmax;
        // The last two tiles are free until the first barrier.
        const u32 staged = turn_of(pipeline.tiles, pipeline.tiles.count - 2);
        const Task task = Task::of(call);
        await_previous_kernel();
        task.stage_q<KEY, VALUE, 2>(shared_at<char>(staged), first_head(), 8, first_head() + Mma::M);
        warp_sync(); // only a fence, as ldmatrix synchronises the lanes too
        const TileView<KEY> heads = {shared_memory(), staged + Tile::offset(first_head(), 0), 0,
                                     lane_index()};
        TOPK_UNROLL
        for (u32 step = 0; step < STEPS + ROPE_STEPS; ++step)
            (step < STEPS ? q[step % STEPS] : rope[step % ROPE_STEPS]) = load_a(heads, 2 * step);
        q_rope().store(rope);
        async_proxy_fence();
        TOPK_NO_UNROLL
        for (u32 tile = 0, next = tile_barrier(); const u32 live = uniform(next); ++tile) {
            Mma::C s[CELLS / Mma::N];
            Mma::A p[CELLS / Mma::K];
            float factors[Mma::ROWS];
            const auto weights = weights_of(tile);
            wgmma_rows<KEY>(s, q, tile_at(tile));
            if (has_rope) wgmma_stored<false, KEY, ROPE_STEPS>(s, q_rope(), weights.start);
            next = tile_barrier();
            wgmma_wait(s);
            softmax.weigh(call, roster.biases(tile), live, s, p, factors);
            named_barrier(FIRST_QK_GROUP,
                          WARPGROUP); // no warp still reads the RoPE dimensions that P replaces
            weights.store(p);
            for (u32 i = 0; i < Mma::ROWS; ++i) factor_of(tile, i) = factors[i];
            async_proxy_fence();
        }
        softmax.finish();
        for (u32 i = 0; i < Mma::ROWS; ++i) softmax_of(i) = softmax.heads[i];
        tile_barrier();
    }

    template <bool CONVERTS> TOPK_DEVICE void run_pv(u32 half) const {
        PvRoster roster(call);
        const Loader<KEY, VALUE, LOADER_THREADS, PvRoster> loader(roster, 0);
        // Two tiles of halves are in flight, but there is room to stage only one of another type.
        const char* located = nullptr;
        const auto look_ahead = [&](i32 tile) {
            if (CONVERTS && tile >= -1 && roster.live(tile + 1))
                loader.stage(tile + 1, located = loader.locate(tile + 1));
            if (CONVERTS) cp_async_commit();
            roster.reach(tile + 3, most(tile - 1, 0));
            if (!CONVERTS) located = roster.live(tile + 2) ? loader.locate(tile + 2) : nullptr;
        };
        const auto copy_ahead = [&](i32 tile) {
            if (!CONVERTS && roster.live(tile + 2)) loader.copy(tile + 2, located);
            if (!CONVERTS) cp_async_commit();
        };
        const auto hand_over = [&](u32 tile) {
            cp_async_wait(CONVERTS ? 0 : 1);
            if (CONVERTS && roster.live(tile)) {
                warp_sync(); // the row's other lanes have seen their copies arrive
                loader.convert(tile, located);
            }
            async_proxy_fence();
            tile_barrier(roster.loader < roster.live(tile));
        };

        roster.open(Task::of(call));
        TOPK_NO_UNROLL
        for (i32 tile = -2; tile < 2; ++tile) {
            if (tile >= 0) hand_over(tile);
            look_ahead(tile);
            copy_ahead(tile);
        }
        Accumulators accumulators = {};
        TOPK_NO_UNROLL
        for (u32 tile = 2; roster.live(tile - 2) > 0; ++tile) {
            hand_over(tile);
            const float factors[Mma::ROWS] = {factor_of(tile - 2, 0), factor_of(tile - 2, 1)};
            const auto weights = weights_of(tile - 2);
            const char* const values = tile_at(tile - 2) + half * Tile::offset(0, VALUE / 2 / 8);
            rescale(accumulators, factors);
            wgmma_stored<true, KEY, CELLS / Mma::K>(accumulators, weights, values);
            look_ahead(tile);
            wgmma_wait(accumulators);
            named_barrier(LOADERS, LOADER_THREADS); // no PV warp still reads the tile that is replaced next
            copy_ahead(tile);
        }
        const SoftmaxState softmax[Mma::ROWS] = {softmax_of(0), softmax_of(1)};
        write_output<CELLS>(call, roster.loader / WARP, first_head(), half * (VALUE / 2), roster.count,
                            accumulators, softmax);
    }
};

} // namespace
} // namespace ggml_topk
