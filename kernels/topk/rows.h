// A block for each row, with no scratch: for long rows when they are many.
#pragma once

#include "resident.h"
#include "scan.h"

namespace ggml_topk {
namespace {

template <class Type, class Observer = NoObserver>
TOPK_DEVICE Selection select_long_row(const Row<Type>& row, BlockMemory memory, Observer&& observer = {}) {
    note(Arm::scan);
    const Body<Type> body(row);
    // The edges passed no threshold, so they do not count towards the proof that it was low enough.
    const u32 edges = body.edges(), wanted = row.winners + edges;

    for (bool guessing = true;; guessing = false) {
        Scan<Type, WholeRow> scan(body, WholeRow(body.vectors), memory);
        if (thread_index() == 0) memory.control().claimed = edges;
        if (const u32 place = thread_index(); place < edges) {
            memory.buffer()[place] = body.edge(place);
        }
        // No pass has as many maxima as the row has cells, so the second attempt lets every cell pass.
        Rank threshold = scan.likely_threshold(guessing ? row.winners : row.length);
        observer.forget();
        const u32 count = scan.sift(threshold, wanted, observer);
        if (count >= wanted || threshold == EVERY_CELL) {
            const Candidates candidates(memory.buffer(), count);
            return {candidates, find_threshold(candidates, memory, row.winners)};
        }
        note(Arm::retry);
        block_sync(); // only for a harmless race: a late reader would see another count that is too small
    }
}

template <class Type> TOPK_KERNEL topk_rows(const Call call) {
    const BlockMemory memory{call.layout};
    memory.clear();
    const Row<Type> row(call, block_index());
    row.pad(call.k);
    if (is_short(row, call)) {
        select_short_row(row, memory, call);
    } else {
        emit(row, memory, select_long_row(row, memory), call.order);
    }
}

} // namespace
} // namespace ggml_topk
