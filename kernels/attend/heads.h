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

struct alignas(8) Two {
    float at[2];
};
struct alignas(16) Four {
    float at[4];
};

TOPK_DEVICE void store_four(F32, u32* to, Four four) { *reinterpret_cast<Four*>(to) = four; }
TOPK_DEVICE void store_four(F16, u16* to, Four four) {
    *reinterpret_cast<u64*>(to) =
        pack_halves(four.at[0], four.at[1]) | u64(pack_halves(four.at[2], four.at[3])) << 32;
}
TOPK_DEVICE void store_four(Bf16, u16* to, Four four) {
    *reinterpret_cast<u64*>(to) =
        pack_bfloats(four.at[0], four.at[1]) | u64(pack_bfloats(four.at[2], four.at[3])) << 32;
}

TOPK_DEVICE const char* head_of(const Task& task, u32 in_block) {
    const HeadBuffers& buffers = task.call.buffers;
    return reinterpret_cast<const char*>(
        item_at(buffers.q, buffers.q_strides, task.head(in_block), task.lists.query, task.lists.stream));
}

// The block that will take this one's place cannot start before it ends, but its heads and its picks can wait
// in L2. `threads` threads call this.
TOPK_DEVICE void prefetch_next_block(const AttendCall& call, u32 thread, u32 threads) {
    if (call.resident_blocks == 0) return;
    const Task next = Task::of(call, call.resident_blocks);
    if (next.lists.stream >= call.cells.shape.streams) return;
    const u32 head_bytes = call.cells.shape.formats[0].size * (call.q_format == Format::f32 ? 4 : 2);
    const char* const head = head_of(next, thread % call.block_heads);
    for (u32 at = thread / call.block_heads * 64; at < head_bytes; at += threads / call.block_heads * 64)
        prefetch(head + at);

    const ListShape& shape = call.cells.shape.lists[0];
    if (!shape.every_cell && 16 * thread < shape.k) prefetch(next.lists.own(0).picks + 16 * thread);
}

// Copies heads to a tile, in halves. Eight lanes share a head, and each has AT_ONCE heads in flight, four
// apart.
template <u32 KEY, u32 VALUE, u32 AT_ONCE>
TOPK_DEVICE void stage_heads(const Task& task, char* tile, u32 first, u32 step, u32 end) {
    const u32 octet = lane_index() % 8, last_chunk = task.call.cells.shape.formats[0].size / 64 - 1;
    with_format(task.call.q_format, [&](auto type) {
        using Type = Plain<decltype(type)>;
        TOPK_NO_UNROLL
        for (u32 head = first + lane_index() / 8; head < end; head += step) {
            Quad halves[KEY / 64][AT_ONCE];
            TOPK_UNROLL
            for (u32 i = 0; i < AT_ONCE * KEY / 64; ++i) {
                const u32 chunk = i / AT_ONCE < VALUE / 64 ? i / AT_ONCE : last_chunk;
                halves[i / AT_ONCE][i % AT_ONCE] =
                    Type::halves(head_of(task, head + i % AT_ONCE * 4) + chunk * Type::CHUNK_BYTES, octet);
            }
            TOPK_UNROLL
            for (u32 i = 0; i < AT_ONCE * KEY / 64; ++i)
                *reinterpret_cast<Quad*>(tile + tile_offset<KEY>(head + i % AT_ONCE * 4, octet) +
                                         tile_offset<KEY>(0, i / AT_ONCE * 8)) =
                    halves[i / AT_ONCE][i % AT_ONCE];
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
// parts. Eight heads at a time pass through the start of shared memory, which must be free, to leave in whole
// lines.
template <u32 EIGHTS>
TOPK_DEVICE void put_totals(const AttendCall& call, u32 warp, u32 first_head, u32 first_number,
                            const float (&totals)[EIGHTS][4], const PartSum (&sums)[2]) {
    constexpr u32 PITCH = 8 * EIGHTS + TOTALS_PADDING, FOURS = 2 * EIGHTS;
    const u32 lane = lane_index();
    float* const rows = shared_at<float>(0) + warp * 8 * PITCH;
    const auto stage = [&](u32 second) {
        TOPK_UNROLL
        for (u32 i = 0; i < EIGHTS; ++i)
            *reinterpret_cast<Two*>(rows + lane / 4 * PITCH + lane % 4 * 2 +
                                    8 * i) = {totals[i][2 * second], totals[i][2 * second + 1]};
    };
    // This comes first, as it frees the registers that the addresses take.
    stage(0);
    const Task task = Task::of(call);
    const Lists& lists = task.lists;
    const u32 head = task.head(first_head), size = call.cells.shape.formats[1].size;
    const u32 heads = call.group_heads - least(task.first_head + first_head, call.group_heads);
    const u32 place =
        (lists.row * call.cells.shape.kv_heads * call.group_heads + head) * call.parts + task.part;
    const bool whole = call.parts == 1;
    u8* const to =
        whole ? item_at(call.buffers.result, call.buffers.result_strides, head, lists.query, lists.stream)
              : reinterpret_cast<u8*>(call.part_values + place * size);
    const i64 stride = whole ? call.buffers.result_strides[0] : 4 * call.parts * size;

    TOPK_UNROLL
    for (u32 second = 0; second < 2; ++second) {
        const PartSum sum = sums[second];
        const float factor = whole ? normaliser(call, task.head(first_head + own_head(second)), sum) : 1;
        if (!whole && first_number + lane % 4 == 0 && own_head(second) < heads)
            call.part_sums[place + own_head(second) * call.parts] = sum;
        if (second) stage(1);
        warp_sync();
        with_format(whole ? call.result_format : Format::f32, [&](auto type) {
            constexpr u32 BATCH = 4;
            TOPK_NO_UNROLL
            for (u32 first = 0; first < 8 * FOURS; first += BATCH * WARP) {
                Four fours[BATCH];
                TOPK_UNROLL
                for (u32 i = 0; i < BATCH; ++i) {
                    const u32 row = (first + i * WARP) / FOURS + lane / FOURS,
                              number = (i * WARP + lane) % FOURS * 4;
                    fours[i] = *reinterpret_cast<const Four*>(rows + row * PITCH + number);
                    const float row_factor = float_from(warp_read(bits_of(factor), 4 * row));
                    for (float& total : fours[i].at) total *= row_factor;
                }
                TOPK_UNROLL
                for (u32 i = 0; i < BATCH; ++i) {
                    const u32 row = 8 * second + (first + i * WARP) / FOURS + lane / FOURS,
                              number = (i * WARP + lane) % FOURS * 4;
                    auto* own = reinterpret_cast<typename decltype(type)::Cell*>(advance(to, row, stride));
                    if (row < heads) store_four(type, own + first_number + number, fours[i]);
                }
            }
        });
        warp_sync(); // only a fence, as the lanes have met since their last read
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

    Four totals = {};
    for (u32 first = 0; first < call.parts; first += BATCH) {
        if (first > 0) load_from(first);
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i) {
            const float factor = float_from(warp_read(bits_of(weight), first + i));
            TOPK_UNROLL
            for (u32 j = 0; j < 4; ++j) totals.at[j] = fmaf(factor, parts[i][j], totals.at[j]);
        }
    }
    with_format(call.result_format, [&](auto type) {
        store_four(type, reinterpret_cast<typename decltype(type)::Cell*>(to) + number, totals);
    });
}

} // namespace
} // namespace ggml_topk
