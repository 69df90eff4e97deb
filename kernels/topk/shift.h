// Adds each row's start to its indices, which the other kernels count from there. As a launch of its own, it
// costs a call without starts nothing.
#pragma once

#include "../primitives/row.h"

namespace ggml_topk {
namespace {

TOPK_KERNEL topk_shift(const Call call) {
    const Row<F32> row(call, block_index());
    const u32 start = stated(call.buffers.starts, call.first_row + block_index(), 0, call.cols);
    for (u32 slot = thread_index(); slot < row.winners; slot += block_size()) row.indices[slot] += i32(start);
}

} // namespace
} // namespace ggml_topk
