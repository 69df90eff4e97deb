// Copies the rows that a query's slots name. A few lanes share each slot.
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
    u16 bias[1];
    lists.own(which).resolve(call.cells, which, slot - which * second, 0, lists.slots(which), cell, bias);
    if (lane == 0) call.to.mask[place] = bias[0];
    for (u32 side = 0; side < shape.sides; ++side) {
        constexpr u32 BATCH = 3;
        const u32 size = shape.formats[side].size, octets = size / 8;
        const char* from = lists.cache_row(which, side, cell[0]);
        TOPK_NO_UNROLL
        for (u32 first = lane; first < octets; first += BATCH * GATHER_LANES) {
            Octet numbers[BATCH] = {};
            with_key_type(shape.formats[side].kind, [&](auto type) {
                TOPK_UNROLL
                for (u32 i = 0; i < BATCH; ++i)
                    if (cell[0] != NO_CELL)
                        numbers[i] = type.at(from, least(first + i * GATHER_LANES, octets - 1));
            });
            with_format(call.format, [&](auto type) {
                auto* const to =
                    reinterpret_cast<typename decltype(type)::Cell*>(call.to.rows[side]) + place * size;
                TOPK_UNROLL
                for (u32 i = 0, octet = first; i < BATCH; ++i, octet += GATHER_LANES)
                    if (octet < octets) store_as(type, to + 8 * octet, numbers[i].value);
            });
        }
    }
}

} // namespace
} // namespace ggml_topk
