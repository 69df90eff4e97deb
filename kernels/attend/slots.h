// From the slots of a query's lists to the cells that they name, and from a cell to its rows in the cache.
#pragma once

#include "../primitives/cache.h"

namespace ggml_topk {
namespace {

// What belongs to one KV head of one query, of a list's arrays.
struct OwnList {
    const i32* picks;
    const i32* pages; // or null
    RowMask mask;

    // Finds the cells in COUNT slots, `step` apart, as Rust's `PickedCells::name_in` does, and gives each as
    // its packed `Place`. A slot at or past `end`, or whose cell is out of range or hidden, gets NO_CELL.
    // Each loop issues all its loads before the next loop needs one.
    template <u32 COUNT>
    TOPK_DEVICE void resolve(const PickedCells& cells, u32 which, u32 first, u32 step, u32 end,
                             u32 (&found)[COUNT], u16 (&biases)[COUNT]) const {
        const ListShape& shape = cells.shape.lists[which];
        const auto pick = [&](u32 slot, u32 index) {
            return slot >= end ? NO_CELL : shape.every_cell ? index : u32(picks[index]);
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
                           : shape.has_table        ? u32(cells.lists[which].block_cells[member])
                                                    : u32(member);
            }
        }
        MaskLoad loads[COUNT];
        TOPK_UNROLL
        for (u32 i = 0; i < COUNT; ++i) loads[i] = mask.load(found[i]);
        TOPK_UNROLL
        for (u32 i = 0; i < COUNT; ++i) {
            biases[i] = u16(loads[i].bias(found[i]));
            found[i] = is_live(biases[i]) ? found[i] : NO_CELL;
        }
        if (!TOPK_RARELY(pages)) return;
        const PageTable& table = cells.lists[which].cache.pages;
        for (u32& cell : found)
            if (cell != NO_CELL)
                cell = Place::in(table, pages[(cell >> table.shift) * table.heads], cell).packed(table);
    }
};

// The lists of one KV head of one query. Only `slots` reads memory.
struct Lists {
    const PickedCells& cells;
    u32 row, kv_head, query, stream;

    // `group` counts the KV heads of all rows.
    TOPK_DEVICE Lists(const PickedCells& cells, u32 group)
        : cells(cells), row(group / cells.shape.batch.kv_heads), kv_head(group % cells.shape.batch.kv_heads),
          query(row % cells.shape.batch.queries), stream(row / cells.shape.batch.queries) {}

    // The slots of a list that lie within its length.
    TOPK_DEVICE u32 slots(u32 which) const {
        const ListShape& shape = cells.shape.lists[which];
        return shape.k ? shape.block_size * stated(cells.lists[which].lengths, row, shape.k, shape.k) : 0;
    }

    TOPK_DEVICE const i32* picks(u32 which) const {
        return item_at(cells.lists[which].picks, cells.lists[which].pick_strides, kv_head, query, stream);
    }

    TOPK_DEVICE OwnList own(u32 which) const {
        const ListBuffers& list = cells.lists[which];
        const Interval range = {list.range[0], list.range[1]};
        const PageTable& table = list.cache.pages;
        return {picks(which),
                table.entries ? Place::entry(table, stream, 0) + least(kv_head, table.heads - 1) : nullptr,
                RowMask::of(list.visibility, cells.shape.batch, range, query, query, stream)};
    }

    // The key for side 0, or the value for side 1, of a cell that `resolve` gave.
    TOPK_DEVICE const char* cache_row(u32 which, u32 side, u32 cell) const {
        const Cache& cache = cells.lists[which].cache;
        const i64 offset = Place::unpacked(cache.pages, cell).offset(cache.sides[side], kv_head, stream);
        return reinterpret_cast<const char*>(cache.sides[side].start) + offset;
    }
};

} // namespace
} // namespace ggml_topk
