// A row as the survey leaves it: in groups of cells, each with its bounds and the logits that pairs changed.
#pragma once

#include "../primitives/row.h"
#include "bins.h"

namespace ggml_topk {
namespace {

// What a warp reads at once: GROUP_STRIPES cells a lane, WARP apart.
constexpr u32 GROUP = GROUP_STRIPES * WARP;

struct Cells {
    float logits[GROUP_STRIPES];

    // Registers cannot be indexed.
    TOPK_DEVICE float operator[](u32 stripe) const {
        float logit = logits[0];
        TOPK_UNROLL
        for (u32 i = 1; i < GROUP_STRIPES; ++i) logit = i == stripe ? logits[i] : logit;
        return logit;
    }

    // A bit for each stripe.
    template <class Test> TOPK_DEVICE u32 passing(Test test) const {
        u32 bits = 0;
        TOPK_UNROLL
        for (u32 i = 0; i < GROUP_STRIPES; ++i) bits |= test(logits[i]) ? 1u << i : 0;
        return bits;
    }
};

// A row's cells and its scratch. The type of the cells is looked at as they are read, so that the
// kernels are compiled once.
class SurveyedRow {
public:
    const u32 groups;
    u64* const claimed; // the number of the candidates
    u64* const sums;    // the histogram, or the candidates of a shortlist
    GroupNote* const notes;
    Quad* const highs; // a packed copy of each group's `high`, for a quick first look
    Patch* const patches;

    TOPK_DEVICE SurveyedRow(const Request& request, const Call& call, u32 row_in_launch)
        : groups((call.cols - 1) / GROUP + 1),
          claimed(reinterpret_cast<u64*>(advance(call.scratch, row_in_launch, call.layout.scratch_pitch))),
          sums(claimed + 2), notes(reinterpret_cast<GroupNote*>(sums + request.sampling.candidates)),
          highs(reinterpret_cast<Quad*>(notes + groups)),
          patches(reinterpret_cast<Patch*>(highs + (groups + 3) / 4)), request(request) {}

    // A group whose loads have started. Past the row's end its cells are NaN.
    struct Loading {
        u32 bits[GROUP_STRIPES];
        u32 group, patches;
        Patch patch; // this lane's, of the first WARP
    };

    TOPK_DEVICE Loading load(u32 group) const {
        Loading loading = {{}, group, 0, {}};
        const u32 first = group * GROUP + lane_index();
        const i32 left = i32(request.cols - first);
        const auto load = [&](const auto* cells) {
            TOPK_UNROLL
            for (u32 i = 0; i < GROUP_STRIPES; ++i)
                loading.bits[i] = i32(i * WARP) < left ? cells[i * WARP] : ~0u;
        };
        if (request.sampling.format == Format::f32) {
            load(reinterpret_cast<const u32*>(request.cells()) + first);
        } else {
            load(reinterpret_cast<const u16*>(request.cells()) + first);
        }
        const GroupNote note = notes[group];
        loading.patches = note.patches;
        if (lane_index() < note.patches) loading.patch = patches[note.first_patch + lane_index()];
        return loading;
    }

    // Eight neighbouring lanes call it for each group.
    TOPK_DEVICE void prefetch_group(u32 group) const {
        const u32 id = least(group * GROUP + lane_index() % 8 * (GROUP / 8), request.cols - 1);
        prefetch_near(request.cells() + id * (request.sampling.format == Format::f32 ? 4 : 2));
        prefetch_near(notes + group);
    }

    // Every lane of the warp calls it.
    TOPK_DEVICE Cells finish(Loading loading) const {
        Cells cells;
        with_cell_type([&](auto type) {
            TOPK_UNROLL
            for (u32 i = 0; i < GROUP_STRIPES; ++i) cells.logits[i] = type.widen(loading.bits[i]);
        });
        TOPK_NO_UNROLL
        for (u32 n = 0; n < loading.patches; ++n) {
            if (TOPK_RARELY(n >= WARP && n % WARP == 0))
                loading.patch =
                    patches[notes[loading.group].first_patch + least(n + lane_index(), loading.patches - 1)];
            const u32 cell = warp_read(loading.patch.cell, n % WARP) - lane_index();
            const float logit = float_from(warp_read(bits_of(loading.patch.logit), n % WARP));
            TOPK_UNROLL
            for (u32 i = 0; i < GROUP_STRIPES; ++i)
                cells.logits[i] = cell == i * WARP ? logit : cells.logits[i];
        }
        return cells;
    }

