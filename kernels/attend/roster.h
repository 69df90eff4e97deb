// The live cells that a block is about to read, packed in a ring in shared memory in the order of their
// slots.
//
// Packing makes the time follow the cells that exist, and takes the dependent loads out of most turns of the
// main loop.
#pragma once

#include "../platform/tensor.h"
#include "../primitives/warp.h"
#include "slots.h"

namespace ggml_topk {
namespace {

// Named barriers.
enum : u32 { LOADERS = 1, PIPELINE, FIRST_SCORERS };

// The offset of the buffer that tile number `tile` takes.
TOPK_DEVICE u32 turn_of(const Ring& ring, u32 tile) {
    return (tile - multiply_high(tile, ring.reciprocal) * ring.count) * ring.pitch;
}

// What a block keeps in shared memory about its roster.
struct Census {
    // For each list, where the keys and the values of this block's KV head start.
    const char* starts[LISTS][2];
    u32 warp_counts[ATTEND_THREADS / WARP];
    u32 next, end; // the block's slots that are still to come, counted through both lists
    u32 second;    // where the second list starts
    u32 live[4];   // the cells of the latest tiles, for warps that do not load
};
static_assert(sizeof(Census) <= CENSUS_BYTES);

// What one block does: some heads of one query, over one part of its lists.
struct Task {
    const AttendCall& call;
    u32 part, first_head; // the head counts from the first of its KV head
    Lists lists;

    // Neighbouring blocks read the same rows at about the same time, so the second finds them in L2.
    TOPK_DEVICE Task(const AttendCall& call, u32 block_heads, u32 block)
        : call(call), part(block / call.head_blocks % call.parts),
          first_head(block % call.head_blocks * block_heads),
          lists(call.cells, block / call.head_blocks / call.parts) {}

    // Opaque, so that a kernel works it out again where it needs it, and holds no register for it meanwhile.
    TOPK_DEVICE Task(const AttendCall& call, u32 block_heads)
        : Task(call, block_heads, opaque(call.first_block + block_index())) {}

    // Among all the query's heads. One past the group's last stands for the last.
    TOPK_DEVICE u32 head(u32 in_block) const {
        return lists.kv_head * call.group_heads + least(first_head + in_block, call.group_heads - 1);
    }
};

// Tiles have CELLS cells. The block's threads from FIRST on are the loaders, and each of them has a copy of
// this.
template <u32 CELLS, u32 FIRST = 0> class Roster {
public:
    u32 count = 0; // the cells that have been listed so far

    TOPK_DEVICE explicit Roster(const Staging& staging) : staging(staging) {}

    TOPK_DEVICE Census& census() const { return *shared_at<Census>(staging.census_offset); }
    // The top bit of each cell says which list it came from.
    TOPK_DEVICE u32* cells(u32 tile) const {
        return shared_at<u32>(staging.roster.offsets[0] + turn_of(staging.roster, tile));
    }
    TOPK_DEVICE u16* terms(u32 tile) const {
        return shared_at<u16>(staging.roster.offsets[1] + turn_of(staging.roster, tile));
    }
    // The cells of a tile that `reach` has covered.
    TOPK_DEVICE u32 live(u32 tile) const { return least(count - least(count, tile * CELLS), CELLS); }
    TOPK_DEVICE static u32 loader() { return thread_index() - FIRST; }
    TOPK_DEVICE static u32 loaders() { return block_size() - FIRST; }

    // Lists the cells of the tiles before `end_tile`, or all that there are, and keeps those from
    // `oldest_tile` on.
    template <u32 STRIPES>
    TOPK_DEVICE void reach(const AttendCall& call, u32 block_heads, u32 end_tile, u32 oldest_tile) {
        while (TOPK_RARELY(stage != FINISHED && count < end_tile * CELLS))
            add<STRIPES>(Task(call, block_heads), (oldest_tile + staging.roster.count) * CELLS - count);
    }

private:
    const Staging& staging;
    enum : u32 { NEW, STARTED, FINISHED } stage = NEW;

    // Goes through up to `room` slots of one list, with STRIPES of them in flight for each thread.
    template <u32 STRIPES> TOPK_DEVICE void add(const Task& task, u32 room) {
        Census& census = this->census();
        u32 next = census.next, end = census.end, second = census.second;
        if (stage == NEW) {
            second = task.lists.slots(0);
            const u32 all = second + task.lists.slots(1), parts = task.call.parts;
            const u32 share = (all + parts * CELLS - 1) / (parts * CELLS) * CELLS;
            next = least(task.part * share, all), end = least(next + share, all);
            if (const u32 i = loader(); i < 2 * LISTS)
                census.starts[i / 2][i % 2] = task.lists.cache_row(i / 2, i % 2, 0);
        }
        const u32 warp = loader() / WARP, lane = lane_index(), which = next >= second,
                  start = which ? second : 0;
        const u32 span = least(least((which ? end : least(end, second)) - next, STRIPES * loaders()), room);
        u32 found[STRIPES], own = 0;
        u16 found_terms[STRIPES];
        task.lists.resolve(which, next - start + warp * STRIPES * WARP + lane, WARP, next - start + span,
                           found, found_terms);
        for (const u32 cell : found) own += cell != NO_CELL;
        own = warp_sum(own);
        if (lane == 0) census.warp_counts[warp] = own;
        group_sync(LOADERS, loaders());

        const u32 others = lane * WARP < loaders() ? census.warp_counts[lane] : 0;
        u32 place = count + warp_sum(lane < warp ? others : 0);
        TOPK_UNROLL
        for (u32 i = 0; i < STRIPES; ++i) {
            const LaneMask live = warp_ballot(found[i] != NO_CELL);
            const u32 own_place = place + count_bits(live & lanes_below());
            if (found[i] != NO_CELL) cells(own_place / CELLS)[own_place % CELLS] = found[i] | which << 31;
            if (found[i] != NO_CELL && staging.masked)
                terms(own_place / CELLS)[own_place % CELLS] = found_terms[i];
            place += count_bits(live);
        }
        if (loader() == 0) census.next = next + span, census.end = end, census.second = second;
        count += warp_sum(others);
        stage = warp_ballot(next + span < end) ? STARTED : FINISHED;
        group_sync(LOADERS, loaders());
    }
};

} // namespace
} // namespace ggml_topk
