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

// What one block does: some heads of one query, over one part of its lists.
struct Task {
    const AttendCall& call;
    u32 part, first_head; // the head counts from the first of its KV head
    Lists lists;

    // That of the block `later` after this one. Neighbouring blocks read the same rows at about the same
    // time, so the second finds them in L2.
    //
    // The index is opaque, so that a kernel works a task out again where it needs it, and holds no register
    // for it meanwhile.
    TOPK_DEVICE static Task of(const AttendCall& call, u32 later = 0) {
        const u32 block = opaque(call.first_block + block_index() + later), part = block / call.head_blocks;
        return {call, part % call.parts, block % call.head_blocks * call.block_heads,
                Lists(call.cells, part / call.parts)};
    }

    // Among all the query's heads. One past the group's last stands for the last.
    TOPK_DEVICE u32 head(u32 in_block) const {
        return lists.kv_head * call.group_heads + least(first_head + in_block, call.group_heads - 1);
    }
};

// What a block keeps in shared memory about its lists, so that its main loop has no need of its task.
struct Census {
    // For each list, the keys and the values of this block's KV head.
    struct alignas(16) Rows {
        const char* start;
        i64 stride;
    } caches[LISTS][2];
    OwnList lists[LISTS];
    u32 next, end; // the block's slots that are still to come, counted through both lists
    u32 second;    // where the second list starts
    u32 warp_counts[LOADER_THREADS / WARP];
};
static_assert(sizeof(Census) <= CENSUS_BYTES);

// Tiles have CELLS cells. Each loader has a copy of this. They are the block's threads from FIRST on.
template <u32 CELLS, u32 FIRST = 0> class Roster {
public:
    const AttendCall& call;
    char* const memory = shared_memory();
    const u32 loader = thread_index() - FIRST;
    u32 count = 0; // the cells that have been listed so far

    TOPK_DEVICE explicit Roster(const AttendCall& call) : call(call) {}

    TOPK_DEVICE Census& census() const {
        return *reinterpret_cast<Census*>(memory + call.staging.census_offset);
    }
    // The top bit of each cell says which list it came from.
    TOPK_DEVICE u32* cells(u32 tile) const { return reinterpret_cast<u32*>(array(tile, 0)); }
    TOPK_DEVICE u16* terms(u32 tile) const { return reinterpret_cast<u16*>(array(tile, 1)); }
    // The cells of a tile that `reach` has covered.
    TOPK_DEVICE u32 live(u32 tile) const { return least(count - least(count, tile * CELLS), CELLS); }

    // Fills the census. What needs no memory is worked out while the previous kernel ends.
    TOPK_DEVICE void open(const Task& task) const {
        Census& census = this->census();
        if (const u32 which = loader / 2, side = loader % 2; which < LISTS) {
            census.caches[which][side] = {task.lists.cache_row(which, side, 0),
                                          call.cells.lists[which].rows[side].strides[0]};
            if (side == 0) census.lists[which] = task.lists.own(which);
        }
        await_previous_kernel();
        if (loader == WARP) {
            const u32 second = task.lists.slots(0), all = second + task.lists.slots(1);
            const u32 share = (all + call.parts * CELLS - 1) / (call.parts * CELLS) * CELLS;
            const u32 next = least(task.part * share, all);
            census.next = next, census.end = least(next + share, all), census.second = second;
        }
        group_sync(LOADERS, LOADER_THREADS);
    }

    // Lists the cells of the tiles before `end_tile`, or all that there are, and keeps those from
    // `oldest_tile` on.
    TOPK_DEVICE void reach(u32 end_tile, u32 oldest_tile) {
        while (TOPK_RARELY(unfinished && count < end_tile * CELLS))
            add((oldest_tile + call.staging.roster.count) * CELLS - count);
    }

private:
    // The slots that each loader has in flight.
    static constexpr u32 STRIPES = 2;

    LaneMask unfinished = 1; // a ballot, which the compiler knows to be the same in every lane

    TOPK_DEVICE char* array(u32 tile, u32 which) const {
        return memory + call.staging.roster.offsets[which] + turn_of(call.staging.roster, tile);
    }

    // Goes through up to `room` slots of one list.
    TOPK_DEVICE void add(u32 room) {
        Census& census = this->census();
        const u32 warp = loader / WARP, lane = loader % WARP;
        const u32 next = census.next, end = census.end, second = census.second, which = next >= second;
        const u32 span =
            least(least((which ? end : least(end, second)) - next, STRIPES * LOADER_THREADS), room);
        const u32 first = next - (which ? second : 0);
        u32 found[STRIPES], own = 0;
        u16 found_terms[STRIPES];
        OwnList(census.lists[which])
            .resolve(call.cells.shape.lists[which], call.cells.lists[which].block_cells,
                     first + warp * STRIPES * WARP + lane, WARP, first + span, found, found_terms);
        for (const u32 cell : found) own += cell != NO_CELL;
        own = warp_sum(own);
        if (lane == 0) census.warp_counts[warp] = own;
        group_sync(LOADERS, LOADER_THREADS);

        const u32 others = lane * WARP < LOADER_THREADS ? census.warp_counts[lane] : 0;
        u32 place = count + warp_sum(lane < warp ? others : 0);
        TOPK_UNROLL
        for (u32 i = 0; i < STRIPES; ++i) {
            const LaneMask live = warp_ballot(found[i] != NO_CELL);
            const u32 own_place = place + count_bits(live & lanes_below());
            if (found[i] != NO_CELL) cells(own_place / CELLS)[own_place % CELLS] = found[i] | which << 31;
            if (found[i] != NO_CELL && call.staging.masked)
                terms(own_place / CELLS)[own_place % CELLS] = found_terms[i];
            place += count_bits(live);
        }
        if (loader == 0) census.next = next + span;
        count += warp_sum(others);
        unfinished = warp_ballot(next + span < end);
        group_sync(LOADERS, LOADER_THREADS);
    }
};

} // namespace
} // namespace ggml_topk
