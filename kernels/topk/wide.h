// A k too large for shared memory: a radix selection over the whole device, a launch for each round.
//
//  1. A row is divided into consecutive segments, one a block.
//  2. In each round a block bins its keys that are still in range, and leaves the running counts in a table.
//     The next launch sums the row's tables to find the bin where the count crosses k.
//  3. After the last round that bin is one key, and the tables say where each segment's winners start.
//
// The winners come out in index order, at a cost that ignores both k and the values.
#pragma once

#include "resident.h"

namespace ggml_topk {
namespace {

// One block's share of a row.
template <class Type> struct Segment {
    const Row<Type>& row;
    u32 begin, end;

    TOPK_DEVICE Segment(const Row<Type>& row, u32 part, u32 parts) : row(row) {
        const u32 length = (row.length / parts + WARP) / WARP * WARP;
        begin = least(part * length, row.length);
        end = least(begin + length, row.length);
    }

    template <class Visit> TOPK_DEVICE void each_tile(Visit visit) const {
        const u32 step = GUARD_STRIPES * block_size();
        TOPK_NO_UNROLL
        for (u32 first = begin; first < end; first += step)
            visit(Tile<GUARD_STRIPES>(row, first, least(step, end - first)));
    }
};

// What a row's blocks left in one round. Entry `bin` of a table counts the segment's keys above that bin.
class Tables {
public:
    // Rounds take turns at two sets of tables.
    TOPK_DEVICE Tables(const Call& call, u32 row, u32 round)
        : bins(call.layout.bins), parts(call.layout.parts), pitch(call.layout.scratch_pitch / 4),
          words(reinterpret_cast<u32*>(call.scratch) + (2 * row + round % 2) * parts * pitch) {}

    TOPK_DEVICE u32* entries(u32 part) const { return words + part * pitch; }
    // A search probes PROBES entries at once, in each of two levels. This is a packed copy of the first
    // level's.
    TOPK_DEVICE u32* first_level(u32 part) const { return entries(part) + bins + 4; }
    // The highest key of the round's range, which a table's spare word holds.
    TOPK_DEVICE u32& highest(u32 part) const { return entries(part)[bins + 1]; }

    // Sums PROBES words, from this thread's `word` of the first table, over the first `count` tables. `sums`
    // starts at zero. It ends with a barrier.
    TOPK_DEVICE void sum(const u32* word, u32 count, u32* sums) const {
        constexpr u32 IN_FLIGHT = 9;
        const u32 step = block_size() / PROBES;
        u32 own = 0;
        TOPK_NO_UNROLL
        for (u32 part = thread_index() / PROBES; part < count; part += IN_FLIGHT * step) {
            u32 terms[IN_FLIGHT];
            TOPK_UNROLL
            for (u32 i = 0; i < IN_FLIGHT; ++i)
                terms[i] = part + i * step < count ? word[(part + i * step) * pitch] : 0;
            for (const u32 term : terms) own += term;
        }
        shared_sum(sums + probe(), own);
        block_sync();
    }

    TOPK_DEVICE static u32 probe() { return thread_index() % PROBES; }
    TOPK_DEVICE const u32* probed_from(u32 bin) const { return entries(0) + least(bin + probe(), bins); }

private:
    const u32 bins, parts, pitch;
    u32* const words;
};

// The keys that the rounds before this launch have left in the running: the last round's bin where the count
// crosses k.
struct Range {
    const Tables earlier;
    u32 bin = 0, highest = ~0u;
    u32 need = 0; // the cells wanted from it

    // `sums` is two levels' worth of zeros.
    TOPK_DEVICE Range(const Call& call, u32 row, u32* sums) : earlier(call, row, call.layout.round - 1) {
        const Layout& layout = call.layout;
        if (layout.round == 0) return;
        highest = earlier.highest(0);
        earlier.sum(earlier.first_level(0) + Tables::probe(), layout.parts, sums);
        bin = last_below(sums, call.k) * (layout.bins / PROBES);
        earlier.sum(earlier.probed_from(bin), layout.parts, sums + PROBES);
        const u32 further = last_below(sums + PROBES, call.k);
        bin += further;
        need = call.k - sums[PROBES + further];
        highest -= bin << shift(layout, layout.round - 1);
    }

