// The sampler: biases, penalties, top-k, top-p, min-p, temperature and the draw.
//
//  1. Top-k's kernels select from the row as it is, taking one more token for each that a pair touches.
//  2. The untouched, and the touched ones with their new logits, hold the true best k. They are
//     sorted into a shortlist.
//  3. A thread for each listed token does the rest, with one prefix sum of their masses.
//
// With top-k off or too large the shortlist holds the best few, which is enough if top-p or min-p ends within
// it. Otherwise the block starts again, in `passes.h`.
#pragma once

#include "../topk/rows.h"
#include "../topk/split.h"
#include "passes.h"

namespace ggml_topk {
namespace {

// Draws among the first `length` that are sorted. Unless `whole` says that top-k leaves no others, `row_mass`
// is the total for top-p, and the draw fails if all of them survive.
TOPK_DEVICE bool draw_from_list(const Request& request, SampleMemory memory, u32 length, bool whole,
                                u64 row_mass) {
    const Rank* ranks = memory.sorted();
    Notes& notes = memory.notes();
    const Settings settings = notes.settings;
    const u32 place = thread_index();
    const Rank rank = ranks[place];
    const float top = logit_in(ranks[0]);

    double weight = 0;
    Sums own = {}; // the masses for top-p and for the draw
    if (place < length) {
        weight = settings.draw_scale(top).weight(logit_in(rank));
        own = {settings.top_p_scale(top).mass(logit_in(rank)), Scale::round(weight)};
    }
    const PrefixSums sums = memory.prefix_sum(own, length);
    if (place < length) {
        const u64 nucleus = share(whole ? sums.total.first : row_mass, settings.top_p);
        const bool in_nucleus = !settings.has_top_p() || sums.through.first - own.first < nucleus;
        if (place < settings.least_kept || (in_nucleus && rank >= settings.min_p_threshold(top)))
            shared_count(&notes.survivors, true, &notes.survivors);
        memory.masses()[place] = sums.through.second;
    }
    block_sync();

    const u32 survivors = notes.survivors;
    if (TOPK_RARELY(!whole && survivors == length)) return false;
    if (place < survivors) {
        const u64* masses = memory.masses();
        const u64 total = masses[survivors - 1];
        u64 through = sums.through.second;
        if (TOPK_RARELY(settings.draws_by_id)) {
            through = 0;
            for (u32 i = 0; i < survivors; ++i)
                through += index_in(ranks[i]) <= index_in(rank) ? masses[i] - (i > 0 ? masses[i - 1] : 0) : 0;
        }
        if (through - share(total, settings.uniform) < own.second)
            request.put_token(index_in(rank), survivors);
        request.put_survivor(place, rank, settings.divisor, weight, total);
    }
    request.pad(survivors);
    return true;
}

// Fills the settings and the filter and, for a shortlist, lists the touched tokens. It ends with a barrier.
template <class Type, bool EARLY>
TOPK_DEVICE void prepare(const Call& call, const Request& request, SampleMemory memory) {
    const Tokens<Type, EARLY> tokens(request, memory);
    Notes& notes = memory.notes();
    memory.clear();
    block_sync();
    // The last thread seldom has a pair to see to.
    if (thread_index() == block_size() - 1) notes.settings = request.settings<EARLY>();
    tokens.mark_touched();
    block_sync();
    if (request.sampling.most_wanted == 0) return;
    BlockMemory{call.layout}.clear();
    tokens.each_touched([&](Rank rank) { memory.touched()[shared_add(&notes.touched, 1)] = rank; });
    block_sync();
}

// Sorts the row's best `wanted` valid tokens, and returns their number. `select(row)` finds a row's winners.
template <class Type, class Select>
TOPK_DEVICE u32 shortlist(Row<Type> row, const Request& request, SampleMemory memory, u32 wanted,
                          Select select) {
    Notes& notes = memory.notes();
    row.winners = least(wanted + notes.touched, row.length);
    Selection selection = select(row);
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

template <class Type, bool EARLY, class Select>
TOPK_DEVICE void sample_row(const Call& call, const Sampling& sampling, Select select) {
    const SampleMemory memory{sampling};
    const Request request{sampling, call.first_row + block_index(), call.cols};
    prepare<Type, EARLY>(call, request, memory);

    const Settings& settings = memory.notes().settings;
    const u32 wanted = settings.limit <= sampling.most_wanted ? settings.limit : sampling.few_wanted;
    const Row<Type> row(call, block_index());
    if (wanted > 0) {
        const u32 length = shortlist(row, request, memory, wanted, select);
        if (TOPK_RARELY(length == 0)) return request.put_nothing();

        // Top-p needs the mass of all that top-k leaves, which is one pass away if that is the whole row.
        const bool whole = wanted == settings.limit || length < wanted;
        const bool needs_mass = !whole && settings.has_top_p();
        u64 row_mass = 0;
        if (TOPK_RARELY(needs_mass && settings.limit == call.cols)) {
            const Scale scale = settings.top_p_scale(logit_in(memory.sorted()[0]));
            Tokens<Type>(request, memory)
                .each([](Rank rank) { return rank >= VALID; },
                      [&](Rank rank) { row_mass += scale.mass(logit_in(rank)); });
            row_mass = memory.prefix_sum({row_mass, 0}).total.first;
            block_sync(); // before the next prefix sum
        }
        if ((!needs_mass || row_mass > 0) && draw_from_list(request, memory, length, whole, row_mass)) return;
    }
    Passes<Type>(request, memory).sample();
}

template <class Type> TOPK_KERNEL sample_rows(const SampleCall sample) {
    const Call& call = sample.select;
    await_previous_kernel();
    sample_row<Type, false>(call, sample.sampling, [&](const Row<Type>& row) {
        return select_long_row(row, BlockMemory{call.layout});
    });
}

// Follows `topk_split`, and prepares while that runs. Until it waits, it writes only shared memory, and
// reads only what the split does not write, with `load_early`.
template <class Type> TOPK_KERNEL sample_merge(const SampleCall sample) {
    const Call& call = sample.select;
    const Reports reports(call, block_index());
    sample_row<Type, true>(call, sample.sampling, [&](const Row<Type>& row) {
        return merge_parts(row, BlockMemory{call.layout}, reports);
    });
}

} // namespace
} // namespace ggml_topk
