// Top-k with log-probabilities. Top-k's scan reads the row, and an `ExpSum` observes the cells as they pass.
#pragma once

#include "../topk/rows.h"
#include "../topk/split.h"
#include "exp-sum.h"

namespace ggml_topk {
namespace {

// The sum of what a scan has seen and, if asked, of the edges that it leaves out.
template <class Type>
TOPK_DEVICE Partial scanned_total(const DraftCall& draft, const Row<Type>& row, bool with_edges) {
    const ExpSum sum(draft.two_over_temperature);
    const Partial seen = ExpSum::rested(BlockMemory{draft.select.layout}.control());
    const Body<Type> body(row);
    if (!TOPK_RARELY(with_edges && body.edges() > 0)) return sum.over_warp(seen);
    Partial both[] = {seen, ExpSum::nothing()};
    if (lane_index() < body.edges()) both[1] = {value_of(key_in(body.edge(lane_index()))), 1};
    return sum.over_warp(both);
}

// Puts the winners in the buffer, best first.
TOPK_DEVICE const Rank* ranked(const Call& call, const Selection& selection) {
    const BlockMemory memory{call.layout};
    each_in_order(selection.candidates, memory, selection.threshold, call.k, order_mask(Order::value),
                  [&](u32 slot, Rank rank) { memory.buffer()[slot] = rank; });
    block_sync();
    return memory.buffer();
}

// `row_total()` sums the whole row, and is called only if that is wanted.
template <class Type, class Total>
TOPK_DEVICE void emit_draft(const DraftCall& draft, const Row<Type>& row, const Rank* winners,
                            Total row_total) {
    const Call& call = draft.select;
    const auto logit_at = [&](u32 slot) { return value_of(key_in(winners[slot])); };
    ExpSum sum(draft.two_over_temperature);
    const auto winners_total = [&] {
        TOPK_NO_UNROLL
        for (u32 slot = thread_index(); slot < call.k; slot += block_size()) sum.add({logit_at(slot), 1});
        return sum.over_block(BlockMemory{call.layout}.control());
    };
    const Partial total = draft.whole_row ? row_total() : winners_total();
    TOPK_NO_UNROLL
    for (u32 slot = thread_index(); slot < call.k; slot += block_size()) {
        row.indices[slot] = i32(index_in(winners[slot]));
        row.values[slot] = sum.logprob(logit_at(slot), total);
    }
}

template <class Type> TOPK_KERNEL draft_rows(const DraftCall draft) {
    const Call& call = draft.select;
    const BlockMemory memory{call.layout};
    memory.clear();
    const Row<Type> row(call, block_index());
    const Rank* winners = ranked(call, select_long_row(row, memory, ExpSum(draft.two_over_temperature)));
    emit_draft(draft, row, winners, [&] { return scanned_total(draft, row, true); });
}

template <class Type> TOPK_KERNEL draft_split(const DraftCall draft) {
    const Call& call = draft.select;
    const BlockMemory memory{call.layout};
    memory.clear();
    const Assignment own(call.layout.parts);
    const Reports reports(call, own.row);
    const Row<Type> row(call, own.row);
    report_part(row, memory, reports, own.part, call.layout.keep, ExpSum(draft.two_over_temperature));
    // The last warp does this, as it has the least of the slot to write.
    if (warp_index() + 1 < warp_count()) return;
    const Partial partial = scanned_total(draft, row, own.part == 0);
    if (lane_index() == 0) draft.partials[block_index()] = partial;
}

template <class Type> TOPK_KERNEL draft_merge(const DraftCall draft) {
    const Call& call = draft.select;
    const BlockMemory memory{call.layout};
    memory.clear();
    const Reports reports(call, block_index());
    const Row<Type> row(call, block_index());

    // Every warp sums them for itself, which saves a barrier. The loads are in flight while the merge runs.
    Partial partials[MAX_PARTS / WARP];
    TOPK_UNROLL
    for (u32 i = 0; i < MAX_PARTS / WARP; ++i) {
        const u32 part = i * WARP + lane_index();
        partials[i] = part < call.layout.parts ? draft.partials[block_index() * call.layout.parts + part]
                                               : ExpSum::nothing();
    }
    const Rank* winners = is_handful(call.k) && merge_handful(memory, reports, call.k)
                              ? memory.control().ranked
                              : ranked(call, merge_parts(row, memory, reports));
    emit_draft(draft, row, winners, [&] { return ExpSum(draft.two_over_temperature).over_warp(partials); });
}

// After any other kernel of top-k, for short rows or a huge k: turns its values into log-probabilities.
template <class Type> TOPK_KERNEL draft_finish(const DraftCall draft) {
    const Call& call = draft.select;
    const Row<Type> row(call, block_index());
    const bool whole_row = draft.whole_row;
    ExpSum sum(draft.two_over_temperature);
    for (u32 i = thread_index(); i < (whole_row ? row.length : call.k); i += block_size())
        sum.add({whole_row ? row.value(i) : row.values[i], 1});
    const Partial total = sum.over_block(BlockMemory{call.layout}.control());
    TOPK_NO_UNROLL
    for (u32 slot = thread_index(); slot < call.k; slot += block_size())
        row.values[slot] = sum.logprob(row.values[slot], total);
}

} // namespace
} // namespace ggml_topk