    // Calls `visit(group, cells)` for the groups of this warp's lanes that are `wanted`. Every lane calls it.
    template <class Visit> TOPK_DEVICE void each_group(u32 group, bool wanted, Visit visit) const {
        LaneMask left = warp_ballot(wanted);
        const auto load_first = [&] { return load(warp_read(group, count_bits(~left & (left - 1)))); };
        if (!left) return;
        TOPK_NO_UNROLL
        for (Loading next = load_first(); left;) {
            const Loading loading = next;
            if ((left &= left - 1)) next = load_first();
            visit(loading.group, finish(loading));
        }
    }

    // All the tokens that may survive. If there are none, its ends are crossed. It costs a barrier.
    TOPK_DEVICE Span valid() const {
        u32 low = ~0u, high = 0;
        for (u32 group = thread_index(); group < groups; group += block_size())
            low = least(low, notes[group].low), high = most(high, notes[group].high);
        SampleMemory{request.sampling}.reduce_bounds(low, high);
        return Span::of_ranks(rank_of(low, request.cols - 1), rank_of(high, 0));
    }

    // What `sample_weigh` fills. Every lane calls it.
    TOPK_DEVICE Histogram histogram(const Settings& settings, const Span& valid) const {
        const u32 bins = request.sampling.bins;
        if (settings.draws_by_id) {
            // There is no top-k or top-p, so the bins can leave out what min-p drops. Each has whole groups.
            const Span span =
                Span::of_ids(most(valid.low, settings.min_p_threshold(logit_in(valid.high))), request.cols);
            return {sums, span, Span::of_ids(0, most(request.cols, bins * GROUP)).low, bins};
        }
        // A few low tokens must not stretch the bins, so they end at the median of some groups' lows.
        const GroupNote note = notes[lane_index() * groups / WARP];
        const u32 own = note.low <= note.high ? note.low : key_in(valid.low);
        u32 lower = 0;
        TOPK_UNROLL
        for (u32 lane = 0; lane < WARP; lane += WARP / 8) lower += warp_read(own, lane) < own;
        const u32 median = warp_max(lower < 4 ? own : 0);
        return {sums, valid, rank_of(median, request.cols - 1), bins};
    }

    // The table of quick masses, or null if they will not do: a listed probability needs the exact total, and
    // extreme numbers would overflow.
    TOPK_DEVICE const u32* powers(const Settings& settings, const Span& valid) const {
        const Sampling& sampling = request.sampling;
        const bool tame = fabsf(logit_in(valid.high)) < 0x1p60f && settings.divisor > 0x1p-20f &&
                          settings.divisor < 0x1p20f;
        return tame && !(sampling.buffers.probs && sampling.listed > 0) ? SampleMemory{sampling}.powers()
                                                                        : nullptr;
    }

