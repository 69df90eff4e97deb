// The draw best first, from a histogram and one more pass over the row.
//
// Top-k, top-p and the draw each end in some bin. A stage's target depends on where in its bin the stage
// before ends, but that bin's edges bound it. So the histogram alone names the few bins that matter, and one
// pass copies their tokens into a buffer. Each stage then narrows its bin down to a token.
//
// The blocks that have seen the histogram complete take the parts of that pass in turn, so none depends on
// another.
#pragma once

#include "hold.h"

namespace ggml_topk {
namespace {

constexpr u32 STAGES = 3;

// The ranks of a run of bins for each stage, with the tests of a `Span`.
struct StageSpans {
    Rank lows[STAGES], highs[STAGES];

    template <class Test> TOPK_DEVICE bool any(Test test) const {
        bool found = false;
        TOPK_UNROLL
        for (u32 i = 0; i < STAGES; ++i) found |= test(lows[i], highs[i]);
        return found;
    }
    TOPK_DEVICE bool holds(Rank rank) const { return may_meet(rank, rank); }
    TOPK_DEVICE bool may_meet(Rank worst, Rank best) const {
        return any([&](Rank low, Rank high) { return best >= low && worst <= high; });
    }
    // One comparison a span, since the test is most of the pass's work. The radius covers the rounding.
    TOPK_DEVICE bool may_hold(float logit) const {
        return any([&](Rank low, Rank high) {
            const float middle = logit_in(low) / 2 + logit_in(high) / 2;
            return fabsf(logit - middle) <= fmaxf(middle - logit_in(low), logit_in(high) - middle);
        });
    }
};

class Nucleus {
public:
    // Takes the running sums of the histogram, as far as top-k reaches. It ends with a barrier.
    TOPK_DEVICE Nucleus(const Request& request, BlockMemory block, const Histogram& histogram)
        : request(request), block(block), memory{request.sampling}, settings(memory.notes().settings),
          valid(histogram.span), binning(histogram.binning()),
          min_p(settings.min_p_threshold(logit_in(valid.high))),
          min_p_bin(min_p > valid.low && min_p <= valid.high ? binning(min_p) : block_size()) {
        const u32 bin = thread_index(), count = u32(histogram.at(COUNT, bin));
        const Sums own = {histogram.at(TOP_P_MASS, bin), histogram.at(DRAW_MASS, bin)};
        const u32 earlier = warp_sum_below(count) + sum_by_warp(block.control(), count).before;
        const Sums masses = memory.prefix_sum(earlier < settings.limit ? own : Sums{}).through;
        sums(TOP_P_MASS)[bin] = masses.first, sums(DRAW_MASS)[bin] = masses.second;
        sums(COUNT)[bin] = earlier + count;
        block_sync();
    }

    // Finds the bins that matter. Returns false if their tokens would not fit the row's scratch, or if
    // `min_keep` may matter.
    TOPK_DEVICE bool find_spans(StageSpans& spans) const {
        const u32 bins = block_size(), top_k_bin = has_top_k() ? reaching(COUNT, settings.limit) : bins;
        const Run top_k = {top_k_bin, least(top_k_bin + 1, bins)};
        // The masses' unit keeps a sum from overflowing for only this many tokens.
        if (min_p > valid.high || before(COUNT, top_k.end) > 2 * u64(settings.limit)) return false;
        Run filters = settings.has_top_p() ? next_run(top_k, TOP_P_MASS) : top_k;
        filters = {least(filters.first, min_p_bin), least(filters.end, min_p_bin + 1)};
        const Run runs[STAGES] = {top_k, filters, next_run(filters, DRAW_MASS)};

        u64 count = 0;
        TOPK_UNROLL
        for (u32 i = 0; i < STAGES; ++i) {
            // A stage that is off repeats the draw's bins.
            const Run run = runs[i].first < bins ? runs[i] : runs[STAGES - 1];
            spans.lows[i] = binning.span_of(run.end - 1).low;
            spans.highs[i] = binning.span_of(run.first).high;
            count += before(COUNT, runs[i].end) - before(COUNT, runs[i].first);
        }
        return count + HISTOGRAM_WEIGHTS * bins <= block.layout.capacity &&
               settings.least_kept <= most(before(COUNT, filters.first), u64(1));
    }

