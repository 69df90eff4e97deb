// Turns the positions of a selection into indices, and passes the picks on. A block a row.
#pragma once

#include "../platform/platform.h"

namespace ggml_topk {
namespace {

TOPK_KERNEL carry_picks(const Carry call) {
    const u32 row = block_index();
    const u64 list = u64(row) * call.k;
    const float* scores = advance(call.scores, row, call.scores_stride);
    i32* indices = advance(call.to.indices, row, call.to.indices_stride);
    float* values = call.to.values ? advance(call.to.values, row, call.to.values_stride) : nullptr;
    const i32 carried = call.earlier ? i32(call.k) : 0;
    await_previous_kernel();
    constexpr u32 BATCH = 4;
    for (u32 first = 0; first < call.k; first += BATCH * block_size()) {
        i32 positions[BATCH], picks[BATCH];
        float picked[BATCH];
        const auto slot = [&](u32 i) { return first + i * block_size() + thread_index(); };
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i) positions[i] = slot(i) < call.k ? call.positions[list + slot(i)] : -1;
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i) {
            const i32 at = positions[i];
            picked[i] = at >= 0 && (values || call.drop_masked) ? scores[at] : -INFINITY;
            picks[i] = at < 0         ? -1
                       : at < carried ? call.earlier[list + at]
                                      : at - carried + i32(call.first_col);
        }
        // Scores that are carried move towards the front of their own row, over ones that are being read.
        block_sync();
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i) {
            if (slot(i) >= call.k) break;
            indices[slot(i)] = call.drop_masked && picked[i] == -INFINITY ? -1 : picks[i];
            if (values) values[slot(i)] = picked[i];
        }
    }
    if (call.lengths && thread_index() == 0) {
        const u32 length = most(call.lengths[row], 0);
        call.next_lengths[row] = least(length, call.k) + (length - least(length, call.next_col));
    }
}

} // namespace
} // namespace ggml_topk
