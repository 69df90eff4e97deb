// Attention with the MMAs of single warps, from sm_80, within 99 KB of shared memory.
//
// All heads of a query read the same cells, so the heads are the rows of each MMA. A block has up to four
// groups of sixteen heads, and SLICES warps share each group. For each tile:
//  1. S = QK. Each warp multiplies its slice of q, which stays in its A fragments, by that slice of the keys.
//  2. A group's warps add up their S through shared memory, and each works out the same weights P.
//  3. Each adds PV to its slice of the accumulators.
// Any further warps of the block only help to load.
#pragma once

#include "loader.h"
#include "output.h"

namespace ggml_topk {
namespace {

template <u32 KEY, u32 VALUE, u32 SLICES> class WarpAttention {
public:
    TOPK_DEVICE explicit WarpAttention(const AttendCall& call)
        : call(call), pipeline(call.pipeline), roster(call) {}

    TOPK_DEVICE void run() {
        const Loader<KEY, VALUE, CELLS> loader(roster, KEY > VALUE ? 1 : call.cells.shape.sides);
        const bool multiplies = Mma::M * group() < call.block_heads;
        const Task task = Task::of(call);
        roster.open(task);
        load_q(task, multiplies);
        // The first turns only start loads.
        TOPK_NO_UNROLL
        for (i32 tile = -i32(pipeline.ahead); tile < 0 || roster.live(tile) > 0; ++tile) {
            const u32 next = tile + pipeline.ahead;
            if (tile >= 0) {
                cp_async_wait(pipeline.ahead - 1);
                block_sync(); // this tile has arrived, and no warp still reads the last
                if (pipeline.converts) {
                    loader.convert(tile, loader.locate(tile));
                    block_sync();
                }
            }
            roster.reach(next + 1, most(tile, 0));
            const auto load_next = [&] {
                if (roster.live(next) > 0) {
                    const char* const located = loader.locate(next);
                    pipeline.converts ? loader.stage(next, located) : loader.copy(next, located);
                }
                cp_async_commit();
            };
            // Two warps that multiply share a scheduler. One loads later, so that they take turns at its
            // tensor core.
            const bool attends = tile >= 0 && multiplies, loads_late = WIDE && attends && warp() >= 4;
            if (!loads_late) load_next();
            if (attends)
                attend_to(tile, [&] {
                    if (loads_late) load_next();
                });
            if (!WIDE && tile >= 0 && !multiplies) slices_barrier(); // with those that add their slices
        }
        prefetch_next_block(call, roster.loader, LOADER_THREADS);
        block_sync(); // the accumulators take the place of the tiles
        if (!multiplies) return;
        softmax.finish();
        write_output<CELLS>(call, warp(), Mma::M * group(), slice() * (VALUE / SLICES), roster.count,
                            accumulators, softmax.heads);
    }

private:
    using Tile = Swizzled<KEY>;
    static constexpr u32 CELLS = WARP_TILE_CELLS, STEPS = KEY / Mma::K / SLICES;
    // A warp's C fragments: of S, and of its slice of the values.
    static constexpr u32 LOGITS = CELLS / Mma::N, COLUMNS = VALUE / Mma::N / SLICES;
    static_assert(Mma::M == 16 && Mma::N == 8 && Mma::K == 16,
                  "one ldmatrix loads an A fragment, or two of B");
    static_assert(sizeof(Mma::C) == sizeof(Vec128), "warps exchange a fragment of S as one vector");
    // With 64 heads, every warp multiplies, and only the two of a group have a barrier to add their slices.
    // Otherwise the whole block does: racecheck reports false races when some warps wait at one barrier while
    // others pass another.
    static constexpr bool WIDE = SLICES == 2 && KEY != VALUE;

    const AttendCall& call;
    const Pipeline& pipeline;
    Roster<CELLS> roster;
    Mma::A q[STEPS];
    Mma::C accumulators[COLUMNS] = {};
    Softmax softmax;

    TOPK_DEVICE static void slices_barrier() { block_sync(); }
    TOPK_DEVICE u32 lane() const { return roster.loader % WARP; }
    TOPK_DEVICE u32 warp() const { return roster.loader / WARP; }
    TOPK_DEVICE u32 group() const { return warp() / SLICES; }
    TOPK_DEVICE u32 slice() const { return warp() % SLICES; }

    // The heads pass through the tiles. The roster's first barrier comes before any load replaces them.
    TOPK_DEVICE void load_q(const Task& task, bool multiplies) {
        constexpr u32 AT_ONCE = WIDE ? 2 : 1;
        task.stage_q<KEY, VALUE, AT_ONCE>(roster.memory, 4 * AT_ONCE * warp(), AT_ONCE * LOADER_THREADS / 8,
                                          call.block_heads);
        block_sync();
        if (!multiplies) return;
        const u32 own = Tile::for_a(lane(), Mma::M * group(), 2 * slice());
        TOPK_UNROLL
        for (u32 step = 0; step < STEPS; ++step)
            q[step] = load_a(roster.memory + Tile::moved(own, 0, 2 * step * SLICES));
    }

    template <class Interlude> TOPK_DEVICE void attend_to(u32 tile, Interlude interlude) {
        Mma::C s[LOGITS] = {};
        Mma::A p[CELLS / Mma::K];
        float factors[Mma::ROWS];
        const u32 turn = turn_of(pipeline.tiles, tile);
        multiply_qk(pipeline.tiles.offsets[0] + turn, s);
        interlude();
        add_slices(s);
        softmax.weigh(call, roster.biases(tile), roster.live(tile), s, p, factors);
        rescale(accumulators, factors);
        multiply_pv(pipeline.tiles.offsets[1] + turn, p);
    }

    // The slices take the steps in turn, so a shorter key shortens each alike.
    TOPK_DEVICE void multiply_qk(u32 keys, Mma::C (&s)[LOGITS]) const {
        const u32 own = keys + Tile::for_b(lane(), 0, 2 * slice());
        TOPK_UNROLL
        for (u32 step = 0; step < STEPS; ++step) {
            if (Mma::K * step * SLICES == VALUE && call.cells.shape.formats[0].size == VALUE) break;
            TOPK_UNROLL
            for (u32 i = 0; i < LOGITS; i += 2)
                mma_two(s + i, q[step],
                        load_b(roster.memory + Tile::moved(own, Mma::N * i, 2 * step * SLICES)));
        }
    }

    // Every warp of a group adds in the same order, or in a pair, so all get the same bits.
    TOPK_DEVICE void add_slices(Mma::C (&s)[LOGITS]) const {
        struct alignas(16) Exchanged : Mma::C {};
        Exchanged* const all = reinterpret_cast<Exchanged*>(roster.memory + pipeline.exchange_offset) +
                               group() * SLICES * LOGITS * WARP + lane();
        const auto place = [&](u32 slice, u32 i) -> Exchanged& { return all[(slice * LOGITS + i) * WARP]; };
        TOPK_UNROLL
        for (u32 i = 0; i < LOGITS; ++i) place(slice(), i) = {s[i]};
        WIDE ? named_barrier(FIRST_QK_GROUP + group(), SLICES * WARP) : slices_barrier();
        TOPK_UNROLL
        for (u32 i = 0; i < LOGITS; ++i) {
            TOPK_UNROLL
            for (u32 other = 0; other < (SLICES == 2 ? 1 : SLICES); ++other) {
                const Exchanged more = place(SLICES == 2 ? slice() ^ 1 : other, i);
                TOPK_UNROLL
                for (u32 j = 0; j < Mma::ROWS * Mma::COLS; ++j) {
                    float& sum = s[i].at[j / Mma::COLS][j % Mma::COLS];
                    const float term = more.at[j / Mma::COLS][j % Mma::COLS];
                    sum = SLICES > 2 && other == 0 ? term : sum + term;
                }
            }
        }
    }

    TOPK_DEVICE void multiply_pv(u32 values, const Mma::A (&p)[CELLS / Mma::K]) {
        const u32 own = values + Tile::for_a(lane(), 0, slice() * COLUMNS);
        TOPK_UNROLL
        for (u32 step = 0; step < CELLS / Mma::K; ++step) {
            TOPK_UNROLL
            for (u32 i = 0; i < COLUMNS; i += 2)
                mma_two(accumulators + i, p[step],
                        load_b<true>(roster.memory + Tile::moved(own, Mma::K * step, i)));
        }
    }
};

} // namespace
} // namespace ggml_topk
