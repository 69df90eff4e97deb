// The radix selection: finds the threshold that a wanted number of a block's cells pass.
//
// A round narrows a range of digits, which are keys until one key is left, and inverted indices after that.
//  1. Shrink the range to the digits that are in it, so that the bins fit the data and not the exponent.
//  2. Count those digits into bins, best first.
//  3. Keep the bin where the running count crosses the wanted number.
// It ends when that bin's lower edge will do as the threshold, or its cells are few enough to compare
// pairwise. One round is usually enough.
#pragma once

#include "cells.h"

namespace ggml_topk {
namespace {

template <class Cells> class ThresholdFinder {
public:
    TOPK_DEVICE ThresholdFinder(const Cells& cells, BlockMemory memory, u32 wanted)
        : cells(cells), memory(memory), control(memory.control()), need(wanted) {}

    TOPK_DEVICE Rank find(u32 slack) {
        u32 window = first_window(cells.size());
        for (;;) {
            if (!shrink_range()) return EVERY_CELL;
            if (TOPK_RARELY((low == high || low == MASKED_KEY) && tied_key == NO_KEY)) {
                window = low < high ? set_masked_apart() : ~0u;
                if (low == high) {
                    turn_to_indices();
                    continue;
                }
            }

            const u32 span = least(high - low, window);
            window = ~0u;
            const u32 shift = bit_width(span >> bit_width(memory.layout.bins - 1));
            const u32 binned = find_crossing(span, shift);
            if (binned < need) {
                if (span == high - low) return EVERY_CELL;
                note(Arm::below_window);
                need -= binned;
                high -= span + 1;
                continue;
            }

            const u32 skipped = control.crossing.bin << shift, count = control.crossing.count;
            need = control.crossing.need;
            high -= skipped;
            low = high - least((1u << shift) - 1, span - skipped);
            if (count - need <= slack)
                return tied_key == NO_KEY ? Rank(low) << 32 : Rank(tied_key) << 32 | low;
            if (count <= FEW) return compare_pairwise(count);
        }
    }

private:
    const Cells& cells;
    const BlockMemory memory;
    Control& control;
    u32 need;                // the cells still wanted from the range
    u32 low = 1, high = ~0u; // the range
    u32 tied_key = NO_KEY;   // the one key left, once the digits are indices

    // A cell that is out of the running has the digit 0.
    template <class Use> TOPK_DEVICE void with_digits(Use use) const {
        if (TOPK_RARELY(tied_key != NO_KEY)) {
            use([&](Rank rank) { return key_in(rank) == tied_key ? u32(rank) : 0; });
        } else {
            use([](Rank rank) { return key_in(rank); });
        }
    }

    template <class Visit> TOPK_DEVICE void each_digit(Visit visit) const {
        with_digits([&](auto digit_of) { cells.each([&](Rank rank) { visit(digit_of(rank)); }); });
    }

    // Returns whether the range holds a cell. A digit outside it wraps to a distance too large to count.
    TOPK_DEVICE bool shrink_range() {
        u32 above_low = ~0u, below_high = ~0u;
        each_digit([&](u32 digit) {
            above_low = least(above_low, digit - low);
            below_high = least(below_high, high - digit);
        });
        above_low = warp_min(above_low);
        below_high = warp_min(below_high);
        if (lane_index() == 0) {
            control.warp_lows[warp_index()] = above_low;
            control.warp_highs[warp_index()] = below_high;
        }
        block_sync();
        const u32 warp = least(lane_index(), warp_count() - 1);
        above_low = warp_min(control.warp_lows[warp]);
        below_high = warp_min(control.warp_highs[warp]);
        const bool any = above_low <= high - low;
        low += above_low;
        high -= below_high;
        return any;
    }

    // Keys near zero span a hundred binades. If under half are wanted, look among the top eight first.
    TOPK_DEVICE u32 first_window(u32 count) const { return need <= count / 32 * 15 ? (8u << 23) - 1 : ~0u; }

    // If too few cells are above -inf, they all win and the range shrinks to -inf alone. Ordinary rounds
    // would find that too, but masked rows are common. Returns how far below the top the next round should
    // look.
    TOPK_DEVICE u32 set_masked_apart() {
        const u32 own = count_own(cells, [&](Rank rank) { return high - key_in(rank) < high - low; });
        const u32 scored = sum_by_warp(control, own).total;
        if (scored < need) {
            need -= scored, high = low;
            return ~0u;
        }
        return first_window(scored);
    }

    TOPK_DEVICE void turn_to_indices() {
        note(Arm::tied_keys);
        tied_key = low;
        low = 1;
        high = ~0u;
        block_sync(); // the warps' bounds are about to be overwritten
    }

    // Bins the digits within `span` of the top and returns their number. If that is enough, it leaves the
    // crossing in `control`.
    TOPK_DEVICE u32 find_crossing(u32 span, u32 shift) const {
        each_digit([&](u32 digit) {
            const u32 distance = high - digit;
            shared_count(memory.bins() + (distance >> shift), distance <= span, &control.uncounted);
        });
        block_sync();

        Vec128 counts = {};
        if (4 * thread_index() < memory.layout.bins) {
            Vec128& bins = vec128_at(memory.bins() + 4 * thread_index());
            counts = bins;
            bins = {};
        }
        const u32 own = counts.word[0] + counts.word[1] + counts.word[2] + counts.word[3];
        const Prefix prefix = sum_by_warp(control, own);
        // Only the warp that holds the crossing scans its lanes.
        if (prefix.before < need && need <= prefix.before + control.warp_sums[warp_index()]) {
            u32 left = need - prefix.before - warp_sum_below(own);
            if (left - 1 < own) {
                u32 bin = 0, count = counts.word[0];
                TOPK_UNROLL
                for (u32 i = 1; i < 4; ++i) {
                    if (left > count) left -= count, bin = i, count = counts.word[i];
                }
                control.crossing = {4 * thread_index() + bin, count, left, 0};
            }
        }
        block_sync();
        return prefix.total;
    }

    TOPK_DEVICE Rank compare_pairwise(u32 count) const {
        note(Arm::direct_count);
        with_digits([&](auto digit_of) {
            list_few(cells, control, &control.crossing.listed, ~Rank(0),
                     [&](Rank rank) { return digit_of(rank) - low <= high - low; });
        });
        sort_few(control, count);
        return control.ranked[need - 1];
    }
};

// A threshold that at least `wanted` cells pass, and at most `slack` more; EVERY_CELL if there are too few.
template <class Cells>
TOPK_DEVICE Rank find_threshold(const Cells& cells, BlockMemory memory, u32 wanted, u32 slack = 0) {
    return ThresholdFinder<Cells>(cells, memory, wanted).find(slack);
}

} // namespace
} // namespace ggml_topk
