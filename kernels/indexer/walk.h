// Deals a group's cells to its warps, a tile at a time, and finds what its queries see of each.
//
// Blocks take spans of cells in turn, and a block's warpgroups take their tiles in turn, four side by side. A
// span is usually just those four tiles. A long one is packed: its tiles are made of only the cells that
// `visible` shows to some query, so that another sequence's cells cost nothing, however finely the two
// interleave.
#pragma once

#include "epilogue.h"
#include "tile.h"

namespace ggml_topk {
namespace {

struct WarpTile {
    u32 cell;        // this lane's, or NO_CELL
    u32 first;       // the lowest of the warp's
    bool contiguous; // whether they are all the cells from there on
    bool live;       // whether any key matters to any query
    bool same_bias;  // whether every query has the same bias for every cell
    u32 bias;        // if so, that bias

    TOPK_DEVICE bool is_plain() const { return same_bias && bias == 0; }
};

// These are kept in shared memory, as registers are scarce.
struct Bounds {
    Interval any, all; // the cells between the start and the end of any query, and of all
    Interval columns; // from the block's first span to the last that needs a score; in the sample, its places
    u32 masked_end;   // from here on, no score of -inf is wanted
};

static_assert(sizeof(Bounds) <= BOUNDS_BYTES);

class Walk {
public:
    TOPK_DEVICE explicit Walk(const ManyGroup& group) : group(group), call(group.call) {}

    // Reads the queries' starts and ends, and returns whether the block has any work. A barrier must follow.
    template <class Epilogue> TOPK_DEVICE bool begin(const Epilogue& epilogue) const {
        Interval any = {NO_CELL, 0}, all = {0, NO_CELL};
        u32 masked_end = 0;
        TOPK_NO_UNROLL
        for (u32 query = lane_index(); query < group.queries; query += WARP) {
            const Interval own = group.row_mask(query).cells;
            if (own.start < own.end) any = {least(any.start, own.start), most(any.end, own.end)};
            all = {most(all.start, own.start), least(all.end, own.end)};
            masked_end = most(masked_end, epilogue.masked_end(query));
        }
        Bounds own = {{warp_min(any.start), warp_max(any.end)},
                      {warp_max(all.start), warp_min(all.end)},
                      {call.first_col, call.end_col},
                      warp_max(masked_end)};
        if (call.columns == Columns::sampled)
            own.columns.end >>= SAMPLE_SHIFT;
        else if (call.columns == Columns::seen)
            own.columns = {least(own.any.start, call.end_col), own.any.end};
        own.columns.start = call.first_col + ((own.columns.start - call.first_col) & ~(call.grid.span - 1)) +
                            group.part * call.grid.span;
        if (thread_index() == 0) bounds() = own;
        return own.columns.start < own.columns.end;
    }

    // Whether the scores of masked cells, which need no keys, are wanted from this cell on.
    TOPK_DEVICE bool wants_masked(u32 cell) const { return cell < bounds().masked_end; }

    // The nearest cell whose key may be read.
    TOPK_DEVICE u32 readable(u32 cell) const {
        return least(most(cell, bounds().any.start), bounds().any.end - 1);
    }

    // From a warp's tile to its next, unless spans are packed.
    TOPK_DEVICE u32 stride() const { return warpgroups() * call.grid.parts * call.grid.span; }

    // Asks L2 for the mask of a tile.
    TOPK_DEVICE void prefetch_biases(u32 first) const {
        if (!group.from.visibility.mask || !bounds().all.holds(first)) return;
        TOPK_NO_UNROLL
        for (u32 query = lane_index(); query < group.queries; query += WARP)
            prefetch(group.states()[query].mask.biases + first);
    }

    TOPK_DEVICE u32 width() const { return WARP >> group.is_wide(); }

    // Only if it MAY_PACK can cells that no query sees be left out.
    template <bool MAY_PACK, class Visit> TOPK_DEVICE void each_tile(Visit visit) const {
        const u32 side_by_side = least(warp_count(), 4u) * width(),
                  span = MAY_PACK ? call.grid.span : side_by_side;
        const u32 warpgroup = uniform(warp_index()) / 4, round = call.grid.parts * span;
        const bool packs = MAY_PACK && span == PACKED_LANE_CELLS * WARP;
        TOPK_NO_UNROLL
        for (u32 first = bounds().columns.start + (packs ? 0 : warpgroup * round),
                 turn = packs ? warpgroup : 0;
             first < bounds().columns.end; first += packs ? round : stride()) {
            const u32 shown = packs ? shown_word(first) : 0;
            const u32 count = packs ? warp_sum(count_bits(shown)) : span;
            TOPK_NO_UNROLL
            for (u32 done = 0; done < count; done += side_by_side) {
                if (turn-- > 0) continue;
                turn = packs ? warpgroups() - 1 : 0;
                const u32 place = done + warp_index() % 4 * width() + place_of(lane_index());
                u32 column = first + place;
                if (count < span) column = first + find_shown(shown, place);
                const bool samples = call.columns == Columns::sampled;
                const bool exists =
                    place_of(lane_index()) < width() && place < count && column < bounds().columns.end;
                WarpTile tile;
                tile.cell = !exists ? NO_CELL : samples ? sampled_cell(column) : column;
                tile.first = warp_read(tile.cell, 0);
                tile.contiguous = count == span && !samples;
                const bool all_reach =
                    bounds().all.holds(tile.first) && tile.first + width() <= bounds().all.end;
                // The vote tells the compiler that the lanes agree: see `uniform`.
                if (warp_ballot(tile.contiguous && all_reach && mask_is_aligned()))
                    classify_run(tile);
                else
                    classify_cells(tile);
                visit(tile);
            }
        }
    }

private:
    const ManyGroup& group;
    const Scoring& call;

