// A warp's list of the cells whose keys it must read, and the way of those keys through shared memory.
//
// All the warps of a stream take runs of 32 cells in turn. A cell that no query needs gets its scores at
// once, and the others fill whole tiles, however sequences and masks divide the cache.
#pragma once

#include "tile.h"

namespace ggml_topk {
namespace {

struct alignas(16) OpenCell {
    u32 cell;
    i32 page;
    u32 open;   // a bit for each query that needs the key
    u32 biased; // and for each whose term is not 0
};

class CellRoster {
public:
    // It touches no memory, so it may come before the wait.
    TOPK_DEVICE explicit CellRoster(const Group& group)
        : group(group), call(group.call), next(run_start(uniform_warp_index())) {}

    // Asks L2 for the block's first keys.
    TOPK_DEVICE void prefetch_keys() const {
        const u32 run = lane_index() * warp_count() + warp_index(), first = run_start(run);
        if (run < call.tiling.prefetched_tiles && first + WARP <= call.end_col)
            prefetch_run(group.keys() + group.key_offset({0, first}), WARP * call.form.key_bytes);
    }

    // Asks for what the next look will read.
    TOPK_DEVICE void prefetch_look() const {
        const u32 cell = next + lane_index() / 8 * step() + lane_index() % 8 * 4;
        if (cell >= call.end_col) return;
        if (call.operands.pages) prefetch(group.page_entry(cell));
        TOPK_NO_UNROLL
        for (u32 query = 0; query < group.queries && call.operands.mask; ++query)
            prefetch(group.terms(query) + cell);
    }

    // Returns this lane's cell of the next tile, and starts to copy the tile's keys. A spare lane has no
    // query.
    TOPK_DEVICE OpenCell fetch() {
        while (count < WARP && next < call.end_col) look();
        const u32 taken = least(count, width()), place = place_of(lane_index());
        count -= taken;
        OpenCell own = {};
        if (place < taken) own = cells()[count + place];
        const i64 offset = group.key_offset(group.place_in(own.page, own.cell));
        const u32 unit = call.tiling.copied_bytes;
        unit == 16 ? copy<16>(offset, taken) : unit == 8 ? copy<8>(offset, taken) : copy<4>(offset, taken);
        return own;
    }

    // Waits for the keys of that tile.
    TOPK_DEVICE void load(KeyTile& keys, float scale) const {
        await_copies();
        warp_sync();
        keys.load_staged(group, [&](u32 lane) { return staged(place_of(lane) & (width() - 1)); }, scale);
        warp_fence();
    }

private:
    const Group& group;
    const Scoring& call;
    u32 next, count = 0;

    TOPK_DEVICE u32 run_start(u32 run) const {
        return call.first_col + (run * call.tiling.parts + group.part) * WARP;
    }
    TOPK_DEVICE u32 step() const { return call.tiling.parts * block_size(); }
    TOPK_DEVICE OpenCell* cells() const {
        return shared_at<OpenCell>(call.tiling.queues_offset + warp_index() * ROSTER_BYTES);
    }

    TOPK_DEVICE u32 width() const { return WARP >> group.is_wide(); }

    // Neighbouring quads have neighbouring places, which spreads their loads over the banks.
    TOPK_DEVICE static u32 place_of(u32 lane) { return lane % 4 * 8 + lane / 4; }
    TOPK_DEVICE static u32 lane_of(u32 place) { return place % 8 * 4 + place / 8; }

    TOPK_DEVICE char* staged(u32 place) const {
        return shared_memory() + call.tiling.landing_offset +
               (warp_index() * width() + place) * call.tiling.landing_pitch;
    }

    // Neighbouring lanes copy neighbouring bytes. `offset` is that of this lane's key.
    template <u32 BYTES> TOPK_DEVICE void copy(i64 offset, u32 taken) const {
        constexpr u32 STEP = BYTES * WARP;
        const u32 key_bytes = call.form.key_bytes, pitch = call.tiling.landing_pitch,
                  place = place_of(lane_index());
        const auto keys_in = [&](u32 bytes) { return multiply_high(bytes, call.tiling.key_reciprocal); };
        // A padded key's bytes divide a step.
        const auto padded = [&](u32 bytes) { return bytes + keys_in(bytes) * (pitch - key_bytes); };
        const u32 own = BYTES * lane_index(), all = taken * key_bytes, stride = padded(STEP);
        char* to = staged(0) + padded(own);

        const i64 start = warp_read_offset(offset, 0);
        if (!warp_ballot(place < taken && offset != start + place * key_bytes)) {
            const char* from = group.keys() + start + own;
            u32 at = own;
            TOPK_NO_UNROLL
            for (; at + 3 * STEP < all; at += 4 * STEP, from += 4 * STEP) {
                TOPK_UNROLL
                for (u32 i = 0; i < 4; ++i, to += stride) copy_once<BYTES>(to, from + i * STEP);
            }
            TOPK_NO_UNROLL
            for (; at < all; at += STEP, from += STEP, to += stride) copy_once<BYTES>(to, from);
            return;
        }
        for (u32 first = 0; first < all; first += STEP, to += stride) {
            const u32 at = first + own, key = keys_in(at);
            const i64 from = warp_read_offset(offset, lane_of(key % WARP)) + (at - key * key_bytes);
            if (at < all) copy_once<BYTES>(to, group.keys() + from);
        }
    }

    TOPK_DEVICE void look() {
        OpenCell own[LOOKED_RUNS];
        TOPK_UNROLL
        for (u32 i = 0; i < LOOKED_RUNS; ++i) {
            const u32 cell = next + i * step() + lane_index();
            own[i] = {cell, load_if(call.operands.pages && cell < call.end_col, group.page_entry(cell), 0), 0,
                      0};
        }
        next += LOOKED_RUNS * step();
        TOPK_NO_UNROLL
        for (u32 query = 0; query < group.queries; ++query) {
            const Sight sight = group.sight(query);
            Sight::Look looks[LOOKED_RUNS];
            TOPK_UNROLL
            for (u32 i = 0; i < LOOKED_RUNS; ++i) looks[i] = sight.look(own[i].cell);
            TOPK_UNROLL
            for (u32 i = 0; i < LOOKED_RUNS; ++i) {
                const u32 term = looks[i].term(own[i].cell);
                own[i].open |= u32(is_open(term)) << query;
                own[i].biased |= u32(term != 0) << query;
                if (!is_open(term) && own[i].cell < call.end_col)
                    *group.score_at(query, own[i].cell) = group.masked_score(0, 0, term);
            }
        }
        prefetch_look();
        // Tiles are taken from the end, so the first run goes last.
        warp_fence();
        TOPK_UNROLL
        for (u32 i = LOOKED_RUNS; i-- > 0;) {
            const LaneMask lanes = warp_ballot(own[i].open);
            if (own[i].open) cells()[count + count_bits(lanes & lanes_below())] = own[i];
            count += count_bits(lanes);
        }
        warp_sync();
    }
};

static_assert((LOOKED_RUNS + 1) * WARP * sizeof(OpenCell) <= ROSTER_BYTES);

} // namespace
} // namespace ggml_topk
