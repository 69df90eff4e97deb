// Copies the rows that a query's slots name, in half precision. A few lanes share each slot.
#pragma once

#include "../attend/slots.h"

namespace ggml_topk {
namespace {

TOPK_ROOMY_KERNEL gather_rows(const GatherCall call) {
    const u64 block = call.first_block + block_index();
    const u32 group = u32(block / call.slot_blocks), lane = thread_index() % GATHER_LANES;
    const u32 slot =
        u32(block % call.slot_blocks) * (block_size() / GATHER_LANES) + thread_index() / GATHER_LANES;
    const CellsShape& shape = call.cells.shape;
    const Lists lists(call.cells, group);
    await_previous_kernel();
    if (slot >= call.slots) return;

    const u32 second = shape.lists[0].k * shape.lists[0].block_size, which = slot >= second;
    const u64 place = u64(group) * call.slots + slot;
    u32 cell[1];
    u16 term[1];
    lists.own(which).resolve(shape.lists[which], call.cells.lists[which].block_cells, slot - which * second,
                             0, lists.slots(which), cell, term);
    if (lane == 0) call.to.mask[place] = cell[0] == NO_CELL ? HIDDEN : term[0];
    for (u32 side = 0; side < shape.sides; ++side) {
        const u32 octets = shape.formats[side].size / 8;
        const char* from = lists.cache_row(which, side, cell[0]);
        Quad* to = reinterpret_cast<Quad*>(call.to.rows[side]) + place * octets;
        with_key_type(shape.formats[side].kind, [&](auto type) {
            constexpr u32 BATCH = 3;
            TOPK_NO_UNROLL
            for (u32 first = lane; first < octets; first += BATCH * GATHER_LANES) {
                Quad halves[BATCH] = {};
                TOPK_UNROLL
                for (u32 i = 0; i < BATCH; ++i)
                    if (cell[0] != NO_CELL)
                        halves[i] = type.at(from, least(first + i * GATHER_LANES, octets - 1)).halves();
                TOPK_UNROLL
                for (u32 i = 0; i < BATCH; ++i)
                    if (first + i * GATHER_LANES < octets) to[first + i * GATHER_LANES] = halves[i];
            }
        });
    }
}

} // namespace
} // namespace ggml_topk
