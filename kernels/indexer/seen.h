// Until the context outgrows k, a row picks every cell that it sees, and needs no score. A block a row.
#pragma once

#include "../primitives/block.h"
#include "group.h"

namespace ggml_topk {
namespace {

TOPK_KERNEL pick_seen(const SeenCall call) {
    const Group group(call.scoring);
    i32* indices = advance(call.to.indices, group.first_row, call.to.indices_stride);
    await_previous_kernel();
    const RowMask mask = group.row_mask(0);

    u32 filled = 0;
    for (u32 first = mask.cells.start; first < mask.cells.end; first += block_size()) {
        const u32 cell = first + thread_index();
        const bool seen = mask.bias(cell) != UNSEEN;
        const Prefix kept = sum_by_warp(*shared_at<Control>(0), seen);
        u32 before = filled + kept.before;
        const u32 slot = warp_append(seen, before);
        if (seen) indices[slot] = i32(cell);
        filled += kept.total;
        block_sync();
    }
    const u32 k = call.scoring.form.cols;
    for (u32 slot = filled + thread_index(); slot < k; slot += block_size()) indices[slot] = -1;
}

} // namespace
} // namespace ggml_topk
