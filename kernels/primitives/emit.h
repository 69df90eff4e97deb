// From the candidates and the final threshold to a row's output, in each of the three orders.
#pragma once

#include "candidates.h"
#include "row.h"
#include "sort.h"

namespace ggml_topk {
namespace {

// The bits of a rank that an order compares.
TOPK_DEVICE Rank order_mask(Order order) { return order == Order::value ? ~Rank(0) : Rank(~0u); }

// Calls `visit(slot, rank & mask)` for the `winners` cells that pass `threshold`, with slots in descending
// order of `rank & mask`. It needs a barrier since `memory.clear()`, and a free buffer with room for the
// winners.
template <class Cells, class Visit>
TOPK_DEVICE void each_in_order(const Cells& cells, BlockMemory memory, Rank threshold, u32 winners, Rank mask,
                               Visit visit) {
    Control& control = memory.control();
    if (winners <= FEW) {
        list_few(cells, control, &control.emitted, mask, [&](Rank rank) { return rank >= threshold; });
        return rank_few(control, winners, visit);
    }
    Rank* ranks = memory.buffer();
    gather(cells, threshold, &control.emitted, [&](u32 place, Rank rank) { ranks[place] = rank & mask; });
    sort_best_first(ranks, winners);
    TOPK_NO_UNROLL
    for (u32 slot = thread_index(); slot < winners; slot += block_size()) visit(slot, ranks[slot]);
}

// Index order comes here only for a few winners. BY_BINS is quicker for many, and takes more registers.
template <bool BY_BINS = true, class Type, class Cells>
TOPK_DEVICE void emit_by_comparing(const Row<Type>& row, const Cells& cells, BlockMemory memory,
                                   Rank threshold, Order order) {
    const auto put = [&](u32 slot, Rank rank) { row.put(slot, index_in(rank)); };
    if (BY_BINS && row.winners > FEW) return each_best_first(cells, memory, threshold, row.winners, put);
    each_in_order(cells, memory, threshold, row.winners, order_mask(order), put);
}

// For winners that `rank_handful` has ranked.
template <class Type>
TOPK_DEVICE void emit_handful(const Row<Type>& row, const Control& control, Order order) {
    u32 slot = thread_index();
    if (slot >= row.winners) return;
    const u32 index = index_in(control.ranked[slot]);
    if (order == Order::index) {
        slot = 0;
        TOPK_UNROLL
        for (u32 i = 0; i < HANDFUL; ++i) slot += i < row.winners && index_in(control.ranked[i]) < index;
    }
    row.put(slot, index);
}

// Index order for one window of a row, at a cost that ignores the values: each winner marks the bit of its
// index, and its slot is the number of marks before that.
class Window {
public:
    // A loser's index, which lies in no window and before none.
    static constexpr u32 NOWHERE = ~0u;

    TOPK_DEVICE Window(BlockMemory memory, u32 number)
        : control(memory.control()), words(memory.layout.window.words), begin(number * 32 * words),
          bitmap(reinterpret_cast<u32*>(memory.buffer())),
          marks_before(reinterpret_cast<u16*>(memory.start + memory.layout.window.counts_offset)),
          staged(reinterpret_cast<u32*>(memory.start + memory.layout.window.staged_offset)) {}

    template <class Type> TOPK_DEVICE void emit(const Row<Type>& row, const Candidates& winners) const {
        TOPK_NO_UNROLL
        for (u32 word = 4 * thread_index(); word < words; word += 4 * block_size())
            vec128_at(bitmap + word) = {};
        block_sync();

        u32 earlier = 0;
        each_bit(winners, [&](u32 index, u32 bit, u32 word) {
            earlier += index < begin;
            shared_or(bitmap + word, 1u << bit % 32);
        });
        block_sync();
        const Prefix slots = count_marks(earlier);

        // The slots are scattered, so they pass through shared memory to reach the output in whole lines.
        each_bit(winners, [&](u32 index, u32 bit, u32 word) {
            const u32 slot = opaque(marks_before[word] + count_bits(bitmap[word] & ((1u << bit % 32) - 1)));
            if (word < words) staged[slot] = index;
        });
        block_sync();
        TOPK_NO_UNROLL
        for (u32 i = thread_index(); i < slots.total; i += block_size()) row.put(slots.before + i, staged[i]);
    }

private:
    Control& control;
    const u32 words, begin;
    u32* const bitmap;
    u16* const marks_before; // for each word, the marks in the words before it
    u32* const staged;

    // Indices outside the window fall on spare words after it, one for each lane.
    template <class Visit> TOPK_DEVICE void each_bit(const Candidates& winners, Visit visit) const {
        const u32 first = opaque(begin), spare = words + lane_index();
        winners.each([&](Rank rank) {
            const u32 bit = index_in(rank) - first;
            visit(index_in(rank), bit, least(bit / 32, spare));
        });
    }

    // Fills `marks_before`. Returns the number of winners before the window and in it, which share one 32-bit
    // sum.
    TOPK_DEVICE Prefix count_marks(u32 earlier) const {
        // An odd number of quads a thread keeps a warp's accesses in different banks.
        const u32 share = 4 * ((((words / 4 - 1) >> bit_width(block_size() - 1)) + 1) | 1);
        const u32 first = share * thread_index(), end = least(first + share, words);
        const auto counts_at = [&](u32 word) -> u64& { return *reinterpret_cast<u64*>(marks_before + word); };

        u32 marks = 0;
        TOPK_NO_UNROLL
        for (u32 word = first; word < end; word += 4) {
            const Vec128 bits = vec128_at(bitmap + word);
            u64 counts = 0;
            TOPK_UNROLL
            for (u32 i = 0; i < 4; marks += count_bits(bits.word[i++])) counts |= u64(marks) << 16 * i;
            counts_at(word) = counts;
        }
        const u32 in_warp = warp_sum_below(marks);
        const Prefix prefix = sum_by_warp(control, earlier << 16 | marks);
        const u64 before = u16(prefix.before + in_warp) * 0x0001000100010001ull;
        TOPK_NO_UNROLL
        for (u32 word = first; word < end; word += 4) counts_at(word) += before;
        block_sync();
        return {prefix.total >> 16, u16(prefix.total)};
    }
};

// `blocks` blocks, each with the same selection, share the windows of index order. Other orders have one.
template <class Type>
TOPK_DEVICE void emit(const Row<Type>& row, BlockMemory memory, const Selection& selection, Order order,
                      u32 block = 0, u32 blocks = 1) {
    if (order == Order::any) {
        const auto put = [&](u32 slot, Rank rank) { row.indices[slot] = index_in(rank); };
        u32* emitted = &memory.control().emitted;
        if (row.winners <= FEW) {
            gather_few(
                selection.candidates, [&](Rank rank) { return rank >= selection.threshold; }, emitted, put);
        } else {
            gather(selection.candidates, selection.threshold, emitted, put);
        }
        row.put_values();
    } else if (const u32 words = memory.layout.window.words) {
        Candidates winners = selection.candidates;
        winners.each_place([&](Rank& rank, u32) {
            rank = rank_of(NO_KEY, rank >= selection.threshold ? index_in(rank) : Window::NOWHERE);
        });
        TOPK_NO_UNROLL
        for (u32 number = block; number * words <= (row.length - 1) / 32; number += blocks)
            Window(memory, number).emit(row, winners);
    } else {
        emit_by_comparing(row, selection.candidates, memory, selection.threshold, order);
    }
}

} // namespace
} // namespace ggml_topk