    TOPK_DEVICE Bounds& bounds() const { return *shared_at<Bounds>(group.many.bounds_offset); }
    TOPK_DEVICE u32 warpgroups() const { return (warp_count() + 3) / 4; }

    // Calls `use(load(query))` for every `step`-th query, perhaps more than once, with BATCH loads in flight.
    template <u32 BATCH, class Load, class Use>
    TOPK_DEVICE void each_query(u32 first, u32 step, Load load, Use use) const {
        const u32 last = group.queries - 1;
        if (last < step) return use(load(least(first, last)));
        TOPK_NO_UNROLL
        for (u32 done = 0; done <= last; done += BATCH * step) {
            decltype(load(0)) loaded[BATCH];
            TOPK_UNROLL
            for (u32 i = 0; i < BATCH; ++i) loaded[i] = load(least(first + done + i * step, last));
            TOPK_UNROLL
            for (u32 i = 0; i < BATCH; ++i) use(loaded[i]);
        }
    }

    // This lane's word of a span's bits, with those set that any query has.
    TOPK_DEVICE u32 shown_word(u32 first) const {
        const u32 cell = first + 32 * lane_index();
        u32 shown = 0;
        each_query<8>(
            0, 1,
            [&](u32 query) {
                const RowMask& mask = group.states()[query].mask;
                return most(cell, mask.cells.start) < least(cell + 32, mask.cells.end) ? mask.bits[cell / 32]
                                                                                       : 0;
            },
            [&](u32 word) { shown |= word; });
        return shown;
    }

    // Where the warp's words have their set bit number `n`, by two binary searches.
    TOPK_DEVICE static u32 find_shown(u32 shown, u32 n) {
        note(Arm::packed_tile);
        const u32 before = warp_sum_below(count_bits(shown));
        u32 lane = 0, bit = 0;
        TOPK_UNROLL
        for (u32 step = WARP / 2; step > 0; step /= 2) lane += warp_read(before, lane + step) <= n ? step : 0;
        const u32 word = warp_read(shown, lane), within = n - warp_read(before, lane);
        TOPK_UNROLL
        for (u32 step = 16; step > 0; step /= 2)
            bit += count_bits(word & ((1u << (bit + step)) - 1)) <= within ? step : 0;
        return 32 * lane + bit;
    }

    TOPK_DEVICE bool mask_is_aligned() const {
        const Visibility& from = group.from.visibility;
        return !from.mask ||
               (uintptr_t(from.mask) | from.mask_strides[0] | from.mask_strides[1]) % sizeof(Vec128) == 0;
    }

    // The lanes share out the queries, and read whole words and vectors. It may call a tile live that is not.
    TOPK_DEVICE void classify_run(WarpTile& tile) const {
        tile.live = tile.same_bias = true;
        tile.bias = 0;
        if (group.from.visibility.visible) {
            constexpr u32 WORDS = WARP / 32;
            const u32 wanted = ~0u >> (32 - least(width(), 32u)) << tile.first % 32,
                      own = (tile.first + (lane_index() % WORDS * 32 & (width() - 1))) / 32;
            u32 shown = 0, hidden = 0;
            each_query<4>(
                lane_index() / WORDS, WARP / WORDS,
                [&](u32 query) { return group.states()[query].mask.bits[own]; },
                [&](u32 word) { shown |= word, hidden |= ~word; });
            tile.live = warp_ballot(shown & wanted);
            tile.same_bias = !tile.live || !warp_ballot(hidden & wanted);
            tile.bias = tile.live ? 0 : UNSEEN;
        }
        if (group.from.visibility.mask && tile.live) {
            const u32 cell = tile.first + (8 * lane_index() & (width() - 1));
            u32 live = 0, biases = 0;
            each_query<8>(
                lane_index() / (WARP / 8), 8,
                [&](u32 query) {
                    return load_once(
                        reinterpret_cast<const Vec128*>(group.states()[query].mask.biases + cell));
                },
                [&](const Vec128& pairs) {
                    for (const u32 pair : pairs.word) live |= pair ^ MASKED * TWICE, biases |= pair;
                });
            tile.live = warp_ballot(live);
            tile.same_bias &= !tile.live || !warp_ballot(biases);
            tile.bias = tile.live ? 0 : MASKED;
        }
    }

    TOPK_DEVICE void classify_cells(WarpTile& tile) const {
        u32 lowest = UNSEEN, highest = UNSEEN;
        bool live = false;
        if (warp_ballot(bounds().any.holds(tile.cell))) {
            highest = 0;
            each_query<16>(
                0, 1, [&](u32 query) { return group.states()[query].mask.load(tile.cell); },
                [&](const MaskLoad& load) {
                    const u32 bias = load.bias(tile.cell);
                    live |= is_live(bias);
                    lowest = least(lowest, bias), highest = most(highest, bias);
                });
        }
        tile.live = warp_ballot(live);
        tile.bias = warp_min(lowest);
        tile.same_bias = !warp_ballot(tile.cell != NO_CELL && highest != tile.bias);
    }
};

} // namespace
} // namespace ggml_topk
