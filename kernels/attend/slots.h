// From the slots of a query's lists to the cells that they name, and from a cell to its rows in the cache.
#pragma once

#include "../primitives/keys.h"

namespace ggml_topk {
namespace {

constexpr u32 NO_CELL = ~0u;
constexpr u16 HIDDEN = 0xfc00; // -inf, as a term of the mask

// The rows of a list's arrays that belong to one KV head of one query.
struct OwnList {
    const i32* picks;
    const u16* mask;
    const u32* visible;

    // Finds the cells in COUNT slots, `step` apart, as Rust's `PickedCells::cell_in` does. A slot at or past
    // `end`, or whose cell is out of range or hidden, gets NO_CELL. Each loop issues all its loads before the
    // next loop needs one.
    template <u32 COUNT>
    TOPK_DEVICE void resolve(const ListShape& shape, const i32* block_cells, u32 first, u32 step, u32 end,
                             u32 (&found)[COUNT], u16 (&terms)[COUNT]) const {
        const auto pick = [&](u32 slot, u32 place) {
            return slot >= end ? NO_CELL : shape.every_cell ? place : u32(picks[place]);
        };
        if (shape.block_size == 1 && !shape.has_table) {
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i) found[i] = pick(first + i * step, first + i * step);
        } else {
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i)
                found[i] = pick(first + i * step, (first + i * step) / shape.block_size);
            TOPK_UNROLL
            for (u32 i = 0; i < COUNT; ++i) {
                const u64 member = u64(found[i]) * shape.block_size + (first + i * step) % shape.block_size;
                found[i] = found[i] >= shape.blocks ? NO_CELL
                           : shape.has_table        ? u32(block_cells[member])
                                                    : u32(member);
            }
        }
        u32 words[COUNT];
        TOPK_UNROLL
        for (u32 i = 0; i < COUNT; ++i) {
            const bool exists = found[i] < shape.cols;
            words[i] = exists && visible ? visible[found[i] / 32] : ~0u;
            terms[i] = !exists ? HIDDEN : mask ? mask[found[i]] : 0;
        }
        TOPK_UNROLL
        for (u32 i = 0; i < COUNT; ++i)
            found[i] = words[i] >> found[i] % 32 & 1 && terms[i] != HIDDEN ? found[i] : NO_CELL;
    }
};

// The lists of one KV head of one query.
struct Lists {
    const PickedCells& cells;
    u32 row, kv_head, query, stream;

    // `group` counts the KV heads of all rows.
    TOPK_DEVICE Lists(const PickedCells& cells, u32 group)
        : cells(cells), row(group / cells.shape.kv_heads), kv_head(group % cells.shape.kv_heads),
          query(row % cells.shape.queries), stream(row / cells.shape.queries) {}

    // The slots of a list that lie within its length.
    TOPK_DEVICE u32 slots(u32 which) const {
        const ListShape& shape = cells.shape.lists[which];
        const i32* lengths = cells.lists[which].lengths;
        return shape.block_size * (lengths && shape.k ? least(u32(most(lengths[row], 0)), shape.k) : shape.k);
    }

    TOPK_DEVICE OwnList own(u32 which) const {
        const ListBuffers& list = cells.lists[which];
        const u32 mask_stream = stream % cells.shape.mask_streams;
        return {item_at(list.picks, list.pick_strides, kv_head, query, stream),
                list.mask ? item_at(list.mask, list.mask_strides, query, mask_stream) : nullptr,
                list.visible ? item_at(list.visible, list.visible_strides, query, mask_stream) : nullptr};
    }

    // A cell's key for side 0, or its value for side 1.
    TOPK_DEVICE const char* cache_row(u32 which, u32 side, u32 cell) const {
        const CacheRows& rows = cells.lists[which].rows[side];
        return reinterpret_cast<const char*>(item_at(rows.start, rows.strides, cell, kv_head, stream));
    }
};

} // namespace
} // namespace ggml_topk
