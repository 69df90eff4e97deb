// Attention in single precision, with no MMA, for heads whose q, keys or values overflow a half. It needs no
// shared memory but its result's, and is far slower.
#pragma once

#include "softmax.h"

namespace ggml_topk {
namespace {

// Each row group takes one head, `in_block`, over the block's split. It leaves `size` of the head's
// weighted values, from `first_number` on, in `sums`.
template <u32 CELLS>
TOPK_DEVICE SoftmaxState attend_in_f32(const Task& task, u32 in_block, u32 first_number, u32 size,
                                       float* sums) {
    // The cells that share each load of q.
    constexpr u32 BATCH = 4;
    note(Arm::wide_range);
    const AttendCall& call = task.call;
    const CellsShape& shape = call.cells.shape;
    const SplitSlots slots = task.slots<CELLS>();
    const char* const head = task.q(in_block);
    SoftmaxState softmax = {LOWEST_LOGIT, 0};
    for (u32 octet = peer_index(); octet < size / 8; octet += Mma::PEERS)
        store_as(F32{}, sums + 8 * octet, Octet{}.value);

    TOPK_NO_UNROLL
    for (u32 slot = slots.next; slot < slots.end;) {
        const u32 which = slot >= slots.second, before = which ? slots.second : 0;
        const u32 end = least(slot + BATCH, which ? slots.end : least(slots.end, slots.second));
        u32 cells[BATCH];
        u16 biases[BATCH];
        task.lists.own(which).resolve(call.cells, which, slot - before, 1, end - before, cells, biases);
        slot = end;
        // Calls `use(octet, that octet of each cell's row)` for this lane's share of some octets of one side.
        const auto each_octet = [&](u32 side, u32 first, u32 count, auto use) TOPK_INLINE {
            const char* rows[BATCH];
            TOPK_UNROLL
            for (u32 i = 0; i < BATCH; ++i) rows[i] = task.lists.cache_row(which, side, cells[i]);
            TOPK_NO_UNROLL
            for (u32 octet = peer_index(); octet < count; octet += Mma::PEERS) {
                Octet octets[BATCH] = {};
                with_key_type(shape.formats[side].kind, [&](auto type) TOPK_INLINE {
                    TOPK_UNROLL
                    for (u32 i = 0; i < BATCH; ++i)
                        if (cells[i] != NO_CELL) octets[i] = type.at(rows[i], first + octet);
                });
                use(octet, octets);
            }
        };

        float weights[BATCH] = {}, base = softmax.base;
        each_octet(0, 0, shape.formats[0].size / 8, [&](u32 octet, const Octet(&keys)[BATCH]) {
            Octet q = {};
            with_format(call.q_format, [&](auto type) { q = Plain<decltype(type)>::at(head, octet); });
            TOPK_UNROLL
            for (u32 i = 0; i < 8 * BATCH; ++i)
                weights[i / 8] = fmaf(q.value[i % 8], keys[i / 8].value[i % 8], weights[i / 8]);
        });
        TOPK_UNROLL
        for (u32 i = 0; i < BATCH; ++i) {
            const float logit =
                fmaf(float_from_half(biases[i]), BITS_PER_NAT, peer_reduce(weights[i], Add{}) * call.scale);
            weights[i] = cells[i] == NO_CELL ? -INFINITY : logit;
            base = fmaxf(base, weights[i]);
        }
        const float factor = exp2f(softmax.base - base);
        softmax = {base, softmax.sum * factor};
        for (float& weight : weights) softmax.sum += weight = exp2f(weight - base);
        each_octet(shape.sides - 1, first_number / 8, size / 8, [&](u32 octet, const Octet(&values)[BATCH]) {
            TOPK_UNROLL
            for (u32 j = 0; j < 8; ++j) {
                float sum = sums[8 * octet + j] * factor;
                TOPK_UNROLL
                for (u32 i = 0; i < BATCH; ++i) sum = fmaf(weights[i], values[i].value[j], sum);
                sums[8 * octet + j] = sum;
            }
        });
    }
    return softmax;
}

} // namespace
} // namespace ggml_topk
