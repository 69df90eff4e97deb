// The sampler's last launch: a block for each row draws its token, from the candidates or the histogram that
// `sample_weigh` has left.
#pragma once

#include "../primitives/candidates.h"
#include "../primitives/sort.h"
#include "bound.h"
#include "list.h"
#include "passes.h"

namespace ggml_topk {
namespace {

// Copies the tokens that pass `threshold` into the buffer, as far as they fit, and returns their number.
TOPK_DEVICE u32 copy_passing(const SurveyedRow& row, BlockMemory block, Rank threshold) {
    u32* const claimed = &block.control().claimed;
    if (thread_index() == 0) *claimed = 0;
    row.each(Span::of_ranks(threshold, rank_of(key_of(INFINITY), 0)), [&](Rank rank) {
        const u32 place = shared_sum(claimed, 1);
        if (place < block.layout.capacity) block.buffer()[place] = rank;
    });
    block_sync();
    return *claimed;
}

// Sorts the row's best `wanted` valid tokens, and returns their number. `count` candidates were found at
// `source`; if there is none, a pass finds them.
TOPK_DEVICE u32 shortlist(const SurveyedRow& row, BlockMemory block, SampleMemory memory, u32 wanted,
                          const Rank* source, u32 count) {
    const u32 capacity = block.layout.capacity;
    Rank threshold = source ? VALID : sure_threshold(row, block, wanted);
    for (;; source = nullptr) {
        if (!source) count = copy_passing(row, block, threshold), source = block.buffer();
        const Candidates candidates(source, least(count, capacity));
        const bool fits = count <= LISTED_PER_THREAD * block_size();
        if (!fits) threshold = most(threshold, find_threshold(candidates, block, wanted));
        // If there were too many, those that were kept have raised the threshold for another pass.
        if (count > capacity) continue;
        each_best_first(candidates, block, threshold, fits ? count : wanted,
                        [&](u32 place, Rank rank) { memory.sorted()[place] = rank; });
        block_sync();
        return least(count, wanted);
    }
}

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
            const float logit = row.finish(row.load(id / GROUP))[id % GROUP / WARP];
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
    const Request request{sampling, call.first_row + block_index(), call.cols};
    const SurveyedRow row(request, call, block_index());
    const Settings& settings = memory.notes().settings;
    block.clear();
    memory.clear();
    if (thread_index() == block_size() - 1) memory.notes().settings = request.settings<true>();
    block_sync();
    u32 wanted = settings.limit, count = 0;
    bool has_candidates = wanted <= sampling.most_wanted;
    if (!has_candidates) fill_powers(memory.powers());
    await_previous_kernel();

    if (has_candidates) {
        const Rank own = row.sums[thread_index()];
        count = u32(*row.claimed);
        has_candidates = count >= wanted || !must_guess(row, wanted);
        if (!TOPK_RARELY(!has_candidates || count == 0 || count > memory.most_compared())) {
            memory.list()[thread_index()] = own;
            block_sync();
            memory.sort(memory.list(), count);
            draw_from_list<1>(request, memory, least(count, wanted), true, 0);
            return;
        }
    } else {
        const Sums own = {row.sums[DRAW_MASS * sampling.bins + thread_index()],
                          row.sums[COUNT * sampling.bins + thread_index()]};
        const Span valid = row.valid();
        if (valid.high < valid.low) return request.put_nothing();
        Histogram histogram = row.histogram(settings, valid);
        const u32* powers = row.powers(settings, valid);
        if (settings.draws_by_id) {
            const PrefixSums sums = memory.prefix_sum(own);
            // If min-p leaves few tokens, a shortlist can hold them, and those that `min_keep` adds.
            wanted = most(u32(sums.total.second), settings.least_kept);
            if (sums.total.second < settings.least_kept) {
                histogram.sums = nullptr;
            } else if (sampling.listed == 0) {
                if (draw_by_id(request, row, histogram,
                               settings.scale(DRAW_MASS, logit_in(valid.high), powers), own, sums))
                    return;
                histogram.sums = nullptr, powers = nullptr;
            }
        }
        if (wanted > sampling.few_wanted)
            return sample_in_passes(request, row, call.layout, valid, histogram, powers);
    }
    const u32 length = shortlist(row, block, memory, wanted, has_candidates ? row.sums : nullptr, count);
    if (length == 0) return request.put_nothing();
    draw_from_list<LISTED_PER_THREAD>(request, memory, length, true, 0);
}

} // namespace
} // namespace ggml_topk
