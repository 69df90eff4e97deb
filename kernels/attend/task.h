// What one block does: some heads of one query, over one KV split of its lists.
#pragma once

#include "../platform/mma.h"
#include "slots.h"

namespace ggml_topk {
namespace {

// A split's slots, counted through both lists.
struct SplitSlots {
    u32 next, end;
    u32 second; // where the second list starts
};

struct Task {
    const AttendCall& call;
    u32 split, first_head; // the head counts from the first of its KV head
    Lists lists;

    // Neighbouring blocks read the same rows at about the same time, so the second finds them in L2.
    //
    // The index is opaque, so that a kernel works a task out again where it needs it, and holds no register
    // for it meanwhile.
    TOPK_DEVICE static Task of(const AttendCall& call) {
        const u32 block = opaque(call.first_block + block_index()), split = block / call.head_blocks;
        return {call, split % call.splits, block % call.head_blocks * call.block_heads,
                Lists(call.cells, split / call.splits)};
    }

    // Among all the query's heads. One past the group's last stands for the last.
    TOPK_DEVICE u32 head(u32 in_block) const {
        return lists.kv_head * call.group_heads + least(first_head + in_block, call.group_heads - 1);
    }

    TOPK_DEVICE const char* q(u32 in_block) const {
        return reinterpret_cast<const char*>(
            item_at(call.buffers.q, call.buffers.q_strides, head(in_block), lists.query, lists.stream));
    }

    // Each split has whole tiles of CELLS slots.
    template <u32 CELLS> TOPK_DEVICE SplitSlots slots() const {
        const u32 second = lists.slots(0), all = second + lists.slots(1);
        const u32 share = (all + call.splits * CELLS - 1) / (call.splits * CELLS) * CELLS,
                  next = least(split * share, all);
        return {next, least(next + share, all), second};
    }

    // Copies heads to a swizzled tile, in halves. Eight lanes share a head, and each has AT_ONCE heads in
    // flight.
    template <u32 KEY, u32 VALUE, u32 AT_ONCE>
    TOPK_DEVICE void stage_q(char* tile, u32 first, u32 step, u32 end) const {
        constexpr u32 APART = WARP / 8;
        const u32 octet = lane_index() % 8, last_chunk = call.cells.shape.formats[0].size / 64 - 1;
        with_format(call.q_format, [&](auto type) {
            using Type = Plain<decltype(type)>;
            TOPK_NO_UNROLL
            for (u32 head = first + lane_index() / 8; head < end; head += step) {
                Vec128 halves[KEY / 64][AT_ONCE];
                TOPK_UNROLL
                for (u32 i = 0; i < AT_ONCE * KEY / 64; ++i) {
                    const u32 chunk = i / AT_ONCE < VALUE / 64 ? i / AT_ONCE : last_chunk;
                    halves[i / AT_ONCE][i % AT_ONCE] =
                        Type::halves(q(head + i % AT_ONCE * APART) + chunk * Type::CHUNK_BYTES, octet);
                }
                TOPK_UNROLL
                for (u32 i = 0; i < AT_ONCE * KEY / 64; ++i)
                    *reinterpret_cast<Vec128*>(
                        tile + Swizzled<KEY>::offset(head + i % AT_ONCE * APART, octet) +
                        Swizzled<KEY>::offset(0, i / AT_ONCE * 8)) = halves[i / AT_ONCE][i % AT_ONCE];
            }
        });
    }
};

} // namespace
} // namespace ggml_topk
