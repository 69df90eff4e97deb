// A bitonic sort of any length, by one block, in any memory.
#pragma once

#include "rank.h"

namespace ggml_topk {
namespace {

// `order(a, b)`, with a < b, must leave at `a` the item that comes first. Every exchange points the same way,
// so the items that would round `count` up to a power of two need not exist.
// It starts and ends with a barrier.
template <class Exchange> TOPK_DEVICE void block_sort(u32 count, Exchange order) {
    block_sync();
    for (u32 run = 1; run < count; run *= 2) {
        for (u32 gap = run; gap > 0; gap /= 2) {
            for (u32 pair = thread_index();; pair += block_size()) {
                const u32 a = 2 * pair - (pair & (gap - 1));
                const u32 b = gap == run ? a ^ (2 * gap - 1) : a + gap;
                if (a >= count) break;
                if (b < count) order(a, b);
            }
            block_sync();
        }
    }
}

TOPK_DEVICE void sort_best_first(Rank* ranks, u32 count) {
    block_sort(count, [&](u32 a, u32 b) {
        if (ranks[a] < ranks[b]) exchange(ranks[a], ranks[b]);
    });
}

} // namespace
} // namespace ggml_topk
