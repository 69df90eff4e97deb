// The best score of each run of cells, for the models that pick whole runs.
#pragma once

#include "../primitives/row.h"
#include "../primitives/warp.h"

namespace ggml_topk {
namespace {

static_assert(LEAST_BLOCK_CELLS * sizeof(float) == sizeof(Vec128), "a lane loads one vector");
static_assert(MOST_BLOCK_CELLS / LEAST_BLOCK_CELLS <= WARP, "a run lies within a warp");

// Rows start at whole warps, so a warp's lanes take the loop together.
TOPK_KERNEL block_maxima(const MaximaCall call) {
    await_previous_kernel();
    for (u32 first = block_index() * block_size() + thread_index(); first < call.rows * call.row_vectors;
         first += call.threads) {
        const u32 row = first / call.row_vectors, cell = first % call.row_vectors * LEAST_BLOCK_CELLS;
        const Vec128 scores =
            cell < call.cols ? reinterpret_cast<const Vec128*>(call.scores)[first] : Vec128{};
        float best = -INFINITY;
        TOPK_UNROLL
        for (u32 i = 0; i < LEAST_BLOCK_CELLS; ++i)
            if (cell + i < call.cols) best = fmaxf(best, float_from(scores.word[i]));
        for (u32 step = 1; step * LEAST_BLOCK_CELLS < 1u << call.shift; step *= 2)
            best = fmaxf(best, warp_read_xor(best, step));
        if (cell < call.cols && cell % (1u << call.shift) == 0)
            advance(call.maxima, row, call.maxima_stride)[cell >> call.shift] = best;
    }
}

} // namespace
} // namespace ggml_topk
