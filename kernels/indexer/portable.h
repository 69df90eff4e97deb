// Scores in single precision. A thread keeps one key in registers for all the queries of a group; two
// neighbours share a key of 256 values.
#pragma once

#include "group.h"

namespace ggml_topk {
namespace {

// Each size has a loop of its own, as a branch in it would hold back the loads of the next values.
template <u32 SIZE>
TOPK_DEVICE float weighted_sum(const Group& group, u32 query, const Octet (&key)[OCTETS]) {
    const char* head = group.head(query, 0) + (SIZE == 256 ? thread_index() % 2 * sizeof key : 0);
    float sum = 0;
    TOPK_NO_UNROLL
    for (u32 i = 0; i < group.call.form.heads; ++i, head += group.from.q_strides[0]) {
        float sums[4] = {};
        TOPK_UNROLL
        for (u32 octet = 0; octet < least(SIZE / 8, OCTETS); ++octet) {
            const Octet q = Plain<F32>::at(head, octet);
            TOPK_UNROLL
            for (u32 j = 0; j < 8; ++j) sums[j % 4] = fmaf(q.value[j], key[octet].value[j], sums[j % 4]);
        }
        float dot = (sums[0] + sums[1]) + (sums[2] + sums[3]);
        if (SIZE == 256) dot += warp_read_xor(dot, 1);
        sum = fmaf(group.weight(query, i), fmaxf(dot, 0), sum);
    }
    return sum;
}

// A key of 64 values is read twice, which needs no branch.
template <class Type>
TOPK_DEVICE void load_key(const Group& group, Type type, const char* stored, Octet (&key)[OCTETS]) {
    const char* const later =
        stored + (group.is_narrow() ? 0 : group.call.form.keys.bytes / 2 >> group.is_wide());
    TOPK_UNROLL
    for (u32 octet = 0; octet < OCTETS; ++octet) {
        key[octet] = type.at(octet < OCTETS / 2 ? stored : later, octet % (OCTETS / 2));
        // Without this, the compiler runs out of registers on RDNA.
        for (float& value : key[octet].value) value = float_from(opaque(bits_of(value)));
    }
}

template <class Type> TOPK_DEVICE void score_cells(const Scoring& call, const Group& group, Type type) {
    const u32 wide = group.is_wide(), half = thread_index() & wide, span = call.grid.span;
    for (u32 first = call.first_col + group.part * span; first < call.end_col;
         first += call.grid.parts * span) {
        const u32 cell = first + (thread_index() >> wide);
        const bool writes = cell < call.end_col && half == 0;
        bool live = false;
        TOPK_NO_UNROLL
        for (u32 query = 0; query < group.queries; ++query) {
            const u32 bias = group.row_mask(query).bias(cell);
            live |= is_live(bias);
            if (writes && !is_live(bias)) *group.score_at(query, cell) = group.masked_score(0, 0, bias);
        }
        // A lane whose key does not matter, and perhaps must not be read, takes one that does.
        const u32 any_live = warp_min(live ? cell : NO_CELL);
        if (any_live == NO_CELL) continue;
        const Place place = Place::of(group.pages(), group.stream, live ? cell : any_live);
        const float scale = group.key_scale(place);
        Octet key[OCTETS];
        load_key(group, type, group.keys() + group.key_offset(place) + half * call.form.keys.bytes / 2, key);

        TOPK_NO_UNROLL
        for (u32 query = 0; query < group.queries; ++query) {
            const u32 bias = group.row_mask(query).bias(cell);
            if (!warp_ballot(is_live(bias))) continue;
            const float sum = wide                ? weighted_sum<256>(group, query, key)
                              : group.is_narrow() ? weighted_sum<64>(group, query, key)
                                                  : weighted_sum<128>(group, query, key);
            if (writes && is_live(bias)) *group.score_at(query, cell) = group.masked_score(sum, scale, bias);
        }
    }
}

TOPK_ROOMY_KERNEL score_portable(const Scoring call) {
    const Group group(call);
    await_previous_kernel();
    with_key_type(call.form.keys.kind, [&](auto type) TOPK_INLINE { score_cells(call, group, type); });
}

} // namespace
} // namespace ggml_topk
