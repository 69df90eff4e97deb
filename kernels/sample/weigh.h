// The sampler's second launch, on many SMs at once. If a row's top-k is small it collects the candidates of a
// shortlist. Otherwise it sums the weights of the row's tokens into a histogram.
#pragma once

#include "bound.h"

namespace ggml_topk {
namespace {

TOPK_DEVICE u32 first_own_group(u32 parts) { return warp_index() * parts + Assignment(parts).part; }

// Calls `visit(group, cells)` for this warp's share of the groups whose best token may reach `lowest`.
template <class Visit>
TOPK_DEVICE void each_own_group(const SurveyedRow& row, u32 parts, Rank lowest, Visit visit) {
    const u32 step = parts * warp_count();
    TOPK_NO_UNROLL
    for (u32 first = first_own_group(parts); first < row.groups; first += WARP * step) {
        const u32 group = first + lane_index() * step;
        row.each_group(group, group < row.groups && rank_of(row.notes[group].high, group * GROUP) >= lowest,
                       visit);
    }
}

TOPK_DEVICE void collect_candidates(const SurveyedRow& row, const Layout& layout, u32 wanted,
                                    const Sampling& sampling) {
    const u32 capacity = sampling.candidates, pairs = sampling.biases + sampling.penalties;
    const BlockMemory memory{layout};
    Notes& notes = SampleMemory{sampling}.notes();
    // The first groups' cells and notes, and the first patches, are on their way while the threshold is
    // found.
    if (const u32 group = first_own_group(layout.parts) + lane_index() / 8 * layout.parts * warp_count();
        group < row.groups)
        row.prefetch_group(group);
    if (warp_index() + 1 == warp_count() && 16 * lane_index() < least(pairs, row.groups))
        prefetch_near(row.patches + 16 * lane_index());
    const bool guesses = must_guess(row, wanted);
    Rank threshold = 0;
    if (wanted <= 4 * WARP && !guesses) {
        if (warp_index() == 0) {
            threshold = quick_threshold(row, wanted);
            if (lane_index() == 0) notes.threshold = threshold;
        }
        block_sync();
        threshold = notes.threshold;
    }
    if (threshold == 0)
        threshold = guesses ? guessed_threshold(row, memory, wanted) : sure_threshold(row, memory, wanted);

    each_own_group(row, layout.parts, threshold, [&](u32 group, const Cells& cells) {
        const Ranks<> ranks(group, cells);
        const u32 own = count_own(ranks, [&](Rank rank) { return rank >= threshold; });
        const u32 all = warp_sum(own), first = lane_index() == 0 ? u32(global_sum(row.claimed, all)) : 0;
        u32 place = warp_sum_below(own);
        place += warp_read(first, 0);
        ranks.each([&](Rank rank) {
            if (rank >= threshold && place < capacity) row.sums[place++] = rank;
        });
    });
}

TOPK_KERNEL sample_weigh(const SampleCall sample) {
    const Call& call = sample.select;
    const Sampling& sampling = sample.sampling;
    const SampleMemory memory{sampling};
    const Assignment own(call.layout.parts);
    const Request request{sampling, call.first_row + own.row, call.cols};
    release_next_kernel();

    // One thread reads the settings, since early loads bypass the cache.
    Notes& notes = memory.notes();
    if (thread_index() == 0) notes.wanted = request.limit(request.params<true>());
    block_sync();
    const u32 limit = notes.wanted, bins = sampling.bins;
    u32* const counts = memory.counts();
    const WideSums masses = {reinterpret_cast<u32*>(memory.masses()), 2 * bins};
    BlockMemory{call.layout}.clear();
    if (limit > sampling.most_wanted) {
        if (thread_index() == block_size() - 1) memory.notes().settings = request.settings<true>();
        fill_powers(memory.powers());
        for (u32 bin = thread_index(); bin < bins; bin += block_size())
            counts[bin] = 0, masses.clear(bin), masses.clear(bins + bin);
    }
    const SurveyedRow row(request, call, own.row);
    await_previous_kernel();
    if (limit <= sampling.most_wanted) return collect_candidates(row, call.layout, limit, sampling);

    const Span valid = row.valid();
    if (valid.high < valid.low) return;
    const Settings& settings = memory.notes().settings;
    const Histogram histogram = row.histogram(settings, valid);
    const Binning binning = histogram.binning();
    const float top = logit_in(valid.high), least_logit = logit_in(histogram.span.lowest);
    const Scale draw = settings.scale(DRAW_MASS, top, row.powers(settings, valid));
    const Scale top_p = settings.scale(TOP_P_MASS, top, draw.powers);
    const bool has_top_p = settings.has_top_p();

    if (histogram.span.by_id) {
        each_own_group(row, call.layout.parts, histogram.span.lowest, [&](u32 group, const Cells& cells) {
            u64 mass = 0;
            u32 count = 0;
            TOPK_UNROLL
            for (const float logit : cells.logits) {
                if (logit >= least_logit) mass += draw.mass(logit), ++count;
            }
            mass = warp_total(mass), count = warp_sum(count);
            if (lane_index() > 0) return;
            global_sum(&histogram.at(DRAW_MASS, group * GROUP / binning.ids()), mass);
            global_sum(&histogram.at(COUNT, group * GROUP / binning.ids()), count);
        });
        return;
    }

    const bool masses_differ = has_top_p && settings.divisor != 1;
    each_own_group(row, call.layout.parts, valid.low, [&](u32 group, const Cells& cells) {
        TOPK_UNROLL
        for (u32 i = 0; i < GROUP_STRIPES; ++i) {
            const float logit = cells.logits[i];
            if (!(logit > -INFINITY)) continue;
            const u32 bin = binning.of(logit, group * GROUP + i * WARP + lane_index());
            shared_count(counts + bin, true, counts + bin);
            masses.add(bins + bin, draw.mass(logit));
            if (masses_differ) masses.add(bin, top_p.mass(logit));
        }
    });
    block_sync();
    for (u32 bin = thread_index(); bin < bins; bin += block_size()) {
        if (counts[bin] == 0) continue;
        global_sum(&histogram.at(COUNT, bin), counts[bin]);
        global_sum(&histogram.at(DRAW_MASS, bin), masses[bins + bin]);
        if (has_top_p) global_sum(&histogram.at(TOP_P_MASS, bin), masses[masses_differ ? bin : bins + bin]);
    }
}

} // namespace
} // namespace ggml_topk
