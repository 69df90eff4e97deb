// Brings the rows of a roster's cells into shared memory, a tile at a time and ahead of their use.
//
// Each warp owns a few rows of every tile. cp.async copies `f16` rows straight into a swizzled tile, and any
// other row to a staging buffer. The same warp converts it, so a warp barrier suffices between copying and
// converting. A card without cp.async fills a tile straight from the cache.
#pragma once

#include "roster.h"

namespace ggml_topk {
namespace {

// A tile has CELLS rows, with room for KEY halves each. A row has that many, or VALUE. Each lane looks after
// one row of one side: side 0 is the keys, and side 1 the values, if they are an array of their own.
template <u32 KEY, u32 VALUE, u32 CELLS, u32 FIRST = 0> class Loader {
public:
    TOPK_DEVICE Loader(const Roster<CELLS, FIRST>& roster, u32 sides)
        : pipeline(roster.call.pipeline), formats(roster.call.cells.shape.formats), roster(roster),
          sides(sides) {}

    // Where the cache has this lane's row of a tile. Rows past the roster's end repeat its last cell, so that
    // their weights of zero never multiply a NaN.
    TOPK_DEVICE const char* locate(u32 tile) const {
        const u32 entry = roster.cells(tile)[least(own_row(), roster.live(tile) - 1)];
        const u32 which = entry >> 31, cell = entry & ~(1u << 31);
        const ListState::Rows rows = roster.state().caches[which][own_side()];
        if (!TOPK_RARELY(pipeline.has_pages)) return advance(rows.start, cell, rows.stride);
        const Cache& cache = roster.call.cells.lists[which].cache;
        return rows.start + Place::unpacked(cache.pages, cell).offset(cache.sides[own_side()], 0, 0);
    }

    // Starts to copy located rows of halves into a tile, which nothing may still read.
    TOPK_DEVICE void copy(u32 tile, const char* located) const {
        share_out(located, [&](u32 side, u32 row, u32 octet, const char* source) {
            const bool has_rope = KEY > VALUE && formats[side].size > VALUE && octet < 8;
            char* const to = tile_at(tile, side) + Swizzled<KEY>::offset(row, octet);
            TOPK_UNROLL
            for (u32 first = 0; first < KEY / 8; first += COPIERS)
                if (first < VALUE / 8 || has_rope)
                    cp_async<16>(to + Swizzled<KEY>::offset(0, first), source + 16 * octet + 16 * first);
        });
    }

    // The same without cp.async. All of a side's loads are in flight before the first is stored.
    TOPK_DEVICE void copy_now(const char* located) const {
        share_out(located, [&](u32 side, u32 row, u32 octet, const char* source) {
            const u32 last = formats[side].size / 8 - COPIERS;
            Vec128 halves[KEY / 8 / COPIERS];
            TOPK_UNROLL
            for (u32 i = 0; i < KEY / 8 / COPIERS; ++i)
                halves[i] =
                    load_global(source + 16 * (octet + (i * COPIERS < VALUE / 8 ? i * COPIERS : last)));
            char* const to = tile_at(0, side) + Swizzled<KEY>::offset(row, octet);
            TOPK_UNROLL
            for (u32 i = 0; i < KEY / 8 / COPIERS; ++i)
                *reinterpret_cast<Vec128*>(to + Swizzled<KEY>::offset(0, i * COPIERS)) = halves[i];
        });
    }

    // Starts to copy rows of another type to the staging buffer. They are aligned to four bytes only, so each
    // is copied from the start of its first vector of sixteen, and its last few words singly.
    TOPK_DEVICE void stage(u32 tile, const char* located) const {
        const u32 skew = uintptr_t(located) % 16, bytes = pipeline.staged_bytes[own_side()];
        share_out(located - skew, [&](u32 side, u32 row, u32 copier, const char* source) {
            char* const to = staging_row(tile, side, row) + 16 * copier;
            TOPK_UNROLL
            for (u32 first = 0; first < KEY / 8; first += COPIERS)
                if (i32(first) < i32(pipeline.staged_bytes[side] / 16 - copier))
                    cp_async<16>(to + 16 * first, source + 16 * copier + 16 * first);
        });
        TOPK_UNROLL
        for (u32 words = 0; words < 2; ++words) {
            const u32 at = bytes / 16 * 16 + 4 * (sharer() + words * sharers());
            if (bytes > 0 && at < skew + bytes)
                cp_async<4>(staging_row(tile, own_side(), own_row()) + at, located - skew + at);
        }
    }

    // Asks L2 for located rows of up to a byte and a bit for each number.
    TOPK_DEVICE void prefetch_rows(const char* located) const {
        for (u32 turn = 0; turn < 2; ++turn)
            prefetch(located + least(64 * (sharer() + turn * sharers()), formats[own_side()].bytes - 1));
    }

    // Fills this warp's rows of a tile from the staging buffer. A lane takes a block of 32 numbers at a time.
    TOPK_DEVICE void convert(u32 tile, const char* located) const {
        const RowFormat& format = formats[own_side()];
        const u32 row = own_row(), blocks = sharer() < sharers() ? format.size / 32 : 0;
        const char* const staged = staging_row(tile, own_side(), row) + uintptr_t(located) % 16;
        char* const to = tile_at(tile, own_side());
        with_key_type(format.kind, [&](auto type) {
            constexpr bool IS_F32 = std::is_same_v<decltype(type), Plain<F32>>;
            const char* const from = IS_F32 || !has_cp_async() ? located : staged;
            TOPK_NO_UNROLL
            for (u32 block = sharer(); block < blocks; block += sharers()) {
                const u32 first = Swizzled<KEY>::offset(row, 4 * block);
                const auto put = [&](u32 octet, Vec128 halves) {
                    // A number that overflows becomes NaN, which `write_output` sees. A logit of -inf would
                    // pass unseen.
                    if constexpr (IS_F32 || std::is_same_v<decltype(type), Plain<Bf16>>)
                        for (u32& pair : halves.word) pair = fma_halves(pair, 0, pair);
                    *reinterpret_cast<Vec128*>(to + Swizzled<KEY>::moved(first, 0, octet)) = halves;
                };
                // A load from the cache would wait for the store before it.
                Vec128 held[4];
                each_octet(type, from, block, [&](u32 octet, Vec128 halves) {
                    has_cp_async() ? put(octet, halves) : void(held[octet] = halves);
                });
                TOPK_UNROLL
                for (u32 octet = 0; octet < 4; ++octet)
                    if (!has_cp_async()) put(octet, held[octet]);
            }
        });
    }

private:
    // A warp's rows, and the lanes that copy one together.
    static constexpr u32 ROWS = CELLS * WARP / LOADER_THREADS, COPIERS = ROWS % 4 ? 16 : 8;

    const Pipeline& pipeline;
    const RowFormat* formats;
    const Roster<CELLS, FIRST>& roster;
    const u32 sides;

    // Hopper's loaders have no registers for what the compiler would hoist out of their loop.
    TOPK_DEVICE u32 loader() const { return FIRST > 0 ? opaque(roster.loader) : roster.loader; }
    TOPK_DEVICE u32 lane() const { return loader() % WARP; }
    TOPK_DEVICE u32 first_row() const { return loader() / WARP * ROWS; }
    TOPK_DEVICE u32 own_row() const { return first_row() + lane() % ROWS; }
    TOPK_DEVICE u32 own_side() const { return sides == 2 && lane() >= WARP / 2; }
    // The lanes that look after the same row, and this one's place among them.
    TOPK_DEVICE u32 sharers() const { return WARP / ROWS >> (sides - 1); }
    TOPK_DEVICE u32 sharer() const { return (lane() - own_side() * (WARP / 2)) / ROWS; }

    // Calls `visit(side, row, copier, address)`, with neighbouring lanes on the same row, so that they ask
    // for whole lines.
    template <class Visit> TOPK_DEVICE void share_out(const char* located, Visit visit) const {
        TOPK_UNROLL
        for (u32 side = 0; side < 2; ++side) {
            if (side == sides) break;
            TOPK_UNROLL
            for (u32 first = 0; first < ROWS; first += WARP / COPIERS) {
                const u32 row = first + lane() / COPIERS, owner = row + side * (WARP / 2);
                const u64 address = warp_read_wide(uintptr_t(located), owner);
                visit(side, first_row() + row, lane() % COPIERS, reinterpret_cast<const char*>(address));
            }
        }
    }

    TOPK_DEVICE char* tile_at(u32 tile, u32 side) const {
        return roster.memory + pipeline.tiles.offsets[side] + turn_of(pipeline.tiles, tile);
    }

    TOPK_DEVICE char* staging_row(u32 tile, u32 side, u32 row) const {
        return roster.memory + pipeline.staging.offsets[side] + turn_of(pipeline.staging, tile) +
               row * pipeline.staged_pitches[side];
    }
};

} // namespace
} // namespace ggml_topk
