// The sampler in one launch, with a block for each row and no scratch.
//
//  1. Top-k's scan selects from the row as it is, taking one more token for each that a pair touches.
//  2. The untouched, and the touched ones with their new logits, hold the true best k. They are
//     sorted into a shortlist, and `list.h` does the rest.
//
// With top-k off or too large the shortlist holds the best few, which is enough if top-p or min-p ends within
// it. Otherwise the block starts again, in `passes.h`.
#pragma once

#include "../topk/rows.h"
#include "list.h"
#include "passes.h"
#include "tokens.h"

namespace ggml_topk {
namespace {

// Fills the settings and the filter and, for a shortlist, lists the touched tokens. It ends with a barrier.
template <class Type>
TOPK_DEVICE void prepare(const Call& call, const Request& request, SampleMemory memory) {
    const Tokens<Type> tokens(request, memory);
    Notes& notes = memory.notes();
    memory.clear();
    block_sync();
    // The last thread seldom has a pair to see to.
    if (thread_index() == block_size() - 1) notes.settings = request.settings();
    tokens.mark_touched();
    block_sync();
    if (request.sampling.most_wanted == 0) return;
    BlockMemory{call.layout}.clear();
    tokens.each_touched([&](Rank rank) { memory.touched()[shared_add(&notes.touched, 1)] = rank; });
    block_sync();
}

// Sorts the row's best `wanted` valid tokens, and returns their number.
template <class Type>
TOPK_DEVICE u32 shortlist(Row<Type> row, const Request& request, SampleMemory memory, u32 wanted,
                          BlockMemory block) {
    Notes& notes = memory.notes();
    row.winners = least(wanted + notes.touched, row.length);
    Selection selection = select_long_row(row, block);
    // Enough untouched tokens pass the selection's threshold, unless it ran out of row.
    const Rank threshold = row.winners < row.length ? most(selection.threshold, VALID) : VALID;
    Tokens<Type>(request, memory).drop_touched(selection.candidates, threshold);
    gather(selection.candidates, threshold, &notes.listed,
           [&](u32 place, Rank rank) { memory.list()[place] = rank; });
    TOPK_NO_UNROLL
    for (u32 i = block_size() - 1 - thread_index(); i < notes.touched; i += block_size()) {
        if (memory.touched()[i] >= threshold) memory.add_to_list(memory.touched()[i]);
    }
    return least(memory.sort_list(), wanted);
}

template <class Type> TOPK_KERNEL sample_rows(const SampleCall sample) {
    const Call& call = sample.select;
    const Sampling& sampling = sample.sampling;
    const SampleMemory memory{sampling};
    const Request request{sampling, call.first_row + block_index(), call.cols};
    const Tokens<Type> tokens(request, memory);
    await_previous_kernel();
    prepare<Type>(call, request, memory);

    const Settings& settings = memory.notes().settings;
    const u32 wanted = settings.limit <= sampling.most_wanted ? settings.limit : sampling.few_wanted;
    if (wanted > 0) {
        const u32 length =
            shortlist(Row<Type>(call, block_index()), request, memory, wanted, BlockMemory{call.layout});
        if (TOPK_RARELY(length == 0)) return request.put_nothing();

        // Top-p needs the mass of all that top-k leaves, which is one pass away if that is the whole row.
        const bool whole = wanted == settings.limit || length < wanted;
        const bool needs_mass = !whole && settings.has_top_p();
        u64 row_mass = 0;
        if (TOPK_RARELY(needs_mass && settings.limit == call.cols)) {
            const Scale scale = settings.scale(TOP_P_MASS, logit_in(memory.sorted()[0]));
            tokens.each_passing([](Rank rank) { return rank >= VALID; },
                                [&](Rank rank) { row_mass += scale.mass(logit_in(rank)); });
            row_mass = memory.prefix_sum({row_mass, 0}).total.first;
            block_sync(); // before the next prefix sum
        }
        if ((!needs_mass || row_mass > 0) && draw_from_list<1>(request, memory, length, whole, row_mass))
            return;
    }
    const Span valid = tokens.valid();
    if (valid.high < valid.low) return request.put_nothing();
    sample_in_passes(request, tokens, call.layout, valid, Histogram{}, nullptr);
}

} // namespace
} // namespace ggml_topk
