// The live cells that a block is about to read, packed in a ring in shared memory in the order of their
// slots.
//
// Packing makes the time follow the cells that exist, and takes the dependent loads out of most turns of the
// main loop.
#pragma once

#include "task.h"

namespace ggml_topk {
namespace {

// Named barriers.
enum : u32 { LOADERS = 1, PIPELINE, FIRST_QK_GROUP };

// The offset of the buffer that tile number `tile` takes.
TOPK_DEVICE u32 turn_of(const Ring& ring, u32 tile) {
    return (tile - multiply_high(tile, ring.reciprocal) * ring.count) * ring.pitch;
}

// What a block keeps in shared memory about its lists, so that its main loop has no need of its task.
struct ListState {
    // For each list, the keys and the values of this block's KV head.
    struct alignas(16) Rows {
        const char* start;
        i64 stride;
    } caches[LISTS][2];
    OwnList lists[LISTS];
    SplitSlots slots; // those that are still to come
    u32 warp_counts[LOADER_THREADS / WARP];
};
static_assert(sizeof(ListState) <= LIST_STATE_BYTES);

// Each loader has a copy of this. They are THREADS of the block's threads, from FIRST on.
template <u32 TILE_CELLS, u32 THREADS = LOADER_THREADS, u32 FIRST_LOADER = 0> class Roster {
public:
    static constexpr u32 CELLS = TILE_CELLS, FIRST = FIRST_LOADER;

    const AttendCall& call;
    char* const memory = shared_memory();
    const u32 loader = thread_index() - FIRST;
    u32 count = 0; // the cells that have been listed so far

    TOPK_DEVICE explicit Roster(const AttendCall& call) : call(call) {}

    TOPK_DEVICE ListState& state() const {
        return *reinterpret_cast<ListState*>(memory + call.pipeline.state_offset);
    }
    // Each is a packed `Place`, under a top bit that says which list it came from.
    TOPK_DEVICE u32* cells(u32 tile) const { return reinterpret_cast<u32*>(array(tile, 0)); }
    TOPK_DEVICE u16* biases(u32 tile) const { return reinterpret_cast<u16*>(array(tile, 1)); }
    // The cells of a tile that `reach` has covered.
    TOPK_DEVICE u32 live(u32 tile) const { return least(count - least(count, tile * CELLS), CELLS); }

    // Fills the state. What needs no memory is worked out while the previous kernel ends.
    TOPK_DEVICE void open(const Task& task) const {
        ListState& state = this->state();
        if (const u32 which = loader / 2, side = loader % 2; which < LISTS)
            state.caches[which][side] = {task.lists.cache_row(which, side, 0),
                                         call.cells.lists[which].cache.sides[side].strides[0]};
        if (loader < LISTS) state.lists[loader] = task.lists.own(loader);
        await_previous_kernel();
        if (loader == THREADS - 1) state.slots = task.slots<CELLS>();
        named_barrier(LOADERS, THREADS);
    }

    // Lists the cells of the tiles before `end_tile`, or all that there are, and keeps those from
    // `oldest_tile` on.
    TOPK_DEVICE void reach(u32 end_tile, u32 oldest_tile) {
        while (TOPK_RARELY(unfinished && count < end_tile * CELLS))
            add((oldest_tile + call.pipeline.roster.count) * CELLS - count);
    }

private:
    // The slots that each loader has in flight.
    static constexpr u32 STRIPES = THREADS > WARP ? 2 : 4;

    LaneMask unfinished = 1; // a ballot, which the compiler knows to be the same in every lane

    TOPK_DEVICE char* array(u32 tile, u32 which) const {
        return memory + call.pipeline.roster.offsets[which] + turn_of(call.pipeline.roster, tile);
    }

    // Goes through up to `room` slots of one list.
    TOPK_DEVICE void add(u32 room) {
        ListState& state = this->state();
        const u32 warp = loader / WARP, lane = loader % WARP;
        const auto [next, end, second] = state.slots;
        const u32 which = next >= second;
        const u32 span = least(least((which ? end : least(end, second)) - next, STRIPES * THREADS), room);
        const u32 first = next - (which ? second : 0);
        u32 found[STRIPES], own = 0;
        u16 found_biases[STRIPES];
        OwnList(state.lists[which])
            .resolve(call.cells, which, first + warp * STRIPES * WARP + lane, WARP, first + span, found,
                     found_biases);
        for (const u32 cell : found) own += cell != NO_CELL;
        own = warp_sum(own);
        if (lane == 0) state.warp_counts[warp] = own;
        named_barrier(LOADERS, THREADS);

        const u32 others = lane * WARP < THREADS ? state.warp_counts[lane] : 0;
        u32 place = count + warp_sum(lane < warp ? others : 0);
        TOPK_UNROLL
        for (u32 i = 0; i < STRIPES; ++i) {
            const u32 own_place = warp_append(found[i] != NO_CELL, place);
            if (found[i] != NO_CELL) cells(own_place / CELLS)[own_place % CELLS] = found[i] | which << 31;
            if (found[i] != NO_CELL && call.pipeline.has_bias)
                biases(own_place / CELLS)[own_place % CELLS] = found_biases[i];
        }
        if (loader == 0) state.slots.next = next + span;
        count += warp_sum(others);
        unfinished = warp_ballot(next + span < end);
        named_barrier(LOADERS, THREADS);
    }
};

} // namespace
} // namespace ggml_topk
