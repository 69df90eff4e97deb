// Brings a block's tiles of `f16` keys and of the mask into shared memory, ahead of their use.
//
// The keys are a tile ahead and the mask is two, so the keys of a tile that no query sees are never read.
#pragma once

#include "../platform/tensor.h"
#include "group.h"

namespace ggml_topk {
namespace {

constexpr u32 ROW_BYTES = 16 * OCTETS;
// A product has eight columns and gives each lane two, so a strip of two products gives it four.
constexpr u32 STRIP = 16;

// Which cell a row of a tile holds: a lane's four columns are then neighbours.
TOPK_DEVICE u32 cell_in(u32 row) { return (row & ~14u) | (row & 6) << 1 | (row & 8) >> 2; }

TOPK_DEVICE bool is_aligned(const void* address) { return uintptr_t(address) % sizeof(Quad) == 0; }

class Feed {
public:
    char* keys;  // of this tile, at `tile_offset`
    char* terms; // of this tile, with `unseen_term` for a cell that a query does not see
    u32 terms_pitch;
    u32 first_cell, step; // of this block's tiles

    // Waits for the stream's previous kernel.
    TOPK_DEVICE explicit Feed(const Group& group) : group(group), call(group.call), cells(call.tiling.span) {
        const Tiling& tiling = call.tiling;
        terms_pitch = tiling.terms_pitch;
        keys = shared_memory();
        landing = keys + tiling.landing_offset;
        terms = keys + tiling.terms_offsets[0];
        next_terms = keys + tiling.terms_offsets[1];
        later_terms = keys + tiling.terms_offsets[2];

        first_cell = call.first_col + group.part * cells;
        step = tiling.parts * cells;

        // A prefetch reads nothing, so it may come before the wait.
        if (const u32 first = first_cell + thread_index() * step;
            thread_index() < tiling.prefetched_tiles && first + cells <= call.end_col)
            prefetch_run(group.keys() + group.key_offset({0, first}), cells * ROW_BYTES);
        await_previous_kernel();

        longest = 0;
        whole = {0, call.end_col};
        TOPK_NO_UNROLL
        for (u32 query = lane_index(); query < group.queries; query += WARP) {
            const Sight sight = group.sight(query);
            longest = most(longest, sight.cells.start < sight.cells.end ? sight.cells.end : 0);
            const bool copies = sight.terms && is_aligned(sight.terms) && !sight.bits;
            whole = {most(whole.start, sight.cells.start), least(whole.end, copies ? sight.cells.end : 0)};
        }
        longest = warp_max(longest);
        whole = {warp_max(whole.start), warp_min(whole.end)};
        // Waiting to learn whether anyone sees the first tile would cost more than reading it.
        fetch_keys(first_cell);
        fetch_terms(terms, first_cell);
        fetch_terms(next_terms, first_cell + step);
    }

    // Calls `score(first cell, whether any query sees the tile, fetch)` for each tile. It must call `fetch`
    // once, when it suits its warp.
    template <class Score> TOPK_DEVICE void each(Score score) {
        bool seen = true;
        for (u32 first = first_cell; first < call.end_col; first += step) {
            // Past the barrier every thread's copies have landed, and none still reads the last tile.
            await_copies();
            publish_tile();
            const bool next_seen = block_any(sees_any(next_terms));
            exchange(keys, landing);
            score(first, seen, [&] {
                if (next_seen) fetch_keys(first + step);
                fetch_terms(later_terms, first + 2 * step);
            });
            exchange(terms, next_terms);
            exchange(next_terms, later_terms);
            seen = next_seen;
        }
    }

private:
    const Group& group;
    const Scoring& call;
    u32 cells;
    char* landing; // the next tile's keys
    char *next_terms, *later_terms;
    u32 longest;
    Interval whole; // the cells that every query sees, and has aligned vectors of the mask for

    // Sixteen lanes share a key, so a thread has the same row of every strip.
    static_assert(FEW_THREADS == OCTETS * STRIP);
    TOPK_DEVICE static u32 own_row() { return thread_index() / OCTETS; }
    TOPK_DEVICE static u32 own_octet() { return thread_index() % OCTETS; }

