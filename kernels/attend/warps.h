// Attention by the products of single warps, on any card, within 48 to 99 KB of shared memory.
//
// All heads of a query read the same cells, so the heads are the rows of each MMA. A block has up to four
// groups of Mma::M heads, and SLICES warps share each group. For each tile:
//  1. S = QK. Each warp multiplies its slice of q, which stays in its A fragments, by that slice of the keys.
//  2. A group's warps add up their S through shared memory, and each works out the same weights P.
//  3. Each adds PV to its slice of the accumulators.
// Any further warps of the block only load.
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
        const bool multiplies = Mma::M * group() < call.block_heads;
        const Task task = Task::of(call);
        roster.open(task);
        load_q(task, multiplies);
        // The first turns only start loads.
        TOPK_NO_UNROLL
        for (i32 tile = -i32(pipeline.ahead); tile < 0 || roster.live(tile) > 0; ++tile) {
            const u32 next = tile + pipeline.ahead;
            if (tile >= 0) finish_load(tile);
            roster.reach(next + 1, most(tile, 0));
            start_load(next);
            // If WIDE, all warps multiply. Testing that keeps ptxas from hoisting addresses, which would
            // spill.
            if (tile < 0 || (WIDE && !multiplies)) continue;
            Mma::C s[1][LOGITS] = {};
            if (WIDE || multiplies) multiply_qk(tile, s);
            add_slices(s[0], WIDE || multiplies);
            if (WIDE || multiplies) multiply_pv(tile, s[0]);
        }
        block_sync(); // the accumulators take the place of the tiles
        if (!multiplies) return;
        softmax.finish();
        const u32 own = warp_index(); // read again, as Turing has no register to keep it
        write_output<CELLS>(call, own, Mma::M * (own / SLICES), own % SLICES * (VALUE / SLICES), roster.count,
                            accumulators, softmax.heads);
    }

