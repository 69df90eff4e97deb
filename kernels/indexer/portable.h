// Scores without tensor cores. A thread keeps one key in registers while a group's queries meet it; two
// neighbours share a key of 256 values.
#pragma once

#include "../platform/tensor.h"
#include "group.h"

namespace ggml_topk {
namespace {

template <u32 FIRST>
TOPK_DEVICE void add_products(float (&sums)[4], const char* head, const Octet (&key)[OCTETS]) {
    TOPK_UNROLL
    for (u32 octet = FIRST; octet < FIRST + OCTETS / 2; ++octet) {
        const Octet q = Plain<F32>::at(head, octet);
        TOPK_UNROLL
        for (u32 i = 0; i < 8; ++i) sums[i % 4] = fmaf(q.value[i], key[octet].value[i], sums[i % 4]);
    }
}

TOPK_DEVICE float dot(const Group& group, const char* head, const Octet (&key)[OCTETS]) {
    float sums[4] = {};
    add_products<0>(sums, head, key);
    if (!group.is_narrow()) add_products<OCTETS / 2>(sums, head, key);
    const float sum = (sums[0] + sums[1]) + (sums[2] + sums[3]);
    return group.is_wide() ? sum + float_from(warp_read(bits_of(sum), lane_index() ^ 1)) : sum;
}

// A key of 64 values is read twice, which needs no branch.
template <class Type>
TOPK_DEVICE void load_key(const Group& group, Type type, const char* stored, Octet (&key)[OCTETS]) {
    const char* const later =
        stored + (group.is_narrow() ? 0 : group.call.form.key_bytes / 2 >> group.is_wide());
    TOPK_UNROLL
    for (u32 octet = 0; octet < OCTETS; ++octet) {
        key[octet] = type.at(octet < OCTETS / 2 ? stored : later, octet % (OCTETS / 2));
        // Without this, the compiler runs out of registers on RDNA.
        for (float& value : key[octet].value) value = float_from(opaque(bits_of(value)));
    }
}

template <class Type> TOPK_DEVICE void score_cells(const Scoring& call, const Group& group, Type type) {
    const u32 wide = group.is_wide(), half = thread_index() & wide, span = call.tiling.span;
    for (u32 first = call.first_col + group.part * span; first < call.end_col;
         first += call.tiling.parts * span) {
        const u32 cell = first + (thread_index() >> wide);
        const bool writes = cell < call.end_col && half == 0;
        bool open = false;
        TOPK_NO_UNROLL
        for (u32 query = 0; query < group.queries; ++query) {
            const u32 term = group.sight(query).term(cell);
            open |= is_open(term);
            if (writes && !is_open(term)) *group.score_at(query, cell) = group.masked_score(0, 0, term);
        }
        // A lane whose key does not matter, and perhaps must not be read, takes one that does.
        const u32 any_open = warp_min(open ? cell : ABSENT);
        if (any_open == ABSENT) continue;
        const Group::Place place = group.place(open ? cell : any_open);
        const float scale = group.key_scale(place);
        Octet key[OCTETS];
        load_key(group, type, group.keys() + group.key_offset(place) + half * call.form.key_bytes / 2, key);

        TOPK_NO_UNROLL
        for (u32 query = 0; query < group.queries; ++query) {
            const u32 term = group.sight(query).term(cell),
                      heads = warp_ballot(is_open(term)) ? call.form.heads : 0;
            float sum = 0;
            TOPK_NO_UNROLL
            for (u32 head = 0; head < heads; ++head) {
                const float product = dot(group, group.head(query, head) + half * sizeof key, key);
                sum = fmaf(group.weight(query, head), fmaxf(product, 0), sum);
            }
            if (writes && is_open(term)) *group.score_at(query, cell) = group.masked_score(sum, scale, term);
        }
    }
}

TOPK_ROOMY_KERNEL score_portable(const Scoring call) {
    const Group group(call);
    await_previous_kernel();
    with_key_type(call.form.key_type, [&](auto type) TOPK_INLINE { score_cells(call, group, type); });
}

} // namespace
} // namespace ggml_topk