    TOPK_DEVICE void fetch_keys(u32 first) const {
        const u32 end = least(first + cells, longest);
        u32 cell = first + cell_in(own_row());
        const char* const start = group.keys() + 16 * own_octet();
        char* to = landing + tile_offset(own_row(), own_octet());
        if (TOPK_RARELY(call.operands.pages)) return fetch_paged(cell, end, start, to);
        const char* from = start + group.key_offset({0, cell});
        for (; cell < end;
             cell += STRIP, from += STRIP * call.operands.key_strides[0], to += STRIP * ROW_BYTES)
            copy_once<16>(to, from);
    }

    TOPK_DEVICE void fetch_paged(u32 cell, u32 end, const char* start, char* to) const {
        constexpr u32 BATCH = 8;
        TOPK_NO_UNROLL
        for (; cell < end; cell += BATCH * STRIP) {
            Group::Place places[BATCH];
            TOPK_UNROLL
            for (u32 i = 0; i < BATCH; ++i) places[i] = group.paged_place(least(cell + i * STRIP, end - 1));
            TOPK_UNROLL
            for (u32 i = 0; i < BATCH; ++i, to += STRIP * ROW_BYTES)
                if (cell + i * STRIP < end) copy_once<16>(to, start + group.key_offset(places[i]));
        }
    }

    // A thread has the same eight cells of every few queries.
    TOPK_DEVICE u32 own_cell() const { return 8 * thread_index() & (cells - 1); }
    TOPK_DEVICE u32 own_query() const { return 8 * thread_index() >> lowest_bit(cells); }
    TOPK_DEVICE u32 query_step() const { return 8 * FEW_THREADS >> lowest_bit(cells); }

    // It makes the score what the pass wants for such a cell: -inf or NaN.
    TOPK_DEVICE u32 unseen_term() const {
        return call.pass == ScorePass::piece && call.operands.visible ? 0xffff : MASKED;
    }

    TOPK_DEVICE void fetch_terms(char* tile, u32 first) const {
        const u32 cell = first + own_cell(), queries = query_step();
        char* const to = tile + 2 * own_cell();
        if (cell >= whole.start && cell + 8 <= whole.end) {
            const i64 stride = queries * call.operands.mask_strides[0];
            const char* from = reinterpret_cast<const char*>(group.terms(own_query()) + cell);
            for (u32 query = own_query(); query < group.queries; query += queries, from += stride)
                copy_once<16>(to + query * terms_pitch, from);
            return;
        }
        TOPK_NO_UNROLL
        for (u32 query = own_query(); query < group.queries; query += queries) {
            const Sight sight = group.sight(query);
            const auto from = [&](u32 bound) { return 0xffu << least(most(bound, cell) - cell, 8u); };
            u32 seen = from(sight.cells.start) & ~from(sight.cells.end) & 0xff;
            if (seen && sight.bits) seen &= sight.bits[cell / 32] >> cell % 32;
            u32 halves[8];
            TOPK_UNROLL
            for (u32 i = 0; i < 8; ++i) halves[i] = seen >> i & 1 ? 0 : unseen_term();
            if (sight.terms) {
                TOPK_UNROLL
                for (u32 i = 0; i < 8; ++i)
                    halves[i] = load_if(seen >> i & 1, sight.terms + cell + i, u16(halves[i]));
                // With `visible`, NaN is kept for the hidden cells.
                TOPK_UNROLL
                for (u32 i = 0; i < 8; ++i)
                    halves[i] =
                        sight.bits && seen >> i & 1 && (halves[i] & 0x7fff) > 0x7c00 ? MASKED : halves[i];
            }
            *reinterpret_cast<Quad*>(to + query * terms_pitch) = {
                halves[0] | halves[1] << 16, halves[2] | halves[3] << 16, halves[4] | halves[5] << 16,
                halves[6] | halves[7] << 16};
        }
    }

    // A thread sees its own copies without a barrier.
    TOPK_DEVICE bool sees_any(const char* tile) const {
        TOPK_NO_UNROLL
        for (u32 query = own_query(); query < group.queries; query += query_step()) {
            const Quad pairs = *reinterpret_cast<const Quad*>(tile + query * terms_pitch + 2 * own_cell());
            // A half that has all these bits is -inf or NaN, and no key changes its score.
            if (~(pairs.word[0] & pairs.word[1] & pairs.word[2] & pairs.word[3]) & MASKED * TWICE)
                return true;
        }
        return false;
    }
};

} // namespace
} // namespace ggml_topk