    TOPK_DEVICE static u32 last_below(const u32* sums, u32 k) {
        u32 below = 0;
        TOPK_UNROLL
        for (u32 i = 0; i < PROBES; i += WARP) below += count_bits(warp_ballot(sums[i + lane_index()] < k));
        return below - 1;
    }

    // A bin of that round holds 2^shift keys.
    TOPK_DEVICE static u32 shift(const Layout& layout, u32 round) {
        return 32 - least((round + 1) * bit_width(layout.bins - 1), 32u);
    }
};

// Clears the bins, and three sets of sums in the buffer. It ends with a barrier.
TOPK_DEVICE u32* cleared_sums(BlockMemory memory) {
    u32* sums = reinterpret_cast<u32*>(memory.buffer());
    memory.clear();
    if (4 * thread_index() < 3 * PROBES) vec128_at(sums + 4 * thread_index()) = {};
    block_sync();
    return sums;
}

template <class Type> TOPK_KERNEL topk_count(const Call call) {
    const Layout& layout = call.layout;
    const BlockMemory memory{layout};
    u32* const sums = cleared_sums(memory);
    const Assignment block(layout.parts);
    const Row<Type> row(call, block.row);
    if (row.length <= call.k) return;

    const Range range(call, block.row, sums);
    const u32 shift = Range::shift(layout, layout.round);
    const u32 above = layout.round > 0 ? range.earlier.entries(block.part)[range.bin] : 0;
    Control& control = memory.control();
    Segment<Type>(row, block.part, layout.parts).each_tile([&](const auto& tile) {
        tile.each([&](Rank rank) {
            const u32 bin = (range.highest - key_in(rank)) >> shift;
            shared_count(memory.bins() + bin, bin < layout.bins, &control.uncounted);
        });
    });
    block_sync();

    const u32 first = 4 * thread_index();
    Vec128 counts = first < layout.bins ? vec128_at(memory.bins() + first) : Vec128{};
    const u32 own = counts.word[0] + counts.word[1] + counts.word[2] + counts.word[3];
    u32 running = above + warp_sum_below(own) + sum_by_warp(control, own).before;
    if (first >= layout.bins) return;

    const Tables tables(call, block.row, layout.round);
    const u32 stride = layout.bins / PROBES;
    if (first % stride == 0) tables.first_level(block.part)[first / stride] = running;
    for (u32& word : counts.word) running += word, word = running - word;
    vec128_at(tables.entries(block.part) + first) = counts;
    if (first + 4 == layout.bins) {
        tables.entries(block.part)[layout.bins] = running;
        tables.highest(block.part) = range.highest;
    }
}

template <class Type> TOPK_KERNEL topk_write(const Call call) {
    const BlockMemory memory{call.layout};
    u32* const sums = cleared_sums(memory);
    const Assignment block(call.layout.parts);
    const Row<Type> row(call, block.row);
    const Segment<Type> segment(row, block.part, call.layout.parts);
    row.pad(call.k, block.part * block_size() + thread_index(), call.layout.parts * block_size());
    if (row.length <= call.k) {
        for (u32 index = segment.begin + thread_index(); index < segment.end; index += block_size())
            row.put(index, index);
        return;
    }

    // Cells above the last winner's key all win, and so do the first `need` that tie with it.
    const Range range(call, block.row, sums);
    u32* const before = sums + 2 * PROBES;
    range.earlier.sum(range.earlier.probed_from(range.bin), block.part, before);
    u32 above = before[0], tied = before[1] - above;
    segment.each_tile([&](const auto& tile) {
        u32 own = 0; // both counts, in halves
        tile.each([&](Rank rank) {
            own += key_in(rank) > range.highest ? 1 : key_in(rank) == range.highest ? 1 << 16 : 0;
        });
        const Prefix prefix = sum_by_warp(memory.control(), own);
        const u32 tied_before = tied + (prefix.before >> 16);
        u32 slot = above + u16(prefix.before) + least(tied_before, range.need);
        i32 ties_wanted = i32(range.need - tied_before);
        tile.each([&](Rank rank) {
            const LaneMask ties = warp_ballot(key_in(rank) == range.highest);
            const bool ties_win = i32(count_bits(ties & lanes_below())) < ties_wanted;
            const bool wins = key_in(rank) >= range.highest + !ties_win;
            const LaneMask winners = warp_ballot(wins);
            if (wins) row.put(slot + count_bits(winners & lanes_below()), index_in(rank));
            slot += count_bits(winners);
            ties_wanted -= count_bits(ties);
        });
        above += u16(prefix.total);
        tied += prefix.total >> 16;
        block_sync(); // the next tile's sums overwrite this one's
    });
}

template <class Type> TOPK_DEVICE Rank rank_in_slot(const Row<Type>& row, u32 slot) {
    return rank_of(row.key(row.indices[slot]), row.indices[slot]);
}

// A run of a row's winners, as `topk_write` left them.
class WinnerRun {
public:
    const u32 first, count;

