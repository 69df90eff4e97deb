// From a cell of a KV cache to its rows, and what a query sees of it. `src/ops/cache/` describes both.
#pragma once

#include "keys.h"
#include "warp.h"

namespace ggml_topk {
namespace {

constexpr u32 NO_CELL = ~0u;

// A cell's bias is the bits of its half in the mask, where -inf is MASKED; or UNSEEN if the query does not
// see it.
constexpr u32 MASKED = 0xfc00, UNSEEN = 0x10000 | MASKED;

// Whether a cell's key matters.
TOPK_DEVICE bool is_live(u32 bias) { return u16(bias) != MASKED; }

template <class T> TOPK_DEVICE T load_if(bool wanted, const T* address, T otherwise) {
    if (wanted) otherwise = *address;
    return otherwise;
}

// Where a cell lies: in which page, and where in it.
struct Place {
    u32 page, cell;

    TOPK_DEVICE static const i32* entry(const PageTable& table, u32 stream, u32 cell) {
        return advance(table.entries, stream, table.stride) + (cell >> table.shift);
    }

    // For a cell whose entry has been read. Without a table, that is 0.
    TOPK_DEVICE static Place in(const PageTable& table, i32 entry, u32 cell) {
        return {least(u32(most(entry, 0)), table.count - 1), cell & ((1u << table.shift) - 1)};
    }

    TOPK_DEVICE static Place of(const PageTable& table, u32 stream, u32 cell) {
        return table.entries ? in(table, *entry(table, stream, cell), cell) : Place{0, cell};
    }

    // Both in one word, if the cache has at most 2^31 cells.
    TOPK_DEVICE u32 packed(const PageTable& table) const { return page << table.shift | cell; }
    TOPK_DEVICE static Place unpacked(const PageTable& table, u32 word) {
        return {word >> table.shift, word & ((1u << table.shift) - 1)};
    }

    TOPK_DEVICE i64 offset(const CacheRows& rows, u32 kv_head, u32 stream) const {
        return cell * rows.strides[0] + kv_head * rows.strides[1] + stream * rows.strides[2] +
               page * rows.strides[3];
    }
};

struct Interval {
    u32 start, end;

    TOPK_DEVICE static Interval of_row(const i32* starts, const i32* lengths, u64 row, u32 cols) {
        const u32 start = stated(starts, row, 0, cols);
        return {start, start + stated(lengths, row, cols - start, cols - start)};
    }

    TOPK_DEVICE bool holds(u32 cell) const { return (start <= cell) & (cell < end); }
};

// What was loaded for a cell. Nothing waits for it until `bias`, so several can be in flight.
struct MaskLoad {
    u32 word, half;

    TOPK_DEVICE u32 bias(u32 cell) const { return word >> cell % 32 & 1 ? half : UNSEEN; }
};

// What one query sees: those of `cells` whose bits are set. Either array may be null.
struct RowMask {
    Interval cells;
    const u32* bits;
    const u16* biases;

    // These two read no memory. `bit_row` is the query, or its sequence.
    TOPK_DEVICE static RowMask of(const Visibility& all, const Batch& batch, Interval cells, u32 bit_row,
                                  u32 query, u32 stream) {
        const u32 masks = stream % batch.mask_streams;
        return {cells, all.visible ? item_at(all.visible, all.visible_strides, bit_row, masks) : nullptr,
                all.mask ? biases_of(all, batch, query, stream) : nullptr};
    }

    TOPK_DEVICE static const u16* biases_of(const Visibility& all, const Batch& batch, u32 query,
                                            u32 stream) {
        return item_at(all.mask, all.mask_strides, query, stream % batch.mask_streams);
    }

    TOPK_DEVICE MaskLoad load(u32 cell) const {
        const auto [cells, bits, biases] = *this;
        const bool within = cells.holds(cell);
        return {load_if(within && bits, bits + cell / 32, within ? ~0u : 0u),
                load_if(within && biases, biases + cell, u16(0))};
    }

    TOPK_DEVICE u32 bias(u32 cell) const { return load(cell).bias(cell); }
};

} // namespace
} // namespace ggml_topk
