// Brings a block's tiles of keys and of the mask into shared memory, ahead of their use.
//
// The keys are a tile ahead and the mask is two, so the keys of a tile that no query sees are never read.
#pragma once

#include "../platform/tensor.h"
#include "../primitives/warp.h"
#include "group.h"

namespace ggml_topk {
namespace {

constexpr u32 ROW_BYTES = 2 * KEY_VALUES;
// A product has eight columns and gives each lane two, so a strip of two products gives it four.
constexpr u32 STRIP = 16;

// Which cell a row of a tile holds: a lane's four columns are then neighbours.
TOPK_DEVICE u32 cell_in(u32 row) { return (row & ~14u) | (row & 6) << 1 | (row & 8) >> 2; }

TOPK_DEVICE bool is_aligned(const void* address) { return uintptr_t(address) % sizeof(Quad) == 0; }

class Feed {
public:
    char* keys;  // of this tile, as halves at `tile_offset`
    char* terms; // of this tile, with MASKED past each length
    u32 terms_pitch;

    TOPK_DEVICE explicit Feed(const Group& group) : group(group), call(group.call), cells(call.tiling.cells) {
        const Tiling& tiling = call.tiling;
        terms_pitch = tiling.terms_pitch;
        keys = shared_memory();
        landing = keys + tiling.landing_offset;
        terms = keys + tiling.terms_offsets[0];
        next_terms = keys + tiling.terms_offsets[1];
        later_terms = keys + tiling.terms_offsets[2];

        longest = 0;
        whole = call.cols;
        TOPK_NO_UNROLL
        for (u32 query = lane_index(); query < group.queries; query += WARP) {
            const u32 length = group.length(query);
            longest = most(longest, length);
            whole = least(whole, call.operands.mask && is_aligned(group.terms(query)) ? length : 0);
        }
        longest = warp_max(longest);
        whole = warp_min(whole);
        // Waiting to learn whether anyone sees the first tile would cost more than reading it.
        fetch_keys(group.first_cell);
        fetch_terms(terms, group.first_cell);
        fetch_terms(next_terms, group.first_cell + group.step);
    }

    // Calls `score(first cell, whether any query sees the tile, fetch)` for each tile. It must call `fetch`
    // once, when it suits its warp.
    template <class Score> TOPK_DEVICE void each(Score score) {
        bool seen = true;
        for (u32 first = group.first_cell; first < call.cols; first += group.step) {
            // Past the barrier every thread's copies have landed, and none still reads the last tile.
            await_copies();
            publish_tile();
            const bool next_seen = block_any(sees_any(next_terms));
            if (call.key_type == KeyType::f16)
                exchange(keys, landing);
            else if (seen)
                convert_keys();
            score(first, seen, [&] {
                if (next_seen) fetch_keys(first + group.step);
                fetch_terms(later_terms, first + 2 * group.step);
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
    u32 whole; // the cells for which every query has aligned vectors of the mask

    // Sixteen lanes share a key, so a thread has the same row of every strip.
    static_assert(SCORE_THREADS == OCTETS * STRIP);
    TOPK_DEVICE static u32 own_row() { return thread_index() / OCTETS; }
    TOPK_DEVICE static u32 own_octet() { return thread_index() % OCTETS; }

    template <u32 BYTES> TOPK_DEVICE void copy_strips(u32 first, u32 at, char* to) const {
        const u32 end = least(first + cells, longest);
        u32 cell = first + cell_in(own_row());
        const char* from = group.key(cell) + at;
        for (; cell < end;
             cell += STRIP, from += STRIP * call.operands.key_strides[0], to += STRIP * call.key_bytes)
            copy_async<BYTES>(to, from);
    }

    TOPK_DEVICE void fetch_keys(u32 first) const {
        if (call.key_type == KeyType::f16)
            return copy_strips<16>(first, 16 * own_octet(), landing + tile_offset(own_row(), own_octet()));
        TOPK_NO_UNROLL
        for (u32 at = 8 * own_octet(); at < call.key_bytes; at += 8 * OCTETS)
            copy_strips<8>(first, at, landing + own_row() * call.key_bytes + at);
    }

    // Keys that were not fetched are garbage, but only masked cells meet them.
    TOPK_DEVICE void convert_keys() const {
        const u32 row = own_row(), n = own_octet();
        with_key_type(call.key_type, [&](auto type) {
            TOPK_NO_UNROLL
            for (u32 first = 0; first < cells; first += 4 * STRIP) {
                Octet octets[4];
                TOPK_UNROLL
                for (u32 i = 0; i < 4; ++i)
                    octets[i] = type.at(landing + (first + i * STRIP + row) * call.key_bytes, n);
                TOPK_UNROLL
                for (u32 i = 0; i < 4; ++i) {
                    const float* value = octets[i].value;
                    *reinterpret_cast<Quad*>(keys + (first + i * STRIP) * ROW_BYTES + tile_offset(row, n)) = {
                        pack_halves(value[0], value[1]), pack_halves(value[2], value[3]),
                        pack_halves(value[4], value[5]), pack_halves(value[6], value[7])};
                }
            }
        });
        publish_tile();
        block_sync();
    }

    // A thread has the same eight cells of every few queries.
    TOPK_DEVICE u32 own_cell() const { return 8 * thread_index() & (cells - 1); }
    TOPK_DEVICE u32 own_query() const { return 8 * thread_index() >> lowest_bit(cells); }
    TOPK_DEVICE u32 query_step() const { return 8 * SCORE_THREADS >> lowest_bit(cells); }

    TOPK_DEVICE void fetch_terms(char* tile, u32 first) const {
        const u32 cell = first + own_cell(), step = query_step();
        const i64 stride = step * call.operands.mask_strides[0];
        const char* from = reinterpret_cast<const char*>(group.terms(own_query()) + cell);
        char* const to = tile + 2 * own_cell();
        if (cell + 8 <= whole) {
            for (u32 query = own_query(); query < group.queries; query += step, from += stride)
                copy_async<16>(to + query * terms_pitch, from);
            return;
        }
        TOPK_NO_UNROLL
        for (u32 query = own_query(); query < group.queries; query += step) {
            const u32 length = group.length(query);
            Quad pairs = {};
            TOPK_UNROLL
            for (u32 i = 0; i < 8; ++i)
                pairs.word[i / 2] |= u32(group.term(query, cell + i, length)) << i % 2 * 16;
            *reinterpret_cast<Quad*>(to + query * terms_pitch) = pairs;
        }
    }

    // A thread sees its own copies without a barrier.
    TOPK_DEVICE bool sees_any(const char* tile) const {
        TOPK_NO_UNROLL
        for (u32 query = own_query(); query < group.queries; query += query_step()) {
            const Quad pairs = *reinterpret_cast<const Quad*>(tile + query * terms_pitch + 2 * own_cell());
            u32 differences = 0;
            for (const u32 pair : pairs.word) differences |= pair ^ MASKED * 0x10001u;
            if (differences) return true;
        }
        return false;
    }
};

} // namespace
} // namespace ggml_topk
