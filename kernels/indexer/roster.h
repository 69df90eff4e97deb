// A warp's list of the cells whose keys it must read, and the staging of those keys in shared memory.
//
// All the warps of a stream take runs of 32 cells in turn. A cell that no query needs gets its scores at
// once, and the others fill whole tiles, however sequences and masks divide the cache.
#pragma once

#include "tile.h"

namespace ggml_topk {
namespace {

struct alignas(16) LiveCell {
    u32 cell;
    i32 page;   // its entry in the page table, or 0
    u32 live;   // a bit for each query that needs the key
    u32 biased; // and for each whose bias is not 0
};

class CellRoster {
public:
    // It touches no memory, so it may come before the wait.
    TOPK_DEVICE CellRoster(const Group& group, const DecodeCall& layout)
        : group(group), call(group.call), layout(layout), next(run_start(uniform(warp_index()))) {}

    // Asks for what the next `refill` will read.
    TOPK_DEVICE void prefetch_masks() const {
        const u32 cell = next + lane_index() / 8 * step() + lane_index() % 8 * 4;
        if (cell >= call.end_col) return;
        if (group.pages().entries) prefetch(Place::entry(group.pages(), group.stream, cell));
        TOPK_NO_UNROLL
        for (u32 query = 0; query < group.queries && group.from.visibility.mask; ++query)
            prefetch(group.biases(query) + cell);
    }

    // Returns this lane's cell of the next tile, and starts to copy the tile's keys. A spare lane has no
    // query.
    TOPK_DEVICE LiveCell fetch() {
        while (count < WARP && next < call.end_col) refill();
        const u32 taken = least(count, width()), place = place_of(lane_index());
        count -= taken;
        LiveCell own = {};
        if (place < taken) own = cells()[count + place];
        const i64 offset = group.key_offset(Place::in(group.pages(), own.page, own.cell));
        const u32 unit = layout.copy_bytes;
        unit == 16 ? copy<16>(offset, taken) : unit == 8 ? copy<8>(offset, taken) : copy<4>(offset, taken);
        return own;
    }

    // Waits for the keys of that tile.
    TOPK_DEVICE void load(KeyTile& keys, float scale) const {
        cp_async_wait_all();
        warp_sync();
        keys.load_staged(group, [&](u32 lane) { return staged(place_of(lane) & (width() - 1)); }, scale);
        warp_fence();
    }

private:
    const Group& group;
    const Scoring& call;
    const DecodeCall& layout;
    u32 next, count = 0;

    TOPK_DEVICE u32 run_start(u32 run) const {
        return call.first_col + (run * call.grid.parts + group.part) * WARP;
    }
    TOPK_DEVICE u32 step() const { return call.grid.parts * block_size(); }
    TOPK_DEVICE LiveCell* cells() const {
        return shared_at<LiveCell>(layout.rosters_offset + warp_index() * ROSTER_BYTES);
    }

    TOPK_DEVICE u32 width() const { return WARP >> group.is_wide(); }

    TOPK_DEVICE static u32 lane_of(u32 place) {
        return Mma::lane_of(place % Mma::ROW_GROUPS, place / Mma::ROW_GROUPS);
    }

    TOPK_DEVICE char* staged(u32 place) const {
        return shared_memory() + layout.staging_offset +
               (warp_index() * width() + place) * layout.staging_pitch;
    }

    // Neighbouring lanes copy neighbouring bytes. `offset` is that of this lane's key.
    template <u32 BYTES> TOPK_DEVICE void copy(i64 offset, u32 taken) const {
        constexpr u32 STEP = BYTES * WARP;
        const u32 key_bytes = call.form.keys.bytes, pitch = layout.staging_pitch,
                  place = place_of(lane_index());
        const auto keys_in = [&](u32 bytes) { return multiply_high(bytes, layout.key_reciprocal); };
        // A padded key's bytes divide a step.
        const auto padded = [&](u32 bytes) { return bytes + keys_in(bytes) * (pitch - key_bytes); };
        const u32 own = BYTES * lane_index(), all = taken * key_bytes, stride = padded(STEP);
        char* to = staged(0) + padded(own);

        const i64 start = warp_read_wide(offset, 0);
        if (!warp_ballot(place < taken && offset != start + place * key_bytes)) {
            const char* from = group.keys() + start + own;
            u32 at = own;
            TOPK_NO_UNROLL
            for (; at + 3 * STEP < all; at += 4 * STEP, from += 4 * STEP) {
                TOPK_UNROLL
                for (u32 i = 0; i < 4; ++i, to += stride) cp_async<BYTES>(to, from + i * STEP);
            }
            TOPK_NO_UNROLL
            for (; at < all; at += STEP, from += STEP, to += stride) cp_async<BYTES>(to, from);
            return;
        }
        for (u32 first = 0; first < all; first += STEP, to += stride) {
            const u32 at = first + own, key = keys_in(at);
            const i64 from = warp_read_wide(offset, lane_of(key % WARP)) + (at - key * key_bytes);
            if (at < all) cp_async<BYTES>(to, group.keys() + from);
        }
    }

    TOPK_DEVICE void refill() {
        LiveCell own[LOOKED_RUNS];
        TOPK_UNROLL
        for (u32 i = 0; i < LOOKED_RUNS; ++i) {
            const u32 cell = next + i * step() + lane_index();
            own[i] = {cell,
                      load_if(group.pages().entries && cell < call.end_col,
                              Place::entry(group.pages(), group.stream, cell), 0),
                      0, 0};
        }
        next += LOOKED_RUNS * step();
        TOPK_NO_UNROLL
        for (u32 query = 0; query < group.queries; ++query) {
            const RowMask mask = group.row_mask(query);
            MaskLoad loads[LOOKED_RUNS];
            TOPK_UNROLL
            for (u32 i = 0; i < LOOKED_RUNS; ++i) loads[i] = mask.load(own[i].cell);
            TOPK_UNROLL
            for (u32 i = 0; i < LOOKED_RUNS; ++i) {
                const u32 bias = loads[i].bias(own[i].cell);
                own[i].live |= u32(is_live(bias)) << query;
                own[i].biased |= u32(bias != 0) << query;
                if (!is_live(bias) && own[i].cell < call.end_col)
                    *group.score_at(query, own[i].cell) = group.masked_score(0, 0, bias);
            }
        }
        prefetch_masks();
        // Tiles are taken from the end, so the first run goes last.
        warp_fence();
        TOPK_UNROLL
        for (u32 i = LOOKED_RUNS; i-- > 0;) {
            const u32 place = warp_append(own[i].live, count);
            if (own[i].live) cells()[place] = own[i];
        }
        warp_sync();
    }
};

static_assert((LOOKED_RUNS + 1) * WARP * sizeof(LiveCell) <= ROSTER_BYTES);

} // namespace
} // namespace ggml_topk
