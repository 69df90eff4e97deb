// The sampler for any settings, in passes over the unsorted tokens: the rounds that `stages.h` plans.
//
// `Tokens` has `each(span, visit)`, which every thread calls. It calls `visit(rank)` once in the block for
// each token of the span. A barrier must come between two such calls.
#pragma once

#include "stages.h"

namespace ggml_topk {
namespace {

// A round's tokens: from the row, or from the buffer that an earlier pass has copied them to.
template <class Tokens> struct RoundTokens {
    const Tokens& row;
    const Round& round;
    Rank* const buffer;
    u32& held;

    TOPK_DEVICE void copy() const {
        row.each(round.held, [&](Rank rank) { buffer[shared_sum(&held, 1)] = rank; });
        block_sync();
    }

    template <class Visit> TOPK_DEVICE void each_held(Visit visit) const {
        TOPK_NO_UNROLL
        for (u32 place = thread_index(); place < held; place += block_size()) {
            if (round.span.holds(buffer[place])) visit(buffer[place]);
        }
    }

    // Returns the weight and the count of this thread's bin.
    TOPK_DEVICE Sums fill_bins(SampleMemory memory) const {
        const u32 own = thread_index();
        const WideSums weights = {reinterpret_cast<u32*>(memory.sorted()), block_size()};
        weights.clear(own);
        memory.counts()[own] = 0;
        block_sync();

        // Tokens that follow each other into one bin are summed here first.
        u32 bin = 0, count = 0;
        u64 weight = 0;
        const auto flush = [&] {
            if (count == 0) return;
            const u32 place = bin * round.copies + (own & (round.copies - 1));
            shared_sum(memory.counts() + place, count);
            weights.add({place}, {weight});
        };
        const auto add = [&](Rank rank) {
            const u32 next = round.binning(turn(rank, round.span.by_id));
            if (next != bin) flush(), bin = next, weight = count = 0;
            weight += round.weigh(rank), ++count;
        };
        round.is_held ? each_held(add) : row.each(round.span, add);
        flush();
        block_sync();
        return {weights[own], memory.counts()[own]};
    }
};

// The arguments after `layout` are those of `Stages::start`.
template <class Tokens>
TOPK_DEVICE void sample_in_passes(const Request& request, const Tokens& row, const Layout& layout,
                                  const Span& valid, const Histogram& histogram, const u32* powers) {
    const SampleMemory memory{request.sampling};
    Notes& notes = memory.notes();
    Stages& stages = *reinterpret_cast<Stages*>(&notes + 1);
    const Round& round = stages.round;
    const RoundTokens<Tokens> tokens = {row, round, BlockMemory{layout}.buffer(), notes.held};
    if (thread_index() == 0) stages.start(notes.settings, valid, histogram, powers, layout.capacity);
    for (;;) {
        if (thread_index() == 0) {
            stages.advance(request, memory);
            notes.listed = 0;
            if (round.task != Round::Task::finish && round.must_copy) notes.held = 0;
        }
        block_sync();
        if (round.task == Round::Task::finish) return request.pad(stages.survivors);
        if (round.must_copy) tokens.copy();

        Sums own = {};
        if (round.task == Round::Task::bin) {
            if (round.count > 0) own = tokens.fill_bins(memory);
            if (const u32 bin = thread_index(); bin < round.summed_bins)
                own = {stages.histogram.at(round.weight, bin), stages.histogram.at(COUNT, bin)};
        } else {
            tokens.each_held([&](Rank rank) { memory.add_to_list(turn(rank, round.span.by_id)); });
            if (const u32 place = thread_index(); place < memory.sort_list()) {
                const Rank rank = turn(memory.sorted()[place], round.span.by_id);
                own = {round.weigh(rank), 1};
                if (round.task == Round::Task::list) {
                    request.put_survivor(stages.listed + place, rank, notes.settings.divisor,
                                         round.scale.weight(logit_in(rank)), stages.draw_total);
                }
            }
        }
        const Sums through =
            memory.prefix_sum(own, round.task == Round::Task::bin ? block_size() : round.count).through;
        memory.masses()[thread_index()] = through.first;
        memory.counts()[thread_index()] = u32(through.second);
        block_sync();
    }
}

} // namespace
} // namespace ggml_topk
