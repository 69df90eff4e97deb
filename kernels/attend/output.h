// Writes the results of a warp's heads, and combines those of KV splits.
#pragma once

#include "wide-range.h"

namespace ggml_topk {
namespace {

// What a head's weighted values are multiplied by: one over the sum of its weights and its sink's, or 0 if it
// has no cell.
TOPK_DEVICE float normaliser(const AttendCall& call, u32 head, SoftmaxState all) {
    const float* sinks = call.buffers.sinks;
    return all.sum == 0 ? 0 : 1 / (all.sum + (sinks ? quick_exp2(sinks[head] * BITS_PER_NAT - all.base) : 0));
}

// Whether an operand overflowed a half. If q or a key did, a head's weights are NaN or all 0. If a value did,
// a column is not finite in any head.
template <u32 COUNT>
TOPK_DEVICE bool overflowed(const AttendCall& call, const Mma::C (&accumulators)[COUNT],
                            const SoftmaxState (&heads)[Mma::ROWS]) {
    bool failed = false;
    for (const SoftmaxState head : heads) failed |= !(head.sum > 0);
    if (call.pipeline.converts) {
        float zeros[4] = {};
        TOPK_UNROLL
        for (u32 i = 0; i < COUNT * Mma::COLS; ++i)
            zeros[i % 4] = fmaf(accumulators[i / Mma::COLS].at[0][i % Mma::COLS], 0, zeros[i % 4]);
        failed |= (zeros[0] + zeros[1]) + (zeros[2] + zeros[3]) != 0;
    }
    return warp_ballot(failed);
}

// Writes the numbers from `first_number` on of the block's heads from `first_head` on: to the result, or to
// scratch if there are other splits. Each row group's head passes through the start of shared memory, which
// must be free, to leave in whole lines. The block's tiles had CELLS cells, and `listed` cells in all.
template <u32 CELLS, u32 COUNT>
TOPK_DEVICE void write_output(const AttendCall& call, u32 warp, u32 first_head, u32 first_number, u32 listed,
                              const Mma::C (&accumulators)[COUNT], const SoftmaxState (&softmax)[Mma::ROWS]) {
    constexpr u32 SIZE = Mma::N * COUNT, FOURS = SIZE / 4;
    // Turing has no room to pad 64 heads.
    const u32 lane = lane_index(), pitch = SIZE + (SIZE < 256 || has_cp_async() ? OUTPUT_PADDING : 0);
    float* const rows = shared_at<float>(0) + warp * Mma::ROW_GROUPS * pitch;
    float* const own_row = rows + Mma::row_group(lane) * pitch;
    const auto stage = [&](u32 i) {
        TOPK_UNROLL
        for (u32 j = 0; j < COUNT; ++j)
            store_as(F32{}, own_row + Mma::N * j + Mma::col(lane), accumulators[j].at[i]);
    };
    const bool again = overflowed(call, accumulators, softmax) && listed > 0;
    // This comes first, as it frees the registers that the addresses take.
    stage(0);
    const Task task = Task::of(call);
    const Lists& lists = task.lists;
    const u32 head = task.head(first_head), size = call.cells.shape.formats[1].size;
    const u32 heads = call.group_heads - least(task.first_head + first_head, call.group_heads);
    const u32 row_heads = call.cells.shape.batch.kv_heads * call.group_heads;
    const u32 place = ((lists.row - call.first_row) * row_heads + head) * call.splits + task.split;
    const bool whole = !call.split_values;
    u8* const to =
        whole ? item_at(call.buffers.result, call.buffers.result_strides, head, lists.query, lists.stream)
              : reinterpret_cast<u8*>(call.split_values + place * size);
    const i64 stride = whole ? call.buffers.result_strides[0] : 4 * call.splits * size;

    // Publishes the softmax of each lane's head `i`, and returns what its staged row is multiplied by.
    const auto publish = [&](u32 i, SoftmaxState state) {
        const u32 own = Mma::row(lane, i);
        if (!whole && first_number + Mma::peer(lane) == 0 && own < heads)
            call.split_softmax[place + own * call.splits] = state;
        return whole ? normaliser(call, task.head(first_head + own), state) : 1;
    };
    const auto write = [&](u32 i, float factor) TOPK_INLINE {
        warp_sync();
        with_format(whole ? call.result_format : Format::f32, [&](auto type) {
            constexpr u32 BATCH = 4;
            TOPK_NO_UNROLL
            for (u32 first = 0; first < Mma::ROW_GROUPS * FOURS; first += BATCH * WARP) {
                const auto row = [&](u32 j) { return (first + j * WARP) / FOURS + lane / FOURS; };
                const auto number = [&](u32 j) { return (j * WARP + lane) % FOURS * 4; };
                float fours[BATCH][4];
                TOPK_UNROLL
                for (u32 j = 0; j < BATCH; ++j) {
                    const Vector<F32> four =
                        *reinterpret_cast<const Vector<F32>*>(rows + row(j) * pitch + number(j));
                    const float row_factor = float_from(warp_read(bits_of(factor), Mma::lane_of(row(j), 0)));
                    TOPK_UNROLL
                    for (u32 k = 0; k < 4; ++k) fours[j][k] = four[k] * row_factor;
                }
                TOPK_UNROLL
                for (u32 j = 0; j < BATCH; ++j) {
                    const u32 own = Mma::ROW_GROUPS * i + row(j);
                    auto* start = reinterpret_cast<typename decltype(type)::Cell*>(advance(to, own, stride));
                    if (own < heads) store_as(type, start + first_number + number(j), fours[j]);
                }
            }
        });
        warp_sync(); // only a fence, as the shuffles have synchronised the lanes since their last read
    };

    TOPK_UNROLL
    for (u32 i = 0; i < Mma::ROWS; ++i) {
        const float factor = publish(i, softmax[i]);
        if (i > 0) stage(i);
        write(i, factor);
    }
    if (!TOPK_RARELY(again)) return;
    TOPK_NO_UNROLL
    for (u32 i = 0; i < Mma::ROWS; ++i) {
        const SoftmaxState exact =
            attend_in_f32<CELLS>(task, first_head + Mma::row(lane, i), first_number, SIZE, own_row);
        // The warps with the head's other numbers keep its softmax unless it failed, so this one must too.
        const SoftmaxState given = item_of(softmax, i);
        write(i, given.sum > 0 ? publish(i, given) * (given.sum / exact.sum) : publish(i, exact));
    }
}

// Adds up the splits of 128 numbers of one head, in a fixed order. A block is one warp, with a lane for each
// split. The result of earlier passes counts as one more.
TOPK_DEVICE void combine_splits(const AttendCall& call) {
    static_assert(MAX_KV_SPLITS <= WARP);
    constexpr u32 BATCH = 16;
    const u32 size = call.cells.shape.formats[1].size,
              heads = call.cells.shape.batch.kv_heads * call.group_heads;
    const u32 block = call.first_block + block_index(), item = block / (size / 128),
              number = block % (size / 128) * 128 + lane_index() % 32 * 4;
    const u32 head = item % heads, row = item / heads, queries = call.cells.shape.batch.queries;
    u8* to = item_at(call.buffers.result, call.buffers.result_strides, head, row % queries, row / queries);
    const u32 first_split = (item - call.first_row * heads) * call.splits;
    const float* values = call.split_values + first_split * size + number;
    const bool is_split = lane_index() < call.splits;
    const bool has_state = lane_index() < call.splits + (call.earlier_softmax != nullptr);
    const SoftmaxState* state = is_split    ? call.split_softmax + first_split + lane_index()
                                : has_state ? call.earlier_softmax + item
                                            : nullptr;
    await_previous_kernel();

    Vector<F32> splits[BATCH];
    const auto load_from = [&](u32 first) {
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i)
            splits[i] =
                *reinterpret_cast<const Vector<F32>*>(values + least(first + i, call.splits - 1) * size);
    };
    const SoftmaxState own = load_if(has_state, state, SoftmaxState{LOWEST_LOGIT, 0});
    load_from(0);
    SoftmaxState all = {value_of(warp_max(key_of(own.base))), 0};
    const float share = quick_exp2(own.base - all.base);
    all.sum = own.sum * share;
    TOPK_UNROLL
    for (u32 bit = 1; bit < WARP; bit *= 2) all.sum += warp_read_xor(all.sum, bit);
    const float scaled = share * normaliser(call, head, all), weight = is_split ? scaled : 0;

    float sums[4] = {};
    if (TOPK_RARELY(call.later_softmax) && number + lane_index() == 0) call.later_softmax[item] = all;
    if (TOPK_RARELY(call.earlier_softmax)) {
        const Vector<F32> earlier = reinterpret_cast<const Vector<F32>*>(to)[number / 4];
        const float factor = float_from(warp_read(bits_of(scaled * own.sum), call.splits));
        TOPK_UNROLL
        for (u32 j = 0; j < 4; ++j) sums[j] = factor * earlier[j];
    }
    for (u32 first = 0; first < call.splits; first += BATCH) {
        if (first > 0) load_from(first);
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i) {
            const float factor = float_from(warp_read(bits_of(weight), first + i));
            TOPK_UNROLL
            for (u32 j = 0; j < 4; ++j) sums[j] = fmaf(factor, splits[i][j], sums[j]);
        }
    }
    if (lane_index() >= 32) return;
    with_format(call.result_format, [&](auto type) {
        store_as(type, reinterpret_cast<typename decltype(type)::Cell*>(to) + number, sums);
    });
}

} // namespace
} // namespace ggml_topk
