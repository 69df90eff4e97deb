// The sampler's stages for any settings, as one thread steers them. `passes.h` does the work of each round.
//
// Each stage is a selection: it finds the token at which a running weight reaches a target. A round sums the
// weights of a span's tokens into bins, and the bin that crosses the target is the next span. Once a span is
// small its tokens are sorted, and each is its own bin.
//
// With quick masses, a selection stands only if their error cannot have moved it to a neighbour. Otherwise it
// is made again with exact ones.
#pragma once

#include "bins.h"

namespace ggml_topk {
namespace {

// What the block does next.
struct Round {
    enum class Task : u32 { bin, sort, list, finish };

    Task task;
    Span span;      // the tokens to visit
    u32 count;      // no fewer than their number
    bool is_held;   // whether the buffer has them,
    bool must_copy; // once `held` has been copied there
    Span held;
    Weight weight;
    Scale scale;
    Binning binning;
    u32 copies;      // of each bin, so that the lanes of a warp do not all add to one word
    u32 summed_bins; // the first bins, which the histogram has summed already

    TOPK_DEVICE u64 weigh(Rank rank) const { return weight == COUNT ? 1 : scale.mass(logit_in(rank)); }
};

// It lies in shared memory, where it costs the passes no registers.
class Stages {
public:
    Round round;
    Histogram histogram;
    u64 draw_total;
    u32 survivors, listed;

    // `valid` is all the tokens that may survive. `powers` is null, or the table of quick masses.
    TOPK_DEVICE void start(const Settings& settings, const Span& valid, const Histogram& sums,
                           const u32* powers, u32 buffer_capacity) {
        lowest = valid.low, highest = valid.high, histogram = sums, capacity = buffer_capacity;
        round.scale.top = logit_in(highest), round.scale.powers = powers;
        round.held = Span::of_ranks(~Rank(0), 0);
        threshold = settings.min_p_threshold(round.scale.top);
        stage = TOP_K, listed = 0, is_narrowing = false;
    }

    // Plans the next round. A round of a selection has left its running sums in `masses` and `counts`.
    TOPK_DEVICE void advance(const Request& request, SampleMemory memory) {
        if (is_narrowing)
            narrow(request, memory);
        else if (stage == WRITE)
            listed = wanted, stage = LIST;
        const bool first_round = !is_narrowing && stage != WRITE;
        if (first_round && !start_selection(request, memory)) {
            round.task = Round::Task::finish;
            return;
        }
        plan(request.cols, first_round);
    }

private:
    enum Stage : u32 { TOP_K, TOP_P, MIN_KEEP, DRAW, LIST, WRITE };

    u32 stage, capacity;
    Rank lowest, highest; // the tokens in play
    Rank threshold;       // before the draw, the last survivor so far; after it, the last listed
    // The selection:
    bool is_narrowing;
    u32 wanted;      // the count to reach,
    double fraction; // or the share of the mass
    Span span;
    u32 count, earlier; // the tokens in the span, and before it
    Sums total;         // the weight and the number of the tokens in play
    u64 need;           // the weight still wanted from the span; 0 until the total is known

    // Goes on to the next stage that is on. Returns whether there is one.
    TOPK_DEVICE bool start_selection(const Request& request, SampleMemory memory) {
        const Settings& settings = memory.notes().settings;
        // A histogram by id is given only if min-p leaves enough tokens.
        const bool keeps_enough = (histogram.sums && histogram.span.by_id) ||
                                  (settings.least_kept == 1 && key_in(threshold) <= key_in(highest));
        if (stage == TOP_K && settings.limit == request.cols) ++stage;
        if (stage == TOP_P && !settings.has_top_p()) ++stage;
        if (stage == MIN_KEEP && keeps_enough) ++stage;
        if (stage == DRAW) lowest = most(lowest, threshold);
        wanted = stage == TOP_K ? settings.limit : settings.least_kept;
        if (stage == LIST) {
            wanted = least(least(survivors, request.sampling.listed), listed + block_size());
            if (wanted == listed) return false;
        }
        round.weight = stage == TOP_P ? TOP_P_MASS : stage == DRAW ? DRAW_MASS : COUNT;
        round.scale.decay = settings.decays[stage == TOP_P ? TOP_P_MASS : DRAW_MASS];
        fraction = stage == DRAW ? settings.uniform : settings.top_p;
        span = stage == DRAW && settings.draws_by_id ? Span::of_ids(lowest, request.cols)
                                                     : Span::of_ranks(lowest, highest);
        count = round.held.covers(span) ? memory.notes().held : request.cols;
        need = earlier = 0, is_narrowing = true;
        return true;
    }

