// Brings a block's tiles of keys and of the mask into shared memory, ahead of their use.
//
// The keys are a tile ahead and the mask is two, so the keys of a tile that no query sees are never read.
#pragma once

#include "halves.h"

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
    char* keys;  // of this tile, as halves at `tile_offset`
    char* terms; // of this tile, with `unseen_term` for a cell that a query does not see
    u32 terms_pitch;
    bool scaled = false;  // whether this tile has `factors`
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
            prefetch_run(group.keys() + group.key_offset({0, first}), cells * call.form.key_bytes);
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

    // What the sums of this tile's cells are multiplied by.
    TOPK_DEVICE float* factors() const { return shared_at<float>(call.tiling.factors_offset); }

    // Calls `score(first cell, whether any query sees the tile, fetch)` for each tile. It must call `fetch`
    // once, when it suits its warp.
    template <class Score> TOPK_DEVICE void each(Score score) {
        bool seen = true;
        for (u32 first = first_cell; first < call.end_col; first += step) {
            // Past the barrier every thread's copies have landed, and none still reads the last tile.
            await_copies();
            publish_tile();
            const bool next_seen = block_any(sees_any(next_terms));
            if (call.form.key_type == KeyType::f16)
                exchange(keys, landing);
            else if (seen)
                scaled = convert_keys();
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
    char* landing; // the next tile's keys: as `keys` if they are halves, or else packed
    char *next_terms, *later_terms;
    u32 longest;
    Interval whole; // the cells that every query sees, and has aligned vectors of the mask for

    // Sixteen lanes share a key, so a thread has the same row of every strip.
    static_assert(FEW_THREADS == OCTETS * STRIP);
    TOPK_DEVICE static u32 own_row() { return thread_index() / OCTETS; }
    TOPK_DEVICE static u32 own_octet() { return thread_index() % OCTETS; }

    template <u32 BYTES> TOPK_DEVICE void copy_strips(u32 first, u32 at, char* to) const {
        const u32 end = least(first + cells, longest);
        u32 cell = first + cell_in(own_row());
        if (call.operands.pages) return copy_paged<BYTES>(cell, end, at, to);
        const char* from = group.keys() + group.key_offset({0, cell}) + at;
        for (; cell < end;
             cell += STRIP, from += STRIP * call.operands.key_strides[0], to += STRIP * call.form.key_bytes)
            copy_async<BYTES>(to, from);
    }

    template <u32 BYTES> TOPK_DEVICE void copy_paged(u32 cell, u32 end, u32 at, char* to) const {
        constexpr u32 BATCH = 8;
        TOPK_NO_UNROLL
        for (; cell < end; cell += BATCH * STRIP) {
            Group::Place places[BATCH];
            TOPK_UNROLL
            for (u32 i = 0; i < BATCH; ++i) places[i] = group.paged_place(least(cell + i * STRIP, end - 1));
            TOPK_UNROLL
            for (u32 i = 0; i < BATCH; ++i, to += STRIP * call.form.key_bytes)
                if (cell + i * STRIP < end)
                    copy_async<BYTES>(to, group.keys() + group.key_offset(places[i]) + at);
        }
    }

    TOPK_DEVICE void fetch_keys(u32 first) const {
        if (call.form.key_type == KeyType::f16)
            return copy_strips<16>(first, 16 * own_octet(), landing + tile_offset(own_row(), own_octet()));
        TOPK_NO_UNROLL
        for (u32 at = 8 * own_octet(); at < call.form.key_bytes; at += 8 * OCTETS)
            copy_strips<8>(first, at, landing + own_row() * call.form.key_bytes + at);
    }

    // Whether this lane's octet of a key shows that the key may need scaling.
    template <class Type> TOPK_DEVICE static bool is_unusual(Plain<Type> type, const char* key) {
        const float largest = largest_in(type.at(key, own_octet()));
        return !u16(warp_ballot(largest >= 1) >> (lane_index() & OCTETS)) | (largest >= Scaling::LIMIT);
    }
    TOPK_DEVICE static bool is_unusual(F8E4m3, const char*) { return false; }
    template <u32 BITS, bool HAS_MINIMUM, bool UNEVEN>
    TOPK_DEVICE static bool is_unusual(Quantised<BITS, HAS_MINIMUM, UNEVEN> type, const char* key) {
        const u16* block = reinterpret_cast<const u16*>(key + own_octet() / 4 * type.BYTES);
        return most(block[0] & 0x7fffu, block[HAS_MINIMUM] & 0x7fffu) >= HALF_256;
    }

    TOPK_DEVICE static float largest_in(const Octet& octet) {
        float largest = 0;
        for (const float value : octet.value) largest = fmaxf(largest, fabsf(value));
        return largest;
    }

    TOPK_DEVICE const char* landed(u32 first) const {
        return landing + (first + own_row()) * call.form.key_bytes;
    }
    TOPK_DEVICE Quad& converted(u32 first) const {
        return *reinterpret_cast<Quad*>(keys + first * ROW_BYTES + tile_offset(own_row(), own_octet()));
    }

    // Keys that were not fetched are garbage, but only masked cells meet them. Returns whether it filled
    // `factors`.
    TOPK_DEVICE bool convert_keys() const {
        bool unusual = false;
        with_key_type(call.form.key_type, [&](auto type) {
            TOPK_NO_UNROLL
            for (u32 first = 0; first < cells; first += 4 * STRIP) {
                Quad halves[4];
                TOPK_UNROLL
                for (u32 i = 0; i < 4; ++i) {
                    halves[i] = type.halves(landed(first + i * STRIP), own_octet());
                    unusual |= is_unusual(type, landed(first + i * STRIP));
                }
                TOPK_UNROLL
                for (u32 i = 0; i < 4; ++i) converted(first + i * STRIP) = halves[i];
            }
        });
        publish_tile();
        if (!TOPK_RARELY(block_any(unusual))) return false;
        scale_keys();
        return true;
    }

    // Whether a key is scaled depends on it alone, and not on its tile.
    TOPK_DEVICE void scale_keys() const {
        const bool floats = call.form.key_type == KeyType::f32 || call.form.key_type == KeyType::bf16;
        TOPK_NO_UNROLL
        for (u32 first = 0; first < cells; first += STRIP) {
            Octet octet = {};
            with_key_type(call.form.key_type,
                          [&](auto type) { octet = type.at(landed(first), own_octet()); });
            float largest = largest_in(octet);
            TOPK_UNROLL
            for (u32 distance = 1; distance < OCTETS; distance *= 2)
                largest = fmaxf(largest, warp_read_across(largest, distance));
            const Scaling scaling(floats || largest > 65504 ? largest : 1);
            if (scaling.back != 1) converted(first) = scaling.halves(octet);
            if (own_octet() == 0) factors()[first + cell_in(own_row())] = scaling.back;
        }
        publish_tile();
        block_sync();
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
                copy_async<16>(to + query * terms_pitch, from);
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