    // A pass that reads only the groups which may hold a token of the span. See `passes.h`.
    template <class Visit> TOPK_DEVICE void each(const Span span, Visit visit) const {
        const u16* const listed = SampleMemory{request.sampling}.groups();
        const u32 counts = list_groups(span), plain = u16(counts), patched = counts >> 16;
        const float least_logit = logit_in(span.by_id ? span.lowest : most(span.low, span.lowest));
        const float most_logit = span.by_id ? INFINITY : logit_in(span.high);
        const auto may_pass = [&](float logit) { return logit >= least_logit && logit <= most_logit; };
        const auto offer = [&](float logit, u32 group, u32 stripe) {
            const Rank rank = rank_of(key_of(logit), group * GROUP + stripe * WARP + lane_index());
            if (span.holds(rank)) visit(rank);
        };

        // Each warp has a run of the list, so that the first tokens to be visited are spread over the row.
        const u32 shift = bit_width(warp_count()) - 1, end = (warp_index() + 1) * plain >> shift;
        TOPK_NO_UNROLL
        for (u32 at = warp_index() * plain >> shift; at < end; at += IN_FLIGHT) {
            u32 passing = 0;
            with_cell_type([&](auto type) {
                const auto* cells =
                    reinterpret_cast<const typename decltype(type)::Cell*>(request.cells()) + lane_index();
                float logits[IN_FLIGHT * GROUP_STRIPES];
                TOPK_UNROLL
                for (u32 n = 0; n < IN_FLIGHT; ++n) {
                    const auto* group = cells + listed[least(at + n, end - 1)] * GROUP;
                    TOPK_UNROLL
                    for (u32 i = 0; i < GROUP_STRIPES; ++i)
                        logits[n * GROUP_STRIPES + i] = type.widen(group[i * WARP]);
                }
                if (const u32 next = at + IN_FLIGHT + lane_index() / GROUP_STRIPES; next < end)
                    prefetch_near(cells - lane_index() + listed[next] * GROUP +
                                  lane_index() % GROUP_STRIPES * WARP);
                TOPK_UNROLL
                for (u32 i = 0; i < IN_FLIGHT * GROUP_STRIPES; ++i)
                    passing |= may_pass(logits[i]) ? 1u << i : 0;
            });
            if (end - at < IN_FLIGHT) passing &= (1u << (end - at) * GROUP_STRIPES) - 1;
            // Reading these again, from the cache, leaves one copy of the visit's code.
            TOPK_NO_UNROLL
            for (; passing; passing &= passing - 1) {
                const u32 cell = lowest_bit(passing), group = listed[at + cell / GROUP_STRIPES],
                          stripe = cell % GROUP_STRIPES;
                offer(unpatched(group * GROUP + stripe * WARP + lane_index()), group, stripe);
            }
        }

        TOPK_NO_UNROLL
        for (u32 first = warp_index(); first < patched; first += block_size()) {
            const u32 at = first + (lane_index() << shift);
            each_group(at < patched ? listed[groups - 1 - at] : 0, at < patched,
                       [&](u32 group, const Cells& cells) {
                           TOPK_NO_UNROLL
                           for (u32 passing = cells.passing(may_pass); passing; passing &= passing - 1)
                               offer(cells[lowest_bit(passing)], group, lowest_bit(passing));
                       });
        }
    }

private:
    static constexpr u32 IN_FLIGHT = 8;

    const Request& request;
    mutable u32 listed_so_far = 0;

    template <class Use> TOPK_DEVICE void with_cell_type(Use use) const {
        switch (request.sampling.format) {
        case Format::f32: return use(F32{});
        case Format::f16: return use(F16{});
        case Format::bf16: return use(Bf16{});
        }
    }

    TOPK_DEVICE float unpatched(u32 id) const {
        float logit = 0;
        with_cell_type([&](auto type) {
            logit = type.widen(reinterpret_cast<const typename decltype(type)::Cell*>(request.cells())[id]);
        });
        return logit;
    }

    // Lists the groups that a pass must read: from the front those that are whole and have no patch, and the
    // others from the back. Returns their two numbers, in halves.
    TOPK_DEVICE u32 list_groups(const Span& span) const {
        const SampleMemory memory{request.sampling};
        // The counter is never reset, which saves a barrier.
        const u32 start = listed_so_far;
        for (u32 group = thread_index(); group < groups; group += block_size()) {
            const GroupNote note = notes[group];
            const Rank best = rank_of(note.high, group * GROUP),
                       worst = rank_of(note.low, group * GROUP + GROUP - 1);
            if (best < span.lowest || turn(best, span.by_id) < span.low ||
                turn(worst, span.by_id) > span.high)
                continue;
            if (note.patches == 0 && group + 1 < groups) {
                memory.groups()[u16(shared_sum(&memory.notes().groups, 1) - start)] = u16(group);
            } else {
                memory.groups()[groups - 1 - ((shared_sum(&memory.notes().groups, 1 << 16) - start) >> 16)] =
                    u16(group);
            }
        }
        block_sync();
        listed_so_far = memory.notes().groups;
        return listed_so_far - start;
    }
};

} // namespace
} // namespace ggml_topk
