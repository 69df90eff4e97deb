// The queries that one block scores, which cells they see, and where their memory lies.
#pragma once

#include "../primitives/keys.h"
#include "../primitives/warp.h"

namespace ggml_topk {
namespace {

// The values of a key that a thread, or a quad of lanes, holds, in eights. A key of 256 values takes two.
constexpr u32 OCTETS = 16;
constexpr u32 ABSENT = ~0u;

// A cell's term is the bits of its half in the mask, or UNSEEN if the row does not see it.
constexpr u32 MASKED = 0xfc00, UNSEEN = 0x10000 | MASKED;

// Whether a cell's key matters to its score.
TOPK_DEVICE bool is_open(u32 term) { return u16(term) != MASKED; }

// What is read from one lane, the compiler knows to be the same in all. It must know that of every branch
// round a shuffle, or it slows all later shuffles and warpgroup products.
TOPK_DEVICE u32 uniform_warp_index() { return warp_read(warp_index(), 0); }

struct Interval {
    u32 start, end;

    TOPK_DEVICE static Interval of_row(const i32* starts, const i32* lengths, u64 row, u32 cols) {
        const u32 start = stated(starts, row, 0, cols);
        return {start, start + stated(lengths, row, cols - start, cols - start)};
    }

    TOPK_DEVICE bool holds(u32 cell) const { return (start <= cell) & (cell < end); }
};

template <class T> TOPK_DEVICE T load_if(bool wanted, const T* address, T otherwise) {
    if (wanted) otherwise = *address;
    return otherwise;
}

// Which cells one query sees, and their terms.
struct Sight {
    Interval cells;
    const u32* bits;  // or null
    const u16* terms; // or null

    // What was loaded for a cell. Nothing waits for it until `term`.
    struct Look {
        u32 word, half;
        TOPK_DEVICE u32 term(u32 cell) const { return word >> cell % 32 & 1 ? half : UNSEEN; }
    };

    TOPK_DEVICE Look look(u32 cell) const {
        const auto [cells, bits, terms] = *this;
        const bool within = cells.holds(cell);
        return {load_if(within && bits, bits + cell / 32, within ? ~0u : 0u),
                load_if(within && terms, terms + cell, u16(0))};
    }

    TOPK_DEVICE u32 term(u32 cell) const { return look(cell).term(cell); }
};

// Nothing here may be used before `await_previous_kernel`, but for `key_offset` of a call that has no table.
struct Group {
    const Scoring& call;
    const Operands& from;
    u32 queries, part;
    u32 first_row; // in the slice

    // Neighbouring blocks read the same keys at about the same time.
    TOPK_DEVICE explicit Group(const Scoring& call) : call(call), from(call.operands) {
        const Tiling& tiling = call.tiling;
        const u32 first = block_index() % tiling.groups * tiling.queries;
        const u32 stream_in_slice = block_index() / tiling.groups / tiling.parts;
        part = block_index() / tiling.groups % tiling.parts;
        queries = least(tiling.queries, call.slice.queries - first);
        first_row = stream_in_slice * call.slice.queries + first;
        first_query = call.slice.first_query + first;
        stream = call.slice.first_stream + stream_in_slice;
    }

    TOPK_DEVICE bool is_wide() const { return call.form.head_size > 8 * OCTETS; }
    TOPK_DEVICE bool is_narrow() const { return call.form.head_size < 8 * OCTETS; }

    // Those of the launch's columns that lie between a query's start and end.
    TOPK_DEVICE Interval cells(u32 query) const {
        const Interval row = Interval::of_row(from.starts, from.lengths, row_in_call(query), call.form.cols);
        return {most(row.start, call.first_col), least(row.end, call.end_col)};
    }

    TOPK_DEVICE Sight sight(u32 query) const {
        const u32 bit_row =
            stated(from.sequences, row_in_call(query), first_query + query, call.form.sequence_count - 1);
        return {cells(query),
                from.visible ? item_at(from.visible, from.visible_strides, bit_row, mask_stream()) : nullptr,
                from.mask ? terms(query) : nullptr};
    }

    // Needs a mask.
    TOPK_DEVICE const u16* terms(u32 query) const {
        return item_at(from.mask, from.mask_strides, first_query + query, mask_stream());
    }

    TOPK_DEVICE const char* head(u32 query, u32 head) const {
        return reinterpret_cast<const char*>(
            item_at(from.q, from.q_strides, head, first_query + query, stream));
    }

    TOPK_DEVICE float weight(u32 query, u32 head) const {
        return item_at(from.weights, from.weight_strides, first_query + query, stream)[head];
    }

    // Without a table, a stream is one page.
    struct Place {
        u32 page, cell;
    };

    TOPK_DEVICE Place place(u32 cell) const { return from.pages ? paged_place(cell) : Place{0, cell}; }
    TOPK_DEVICE Place paged_place(u32 cell) const { return clamped_place(*page_entry(cell), cell); }

    // For a cell whose entry in the table, if there is one, has been read.
    TOPK_DEVICE Place place_in(i32 page, u32 cell) const {
        return from.pages ? clamped_place(page, cell) : Place{0, cell};
    }

    TOPK_DEVICE const i32* page_entry(u32 cell) const {
        return advance(from.pages, stream, from.pages_stride) + (cell >> call.form.page_shift);
    }

    TOPK_DEVICE i64 key_offset(Place place) const {
        return place.cell * from.key_strides[0] + stream * from.key_strides[1] +
               place.page * from.key_strides[2];
    }

    TOPK_DEVICE const char* keys() const { return reinterpret_cast<const char*>(from.keys); }

    TOPK_DEVICE float key_scale(Place place) const {
        return from.key_scales
                   ? *item_at(from.key_scales, from.key_scale_strides, place.cell, stream, place.page)
                   : 1;
    }

    // With `visible`, NaN is kept for the hidden cells.
    TOPK_DEVICE float not_hidden(float score) const { return fmaxf(score, call.floor); }

    TOPK_DEVICE float score(float sum, float factor, float term = 0) const {
        return not_hidden(fmaf(sum, factor, term));
    }

    // A masked cell stays masked whatever its key holds.
    TOPK_DEVICE float masked_score(float sum, float factor, u32 term) const {
        const float closed = term == UNSEEN && call.pass != ScorePass::matrix ? NAN : -INFINITY;
        return is_open(term) ? score(sum, factor, float_from_half(u16(term))) : closed;
    }

    TOPK_DEVICE float* score_at(u32 query, u32 col) const {
        return advance(call.scores, first_row + query, call.scores_stride) + (col - call.first_col);
    }

private:
    u32 stream, first_query;

    TOPK_DEVICE Place clamped_place(i32 page, u32 cell) const {
        return {least(u32(most(page, 0)), call.form.page_count - 1),
                cell & ((1u << call.form.page_shift) - 1)};
    }

    TOPK_DEVICE u32 mask_stream() const { return stream % call.form.mask_streams; }
    TOPK_DEVICE u64 row_in_call(u32 query) const { return call.slice.first_row + first_row + query; }
};

} // namespace
} // namespace ggml_topk