    template <class Type>
    TOPK_DEVICE WinnerRun(const Row<Type>& row, u32 first, u32 length)
        : first(first), count(least(length, row.winners - first)) {
        TOPK_UNROLL
        for (u32 i = 0; i < RUN_STRIPES; ++i) {
            const u32 slot = first + least(i * block_size() + thread_index(), count - 1);
            ranks[i] = rank_in_slot(row, slot);
        }
    }

    template <class Visit> TOPK_DEVICE void each(Visit visit) const {
        TOPK_UNROLL
        for (u32 i = 0; i < RUN_STRIPES; ++i) visit(i * block_size() + thread_index() < count ? ranks[i] : 0);
    }

private:
    Rank ranks[RUN_STRIPES];
};

// Turns index order into value order: each block sorts a run of `capacity` winners. If a row has several runs
// they go to scratch, for `topk_interleave`. If they would not fit there, one block sorts in the output.
template <class Type> TOPK_KERNEL topk_order(const Call call) {
    const BlockMemory memory{call.layout};
    const u32 length = call.layout.capacity;
    memory.clear();
    const Assignment block(call.layout.parts);
    const Row<Type> row(call, block.row);
    if (length == 0) {
        block_sort(row.winners, [&](u32 a, u32 b) {
            if (rank_in_slot(row, a) < rank_in_slot(row, b)) exchange(row.indices[a], row.indices[b]);
        });
        return row.put_values();
    }
    if (block.part * length >= row.winners) return;
    const WinnerRun run(row, block.part * length, length);
    Rank* const sorted = reinterpret_cast<Rank*>(call.scratch) + block.row * call.k + run.first;
    each_best_first(run, memory, EVERY_CELL, run.count, [&](u32 place, Rank rank) {
        if (call.layout.parts > 1)
            sorted[place] = rank;
        else
            row.put(place, index_in(rank));
    });
}

// A thread for each winner. Its slot is the number of better ones in all the runs, found by bisection.
template <class Type> TOPK_KERNEL topk_interleave(const Call call) {
    constexpr u32 IN_FLIGHT = 8;
    const Assignment block(call.layout.parts);
    const Row<Type> row(call, block.row);
    const Rank* const sorted = reinterpret_cast<const Rank*>(call.scratch) + block.row * call.k;
    const u32 item = block.part * block_size() + thread_index(), length = call.layout.capacity;
    if (item >= row.winners) return;
    const Rank own = sorted[item];
    const auto is_better = [&](u32 other) { return other < row.winners && sorted[other] > own; };

    u32 slot = 0;
    TOPK_NO_UNROLL
    for (u32 first = 0; first < row.winners; first += IN_FLIGHT * length) {
        u32 ends[IN_FLIGHT];
        TOPK_UNROLL
        for (u32 i = 0; i < IN_FLIGHT; ++i) ends[i] = first + i * length;
        // The steps add up to `length`, since the last is made twice.
        TOPK_NO_UNROLL
        for (u32 left = length; left > 0; left /= 2) {
            const u32 step = (left + 1) / 2;
            TOPK_UNROLL
            for (u32& end : ends) end += is_better(end + step - 1) ? step : 0;
        }
        TOPK_UNROLL
        for (u32 i = 0; i < IN_FLIGHT; ++i) slot += ends[i] - (first + i * length);
    }
    row.put(slot, index_in(own));
}

} // namespace
} // namespace ggml_topk
