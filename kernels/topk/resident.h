// Short rows: a block holds the row in its registers and selects there.
#pragma once

#include "../primitives/emit.h"

namespace ggml_topk {
namespace {

// Consecutive cells of a row, as keys. Each warp has a run of them, in stripes of one cell a lane, so the
// loads are coalesced at any alignment and a ballot lists a stripe in index order.
template <u32 STRIPES> class Tile {
public:
    template <class Type> TOPK_DEVICE Tile(const Row<Type>& row, u32 begin, u32 count) : count(count) {
        TOPK_UNROLL
        for (u32 i = 4; i < STRIPES; i += 4) stripes += count > i * block_size() ? 4 : 0;
        const u32 offset = warp_index() * stripes * WARP + lane_index();
        const i32 left = i32(count - offset);
        first = begin + offset;
        const auto* cells = row.cells + first;
        // Every load is issued before the first is awaited.
        each_stripe([&](u32 i) { keys[i] = i32(i * WARP) < left ? cells[i * WARP] : 0; });
        each_stripe([&](u32 i) { keys[i] = i32(i * WARP) < left ? key_of(Type::widen(keys[i])) : NO_KEY; });
    }

    TOPK_DEVICE u32 size() const { return count; }

    template <class Visit> TOPK_DEVICE void each(Visit visit) const {
        const u32 index = opaque(first);
        each_stripe([&](u32 i) { visit(rank_of(keys[i], index + i * WARP)); });
    }

    // Writes the indices of the cells that pass `threshold`, in order.
    TOPK_DEVICE void write_passing(Control& control, Rank threshold, i32* indices) const {
        const Prefix prefix =
            sum_by_warp(control, count_own(*this, [&](Rank rank) { return rank >= threshold; }));
        u32 slot = prefix.before;
        each([&](Rank rank) {
            const LaneMask lanes = warp_ballot(rank >= threshold);
            const u32 own = opaque(slot + count_bits(lanes & lanes_below()));
            if (rank >= threshold) indices[own] = index_in(rank);
            slot += count_bits(lanes);
        });
    }

private:
    u32 keys[STRIPES];
    u32 count, stripes = 4, first;

    // The stripes are compile-time constants, which keeps `keys` in registers.
    template <class Visit> TOPK_DEVICE void each_stripe(Visit visit) const {
        TOPK_UNROLL
        for (u32 i = 0; i < STRIPES; ++i) {
            if (i > 0 && i % 4 == 0 && i == stripes) return;
            visit(i);
        }
    }
};

// Whether a row goes to `select_short_row`. Every kernel of a plan asks this, so exactly one of them writes
// the row.
template <class Type> TOPK_DEVICE bool is_short(const Row<Type>& row, const Call& call) {
    return row.length <= call.layout.resident || (row.length <= call.k && call.order != Order::value);
}

// A kernel that also scans has the registers for GUARD_STRIPES only, and does without the shortcut.
template <u32 STRIPES = GUARD_STRIPES, class Type>
TOPK_DEVICE void select_short_row(const Row<Type>& row, BlockMemory memory, const Call& call) {
    if (row.length <= call.k && call.order != Order::value) {
        note(Arm::whole_row);
        TOPK_NO_UNROLL
        for (u32 index = thread_index(); index < row.length; index += block_size()) row.put(index, index);
        return;
    }

    note(Arm::resident);
    const Tile<STRIPES> tile(row, 0, row.length);
    if (STRIPES > GUARD_STRIPES && rank_handful(tile, memory.control(), call.k))
        return emit_handful(row, memory.control(), call.order);
    const Rank threshold = find_threshold(tile, memory, call.k);
    if (call.order == Order::value) {
        emit_by_comparing<(STRIPES > GUARD_STRIPES)>(row, tile, memory, threshold, call.order);
    } else {
        tile.write_passing(memory.control(), threshold, row.indices);
        row.put_values();
    }
}

template <class Type> TOPK_KERNEL topk_resident(const Call call) {
    const BlockMemory memory{call.layout};
    memory.clear();
    const Row<Type> row(call, block_index());
    row.pad(call.k);
    select_short_row<MOST_STRIPES>(row, memory, call);
}

} // namespace
} // namespace ggml_topk
