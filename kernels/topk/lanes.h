// Tiny rows and small k, as in expert routing: a warp for each row, with no shared memory and no barrier.
//
// Each lane sorts its own run of cells. In each of k rounds the best head wins and is popped; of equal heads,
// the lowest lane has the lowest index. Only then does a lane look up which cells it won with.
#pragma once

#include "../primitives/row.h"
#include "../primitives/warp.h"

namespace ggml_topk {
namespace {

template <u32 CELLS> struct Run {
    u32 keys[CELLS];

    template <class Type> TOPK_DEVICE Run(const Row<Type>& row, u32 first) {
        constexpr u32 WIDTH = Vector<Type>::CELLS;
        const bool aligned = reinterpret_cast<uintptr_t>(row.cells) % sizeof(Vec128) == 0;
        if (CELLS >= WIDTH && aligned && first + CELLS <= row.length) {
            TOPK_UNROLL
            for (u32 i = 0; i < CELLS; ++i) {
                keys[i] = key_of(Vector<Type>::at(row.cells + first + i / WIDTH * WIDTH)[i % WIDTH]);
            }
        } else {
            TOPK_UNROLL
            for (u32 i = 0; i < CELLS; ++i) keys[i] = first + i < row.length ? row.key(first + i) : NO_KEY;
        }
    }

    // The network of `block_sort`, unrolled.
    TOPK_DEVICE Run sorted() const {
        Run run = *this;
        TOPK_UNROLL
        for (u32 width = 1; width < CELLS; width *= 2) {
            TOPK_UNROLL
            for (u32 gap = CELLS / 2; gap > 0; gap /= 2) {
                TOPK_UNROLL
                for (u32 a = 0; a < CELLS; ++a) {
                    if (gap > width || a & gap) continue;
                    const u32 b = gap == width ? a ^ (2 * gap - 1) : a + gap;
                    const u32 better = most(run.keys[a], run.keys[b]);
                    run.keys[b] = least(run.keys[a], run.keys[b]);
                    run.keys[a] = better;
                }
            }
        }
        return run;
    }

    TOPK_DEVICE void pop() {
        TOPK_UNROLL
        for (u32 i = 0; i + 1 < CELLS; ++i) keys[i] = keys[i + 1];
        keys[CELLS - 1] = NO_KEY;
    }

    // A bit for each cell that has `key`.
    TOPK_DEVICE u32 find(u32 key) const {
        u32 found = 0;
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS; ++i) {
            if (keys[i] == key) found |= 1u << i;
        }
        return found;
    }
};

template <class Type, u32 CELLS> TOPK_DEVICE void select_in_lanes(const Row<Type>& row, Order order) {
    const u32 first = lane_index() * CELLS;
    const Run<CELLS> run(row, first);
    Run<CELLS> best_first = run.sorted();

    u32 rounds_won = 0;
    Run<CELLS> left = best_first;
    for (u32 round = 0; round < row.winners; ++round) {
        const bool leads = left.keys[0] == warp_max(left.keys[0]);
        if ((warp_ballot(leads) & lanes_below()) == 0 && leads) {
            rounds_won |= 1u << round;
            left.pop();
        }
    }

    u32 cells_won = 0;
    for (; rounds_won; rounds_won &= rounds_won - 1, best_first.pop()) {
        const u32 cell = lowest_bit(run.find(best_first.keys[0]) & ~cells_won);
        cells_won |= 1u << cell;
        if (order != Order::index) row.put(lowest_bit(rounds_won), first + cell);
    }
    if (order != Order::index) return;
    for (u32 slot = warp_sum_below(count_bits(cells_won)); cells_won; cells_won &= cells_won - 1) {
        row.put(slot++, first + lowest_bit(cells_won));
    }
}

// For k up to 32, and up to 16 cells a lane.
template <class Type> TOPK_KERNEL topk_lanes(const Call call) {
    const u32 row_in_launch = block_index() * warp_count() + warp_index();
    if (row_in_launch >= call.rows) return;
    const Row<Type> row(call, row_in_launch);
    row.pad(call.k, lane_index(), WARP);
    if (call.cols <= 4 * WARP) {
        select_in_lanes<Type, 4>(row, call.order);
    } else if (call.cols <= 8 * WARP) {
        select_in_lanes<Type, 8>(row, call.order);
    } else {
        select_in_lanes<Type, 16>(row, call.order);
    }
}

} // namespace
} // namespace ggml_topk
