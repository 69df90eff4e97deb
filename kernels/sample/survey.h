// The sampler's first launch: applies the pairs, and notes the bounds of each group of cells.
//
// A block has one tile of a row in shared memory, and reads the whole list for the pairs that name its cells.
// A token's pairs must apply in order, so they go in rounds: each pair claims its cell, and the earliest
// claim wins. The cost is linear in the pairs, and the shared memory does not depend on them.
//
// One more block for each row works out its settings, and clears what the draw adds to.
#pragma once

#include "groups.h"

namespace ggml_topk {
namespace {

constexpr u32 PAIRS_IN_FLIGHT = 8;

// `key_of`, for a value that is not NaN.
TOPK_DEVICE u32 key_of_number(float value) {
    return bits_of(value) & SIGN ? 0 - bits_of(value) : bits_of(value) | SIGN;
}

class TilePairs {
public:
    // Starts the first loads.
    TOPK_DEVICE TilePairs(const Request& request, u32 begin)
        : request(request), memory{request.sampling}, begin(begin), params(request.params()),
          list(request.pair_list()) {
        load(0);
    }

    TOPK_DEVICE float* tile() const { return memory.at<float>(request.sampling.offsets.tile); }

    // For each warp, whether a pair has applied to its cells.
    TOPK_DEVICE static u32* touched_warps(SampleMemory memory) { return memory.notes().warp_lows; }

    // Each thread has stored its cells in the tile. It ends with a barrier, and leaves in `listed` the number
    // of pairs that name cells before the tile.
    TOPK_DEVICE void apply() {
        u32* const claims = memory.claims();
        const u32 size = least(TILE_GROUPS * GROUP * warp_count(), request.cols - begin),
                  slots = request.sampling.claims;
        const u32 batch = PAIRS_IN_FLIGHT * block_size();
        for (u32 first = 0;;) {
            TOPK_NO_UNROLL
            for (u32 slot = 4 * thread_index(); slot < slots; slot += 4 * block_size())
                vec128_at(claims + slot) = {};
            block_sync();
            u32 waiting = 0, before = 0;
            TOPK_UNROLL
            for (u32 i = 0; i < PAIRS_IN_FLIGHT; ++i) {
                if (i > 0 && first + i * block_size() >= request.pairs()) break;
                before += ids[i] < begin;
                waiting |= ids[i] - begin < size ? 1u << i : 0;
            }
            before = warp_sum(before);
            if (lane_index() == 0 && before > 0) shared_sum(&memory.notes().listed, before);

            // A later round's claims are all higher, so none needs clearing.
            for (u32 top = batch;; top += batch) {
                each(first, waiting, [&](u32 i, u32 cell, Pair pair) {
                    // A pair that changes nothing takes no round, so any kind of padding is cheap.
                    const bool acts =
                        first + place(i) < request.sampling.biases ? pair.word << 1 != 0 : i32(pair.word) > 0;
                    if (acts)
                        shared_max(claims + (cell & (slots - 1)), top - place(i));
                    else
                        waiting ^= 1u << i;
                });
                block_sync();
                each(first, waiting, [&](u32 i, u32 cell, Pair pair) {
                    if (claims[cell & (slots - 1)] != top - place(i)) return;
                    tile()[cell] = request.applied(params, tile()[cell], first + place(i), pair);
                    shared_or(touched_warps(memory) + cell / (TILE_GROUPS * GROUP), 1);
                    waiting ^= 1u << i;
                });
                if (!block_any(waiting)) break;
            }
            first += batch;
            if (first >= request.pairs()) return;
            load(first);
        }
    }

private:
    const Request& request;
    const SampleMemory memory;
    const u32 begin;
    const SampleParams params;
    const PairList list;
    u32 ids[PAIRS_IN_FLIGHT];

    TOPK_DEVICE static u32 place(u32 i) { return i * block_size() + thread_index(); }

    TOPK_DEVICE void load(u32 first) {
        TOPK_UNROLL
        for (u32& id : ids) id = ~0u;
        TOPK_UNROLL
        for (u32 i = 0; i < PAIRS_IN_FLIGHT; ++i) {
            if (first + i * block_size() >= request.pairs()) return;
            if (first + place(i) < request.pairs()) ids[i] = list[first + place(i)].id;
        }
    }

