// Attention with short keys in a large batch. A block is one warp, whose registers hold all of q and of the
// accumulators for Mma::M heads, so it waits for no other warp and repeats none's softmax.
//
// It has one buffer for keys and one for values, and refills each while it multiplies the other.
#pragma once

#include "../primitives/products.h"
#include "loader.h"
#include "output.h"

namespace ggml_topk {
namespace {

template <u32 SIZE> TOPK_DEVICE void attend_in_one_warp(const AttendCall& call) {
    constexpr u32 CELLS = ONE_WARP_TILE_HALVES / SIZE, STEPS = SIZE / Mma::K;
    const Pipeline& pipeline = call.pipeline;
    Roster<CELLS, WARP> roster(call);
    const auto view = [&](u32 offset) { return TileView<SIZE>{roster.memory, offset, 0, roster.loader}; };

    const Task task = Task::of(call);
    roster.open(task);
    // The heads pass through the tiles. The roster's first barrier comes before any load replaces them.
    task.stage_q<SIZE, SIZE, 2>(roster.memory, 0, WARP / 4, Mma::M);
    warp_fence();
    Products::Operand q[STEPS];
    TOPK_UNROLL
    for (u32 step = 0; step < STEPS; ++step) q[step] = Products::operand(load_a(view(0), 2 * step));

    Mma::C accumulators[SIZE / Mma::N] = {};
    Mma::A p[CELLS / Mma::K] = {};
    Softmax softmax;
    // A turn takes one side of a tile. The first two only start loads.
    TOPK_NO_UNROLL
    for (i32 turn = -2; turn < 0 || roster.live(turn / 2) > 0; ++turn) {
        const u32 next = (turn + 2) / 2, tile = next - 1, side = turn & 1;
        const Loader<SIZE, SIZE, WARP, decltype(roster)> loader(roster, side);
        roster.reach(next + 1, most(next, 1u) - 1);
        if (turn >= 0) {
            cp_async_wait(1);
            warp_sync(); // the other lanes have seen their copies arrive
            if (pipeline.converts)
                loader.convert(tile, loader.converts_located() ? loader.locate(tile) : nullptr);
            warp_fence();
            if (side == 0) {
                Mma::C s[1][CELLS / Mma::N] = {};
                float factors[Mma::ROWS];
                Products::by_rows<STEPS, 1>(s, [&](u32, u32 step) { return q[step]; }, view(0));
                softmax.weigh(call, roster.biases(tile), roster.live(tile), s[0], p, factors);
                rescale(accumulators, factors);
            } else {
                Products::by_columns(accumulators, p, view(pipeline.tiles.offsets[1]));
            }
            warp_fence();
        }
        if (roster.live(next) > 0) {
            const char* const located = loader.locate(next);
            pipeline.converts ? loader.stage(next, located) : loader.copy(next, located);
        }
        cp_async_commit();
    }
    softmax.finish();
    write_output<CELLS>(call, 0, 0, 0, roster.count, accumulators, softmax.heads);
}

} // namespace
} // namespace ggml_topk
