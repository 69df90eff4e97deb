// Few long rows: many blocks share each row, and a second launch merges what they found.
//
//  1. The row is dealt out in small pieces, so that sorted, masked or clustered winners spread evenly.
//  2. Each part reports its share of k, with a wide margin, in a slot of scratch. It also reports its
//  threshold:
//     all that it left out lies below that.
//  3. The merge selects among the slots. If its threshold is at or above every part's, the answer is proven.
//     Otherwise it reads again the parts whose threshold was higher.
//
// Blocks meet only between the launches, and every word of scratch that is read was written by this call.
#pragma once

#include "resident.h"
#include "scan.h"

namespace ggml_topk {
namespace {

// One part's pieces: one from each round of `parts`. The parts swap places after every DEPTH rounds,
// so that a periodic row does not favour one of them.
struct Part {
    static constexpr bool TAKES_SHORTCUT = true;

    u32 part, parts, shift, size;

    // A division would delay the first load. The reciprocal rounds up, so `size` may include one empty round.
    TOPK_DEVICE Part(u32 part, const Layout& layout, u32 vectors)
        : part(part), parts(layout.parts), shift(layout.piece_shift),
          size((multiply_high((vectors - 1) / DEPTH >> shift, layout.parts_reciprocal) + 1) << shift) {}

    // Pieces of a whole stripe are kept together instead, in chunks, which suits DRAM.
    TOPK_DEVICE bool in_chunks() const { return 1u << shift == WARP; }
    TOPK_DEVICE u32 stride() const { return in_chunks() ? WARP : parts << shift; }

    TOPK_DEVICE u32 first(u32 position) const {
        const u32 turn = position >> shift;
        const u32 place = part + multiply_high(turn * GOLDEN, parts);
        const u32 piece = turn * DEPTH * parts + least(place, place - parts) * (in_chunks() ? DEPTH : 1);
        return position + ((piece - turn) << shift);
    }
};

// A row's scratch: each part's slot of ranks, the edges, and each part's threshold.
struct Reports {
    u32 size;
    Rank *ranks, *edges, *thresholds;

    TOPK_DEVICE Reports(const Call& call, u32 row) : size(call.layout.reported) {
        ranks = reinterpret_cast<Rank*>(advance(call.scratch, row, call.layout.scratch_pitch));
        thresholds = ranks + size;
        edges = thresholds - EDGES;
    }
};

// Fills a part's slot. `keep` is at most the layout's.
template <class Type, class Observer = NoObserver>
TOPK_DEVICE void report_part(const Row<Type>& row, BlockMemory memory, const Reports& reports, u32 part,
                             u32 keep, Observer&& observer = {}) {
    const Body<Type> body(row);
    Scan<Type, Part> scan(body, Part(part, memory.layout, body.vectors), memory);
    if (thread_index() == 0) memory.control().claimed = 0;
    if (const u32 i = thread_index(); part == 0 && i < EDGES) {
        reports.edges[i] = i < body.edges() ? body.edge(i) : 0;
    }

    const u32 slot = memory.layout.slot, fill = (keep + slot) / 2;
    Rank threshold = scan.likely_threshold(keep);
    u32 count = scan.sift(threshold, fill, observer);
    if (TOPK_RARELY(count > slot)) {
        note(Arm::trim);
        const Candidates candidates(memory.buffer(), count);
        threshold = most(threshold, find_threshold(candidates, memory, fill, slot - fill));
        candidates.put_back(memory, threshold);
        count = memory.control().claimed;
    }

    TOPK_NO_UNROLL
    for (u32 place = thread_index(); place < slot; place += block_size()) {
        reports.ranks[part * slot + place] = place < count ? memory.buffer()[place] : 0;
    }
    // A part that reports its best k can hold no other winner.
    if (thread_index() == 0) reports.thresholds[part] = count >= row.winners ? EVERY_CELL : threshold;
}

// Fills the buffer with all the row's cells that pass `lowest`, which no winner is below, and returns their
// number. Those of the unproven parts come from the row.
template <class Type>
TOPK_OUT_OF_LINE u32 repair(Row<Type> row, Layout layout, Reports reports, Rank lowest) {
    note(Arm::repair);
    const BlockMemory memory{layout};
    const auto unproven = [&](u32 part) { return part < layout.parts && reports.thresholds[part] > lowest; };
    Candidates reported(reports.ranks, reports.size);
    reported.each_place([&](Rank& rank, u32 place) { rank = unproven(place / layout.slot) ? 0 : rank; });
    reported.put_back(memory, lowest);

    const Body<Type> body(row);
    Rank threshold = lowest;
    u32 count = 0;
    for (u32 first = 0; first < layout.parts; first += WARP) {
        for (LaneMask parts = warp_ballot(unproven(first + lane_index())); parts; parts &= parts - 1) {
            const Part part(first + count_bits(~parts & (parts - 1)), layout, body.vectors);
            count = Scan<Type, Part>(body, part, memory).sift(threshold, row.winners);
            block_sync(); // all have read the count, which the next part adds to
        }
    }
    return count;
}

// The parts' thresholds, dealt to the lanes. Every warp checks the proof for itself, which saves a barrier.
class Proof {
public:
    TOPK_DEVICE Proof(const Reports& reports, u32 parts) {
        TOPK_UNROLL
        for (u32 i = 0; i < MAX_PARTS / WARP; ++i)
            thresholds[i] = reports.thresholds[least(i * WARP + lane_index(), parts - 1)];
    }