    // Reading the chosen pairs again, from the cache, leaves one copy of the visit's code.
    template <class Visit> TOPK_DEVICE void each(u32 first, u32 chosen, Visit visit) const {
        TOPK_NO_UNROLL
        for (; chosen; chosen &= chosen - 1) {
            const Pair pair = list[first + place(lowest_bit(chosen))];
            visit(lowest_bit(chosen), pair.id - begin, pair);
        }
    }
};

TOPK_DEVICE void prepare_draw(const Request& request, const SurveyedRow& row) {
    if (thread_index() == 0) *row.head = {request.settings(), 0, 0, 0, 0};
    TOPK_NO_UNROLL
    for (u32 pair = thread_index(); pair < HISTOGRAM_WEIGHTS * request.sampling.bins / 2;
         pair += block_size())
        reinterpret_cast<Vec128*>(row.sums)[pair] = {};
}

template <class Type> TOPK_KERNEL sample_survey(const SampleCall sample) {
    const Call& call = sample.select;
    const Assignment own(call.layout.parts);
    const Request request{sample.sampling, call.first_row + own.row, call.cols};
    const SurveyedRow row(request, call, own.row);
    Notes& notes = SampleMemory{sample.sampling}.notes();
    const u32 first_group = (own.part * warp_count() + warp_index()) * TILE_GROUPS;
    const u32 begin = own.part * warp_count() * TILE_GROUPS * GROUP;
    if (thread_index() == 0) notes.touched = notes.listed = 0;
    u32& touched = TilePairs::touched_warps(SampleMemory{sample.sampling})[warp_index()];
    if (lane_index() == 0) touched = 0;
    const u32 first = first_group * GROUP + lane_index();
    const auto* const source = reinterpret_cast<const typename Type::Cell*>(request.cells()) + first;
    await_previous_kernel();
    if (own.part + 1 == call.layout.parts) return prepare_draw(request, row);

    constexpr u32 CELLS = TILE_GROUPS * GROUP_STRIPES;
    const bool passes_end = (first_group + TILE_GROUPS) * GROUP > call.cols;
    typename Type::Cell bits[CELLS];
    if (TOPK_RARELY(passes_end)) {
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS; ++i)
            bits[i] = first + i * WARP < call.cols ? source[i * WARP] : typename Type::Cell(~0u);
    } else {
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS; ++i) bits[i] = source[i * WARP];
    }

    Cells cells[TILE_GROUPS];
    const auto logit = [&](u32 i) -> float& { return cells[i / GROUP_STRIPES].logits[i % GROUP_STRIPES]; };
    bool changed[TILE_GROUPS] = {}, any_changed = false;
    TOPK_UNROLL
    for (u32 i = 0; i < CELLS; ++i) logit(i) = Type::widen(bits[i]);
    if (request.pairs() > 0) {
        TilePairs pairs(request, begin);
        float* const own_cells = pairs.tile() + warp_index() * TILE_GROUPS * GROUP + lane_index();
        TOPK_UNROLL
        for (u32 i = 0; i < CELLS; ++i) own_cells[i * WARP] = logit(i);
        pairs.apply();
        if ((any_changed = touched)) {
            TOPK_UNROLL
            for (u32 i = 0; i < CELLS; ++i) {
                changed[i / GROUP_STRIPES] |= bits_of(own_cells[i * WARP]) != bits_of(logit(i));
                logit(i) = own_cells[i * WARP];
            }
        }
    }

    GroupNote kept = {};
    if (any_changed || passes_end) {
        LaneMask patched[TILE_GROUPS];
        u32 count = 0;
        TOPK_UNROLL
        for (u32 n = 0; n < TILE_GROUPS; ++n) {
            const bool is_cut =
                first_group + n + 1 == row.groups && first + n * GROUP + (GROUP - WARP) >= call.cols;
            count += count_bits(patched[n] = warp_ballot(changed[n] || is_cut));
        }
        // The tiles before this one have no more patches than pairs, or than lanes.
        u32 place = request.pairs() > 0
                        ? least(notes.listed, begin / GROUP_STRIPES) + warp_claim(&notes.touched, count)
                        : 0;
        TOPK_UNROLL
        for (u32 n = 0; n < TILE_GROUPS; ++n) {
            if (patched[n] >> lane_index() & 1)
                row.patches[place + count_bits(patched[n] & lanes_below())] = cells[n];
            if (lane_index() == n) kept.patched = patched[n], kept.first_patch = place;
            place += count_bits(patched[n]);
        }
    }
    TOPK_UNROLL
    for (u32 n = 0; n < TILE_GROUPS; ++n) {
        float low = INFINITY, high = -INFINITY;
        TOPK_UNROLL
        for (const float own : cells[n].logits) // the product makes NaN of -inf, so both ignore it
            low = fminf(low, fmaf(own, 0, own)), high = fmaxf(high, own);
        const u32 lowest = warp_min(key_of_number(low)), highest = warp_max(key_of_number(high));
        if (lane_index() == n) kept.low = lowest, kept.high = highest;
    }
    if (lane_index() < TILE_GROUPS && first_group + lane_index() < row.groups)
        row.notes[first_group + lane_index()] = kept;
}

} // namespace
} // namespace ggml_topk
