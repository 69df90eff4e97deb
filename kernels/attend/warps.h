// Attention by the products of single warps, on any card, within 48 to 99 KB of shared memory.
//
// All heads of a query read the same cells, so the heads are the rows of each MMA. A block has up to four
// groups of Mma::M heads, and SLICES warps share each group. For each tile:
//  1. S = QK. Each warp multiplies its slice of q, which stays in its A fragments, by that slice of the keys.
//  2. A group's warps add up their S through shared memory, and each works out the same weights P.
//  3. Each adds PV to its slice of the accumulators.
// Any further warps of the block only help to load.
#pragma once

#include "../primitives/products.h"
#include "loader.h"
#include "output.h"

namespace ggml_topk {
namespace {

template <u32 KEY, u32 VALUE, u32 SLICES> class WarpAttention {
public:
    // With 64 heads, every warp multiplies, and only the two of a group have a barrier to add their slices.
    // Otherwise the whole block does: racecheck reports false races when some warps wait at one barrier while
    // others pass another.
    static constexpr bool WIDE = SLICES == 2 && KEY != VALUE;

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
                if (pipeline.converts || !has_cp_async()) {
                    const char* const located = loader.locate(tile);
                    pipeline.converts ? loader.convert(tile, located) : loader.copy_now(located);
                    block_sync();
                }
            }
            roster.reach(next + 1, most(tile, 0));
            const auto load_next = [&] {
                if (roster.live(next) > 0) {
                    const char* const located = loader.locate(next);
                    !has_cp_async()     ? loader.prefetch_rows(located)
                    : pipeline.converts ? loader.stage(next, located)
                                        : loader.copy(next, located);
                }
                cp_async_commit();
            };
            // If WIDE, all warps multiply. Testing that keeps ptxas from hoisting addresses, which would
            // spill.
            const bool attends = tile >= 0 && (multiplies || !WIDE);
            // Two warps that multiply share a scheduler. One loads later, so that they take turns at its
            // tensor core.
            const bool loads_late = WIDE && attends && warp() >= 4;
            if (!loads_late) load_next();
            if (attends)
                attend_to(tile, WIDE || multiplies, [&] {
                    if (loads_late) load_next();
                });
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
    static_assert(sizeof(Mma::C) == sizeof(Vec128), "warps exchange a fragment of S as one vector");

    const AttendCall& call;
    const Pipeline& pipeline;
    Roster<CELLS> roster;
    Products::Operand q[STEPS];
    Mma::C accumulators[COLUMNS] = {};
    Softmax softmax;

    TOPK_DEVICE u32 lane() const { return roster.loader % WARP; }
    TOPK_DEVICE u32 warp() const { return roster.loader / WARP; }
    TOPK_DEVICE u32 group() const { return warp() / SLICES; }
    TOPK_DEVICE u32 slice() const { return warp() % SLICES; }

    TOPK_DEVICE TileView<KEY> view(u32 start, u32 octet) const {
        return {roster.memory, start, octet, lane()};
    }

    // The heads pass through the tiles. The roster's first barrier comes before any load replaces them.
    TOPK_DEVICE void load_q(const Task& task, bool multiplies) {
        constexpr u32 AT_ONCE = WIDE ? 2 : 1;
        task.stage_q<KEY, VALUE, AT_ONCE>(roster.memory, WARP / 8 * AT_ONCE * warp(),
                                          AT_ONCE * LOADER_THREADS / 8, call.block_heads);
        block_sync();
        if (!multiplies) return;
        const TileView<KEY> heads = view(Tile::offset(Mma::M * group(), 0), 2 * slice());
        TOPK_UNROLL
        for (u32 step = 0; step < STEPS; ++step)
            q[step] = Products::operand(load_a(heads, 2 * step * SLICES));
    }

    template <class Interlude> TOPK_DEVICE void attend_to(u32 tile, bool multiplies, Interlude interlude) {
        Mma::C s[1][LOGITS] = {};
        const u32 turn = turn_of(pipeline.tiles, tile);
        if (multiplies) {
            multiply_qk(pipeline.tiles.offsets[0] + turn, s);
            interlude();
            TOPK_UNROLL
            for (u32 i = 0; i < LOGITS; ++i) exchanged(slice(), i) = {s[0][i]};
        }
        if constexpr (WIDE)
            named_barrier(FIRST_QK_GROUP + group(), SLICES * WARP);
        else
            block_sync();
        if (!multiplies) return;
        Mma::A p[CELLS / Mma::K];
        float factors[Mma::ROWS];
        add_slices(s[0]);
        softmax.weigh(call, roster.biases(tile), roster.live(tile), s[0], p, factors);
        rescale(accumulators, factors);
        Products::by_columns(accumulators, p, view(pipeline.tiles.offsets[1] + turn, slice() * COLUMNS));
    }

    // The slices take the steps in turn, so a shorter key shortens each alike.
    TOPK_DEVICE void multiply_qk(u32 keys, Mma::C (&s)[1][LOGITS]) const {
        constexpr u32 VALUE_STEPS = VALUE / Mma::K / SLICES;
        TileView<KEY> rows = view(keys, 2 * slice());
        Products::by_rows<VALUE_STEPS, SLICES>(s, [&](u32, u32 step) { return q[step]; }, rows);
        if constexpr (KEY > VALUE) {
            if (call.cells.shape.formats[0].size == VALUE) return;
            rows.memory += Tile::offset(0, VALUE / 8);
            Products::by_rows<STEPS - VALUE_STEPS, SLICES>(
                s, [&](u32, u32 step) { return q[VALUE_STEPS + step]; }, rows);
        }
    }

    // A fragment of S from one warp of this group.
    struct alignas(16) Exchanged : Mma::C {};
    TOPK_DEVICE Exchanged& exchanged(u32 slice, u32 i) const {
        return (reinterpret_cast<Exchanged*>(roster.memory + pipeline.exchange_offset) +
                group() * SLICES * LOGITS * WARP + lane())[(slice * LOGITS + i) * WARP];
    }

    // Every warp of a group adds in the same order, or in a pair, so all get the same bits.
    TOPK_DEVICE void add_slices(Mma::C (&s)[LOGITS]) const {
        TOPK_UNROLL
        for (u32 i = 0; i < LOGITS; ++i) {
            TOPK_UNROLL
            for (u32 other = 0; other < (SLICES == 2 ? 1 : SLICES); ++other) {
                const Exchanged more = exchanged(SLICES == 2 ? slice() ^ 1 : other, i);
                TOPK_UNROLL
                for (u32 j = 0; j < Mma::ROWS * Mma::COLS; ++j) {
                    float& sum = s[i].at[j / Mma::COLS][j % Mma::COLS];
                    const float term = more.at[j / Mma::COLS][j % Mma::COLS];
                    sum = SLICES > 2 && other == 0 ? term : sum + term;
                }
            }
        }
    }
};

} // namespace
} // namespace ggml_topk
