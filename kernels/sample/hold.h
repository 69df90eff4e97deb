// Copies some of a row's tokens into a block's buffer, where they are `held`, and joins those of several
// blocks.
#pragma once

#include "groups.h"

namespace ggml_topk {
namespace {

// Adds the share's tokens of `span`, as far as they fit, and returns the number of all that were offered.
template <class Spans>
TOPK_DEVICE u32 hold(const SurveyedRow& row, BlockMemory block, SampleMemory memory, const Spans& span,
                     Share share = {}) {
    const auto add = [&](Rank rank) {
        if (const u32 place = shared_add(&memory.notes().held, 1); place < block.layout.capacity)
            block.buffer()[place] = rank;
    };
    row.each(span, add, share);
    block_sync();
    return memory.notes().held;
}

// Passes what the blocks hold to the last of them, and returns whether that is this one. It has done `own` of
// the row's `parts`. The tokens go through the row's sums, after the first `spared`.
TOPK_DEVICE bool join_held(const SurveyedRow& row, BlockMemory block, SampleMemory memory, u32 own, u32 parts,
                           u32 spared) {
    if (own == parts) return true;
    Notes& notes = memory.notes();
    Rank* const joined = row.sums + spared;
    const u32 room = block.layout.capacity - spared;
    if (thread_index() == 0) notes.start = u32(global_sum(&row.head->claimed, notes.held));
    block_sync();
    for (u32 n = thread_index(); n < notes.held && notes.start + n < room; n += block_size())
        joined[notes.start + n] = block.buffer()[n];
    if (!arrives_last(&row.head->joined, own, parts)) return false;

    const u32 count = u32(row.head->claimed);
    for (u32 n = thread_index(); n < least(count, room); n += block_size()) block.buffer()[n] = joined[n];
    if (thread_index() == 0) notes.held = count;
    block_sync();
    return true;
}

} // namespace
} // namespace ggml_topk
