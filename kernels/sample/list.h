// The stages after top-k on a sorted shortlist: a thread for each token, and one prefix sum of their masses.
#pragma once

#include "request.h"

namespace ggml_topk {
namespace {

// Draws among the first `length` that are sorted, of which a thread takes EACH. Unless `whole` says that
// top-k leaves no others, `row_mass` is the total for top-p, and the draw fails if all of them survive.
template <u32 EACH>
TOPK_DEVICE bool draw_from_list(const Request& request, SampleMemory memory, u32 length, bool whole,
                                u64 row_mass) {
    const Rank* ranks = memory.sorted();
    Notes& notes = memory.notes();
    const Settings& settings = notes.settings;
    const u32 first = EACH * thread_index();
    const float top = logit_in(ranks[0]);
    const auto each = [&](u32 end, auto visit) {
        TOPK_UNROLL
        for (u32 i = 0; i < EACH; ++i) {
            if (first + i < end) visit(i, first + i, ranks[first + i]);
        }
    };

    double weights[EACH] = {};
    Sums own[EACH] = {}, all = {}; // the masses for top-p and for the draw
    each(length, [&](u32 i, u32, Rank rank) {
        weights[i] = settings.scale(DRAW_MASS, top).weight(logit_in(rank));
        own[i] = {settings.scale(TOP_P_MASS, top).mass(logit_in(rank)), Scale::round(weights[i])};
        all = all + own[i];
    });
    const PrefixSums sums = memory.prefix_sum(all, (length + EACH - 1) / EACH);
    Sums running = {sums.through.first - all.first, sums.through.second - all.second};
    each(length, [&](u32 i, u32 place, Rank rank) {
        const u64 nucleus = share(whole ? sums.total.first : row_mass, settings.top_p);
        const bool in_nucleus = !settings.has_top_p() || running.first < nucleus;
        if (place < settings.least_kept || (in_nucleus && rank >= settings.min_p_threshold(top)))
            shared_count(&notes.survivors, true, &notes.survivors);
        running = running + own[i];
        memory.masses()[place] = running.second;
    });
    block_sync();

    const u32 survivors = notes.survivors;
    if (TOPK_RARELY(!whole && survivors == length)) return false;
    each(survivors, [&](u32 i, u32 place, Rank rank) {
        const u64* masses = memory.masses();
        const u64 total = masses[survivors - 1];
        u64 through = masses[place];
        if (TOPK_RARELY(settings.draws_by_id)) {
            through = 0;
            for (u32 n = 0; n < survivors; ++n)
                through += index_in(ranks[n]) <= index_in(rank) ? masses[n] - (n > 0 ? masses[n - 1] : 0) : 0;
        }
        if (through - share(total, settings.uniform) < own[i].second)
            request.put_token(index_in(rank), survivors);
        request.put_survivor(place, rank, settings.divisor, weights[i], total);
    });
    request.pad(survivors);
    return true;
}

} // namespace
} // namespace ggml_topk