    // Makes the pass, or some of its `parts`. Returns whether this block ends up holding all the tokens.
    TOPK_DEVICE bool gather(const SurveyedRow& row, const StageSpans& spans, u32 parts) const {
        for (u32 done = 0;; ++done) {
            if (thread_index() == 0) memory.notes().part = u32(global_sum(&row.head->taken, 1));
            block_sync();
            const u32 part = memory.notes().part;
            if (part >= parts)
                return done > 0 &&
                       join_held(row, block, memory, done, parts, HISTOGRAM_WEIGHTS * block_size());
            hold(row, block, memory, spans, {part, parts});
        }
    }

    // Returns false if quick masses leave a doubt.
    TOPK_DEVICE bool draw() const {
        Rank lowest = 0; // the last token in play, once a stage has dropped any
        TOPK_NO_UNROLL
        for (u32 stage = has_top_k() ? 0 : 1; stage < STAGES; ++stage) {
            const Weight weight = stage == 0 ? COUNT : stage == 1 ? TOP_P_MASS : DRAW_MASS;
            if (weight == TOP_P_MASS && !settings.has_top_p()) continue;
            if (weight == DRAW_MASS && min_p_bin < block_size()) lowest = most(lowest, min_p);
            const Sums total = total_down_to(lowest, weight);
            const u64 target = weight == COUNT ? settings.limit : share(total.first, fraction(weight));
            const u64 margin = weight == COUNT ? 0 : quick_doubt(total.first, total.second, fraction(weight));
            const u32 bin = reaching(weight, target);
            if (weight == TOP_P_MASS && bin > min_p_bin) {
                if (target - before(weight, min_p_bin + 1) <= margin) return false;
                continue;
            }
            lowest = reach(bin, weight, target, margin);
            if (lowest == 0) return false;
            if (weight == DRAW_MASS && thread_index() == 0)
                request.put_token(index_in(lowest), u32(total.second));
        }
        return true;
    }

private:
    // Neighbouring bins. A stage that drops nothing has an empty run, past the last bin.
    struct Run {
        u32 first, end;
    };

    const Request& request;
    const BlockMemory block;
    const SampleMemory memory;
    const Settings& settings;
    const Span valid;
    const Binning binning;
    const Rank min_p;
    const u32 min_p_bin; // past the last, if min-p drops nothing

    // The running sums, through each bin.
    TOPK_DEVICE u64* sums(Weight weight) const {
        return weight == COUNT ? memory.list() : memory.sorted() + weight * block_size();
    }
    TOPK_DEVICE u64 before(Weight weight, u32 bin) const { return bin > 0 ? sums(weight)[bin - 1] : 0; }
    TOPK_DEVICE bool has_top_k() const { return settings.limit < before(COUNT, block_size()); }
    TOPK_DEVICE double fraction(Weight weight) const {
        return weight == DRAW_MASS ? settings.uniform : settings.top_p;
    }
    TOPK_DEVICE u64 weigh(Rank rank, Weight weight) const {
        return weight == COUNT
                   ? 1
                   : settings.scale(weight, logit_in(valid.high), memory.powers()).quick_mass(logit_in(rank));
    }

    // The bin in which the running sum reaches `target`. Every lane calls it.
    TOPK_DEVICE u32 reaching(Weight weight, u64 target) const {
        const u32 lane = lane_index();
        const u32 first = WARP * count_bits(warp_ballot(lane < warp_count() &&
                                                        sums(weight)[lane * WARP + WARP - 1] < target));
        return first + count_bits(warp_ballot(sums(weight)[first + lane] < target));
    }

