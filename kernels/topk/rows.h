// A block for each row, with no scratch: for long rows when they are many.
#pragma once

#include "resident.h"
#include "stream.h"

namespace ggml_topk {
namespace {

template <class Type, class Observer = NoObserver>
TOPK_DEVICE Selection select_long_row(const Row<Type>& row, Workspace workspace, Observer&& observer = {}) {
    note(Arm::stream);
    const Body<Type> body(row);
    // The edges passed no cut, so they do not count towards the proof that it was low enough.
    const u32 edges = body.edges(), wanted = row.winners + edges;

    for (bool guessing = true;; guessing = false) {
        Stream<Type, WholeRow> stream(body, WholeRow(body.vectors), workspace);
        if (thread_index() == 0) workspace.control().claimed = edges;
        if (const u32 place = thread_index(); place < edges) {
            workspace.buffer()[place] = body.edge(place);
        }
        // No pass has as many offers as the row has cells, so the second attempt lets every cell pass.
        Rank cut = stream.likely_cut(guessing ? row.winners : row.length);
        observer.forget();
        const u32 count = stream.sift(cut, wanted, observer);
        if (count >= wanted || cut == EVERY_CELL) {
            const Candidates candidates(workspace.buffer(), count);
            return {candidates, find_cut(candidates, workspace, row.winners)};
        }
        note(Arm::retry);
        block_sync(); // against a harmless race: the count is reset to another that is too small
    }
}

template <class Type> TOPK_KERNEL topk_rows(const Call call) {
    const Workspace workspace{call.layout};
    workspace.clear();
    const Row<Type> row(call, block_index());
    row.pad(call.k);
    if (is_short(row, call)) {
        select_short_row(row, workspace, call);
    } else {
        emit(row, workspace, select_long_row(row, workspace), call.order);
    }
}

} // namespace
} // namespace ggml_topk
