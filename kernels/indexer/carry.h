// Turns the positions of a selection into indices, and passes the picks on. A block a row.
//
// The next selection reads one run of cells: the picks so far, then the next chunk. A row that has fewer than
// k so far, and goes on, therefore leaves a gap before its picks. They are simply all of its cells.
#pragma once

#include "../primitives/block.h"
#include "../primitives/cache.h"

namespace ggml_topk {
namespace {

TOPK_KERNEL carry_picks(const Carry call) {
    const u32 row = block_index(), k = call.k, carried = call.earlier ? k : 0;
    const i32* positions = advance(call.positions, row, call.positions_stride);
    const float* scores = advance(call.scores, row, call.scores_stride);
    i32* indices = advance(call.to.indices, row, call.to.indices_stride);
    float* values = call.to.values ? advance(call.to.values, row, call.to.values_stride) : nullptr;
    const auto put = [&](u32 slot, i32 index, float value) {
        indices[slot] = call.drop_masked && value == -INFINITY ? -1 : index;
        if (values) values[slot] = value;
    };
    await_previous_kernel();
    u32 gap = 0;
    if (call.next_lengths) {
        const Interval cells = Interval::of_row(call.starts, call.lengths, row, call.cols);
        const u32 start = most(cells.start, call.next_col), end = most(cells.end, call.next_col);
        const u32 so_far = least(k, (cells.end - cells.start) - (end - start));
        gap = end > call.next_col ? k - so_far : 0;
        if (thread_index() == 0) call.next_lengths[row] = i32(so_far + end - start);
        if (thread_index() == 0 && call.next_starts) call.next_starts[row] = i32(gap + start - call.next_col);
    }

    constexpr u32 BATCH = 4;
    u32 filled = 0;
    for (u32 first = 0; first < k; first += BATCH * block_size()) {
        i32 places[BATCH], picks[BATCH];
        float picked[BATCH];
        const auto slot = [&](u32 i) { return first + (BATCH * warp_index() + i) * WARP + lane_index(); };
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i) {
            const u32 among_last = carried + (call.next_col - call.first_col) - k + slot(i);
            places[i] = slot(i) < gap || slot(i) >= k ? -1 : gap ? i32(among_last) : positions[slot(i)];
        }
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i) {
            const i32 at = places[i];
            picked[i] = at >= 0 && (values || call.drop_masked || call.drop_hidden) ? scores[at] : -INFINITY;
            picks[i] = at < 0              ? -1
                       : u32(at) < carried ? call.earlier[u64(row) * k + at]
                                           : i32(at - carried + call.first_col);
        }
        // Picks and their scores move towards the front of their own row, over ones that are being read.
        block_sync();
        const auto stays = [&](u32 i) {
            return slot(i) < k && !(call.drop_hidden && picked[i] != picked[i]);
        };
        Prefix kept = {BATCH * WARP * warp_index(), least(BATCH * block_size(), k - first)};
        if (call.drop_hidden)
            kept = sum_by_warp(*shared_at<Control>(0), stays(0) + stays(1) + stays(2) + stays(3));
        TOPK_UNROLL
        for (u32 i = 0, next = filled + kept.before; i < BATCH; ++i) {
            const u32 place = warp_append(stays(i), next);
            if (stays(i)) put(place, picks[i], picked[i]);
        }
        filled += kept.total;
    }
    for (u32 slot = filled + thread_index(); slot < k; slot += block_size()) put(slot, -1, -INFINITY);
}

} // namespace
} // namespace ggml_topk
