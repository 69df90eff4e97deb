// Reads a warp's heads of q, and writes its results. `first_head` counts within the block.
#pragma once

#include "softmax.h"

namespace ggml_topk {
namespace {

// Calls `use(type)`, for the type that `format` names.
template <class Use> TOPK_DEVICE void with_format(Format format, Use use) {
    switch (format) {
    case Format::f32: return use(F32{});
    case Format::f16: return use(F16{});
    case Format::bf16: return use(Bf16{});
    }
}

// Two neighbouring numbers, to and from memory.
TOPK_DEVICE u32 load_pair(F32, const u32* pair) {
    const u64 both = *reinterpret_cast<const u64*>(pair);
    return pack_halves(float_from(u32(both)), float_from(u32(both >> 32)));
}
TOPK_DEVICE u32 load_pair(F16, const u16* pair) { return *reinterpret_cast<const u32*>(pair); }
TOPK_DEVICE u32 load_pair(Bf16, const u16* pair) {
    const u32 both = *reinterpret_cast<const u32*>(pair);
    return pack_halves(float_from(both << 16), float_from(both & 0xffff0000));
}

TOPK_DEVICE void store_pair(F32, u32* pair, float low, float high) {
    *reinterpret_cast<u64*>(pair) = bits_of(low) | u64(bits_of(high)) << 32;
}
TOPK_DEVICE void store_pair(F16, u16* pair, float low, float high) {
    *reinterpret_cast<u32*>(pair) = pack_halves(low, high);
}
TOPK_DEVICE void store_pair(Bf16, u16* pair, float low, float high) {
    *reinterpret_cast<u32*>(pair) = pack_bfloats(low, high);
}

TOPK_DEVICE const char* head_of(const Task& task, u32 in_block) {
    const HeadBuffers& buffers = task.call.buffers;
    return reinterpret_cast<const char*>(
        item_at(buffers.q, buffers.q_strides, task.head(in_block), task.lists.query, task.lists.stream));
}

// A product takes a step of sixteen numbers. This loads every STRIDE-th step from `first_step`. Those past
// the key's end are of no use.
template <u32 STRIDE, u32 STEPS>
TOPK_DEVICE void load_heads(const Task& task, u32 first_head, u32 first_step, Quad (&q)[STEPS]) {
    const AttendCall& call = task.call;
    const u32 steps = call.cells.shape.formats[0].size / 16;
    with_format(call.q_format, [&](auto type) {
        using Cell = typename decltype(type)::Cell;
        TOPK_UNROLL
        for (u32 second = 0; second < 2; ++second) {
            const char* head = head_of(task, first_head + own_head(second));
            const Cell* own = reinterpret_cast<const Cell*>(head) + 16 * first_step + lane_index() % 4 * 2;
            TOPK_UNROLL
            for (u32 i = 0; i < 2 * STEPS; ++i)
                q[i / 2].word[i % 2 * 2 + second] =
                    load_pair(type, own + (i / 2 * STRIDE < steps ? i / 2 * STRIDE * 16 + i % 2 * 8 : 0));
        }
    });
}

// What a head's totals are multiplied by: one over the sum of its weights and its sink's, or 0 if it has no
// cell.
TOPK_DEVICE float normaliser(const AttendCall& call, u32 head, PartSum all) {
    const float* sinks = call.buffers.sinks;
    return all.sum == 0 ? 0 : 1 / (all.sum + (sinks ? quick_exp2(sinks[head] * BITS_PER_NAT - all.base) : 0));
}

// Writes a warp's numbers from `first_number` on: to the result, or to scratch if other blocks have other
// parts.
template <u32 EIGHTS>
TOPK_DEVICE void put_totals(const Task& task, u32 first_head, u32 first_number,
                            const float (&totals)[EIGHTS][4], const PartSum (&sums)[2]) {
    const AttendCall& call = task.call;
    const Lists& lists = task.lists;
    TOPK_UNROLL
    for (u32 second = 0; second < 2; ++second) {
        if (task.first_head + first_head + own_head(second) >= call.group_heads) continue;
        const u32 head = task.head(first_head + own_head(second)),
                  number = first_number + lane_index() % 4 * 2;
        u8* to = item_at(call.buffers.result, call.buffers.result_strides, head, lists.query, lists.stream);
        float factor = 1;
        if (call.parts == 1) {
            factor = normaliser(call, head, sums[second]);
        } else {
            const u32 place =
                (lists.row * call.cells.shape.kv_heads * call.group_heads + head) * call.parts + task.part;
            to = reinterpret_cast<u8*>(call.part_values + place * call.cells.shape.formats[1].size);
            if (number == 0) call.part_sums[place] = sums[second];
        }
        with_format(call.parts == 1 ? call.result_format : Format::f32, [&](auto type) {
            auto* own = reinterpret_cast<typename decltype(type)::Cell*>(to) + number;
            TOPK_UNROLL
            for (u32 i = 0; i < EIGHTS; ++i)
                store_pair(type, own + 8 * i, factor * totals[i][2 * second],
                           factor * totals[i][2 * second + 1]);
        });
    }
}

// Adds up the parts of 128 numbers of one head, in a fixed order. A block is one warp, with a lane for each
// part.
TOPK_DEVICE void combine_parts(const AttendCall& call) {
    static_assert(ATTEND_PARTS <= WARP);
    constexpr u32 BATCH = 16;
    const u32 size = call.cells.shape.formats[1].size, heads = call.cells.shape.kv_heads * call.group_heads;
    const u32 block = call.first_block + block_index(), item = block / (size / 128),
              number = block % (size / 128) * 128 + 4 * lane_index();
    const u32 head = item % heads, row = item / heads, queries = call.cells.shape.queries;
    u8* to = item_at(call.buffers.result, call.buffers.result_strides, head, row % queries, row / queries);
    const float* values = call.part_values + item * call.parts * size + number;
    await_previous_kernel();

    Vector<F32> parts[BATCH];
    const auto load_from = [&](u32 first) {
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i)
            parts[i] =
                *reinterpret_cast<const Vector<F32>*>(values + least(first + i, call.parts - 1) * size);
    };
    const PartSum own = lane_index() < call.parts ? call.part_sums[item * call.parts + lane_index()]
                                                  : PartSum{LOWEST_LOGIT, 0};
    load_from(0);
    PartSum all = {value_of(warp_max(key_of(own.base))), 0};
    const float share = quick_exp2(own.base - all.base);
    all.sum = own.sum * share;
    TOPK_UNROLL
    for (u32 distance = 1; distance < WARP; distance *= 2) all.sum += warp_read_across(all.sum, distance);
    const float weight = lane_index() < call.parts ? share * normaliser(call, head, all) : 0;

    float totals[4] = {};
    for (u32 first = 0; first < call.parts; first += BATCH) {
        if (first > 0) load_from(first);
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i) {
            const float factor = float_from(warp_read(bits_of(weight), first + i));
            TOPK_UNROLL
            for (u32 j = 0; j < 4; ++j) totals[j] = fmaf(factor, parts[i][j], totals[j]);
        }
    }
    with_format(call.result_format, [&](auto type) {
        auto* own_numbers = reinterpret_cast<typename decltype(type)::Cell*>(to) + number;
        store_pair(type, own_numbers, totals[0], totals[1]);
        store_pair(type, own_numbers + 2, totals[2], totals[3]);
    });
}

} // namespace
} // namespace ggml_topk