    TOPK_DEVICE void plan(u32 cols, bool first_round) {
        Span visited = span;
        u32 visitors = count, summed_bins = 0, copies = 1;
        if (!visited.by_id && visited.runs_by_id())
            visited.low = most(visited.low, rank_of(key_in(visited.low), cols - 1));
        round.task = stage == WRITE                           ? Round::Task::list
                     : count <= SampleMemory::most_compared() ? Round::Task::sort
                                                              : Round::Task::bin;
        if (round.task == Round::Task::bin) {
            const bool is_summed = first_round && histogram.sums && histogram.span.by_id == visited.by_id;
            if (!is_summed && visited.runs_by_id()) copies = 16;
            const Binning binning = is_summed
                                        ? histogram.binning()
                                        : Binning(visited, visited.low, block_size() / copies, first_round);
            round.binning = binning;
            if (is_summed) {
                // Only the bin that the span ends in is summed again.
                summed_bins = visited.low > histogram.span.low ? binning(visited.low) : histogram.bins;
                visitors = summed_bins < histogram.bins ? u32(histogram.at(COUNT, summed_bins)) : 0;
                if (visitors > 0) visited.high = binning.span_of(summed_bins).high;
            }
        }
        round.span = visited, round.count = visitors, round.summed_bins = summed_bins, round.copies = copies;

        const bool was_held = round.held.covers(visited),
                   must_copy = !was_held && visitors > 0 && visitors <= capacity;
        round.must_copy = must_copy, round.is_held = was_held || must_copy;
        // If the tokens before the span fit too, the later stages need no pass.
        if (is_narrowing && !first_round && !visited.by_id && earlier + visitors <= capacity)
            visited.high = highest;
        if (must_copy) round.held = visited;
    }

    TOPK_DEVICE void narrow(const Request& request, SampleMemory memory) {
        const u64* const masses = memory.masses();
        const u32* const counts = memory.counts();
        const bool sorted = round.task == Round::Task::sort;
        const u32 sums = sorted ? round.count : block_size(), copies = round.copies;
        if (need == 0) {
            total = {masses[sums - 1], counts[sums - 1]};
            need = round.weight == COUNT ? least(total.first, u64(wanted)) : share(total.first, fraction);
        }
        const u64 target = need;
        u32 start = 0;
        TOPK_NO_UNROLL
        for (u32 step = block_size() / 2; step >= copies; step /= 2)
            start += start + step < sums && masses[start + step - 1] < target ? step : 0;
        const u32 before = start > 0 ? counts[start - 1] : 0;
        need = target - (start > 0 ? masses[start - 1] : 0);
        earlier += before, count = counts[start + copies - 1] - before;
        if (!sorted) {
            span = round.binning.span_of(start / copies);
            span.lowest = lowest;
            if (!span.by_id) span.low = most(span.low, lowest);
            return;
        }

        is_narrowing = false;
        // No error can move the crossing to before the best token.
        const u64 margin = doubt();
        if (TOPK_RARELY(masses[start] - target < margin || (need <= margin && (earlier > 0 || span.by_id)))) {
            round.scale.powers = nullptr, histogram.sums = nullptr;
        } else {
            end_stage(request, turn(memory.sorted()[start], span.by_id));
        }
    }

    // How far quick masses can move a running sum against its target.
    TOPK_DEVICE u64 doubt() const {
        if (!round.scale.powers || round.weight == COUNT || key_in(lowest) == key_in(highest)) return 0;
        return quick_doubt(total.first, total.second, fraction);
    }

    TOPK_DEVICE void end_stage(const Request& request, Rank found) {
        if (stage == TOP_K) lowest = found;
        if (stage == TOP_P) threshold = most(threshold, found);
        if (stage == MIN_KEEP) threshold = least(threshold, found);
        if (stage == DRAW) {
            survivors = u32(total.second), draw_total = total.first, threshold = highest + 1;
            request.put_token(index_in(found), survivors);
        }
        if (stage == LIST)
            span = Span::of_ranks(found, threshold - 1), count = wanted - listed, threshold = found;
        ++stage;
    }
};

static_assert(sizeof(Notes) + sizeof(Stages) <= NOTES_BYTES);

} // namespace
} // namespace ggml_topk