    // Where a stage may end, if the one before it ends within `run`.
    TOPK_DEVICE Run next_run(Run run, Weight weight) const {
        return {reaching(weight, share(before(weight, run.first), fraction(weight))),
                reaching(weight, share(before(weight, run.end), fraction(weight))) + 1};
    }

    template <class Visit> TOPK_DEVICE void each_held(Rank low, Rank high, Visit visit) const {
        TOPK_NO_UNROLL
        for (u32 place = thread_index(); place < memory.notes().held; place += block_size()) {
            if (const Rank rank = block.buffer()[place]; rank - low <= high - low) visit(rank);
        }
    }

    // The weight and the number of the tokens down to `lowest`, whose bin is held. 0 stands for all tokens.
    TOPK_DEVICE Sums total_down_to(Rank lowest, Weight weight) const {
        const u32 bin = lowest > 0 ? binning(lowest) : block_size();
        const Sums whole_bins = {before(weight, bin), before(COUNT, bin)};
        if (lowest == 0) return whole_bins;
        Sums own = {};
        each_held(lowest, binning.span_of(bin).high,
                  [&](Rank rank) { own = own + Sums{weigh(rank, weight), 1}; });
        return whole_bins + memory.block_total(own, weight);
    }

    // The token of `bin` at which the running sum reaches `target`. 0 if an error of `margin` could move
    // that.
    TOPK_DEVICE Rank reach(u32 bin, Weight weight, u64 target, u64 margin) const {
        Notes& notes = memory.notes();
        Span span = binning.span_of(bin);
        u64 need = target - before(weight, bin);
        const u32 own = thread_index(), lane = lane_index();
        const WideSums weights = {reinterpret_cast<u32*>(memory.masses()), block_size()};
        // Each round divides the span into finer bins, until a warp can compare its tokens pairwise.
        u32 count;
        do {
            weights.clear(own), memory.counts()[own] = 0;
            u32 low = ~0u, high = 0;
            each_held(span.low, span.high,
                      [&](Rank rank) { low = least(low, key_in(rank)), high = most(high, key_in(rank)); });
            memory.reduce_bounds(low, high);
            span = Span::of_ranks(most(span.low, rank_of(low, request.cols - 1)),
                                  least(span.high, rank_of(high, 0)));
            const Binning finer(span, span.low, block_size(), false);
            each_held(span.low, span.high, [&](Rank rank) {
                shared_count(memory.counts() + finer(rank), true, memory.counts());
                weights.add({finer(rank)}, {weigh(rank, weight)});
            });
            block_sync();
            const u64 held = weights[own], beyond = memory.prefix_sum({held, 0}).through.first - need;
            if (beyond < held) notes.crossing = {held - beyond, own, memory.counts()[own]}, notes.listed = 0;
            block_sync();
            span = finer.span_of(notes.crossing.bin), need = notes.crossing.need,
            count = notes.crossing.count;
        } while (TOPK_RARELY(count > WARP));

        Rank* const few = block.control().few;
        each_held(span.low, span.high, [&](Rank rank) { few[shared_add(&notes.listed, 1)] = rank; });
        block_sync();
        const Rank rank = few[least(lane, count - 1)];
        const u64 mass = weigh(rank, weight);
        u64 through = 0;
        TOPK_NO_UNROLL
        for (u32 other = 0; other < count; ++other) {
            const u64 others = warp_read_wide(mass, other);
            through += few[other] >= rank ? others : 0;
        }
        // No error can move the crossing to before the best token.
        const u64 beyond = through - need;
        const bool stands =
            beyond < mass && beyond >= margin && (mass - beyond > margin || mass - beyond == target);
        const u32 found = warp_max(stands && lane < count ? lane + 1 : 0);
        return found > 0 ? few[found - 1] : 0;
    }
};

} // namespace
} // namespace ggml_topk
