// The sampler's first launch: applies the pairs, and notes the bounds of each group of cells.
//
// A block has one tile of a row in shared memory, and reads the whole list for the pairs that name its cells.
// A token's pairs must apply in order, so they go in rounds: each pair claims its cell, and the earliest
// claim wins. The cost is linear in the pairs, and the shared memory does not depend on them.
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
        : request(request), memory{request.sampling}, begin(begin), params(request.params<false>()) {
        load(0);
    }

    TOPK_DEVICE float* tile() const { return memory.at<float>(request.sampling.offsets.tile); }

    // A bit for each group of the tile.
    TOPK_DEVICE static u32* touched_groups(SampleMemory memory) { return memory.notes().warp_lows; }

    // Each thread has stored its cells in the tile. It ends with a barrier, and leaves in `listed` the number
    // of pairs that name cells before the tile.
    TOPK_DEVICE void apply() {
        u32* const claims = memory.claims();
        const u32 size = least(TILE_GROUPS * GROUP * warp_count(), request.cols - begin),
                  slots = CLAIMS_PER_THREAD * block_size();
        const u32 batch = PAIRS_IN_FLIGHT * block_size();
        for (u32 first = 0;;) {
            quad_at(claims + CLAIMS_PER_THREAD * thread_index()) = {};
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
                    shared_or(touched_groups(memory) + cell / GROUP / 32, 1u << cell / GROUP % 32);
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
    u32 ids[PAIRS_IN_FLIGHT];

    TOPK_DEVICE static u32 place(u32 i) { return i * block_size() + thread_index(); }

    TOPK_DEVICE void load(u32 first) {
        TOPK_UNROLL
        for (u32& id : ids) id = ~0u;
        TOPK_UNROLL
        for (u32 i = 0; i < PAIRS_IN_FLIGHT; ++i) {
            if (first + i * block_size() >= request.pairs()) return;
            if (first + place(i) < request.pairs()) ids[i] = request.pair_at(first + place(i)).id;
        }
    }

    // Reading the chosen pairs again, from the cache, leaves one copy of the visit's code.
    template <class Visit> TOPK_DEVICE void each(u32 first, u32 chosen, Visit visit) const {
        TOPK_NO_UNROLL
        for (; chosen; chosen &= chosen - 1) {
            const Pair pair = request.pair_at(first + place(lowest_bit(chosen)));
            visit(lowest_bit(chosen), pair.id - begin, pair);
        }
    }
};

// Writes the cells that differ from `tile`, a group's share of it, as patches, and takes their new logits.
TOPK_DEVICE void patch_group(const SurveyedRow& row, Notes& notes, u32 base, const float* tile, Cells& cells,
                             GroupNote& note) {
    u32 changed = 0;
    TOPK_UNROLL
    for (u32 i = 0; i < GROUP_STRIPES; ++i) {
        changed |= bits_of(tile[i * WARP]) != bits_of(cells.logits[i]) ? 1u << i : 0;
        cells.logits[i] = tile[i * WARP];
    }
    note.patches = warp_sum(count_bits(changed));
    if (note.patches == 0) return;
    u32 place = note.first_patch = base + warp_claim(&notes.touched, note.patches);
    TOPK_UNROLL
    for (u32 i = 0; i < GROUP_STRIPES; ++i) {
        const LaneMask lanes = warp_ballot(changed >> i & 1);
        if (changed >> i & 1)
            row.patches[place + count_bits(lanes & lanes_below())] = {i * WARP + lane_index(),
                                                                      cells.logits[i]};
        place += count_bits(lanes);
    }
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
    u32* const touched_groups = TilePairs::touched_groups(SampleMemory{sample.sampling});
    if (thread_index() < MAX_WARPS) touched_groups[thread_index()] = 0;
    const u32 first = first_group * GROUP + lane_index();
    const auto* const source = reinterpret_cast<const typename Type::Cell*>(request.cells()) + first;
    await_previous_kernel();

    typename Type::Cell bits[TILE_GROUPS * GROUP_STRIPES];
    if (TOPK_RARELY((first_group + TILE_GROUPS) * GROUP > call.cols)) {
        TOPK_UNROLL
        for (u32 i = 0; i < TILE_GROUPS * GROUP_STRIPES; ++i)
            bits[i] = first + i * WARP < call.cols ? source[i * WARP] : typename Type::Cell(~0u);
    } else {
        TOPK_UNROLL
        for (u32 i = 0; i < TILE_GROUPS * GROUP_STRIPES; ++i) bits[i] = source[i * WARP];
    }
    if (own.part + 1 == call.layout.parts) {
        // This also clears the number of candidates, which comes just before the histogram.
        TOPK_NO_UNROLL
        for (u32 pair = thread_index(); pair <= HISTOGRAM_WEIGHTS * sample.sampling.bins / 2;
             pair += block_size())
            reinterpret_cast<Quad*>(row.claimed)[pair] = {};
    }

    float* own_cells = nullptr;
    u32 touched = 0;
    if (request.pairs() > 0) {
        TilePairs pairs(request, begin);
        own_cells = pairs.tile() + warp_index() * TILE_GROUPS * GROUP + lane_index();
        TOPK_UNROLL
        for (u32 i = 0; i < TILE_GROUPS * GROUP_STRIPES; ++i) own_cells[i * WARP] = Type::widen(bits[i]);
        pairs.apply();
        touched = touched_groups[warp_index() * TILE_GROUPS / 32] >> warp_index() * TILE_GROUPS % 32;
    }

    GroupNote kept = {};
    TOPK_UNROLL
    for (u32 n = 0; n < TILE_GROUPS; ++n) {
        Cells cells;
        TOPK_UNROLL
        for (u32 i = 0; i < GROUP_STRIPES; ++i) cells.logits[i] = Type::widen(bits[n * GROUP_STRIPES + i]);
        GroupNote note = {};
        // The tiles before this one have no more patches than pairs, or than cells.
        if (TOPK_RARELY(touched >> n & 1))
            patch_group(row, notes, least(notes.listed, begin), own_cells + n * GROUP, cells, note);
        float low = INFINITY, high = -INFINITY;
        TOPK_UNROLL
        for (const float logit : cells.logits) {
            if (logit > -INFINITY) low = fminf(low, logit), high = fmaxf(high, logit);
        }
        note.low = warp_min(key_of_number(low)), note.high = warp_max(key_of_number(high));
        if (lane_index() == n) kept = note;
    }
    static_assert(TILE_GROUPS == 4, "a warp fills one quad of highs");
    if (lane_index() >= TILE_GROUPS || first_group >= row.groups) return;
    row.highs[first_group / 4].word[lane_index()] = kept.high;
    if (first_group + lane_index() < row.groups) row.notes[first_group + lane_index()] = kept;
}

} // namespace
} // namespace ggml_topk
