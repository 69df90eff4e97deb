// Brings the rows of a roster's cells into shared memory, a tile at a time and ahead of their use.
//
// Eight lanes share a row. Rows of halves are copied straight into a tile. Any other row lands as it is, and
// the same eight lanes convert it, so only their own warp has to meet in between.
#pragma once

#include "roster.h"

#include <type_traits>

namespace ggml_topk {
namespace {

constexpr u32 ROW_LANES = 8;

// A tile has CELLS rows, with room for SIZE halves each.
template <u32 SIZE, u32 CELLS, u32 FIRST = 0> class Loader {
public:
    TOPK_DEVICE Loader(const AttendCall& call, const Roster<CELLS, FIRST>& roster)
        : call(call), staging(call.staging), roster(roster) {}

    // Starts a tile's loads. They take over the buffers of an earlier tile, which nothing may still read.
    TOPK_DEVICE void start(u32 tile) const {
        each_row(tile, [&](u32 row, u32 side, const RowFormat& format, const char* source) {
            char* const memory = shared_memory();
            const u32 lane = own_octet();
            if (!staging.converts) {
                char* const to = memory + place_in_tile(tile, side, row);
                TOPK_UNROLL
                for (u32 chunk = 0; chunk < SIZE / 64; ++chunk)
                    if (64 * chunk < format.size)
                        copy_reused<16>(to + chunk * CHUNK_PITCH, source + 16 * lane + 128 * chunk);
            } else if (format.kind != KeyType::f32) {
                // The row is aligned to four bytes only: whole vectors in its middle, and words at its two
                // ends.
                const u32 skew = uintptr_t(source) % 16, end = skew + format.bytes,
                          first_whole = (skew + 15) / 16 * 16;
                char* const to = memory + landing(tile, side, row);
                TOPK_NO_UNROLL
                for (u32 at = first_whole + 16 * lane; at + 16 <= end; at += 16 * ROW_LANES)
                    copy_reused<16>(to + at, source - skew + at);
                const u32 at = (lane < 4 ? skew : end / 16 * 16) + lane % 4 * 4;
                if (at < (lane < 4 ? first_whole : end)) copy_reused<4>(to + at, source - skew + at);
            }
        });
        end_copy_group();
        if (staging.prefetch == 0) return;
        each_row(tile + staging.prefetch, [&](u32, u32, const RowFormat& format, const char* source) {
            TOPK_NO_UNROLL
            for (u32 at = 64 * own_octet(); at < format.bytes; at += 64 * ROW_LANES) prefetch(source + at);
        });
    }

    // Waits for this thread's share of the oldest tile in flight.
    TOPK_DEVICE void await_oldest() const { await_copies_but(staging.ahead - 1); }

    // Fills this thread's rows of a tile from what has landed.
    TOPK_DEVICE void convert(u32 tile) const {
        each_row(tile, [&](u32 row, u32 side, const RowFormat& format, const char* source) {
            char* const memory = shared_memory();
            char* const to = memory + place_in_tile(tile, side, row);
            const char* const landed = memory + landing(tile, side, row) + uintptr_t(source) % 16;
            with_key_type(format.kind, [&](auto type) {
                const char* from = std::is_same_v<decltype(type), Plain<F32>> ? source : landed;
                const u32 lane = own_octet();
                u32 chunk = 0;
                TOPK_NO_UNROLL
                for (; chunk + BATCH <= format.size / 64; chunk += BATCH) {
                    Quad halves[BATCH];
                    TOPK_UNROLL
                    for (u32 i = 0; i < BATCH; ++i)
                        halves[i] = type.halves(from + (chunk + i) * type.CHUNK_BYTES, lane);
                    TOPK_UNROLL
                    for (u32 i = 0; i < BATCH; ++i)
                        *reinterpret_cast<Quad*>(to + (chunk + i) * CHUNK_PITCH) = halves[i];
                }
                TOPK_NO_UNROLL
                for (; chunk < format.size / 64; ++chunk)
                    *reinterpret_cast<Quad*>(to + chunk * CHUNK_PITCH) =
                        type.halves(from + chunk * type.CHUNK_BYTES, lane);
            });
        });
    }

private:
    // A chunk is 64 numbers of a row: eight for each lane.
    static constexpr u32 CHUNK_PITCH = 1024, BATCH = SIZE % 192 == 0 ? 3 : 2;

    const AttendCall& call;
    const Staging& staging;
    const Roster<CELLS, FIRST>& roster;

    TOPK_DEVICE static u32 own_octet() { return thread_index() % ROW_LANES; }

    // Calls `visit(row, side, format, address)` for this thread's rows. Rows past the roster's end repeat its
    // last cell, so that their weights of zero never meet a NaN.
    template <class Visit> TOPK_DEVICE void each_row(u32 tile, Visit visit) const {
        const u32 live = roster.live(tile);
        if (live == 0) return;
        TOPK_NO_UNROLL
        for (u32 row = roster.loader() / ROW_LANES; row < CELLS; row += roster.loaders() / ROW_LANES) {
            const u32 entry = roster.cells(tile)[least(row, live - 1)], which = entry >> 31;
            TOPK_NO_UNROLL
            for (u32 side = 0; side < call.cells.shape.sides; ++side) {
                const ListBuffers* lists = call.cells.lists;
                const i64 stride = which ? lists[1].rows[side].strides[0] : lists[0].rows[side].strides[0];
                visit(row, side, call.cells.shape.formats[side],
                      advance(roster.census().starts[which][side], entry & ~(1u << 31), stride));
            }
        }
    }

    TOPK_DEVICE u32 place_in_tile(u32 tile, u32 side, u32 row) const {
        return staging.tiles.offsets[side] + turn_of(staging.tiles, tile) +
               tile_offset<SIZE>(row, own_octet());
    }

    TOPK_DEVICE u32 landing(u32 tile, u32 side, u32 row) const {
        return staging.landings.offsets[side] + turn_of(staging.landings, tile) +
               row * staging.landed_pitches[side];
    }
};

} // namespace
} // namespace ggml_topk
