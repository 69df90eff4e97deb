// Brings the rows of a roster's cells into shared memory, a tile at a time and ahead of their use.
//
// Each warp owns a few rows of every tile. cp.async copies `f16` rows straight into a swizzled tile, and any
// other row to a staging buffer, from which it is converted. A card without cp.async fills a tile straight
// from the cache.
#pragma once

#include "roster.h"

namespace ggml_topk {
namespace {

// A tile has rows with room for KEY halves each. A row has that many, or VALUE. THREADS threads share
// a tile, and each looks after one row of one side: side 0 is the keys, and side 1 the values.
template <u32 KEY, u32 VALUE, u32 THREADS, class Roster> class Loader {
    // A warp's rows, the lanes that look after each, and the lanes that copy one together.
    static constexpr u32 ROWS = Roster::CELLS * WARP / THREADS, SHARERS = WARP / ROWS,
                         COPIERS = ROWS % 4 ? 16 : 8;

public:
    // A lane's share of a tile of halves, in registers.
    using Held = Vec128[ROWS * COPIERS / WARP][KEY / 8 / COPIERS];

    TOPK_DEVICE Loader(const Roster& roster, u32 side)
        : pipeline(roster.call.pipeline), format(roster.call.cells.shape.formats[side]), roster(roster),
          side(side) {}

    // Where the cache has this lane's row of a tile. Rows past the roster's end repeat its last cell, so that
    // their weights of zero never multiply a NaN.
    TOPK_DEVICE const char* locate(u32 tile) const {
        const u32 entry = roster.cells(tile)[least(own_row(), roster.live(tile) - 1)];
        const u32 which = entry >> 31, cell = entry & ~(1u << 31);
        const ListState::Rows rows = roster.state().caches[which][side];
        if (!TOPK_RARELY(pipeline.has_pages)) return advance(rows.start, cell, rows.stride);
        const Cache& cache = roster.call.cells.lists[which].cache;
        return rows.start + Place::unpacked(cache.pages, cell).offset(cache.sides[side], 0, 0);
    }

    // Starts to copy located rows of halves into a tile, which nothing may still read.
    TOPK_DEVICE void copy(u32 tile, const char* located) const {
        share_out(located, [&](u32, u32 row, u32 octet, const char* source) {
            const bool has_rope = KEY > VALUE && format.size > VALUE && octet < 8;
            char* const to = tile_at(tile) + Swizzled<KEY>::offset(row, octet);
            TOPK_UNROLL
            for (u32 first = 0; first < KEY / 8; first += COPIERS)
                if (first < VALUE / 8 || has_rope)
                    cp_async<16>(to + Swizzled<KEY>::offset(0, first), source + 16 * octet + 16 * first);
        });
    }

    // The same in two steps, without cp.async.
    TOPK_DEVICE void read(const char* located, Held& held) const {
        share_out(located, [&](u32 turn, u32, u32 octet, const char* source) {
            const u32 last = format.size / 8 - COPIERS;
            TOPK_UNROLL
            for (u32 i = 0; i < KEY / 8 / COPIERS; ++i)
                held[turn][i] =
                    load_global(source + 16 * (octet + (i * COPIERS < VALUE / 8 ? i * COPIERS : last)));
        });
    }

    TOPK_DEVICE void write(const Held& held) const {
        share_out(nullptr, [&](u32 turn, u32 row, u32 octet, const char*) {
            char* const to = tile_at(0) + Swizzled<KEY>::offset(row, octet);
            TOPK_UNROLL
            for (u32 i = 0; i < KEY / 8 / COPIERS; ++i)
                *reinterpret_cast<Vec128*>(to + Swizzled<KEY>::offset(0, i * COPIERS)) = held[turn][i];
        });
    }

    // Starts to copy rows of another type to the staging buffer. If they are skewed, each is copied from the
    // start of its first vector of sixteen, and its last few words singly.
    TOPK_DEVICE void stage(u32 tile, const char* located) const {
        const u32 skew = uintptr_t(located) % 16, bytes = pipeline.staged_bytes[side];
        share_out(located - skew, [&](u32, u32 row, u32 copier, const char* source) {
            char* const to = staging_row(tile, row) + 16 * copier;
            TOPK_UNROLL
            for (u32 first = 0; first < KEY / 8; first += COPIERS)
                cp_async_if(i32(first) < i32(bytes / 16 - copier), to + 16 * first,
                            source + 16 * copier + 16 * first);
        });
        if (!pipeline.skewed) return;
        TOPK_UNROLL
        for (u32 word = 0; word < 6; word += SHARERS) {
            const u32 at = bytes / 16 * 16 + 4 * (word + sharer());
            if (bytes > 0 && at < skew + bytes)
                cp_async<4>(staging_row(tile, own_row()) + at, located - skew + at);
        }
    }

    // Asks L2 for located rows of up to a byte and a bit for each number.
    TOPK_DEVICE void prefetch_rows(const char* located) const {
        for (u32 turn = 0; turn < 2; ++turn)
            prefetch(located + least(64 * (sharer() + turn * SHARERS), format.bytes - 1));
    }

    // Whether `convert` needs located rows: for their skew, or since they are not staged.
    TOPK_DEVICE bool converts_located() const { return pipeline.skewed || pipeline.staged_bytes[side] == 0; }

    // Fills this warp's rows of a tile from the staging buffer.
    TOPK_DEVICE void convert(u32 tile, const char* located) const {
        const char* const staged = staging_row(tile, own_row()) + uintptr_t(located) % 16;
        const u32 blocks = sharer() < SHARERS ? format.size / 32 : 0;
        char* const to = tile_at(tile);
        with_key_type(format.kind, [&](auto type) {
            const char* const from =
                std::is_same_v<decltype(type), Plain<F32>> || !has_cp_async() ? located : staged;
            // If each eight lanes have eight rows, another pair of blocks for each eight keeps loads and
            // stores in different banks.
            if constexpr (constexpr u32 TURNS = KEY / 64 / SHARERS; KEY == VALUE && TURNS > 0) {
                TOPK_NO_UNROLL
                for (u32 turn = 0; turn < TURNS; ++turn) {
                    const u32 pair = TURNS * sharer() + (lane() / 8 + turn) % TURNS;
                    TOPK_UNROLL
                    for (u32 i = 0; i < 2; ++i) convert_block(type, from, 2 * pair + i, to);
                }
            } else {
                TOPK_NO_UNROLL
                for (u32 block = sharer(); block < blocks; block += SHARERS)
                    convert_block(type, from, block, to);
            }
        });
    }

private:
    const Pipeline& pipeline;
    const RowFormat& format;
    const Roster& roster;
    const u32 side;

    // Hopper's loaders, Turing and RDNA3 have no registers for what would be hoisted out of the main loop.
    TOPK_DEVICE u32 loader() const {
        if (Roster::FIRST > 0) return opaque(roster.loader);
        const bool is_tight = mma_kind() == MmaKind::turing || mma_kind() == MmaKind::rdna3;
        return (is_tight ? opaque(roster.loader) : roster.loader) % THREADS;
    }
    TOPK_DEVICE u32 lane() const { return loader() % WARP; }
    TOPK_DEVICE u32 first_row() const { return loader() / WARP * ROWS; }
    TOPK_DEVICE u32 own_row() const { return first_row() + lane() % ROWS; }
    TOPK_DEVICE u32 sharer() const { return lane() / ROWS; }

    template <class Type> TOPK_DEVICE static constexpr bool has_wider_range(Type) {
        return std::is_same_v<Type, Plain<F32>> || std::is_same_v<Type, Plain<Bf16>>;
    }

    // Converts 32 numbers of this lane's row.
    template <class Type>
    TOPK_DEVICE void convert_block(Type type, const char* from, u32 block, char* tile) const {
        const u32 first = Swizzled<KEY>::offset(own_row(), 4 * block);
        const auto put = [&](u32 octet, Vec128 halves) {
            // A number that overflows becomes NaN, which `write_output` sees. A logit of -inf would pass
            // unseen.
            if (has_wider_range(type))
                for (u32& pair : halves.word) pair = fma_halves(pair, 0, pair);
            *reinterpret_cast<Vec128*>(tile + Swizzled<KEY>::moved(first, 0, octet)) = halves;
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

    // Calls `visit(turn, row, copier, address)`, with neighbouring lanes on the same row, so that they ask
    // for whole lines.
    template <class Visit> TOPK_DEVICE void share_out(const char* located, Visit visit) const {
        TOPK_UNROLL
        for (u32 turn = 0; turn < ROWS * COPIERS / WARP; ++turn) {
            const u32 row = turn * (WARP / COPIERS) + lane() / COPIERS;
            const u64 address = warp_read_wide(uintptr_t(located), row);
            visit(turn, first_row() + row, lane() % COPIERS, reinterpret_cast<const char*>(address));
        }
    }

    TOPK_DEVICE char* tile_at(u32 tile) const {
        return roster.memory + pipeline.tiles.offsets[side] + turn_of(pipeline.tiles, tile);
    }

    TOPK_DEVICE char* staging_row(u32 tile, u32 row) const {
        return roster.memory + pipeline.staging.offsets[side] + turn_of(pipeline.staging, tile) +
               row * pipeline.staged_pitches[side];
    }
};

} // namespace
} // namespace ggml_topk