private:
    using Tile = Swizzled<KEY>;
    static constexpr u32 CELLS = WARP_TILE_CELLS, STEPS = KEY / Mma::K / SLICES;
    // A warp's C fragments: of S, and of its slice of the values.
    static constexpr u32 LOGITS = CELLS / Mma::N, COLUMNS = VALUE / Mma::N / SLICES;
    static_assert(sizeof(Mma::C) == sizeof(Vec128), "warps exchange a fragment of S as one vector");

    // Long keys hold their values. With short ones, each half of the block has a side.
    static constexpr u32 SIDES = KEY > VALUE ? 1 : 2;
    using SideLoader = Loader<KEY, VALUE, LOADER_THREADS / SIDES, Roster<CELLS>>;

    const AttendCall& call;
    const Pipeline& pipeline;
    Roster<CELLS> roster;
    typename SideLoader::Held held = {};
    Products::Operand q[STEPS];
    Mma::C accumulators[COLUMNS] = {};
    Softmax softmax;

    TOPK_DEVICE u32 lane() const { return roster.loader % WARP; }
    TOPK_DEVICE u32 warp() const { return roster.loader / WARP; }
    TOPK_DEVICE u32 group() const { return warp() / SLICES; }
    TOPK_DEVICE u32 slice() const { return warp() % SLICES; }

    TOPK_DEVICE u32 tile_offset(u32 tile, u32 side) const {
        return pipeline.tiles.offsets[side] + turn_of(pipeline.tiles, tile);
    }
    TOPK_DEVICE TileView<KEY> view(u32 start, u32 octet) const {
        return {roster.memory, start, octet, lane()};
    }

    TOPK_DEVICE u32 side() const { return SIDES == 2 && roster.loader >= LOADER_THREADS / 2; }
    // Whether the next tile of halves waits in registers. Only Turing's MMA leaves enough.
    TOPK_DEVICE static bool holds_next() { return mma_kind() == MmaKind::turing && !WIDE; }

    TOPK_DEVICE void start_load(u32 tile) {
        if (const SideLoader loader(roster, side()); roster.live(tile) > 0) {
            const char* const located = loader.locate(tile);
            if (has_cp_async())
                pipeline.converts ? loader.stage(tile, located) : loader.copy(tile, located);
            else
                holds_next() && !pipeline.converts ? loader.read(located, held)
                                                   : loader.prefetch_rows(located);
        }
        cp_async_commit();
    }

    TOPK_DEVICE void finish_load(u32 tile) {
        const SideLoader loader(roster, side());
        const bool locates = pipeline.converts ? loader.converts_located() : !has_cp_async() && !holds_next();
        const char* const located = locates ? loader.locate(tile) : nullptr;
        cp_async_wait(pipeline.ahead - 1);
        block_sync(); // this tile has arrived, and no warp still reads the last
        if (pipeline.converts) {
            loader.convert(tile, located);
        } else if (has_cp_async()) {
            return;
        } else {
            if (!holds_next()) loader.read(located, held);
            loader.write(held);
        }
        block_sync();
    }

    // The heads pass through the tiles, which on Turing hold only half of 64. The roster's first barrier
    // comes before any load replaces them.
    TOPK_DEVICE void load_q(const Task& task, bool multiplies) {
        constexpr u32 AT_ONCE = WIDE ? 2 : 1;
        const u32 turns = WIDE && !has_cp_async() ? 2 : 1, own_turn = turns == 2 ? warp() / 4 : 0;
        char* const tile = roster.memory - own_turn * Tile::offset(2 * Mma::M, 0);
        TOPK_UNROLL
        for (u32 turn = 0; turn < turns; ++turn) {
            if (turn > 0) block_sync();
            if (turn == own_turn)
                task.stage_q<KEY, VALUE, AT_ONCE>(tile, WARP / 8 * AT_ONCE * warp(),
                                                  AT_ONCE * LOADER_THREADS / 8, call.block_heads);
            block_sync();
            if (!multiplies || turn != own_turn) continue;
            const TileView<KEY> heads = view(Tile::offset(Mma::M * (group() - 2 * turn), 0), 2 * slice());
            TOPK_UNROLL
            for (u32 step = 0; step < STEPS; ++step)
                q[step] = Products::operand(load_a(heads, 2 * step * SLICES));
        }
    }

    TOPK_DEVICE void multiply_pv(u32 tile, Mma::C (&s)[LOGITS]) {
        Mma::A p[CELLS / Mma::K];
        float factors[Mma::ROWS];
        softmax.weigh(call, roster.biases(tile), roster.live(tile), s, p, factors);
        rescale(accumulators, factors);
        Products::by_columns(accumulators, p, view(tile_offset(tile, 1), slice() * COLUMNS));
    }

    // The slices take the steps in turn, so a shorter key shortens each alike.
    TOPK_DEVICE void multiply_qk(u32 tile, Mma::C (&s)[1][LOGITS]) const {
        constexpr u32 VALUE_STEPS = VALUE / Mma::K / SLICES;
        TileView<KEY> rows = view(tile_offset(tile, 0), 2 * slice());
        Products::by_rows<VALUE_STEPS, SLICES>(s, [&](u32, u32 step) { return q[step]; }, rows);
        if constexpr (KEY > VALUE) {
            if (call.cells.shape.formats[0].size == VALUE) return;
            rows.memory += Tile::offset(0, VALUE / 8);
            Products::by_rows<STEPS - VALUE_STEPS, SLICES>(
                s, [&](u32, u32 step) { return q[VALUE_STEPS + step]; }, rows);
        }
    }

    // The fragments that a warp exchanges at once. Cards with no MMA have the least shared memory.
    TOPK_DEVICE static u32 at_once() { return mma_kind() == MmaKind::none ? LOGITS / 2 : LOGITS; }

    // A fragment of S from one warp of this group.
    struct alignas(16) Exchanged : Mma::C {};
    TOPK_DEVICE Exchanged& exchanged(u32 slice, u32 i) const {
        return (reinterpret_cast<Exchanged*>(roster.memory + pipeline.exchange_offset) +
                group() * SLICES * at_once() * WARP + lane())[(slice * at_once() + i % at_once()) * WARP];
    }

    // Every warp of a group adds in the same order, or in a pair, so all get the same bits.
    TOPK_DEVICE void add_slices(Mma::C (&s)[LOGITS], bool multiplies) const {
        TOPK_UNROLL
        for (u32 first = 0; first < LOGITS; first += at_once()) {
            if (first > 0) block_sync();
            TOPK_UNROLL
            for (u32 i = first; i < first + at_once(); ++i)
                if (multiplies) exchanged(slice(), i) = {s[i]};
            if (WIDE && has_cp_async())
                named_barrier(FIRST_QK_GROUP + group(), SLICES * WARP);
            else
                block_sync();
            TOPK_UNROLL
            for (u32 i = first; i < first + at_once(); ++i)
                if (multiplies) add_exchanged(s[i], i);
        }
    }

    TOPK_DEVICE void add_exchanged(Mma::C& own, u32 i) const {
        TOPK_UNROLL
        for (u32 other = 0; other < (SLICES == 2 ? 1 : SLICES); ++other) {
            const Exchanged more = exchanged(SLICES == 2 ? slice() ^ 1 : other, i);
            TOPK_UNROLL
            for (u32 j = 0; j < Mma::ROWS * Mma::COLS; ++j) {
                float& sum = own.at[j / Mma::COLS][j % Mma::COLS];
                const float term = more.at[j / Mma::COLS][j % Mma::COLS];
                sum = SLICES > 2 && other == 0 ? term : sum + term;
            }
        }
    }
};

} // namespace
} // namespace ggml_topk
