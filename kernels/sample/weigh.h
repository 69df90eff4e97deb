// Sums the weights of a row's tokens into a histogram. Each of the row's blocks adds its share.
#pragma once

#include "groups.h"

namespace ggml_topk {
namespace {

// Every lane calls it.
TOPK_DEVICE Histogram histogram_of(const Request& request, const SurveyedRow& row, const Settings& settings,
                                   const Span& valid) {
    const u32 bins = request.sampling.bins;
    if (settings.draws_by_id) {
        // There is no top-k or top-p, so the bins can leave out what min-p drops. Each has whole groups.
        const Span span =
            Span::of_ids(most(valid.low, settings.min_p_threshold(logit_in(valid.high))), request.cols);
        return {row.sums, span, Span::of_ids(0, most(request.cols, bins * GROUP)).low, bins};
    }
    // A few low tokens must not stretch the bins, so they end at the median of some groups' lows.
    const GroupNote note = row.notes[lane_index() * row.groups / WARP];
    const u32 own = note.low <= note.high ? note.low : key_in(valid.low);
    u32 lower = 0;
    TOPK_UNROLL
    for (u32 lane = 0; lane < WARP; lane += WARP / 8) lower += warp_read(own, lane) < own;
    const u32 median = warp_max(lower < 4 ? own : 0);
    return {row.sums, valid, rank_of(median, request.cols - 1), bins};
}

// Whether quick masses will do: a listed probability needs the exact total, and extreme numbers would
// overflow.
TOPK_DEVICE bool allows_quick_masses(const Sampling& sampling, const Settings& settings, const Span& valid) {
    const bool tame =
        fabsf(logit_in(valid.high)) < 0x1p60f && settings.divisor > 0x1p-20f && settings.divisor < 0x1p20f;
    return tame && !(sampling.buffers.probs && sampling.listed > 0);
}

// With no branch between them, a lane's masses overlap. Those of NaN and -inf are 0.
TOPK_DEVICE void weigh_cells(const Scale& scale, const Cells& cells, u64 (&masses)[GROUP_STRIPES]) {
    if (TOPK_RARELY(!scale.powers)) {
        TOPK_UNROLL
        for (u32 i = 0; i < GROUP_STRIPES; ++i) masses[i] = Scale::round(scale.weight(cells.logits[i]));
    } else {
        TOPK_UNROLL
        for (u32 i = 0; i < GROUP_STRIPES; ++i) masses[i] = scale.quick_mass(cells.logits[i]);
    }
}

TOPK_DEVICE void weigh_by_id(const SurveyedRow& row, Share share, const Histogram& histogram,
                             const Scale& scale) {
    const float least_logit = logit_in(histogram.span.lowest);
    const u32 shift = bit_width(histogram.binning().ids() / GROUP) - 1;
    // The first lane adds to a bin's mass, and the second to its count.
    u64* const sums = &histogram.at(lane_index() == 0 ? DRAW_MASS : COUNT, 0);
    u64 mass = 0;
    u32 count = 0, bin = 0;
    const auto flush = [&] {
        mass = warp_total(mass), count = warp_sum(count);
        if (lane_index() < 2 && count > 0) global_sum(sums + bin, lane_index() == 0 ? mass : count);
        mass = count = 0;
    };
    row.each_group(share, AtLeast{histogram.span.lowest}, [&](u32 group, const Cells& cells) {
        u64 masses[GROUP_STRIPES];
        if (group >> shift != bin) flush(), bin = group >> shift;
        weigh_cells(scale, cells, masses);
        TOPK_UNROLL
        for (u32 i = 0; i < GROUP_STRIPES; ++i) {
            if (cells.logits[i] >= least_logit) mass += masses[i], ++count;
        }
    });
    flush();
}

// The block sums its share in shared memory first.
TOPK_DEVICE void weigh_by_rank(const SurveyedRow& row, SampleMemory memory, Share share,
                               const Histogram& histogram, const Scale& draw) {
    const Settings& settings = memory.notes().settings;
    const Scale top_p = settings.scale(TOP_P_MASS, draw.top, draw.powers);
    const Binning binning = histogram.binning();
    const bool has_top_p = settings.has_top_p(), masses_differ = has_top_p && settings.divisor != 1;
    const u32 own = thread_index();
    u32 *const counts = memory.counts(), *const words = reinterpret_cast<u32*>(memory.masses());
    const WideSums draw_sums = {words, block_size()}, top_p_sums = {words + 2 * block_size(), block_size()};
    counts[own] = 0, draw_sums.clear(own), top_p_sums.clear(own);
    row.each_group(share, AtLeast{VALID}, [&](u32 group, const Cells& cells) {
        u32 bins[GROUP_STRIPES];
        u64 masses[GROUP_STRIPES];
        binning.deal(cells.logits, group * GROUP + lane_index(), WARP, bins);
        TOPK_UNROLL
        for (u32 i = 0; i < GROUP_STRIPES; ++i)
            shared_count(counts + bins[i], cells.logits[i] > -INFINITY, &memory.notes().start);
        weigh_cells(draw, cells, masses), draw_sums.add(bins, masses);
        if (masses_differ) weigh_cells(top_p, cells, masses), top_p_sums.add(bins, masses);
    });
    block_sync();
    if (counts[own] == 0) return;
    global_sum(&histogram.at(COUNT, own), counts[own]);
    global_sum(&histogram.at(DRAW_MASS, own), draw_sums[own]);
    if (has_top_p)
        global_sum(&histogram.at(TOP_P_MASS, own), masses_differ ? top_p_sums[own] : draw_sums[own]);
}

} // namespace
} // namespace ggml_topk
