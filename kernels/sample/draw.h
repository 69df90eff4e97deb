// The sampler's second launch. With a small top-k, the blocks of a row collect the candidates of a shortlist,
// and the last to finish draws; the smallest need so few groups that one block reads them. For any other row
// the blocks fill a histogram first.
#pragma once

#include "list.h"
#include "nucleus.h"
#include "passes.h"
#include "shortlist.h"
#include "weigh.h"

namespace ggml_topk {
namespace {

// The draw by id when nothing is listed: the histogram gives the bin, whose tokens then have a thread each.
// `own` is this thread's bin, and `sums` their prefix sums. Returns false if quick masses leave a doubt.
TOPK_DEVICE bool draw_by_id(const Request& request, const SurveyedRow& row, const Histogram& histogram,
                            const Scale& scale, Sums own, const PrefixSums& sums) {
    const SampleMemory memory{request.sampling};
    Notes& notes = memory.notes();
    const u64 target = share(sums.total.first, notes.settings.uniform);
    const u64 margin =
        scale.powers ? quick_doubt(sums.total.first, sums.total.second, notes.settings.uniform) : 0;
    if (sums.through.first - target < own.first)
        memory.masses()[0] = sums.through.first - own.first, notes.held = thread_index();
    block_sync();

    const u32 ids = histogram.binning().ids(), first = notes.held * ids,
              end = least(first + ids, request.cols);
    u64 before = memory.masses()[0];
    for (u32 start = first;; start += block_size()) {
        const u32 id = start + thread_index();
        u64 mass = 0;
        if (start + warp_index() * WARP < end) {
            const float logit = row.cells_of(id / GROUP)[id % GROUP / WARP];
            if (logit >= logit_in(histogram.span.lowest)) mass = scale.mass(logit);
        }
        const PrefixSums tokens = memory.prefix_sum({mass, 0});
        const u64 beyond = before + tokens.through.first - target;
        const bool is_drawn = beyond < mass,
                   in_doubt = is_drawn && (beyond < margin || mass - beyond <= margin);
        if (is_drawn && !in_doubt) request.put_token(id, u32(sums.total.second));
        if (is_drawn) notes.in_doubt = in_doubt;
        block_sync();
        if ((before += tokens.total.first) >= target) return !notes.in_doubt;
    }
}

TOPK_SIZED_KERNEL(DRAW_THREADS, 1) sample_draw(const SampleCall sample) {
    const Call& call = sample.select;
    const Sampling& sampling = sample.sampling;
    const SampleMemory memory{sampling};
    const BlockMemory block{call.layout};
    // Each row's first part starts before any row's second, since it may be the only one with work.
    const u32 row_in_launch = block_index() % u32(call.rows);
    const Share share = {block_index() / u32(call.rows), call.layout.parts};
    const Request request{sampling, call.first_row + row_in_launch, call.cols};
    const SurveyedRow row(request, call, row_in_launch);
    const Settings& settings = memory.notes().settings;
    block.clear();
    memory.clear();
    await_previous_kernel();

    const Span valid = row.open();
    if (TOPK_RARELY(valid.high < valid.low)) {
        if (share.part == 0) request.put_nothing();
        return;
    }
    u32 wanted = settings.limit, count = 0;
    bool must_find = true, is_sorted = false;
    if (!TOPK_RARELY(wanted > sampling.most_wanted)) {
        const bool alone = wanted <= sampling.alone_wanted;
        if (alone && share.part > 0) return;
        const AtLeast candidates = {shortlist_threshold(row, block, memory, wanted)};
        hold(row, block, memory, candidates, alone ? Share{} : share);
        if (TOPK_RARELY(!alone) && !join_held(row, block, memory, 1, share.parts, 0)) return;
        count = memory.notes().held;
        must_find = count < wanted && must_guess(row, wanted);
        if (!TOPK_RARELY(must_find || count > call.layout.capacity)) {
            wanted = least(wanted, count);
            is_sorted = count <= least(MOST_PAIRWISE, memory.most_compared());
            if (is_sorted)
                memory.sort(block.buffer(), count);
            else
                is_sorted = sort_by_bins(block, memory, wanted, count, logit_in(candidates.threshold),
                                         logit_in(valid.high));
        }
    } else {
        Histogram histogram = histogram_of(request, row, settings, valid);
        const u32* powers = allows_quick_masses(sampling, settings, valid) ? memory.powers() : nullptr;
        const Scale scale = settings.scale(DRAW_MASS, logit_in(valid.high), powers);
        fill_powers(memory.powers());
        settings.draws_by_id ? weigh_by_id(row, share, histogram, scale)
                             : weigh_by_rank(row, memory, share, histogram, scale);
        bool draws = arrives_last(&row.head->weighed, 1, share.parts);
        if (!settings.draws_by_id && sampling.listed == 0 && powers &&
            (draws || sees_all_arrive(&row.head->weighed, share.parts))) {
            const Nucleus nucleus(request, block, histogram);
            if (StageSpans spans; nucleus.find_spans(spans))
                draws = nucleus.gather(row, spans, share.parts) && !nucleus.draw();
        }
        if (!draws) return;

        if (settings.draws_by_id) {
            const Sums own = {histogram.at(DRAW_MASS, thread_index()), histogram.at(COUNT, thread_index())};
            const PrefixSums sums = memory.prefix_sum(own);
            // If min-p leaves few tokens, a shortlist can hold them, and those that `min_keep` adds.
            wanted = most(u32(sums.total.second), settings.least_kept);
            if (sums.total.second < settings.least_kept) {
                histogram.sums = nullptr;
            } else if (sampling.listed == 0) {
                if (draw_by_id(request, row, histogram, scale, own, sums)) return;
                histogram.sums = nullptr, powers = nullptr;
            }
        }
        if (wanted > sampling.few_wanted)
            return sample_in_passes(request, row, call.layout, valid, histogram, powers);
    }
    // The row has a valid token, so the list is not empty.
    const u32 length =
        TOPK_RARELY(!is_sorted) ? shortlist(row, block, memory, wanted, must_find, count) : wanted;
    if (TOPK_RARELY(length > block_size()))
        draw_from_list<LISTED_PER_THREAD>(request, memory, length, true, 0);
    else
        draw_from_list<1>(request, memory, length, true, 0);
}

} // namespace
} // namespace ggml_topk
