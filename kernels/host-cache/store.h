// Writes rows to a cache in host memory, and empties the lines that held their cells.
#pragma once

#include "copy.h"

namespace ggml_topk {
namespace {

TOPK_KERNEL store_rows(const StoreCall call) {
    const WorkingSet& set = call.set;
    await_previous_kernel();
    each_own_row(call.count, call.blocks, [&](u64 row) {
        const u64 cell = u64(call.cells[row]);
        if (cell >= set.cells / set.heads) return;
        copy_row(advance(call.cache, cell, call.cache_stride), call.rows + row * call.row_bytes,
                 call.row_bytes);
        for (u32 head = lane_index(); head < set.heads; head += WARP) {
            const u32 held = u32(cell) * set.heads + head, line = set.table[held];
            // Two rows may name one cell, and only one of them must count its line.
            if (line < set.capacity && set.tags[line].cell == held + 1 &&
                global_swap(&set.tags[line].cell, 0))
                global_sum(&set.header->held, ~0u);
        }
    });
}

} // namespace
} // namespace ggml_topk