    TOPK_DEVICE Rank highest() const {
        Rank highest = 0;
        for (const Rank threshold : thresholds) highest = most(highest, threshold);
        return highest;
    }

private:
    Rank thresholds[MAX_PARTS / WARP];
};

template <class Type>
TOPK_DEVICE Selection merge_parts(const Row<Type>& row, BlockMemory memory, const Reports& reports) {
    note(Arm::merge);
    const Proof proof(reports, memory.layout.parts);
    Selection selection = {Candidates(reports.ranks, reports.size), 0};
    for (Rank highest = proof.highest();; highest = 0) {
        selection.threshold = find_threshold(selection.candidates, memory, row.winners);
        if (!TOPK_RARELY(warp_ballot(highest > selection.threshold))) return selection;
        selection.candidates =
            Candidates(memory.buffer(), repair(row, memory.layout, reports, selection.threshold));
    }
}

// Tries `rank_handful` instead. It is kept apart from `merge_parts`, which even a jump over it would slow.
TOPK_DEVICE bool merge_handful(BlockMemory memory, const Reports& reports, u32 winners) {
    const Proof proof(reports, memory.layout.parts);
    const Candidates candidates(reports.ranks, reports.size);
    const Rank highest = proof.highest();
    return rank_handful(candidates, memory.control(), winners) &&
           !warp_ballot(highest > memory.control().ranked[winners - 1]);
}

template <class Type> TOPK_KERNEL topk_split(const Call call) {
    const BlockMemory memory{call.layout};
    memory.clear();
    const Assignment own(call.layout.parts);
    const Reports reports(call, own.row);
    const Row<Type> row(call, own.row);
    if (own.part == 0) row.pad(call.k);
    if (!is_short(row, call)) {
        report_part(row, memory, reports, own.part, call.layout.keep);
    } else if (own.part == 0) {
        select_short_row(row, memory, call);
    }
}

// For index order, several blocks make the same selection and then share the windows.
template <class Type> TOPK_KERNEL topk_merge(const Call call) {
    const BlockMemory memory{call.layout};
    memory.clear();
    const Assignment own(call.layout.mergers);
    const Reports reports(call, own.row);
    const Row<Type> row(call, own.row, true);
    if (is_short(row, call)) release_next_kernel();
    // Each branch has its own wait, so the jump happens while the split is still running.
    if (is_handful(call.k)) {
        await_previous_kernel();
        if (is_short(row, call)) return;
        if (merge_handful(memory, reports, row.winners))
            return emit_handful(row, memory.control(), call.order);
    }
    await_previous_kernel();
    if (is_short(row, call)) return;
    emit(row, memory, merge_parts(row, memory, reports), call.order, own.part, call.layout.mergers);
}

} // namespace
} // namespace ggml_topk
