// The queries that one block scores, and where their operands and their scores lie.
#pragma once

#include "../primitives/cache.h"

namespace ggml_topk {
namespace {

// The values of a key that a thread, or a row group, holds, in eights. A key of 256 values takes two.
constexpr u32 OCTETS = 16;

// `row_mask` and `key_scale` read memory, so they must follow `await_previous_kernel`.
struct Group {
    const Scoring& call;
    const Operands& from;
    u32 queries, part, stream;
    u32 first_row; // in the slice

    // Neighbouring blocks read the same keys at about the same time.
    TOPK_DEVICE explicit Group(const Scoring& call) : call(call), from(call.operands) {
        const Grid& grid = call.grid;
        const u32 first = block_index() % grid.groups * grid.queries;
        const u32 stream_in_slice = block_index() / grid.groups / grid.parts;
        part = block_index() / grid.groups % grid.parts;
        queries = least(grid.queries, call.slice.queries - first);
        first_row = stream_in_slice * call.slice.queries + first;
        first_query = call.slice.first_query + first;
        stream = call.slice.first_stream + stream_in_slice;
    }

    TOPK_DEVICE bool is_wide() const { return call.form.keys.size > 8 * OCTETS; }
    TOPK_DEVICE bool is_narrow() const { return call.form.keys.size < 8 * OCTETS; }

    // What a query sees of the launch's columns.
    TOPK_DEVICE RowMask row_mask(u32 query) const {
        const Visibility& all = from.visibility;
        const u64 row = call.slice.first_row + first_row + query;
        const Interval own = Interval::of_row(all.starts, all.lengths, row, call.form.cols);
        const u32 bit_row = stated(all.sequences, row, first_query + query, all.sequence_count - 1);
        return RowMask::of(all, call.form.batch,
                           {most(own.start, call.first_col), least(own.end, call.end_col)}, bit_row,
                           first_query + query, stream);
    }

    TOPK_DEVICE const u16* biases(u32 query) const {
        return RowMask::biases_of(from.visibility, call.form.batch, first_query + query, stream);
    }

    TOPK_DEVICE const char* head(u32 query, u32 head) const {
        return reinterpret_cast<const char*>(
            item_at(from.q, from.q_strides, head, first_query + query, stream));
    }

    TOPK_DEVICE float weight(u32 query, u32 head) const {
        return item_at(from.weights, from.weight_strides, first_query + query, stream)[head];
    }

    TOPK_DEVICE const PageTable& pages() const { return from.cache.pages; }
    TOPK_DEVICE const char* keys() const { return reinterpret_cast<const char*>(from.cache.sides[0].start); }
    TOPK_DEVICE i64 key_offset(Place place) const { return place.offset(from.cache.sides[0], 0, stream); }

    TOPK_DEVICE float key_scale(Place place) const {
        const CacheRows& scales = from.cache.sides[1];
        return scales.start ? *reinterpret_cast<const float*>(scales.start + place.offset(scales, 0, stream))
                            : 1;
    }

    // With `visible`, NaN is kept for the hidden cells.
    TOPK_DEVICE float score(float sum, float factor, float bias = 0) const {
        return fmaxf(fmaf(sum, factor, bias), call.floor);
    }

    // A masked cell stays masked whatever its key holds.
    TOPK_DEVICE float masked_score(float sum, float factor, u32 bias) const {
        const float dead = bias == UNSEEN && call.columns != Columns::all ? NAN : -INFINITY;
        return is_live(bias) ? score(sum, factor, float_from_half(u16(bias))) : dead;
    }

    TOPK_DEVICE float* score_at(u32 query, u32 col) const {
        return advance(call.scores, first_row + query, call.scores_stride) + (col - call.first_col);
    }

private:
    u32 first_query;
};

} // namespace
} // namespace ggml_topk
