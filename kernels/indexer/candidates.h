// Sets a bit for each cell of a row's candidate blocks that the row sees. A block of threads has a row.
#pragma once

#include "group.h"

namespace ggml_topk {
namespace {

TOPK_KERNEL mark_candidates(const CandidateCall call) {
    const Group group(call.scoring);
    const auto [blocks, count, size] = call.scoring.operands.candidates;
    const u32 words = (call.scoring.form.cols + 31) / 32;
    u32* const bits = call.bits + group.first_row * words;
    await_previous_kernel();
    const RowMask mask = group.row_mask(0);

    for (u32 word = thread_index(); word < words; word += block_size()) bits[word] = 0;
    block_sync();
    for (u32 slot = thread_index(); slot < count; slot += block_size()) {
        const u64 first = u64(u32(blocks[group.first_row * count + slot])) * size;
        if (first >= mask.cells.end) continue;
        const u32 end = least(u32(first) + size, mask.cells.end);
        for (u32 cell = u32(first); cell < end; cell = (cell | 31) + 1) {
            const u32 run = ~0u >> (32 - least(end - cell, 32u)) << cell % 32;
            global_or(bits + cell / 32, run & load_if(mask.bits, mask.bits + cell / 32, ~0u));
        }
    }
}

} // namespace
} // namespace ggml_topk
