// The queries that one block scores, and where their memory lies. Cells count from the piece's first column.
#pragma once

#include "../primitives/keys.h"

namespace ggml_topk {
namespace {

constexpr u32 OCTETS = KEY_VALUES / 8;
constexpr u16 MASKED = 0xfc00; // -inf

// A masked cell stays masked whatever its key holds.
TOPK_DEVICE float add_mask(float sum, u16 bits) {
    const float term = float_from_half(bits);
    return term == -INFINITY ? term : sum + term;
}

struct Group {
    const Scoring& call;
    u32 queries;
    u32 first_cell, step; // of this block's tiles

    // Waits for the stream's previous kernel. Neighbouring blocks read the same keys at about the same time.
    TOPK_DEVICE explicit Group(const Scoring& call) : call(call) {
        const Tiling& tiling = call.tiling;
        const u32 group = block_index() % tiling.groups, part = block_index() / tiling.groups % tiling.parts;
        const u32 stream_in_piece = block_index() / tiling.groups / tiling.parts;
        first_cell = part * tiling.cells;
        step = tiling.parts * tiling.cells;
        first_query = group * tiling.queries;
        queries = least(tiling.queries, call.queries - first_query);
        first_row = stream_in_piece * call.queries + first_query;
        stream = call.first_stream + stream_in_piece;
        mask_stream = stream % call.mask_streams;
        await_previous_kernel();
    }

    // The cells of the piece that lie within a query's length.
    TOPK_DEVICE u32 length(u32 query) const {
        if (!call.operands.lengths) return call.cols;
        const i32 first = i32(call.first_col);
        return least(u32(most(call.operands.lengths[first_row + query], first) - first), call.cols);
    }

    TOPK_DEVICE const char* head(u32 query, u32 head) const {
        const i64* strides = call.operands.q_strides;
        return reinterpret_cast<const char*>(call.operands.q) + head * strides[0] +
               (first_query + query) * strides[1] + stream * strides[2];
    }

    TOPK_DEVICE float weight(u32 query, u32 head) const {
        const i64* strides = call.operands.weight_strides;
        return advance(advance(call.operands.weights, stream, strides[1]), first_query + query,
                       strides[0])[head];
    }

    TOPK_DEVICE const char* key(u32 cell) const {
        const i64* strides = call.operands.key_strides;
        return reinterpret_cast<const char*>(call.operands.keys) + (call.first_col + cell) * strides[0] +
               stream * strides[1];
    }

    // Needs a mask.
    TOPK_DEVICE const u16* terms(u32 query) const {
        const i64* strides = call.operands.mask_strides;
        return advance(advance(call.operands.mask, mask_stream, strides[1]), first_query + query,
                       strides[0]) +
               call.first_col;
    }

    TOPK_DEVICE u16 term(u32 query, u32 cell, u32 length) const {
        return cell >= length ? MASKED : call.operands.mask ? terms(query)[cell] : 0;
    }

    TOPK_DEVICE float* scores(u32 query) const {
        return advance(call.scores, first_row + query, call.scores_stride);
    }

private:
    u32 stream, mask_stream, first_query, first_row;
};

} // namespace
} // namespace ggml_topk
