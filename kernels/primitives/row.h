// One row of a call: its cells, and its output.
#pragma once

#include "rank.h"

namespace ggml_topk {
namespace {

// Every type is widened to f32 as it is read, which is exact and keeps the order.
struct F32 {
    using Cell = u32;
    TOPK_DEVICE static float widen(Cell cell) { return float_from(cell); }
};

struct F16 {
    using Cell = u16;
    TOPK_DEVICE static float widen(Cell cell) { return float_from_half(cell); }
};

struct Bf16 {
    using Cell = u16;
    TOPK_DEVICE static float widen(Cell cell) { return float_from(u32(cell) << 16); }
};

// Sixteen aligned bytes of a row.
template <class Type> struct Vector {
    using Cell = typename Type::Cell;
    static constexpr u32 CELLS = sizeof(Vec128) / sizeof(Cell);

    Vec128 bits;

    TOPK_DEVICE static Vector at(const Cell* cells) { return {*reinterpret_cast<const Vec128*>(cells)}; }

    // Cell `i`, from the word that holds it.
    TOPK_DEVICE static float in_word(u32 word, u32 i) {
        return Type::widen(Cell(word >> i % (CELLS / 4) * 16));
    }
    TOPK_DEVICE float operator[](u32 i) const { return in_word(bits.word[i / (CELLS / 4)], i); }

    // NaN only if every cell is.
    TOPK_DEVICE float largest() const {
        float best = (*this)[0];
        TOPK_UNROLL
        for (u32 i = 1; i < CELLS; ++i) best = fmaxf(best, (*this)[i]);
        return best;
    }
};

// Which row this block serves, and which part of it, when `parts` neighbouring blocks share each row.
struct Assignment {
    u32 row, part;
    TOPK_DEVICE explicit Assignment(u32 parts) : row(block_index() / parts), part(block_index() % parts) {}
};

// A start or a length, clamped to `limit`. Without the array, it is `absent`.
TOPK_DEVICE u32 stated(const i32* array, u64 row, u32 absent, u32 limit, bool early = false) {
    return array ? least(u32(most(early ? load_early(array + row) : array[row], 0)), limit) : absent;
}

// Its cells and its indices count from the row's start, which `topk_shift` adds afterwards.
template <class Type> struct Row {
    using Cell = typename Type::Cell;

    const Cell* cells;
    i32* indices;
    float* values;
    u32 length;
    u32 winners; // k, or all the cells if they are fewer

    // Waits for the stream's previous kernel, so nothing can reach the row's memory too early. With `early`,
    // a call's later launch reads only the length now, and must wait before it touches the rest.
    TOPK_DEVICE Row(const Call& call, u32 row_in_launch, bool early = false) {
        const Buffers& buffers = call.buffers;
        const Outputs& to = buffers.outputs;
        const u64 row = call.first_row + row_in_launch;
        cells = reinterpret_cast<const Cell*>(buffers.input + input_offset(call, row));
        indices = advance(to.indices, row, to.indices_stride);
        values = to.values ? advance(to.values, row, to.values_stride) : nullptr;
        if (!early) await_previous_kernel();
        const u32 start = stated(buffers.starts, row, 0, call.cols, early);
        cells += start;
        length = stated(buffers.lengths, row, call.cols - start, call.cols - start, early);
        winners = least(call.k, length);
    }

    TOPK_DEVICE float value(u32 index) const { return Type::widen(cells[index]); }
    TOPK_DEVICE u32 key(u32 index) const { return key_of(value(index)); }

    // The value is read again: a key has lost the sign of a zero and the payload of a NaN.
    TOPK_DEVICE void put(u32 slot, u32 index) const {
        indices[slot] = i32(index);
        if (values) values[slot] = value(index);
    }

    // Writes the values of the indices that the block has just written.
    TOPK_DEVICE void put_values() const {
        if (!values) return;
        block_sync();
        TOPK_NO_UNROLL
        for (u32 slot = thread_index(); slot < winners; slot += block_size())
            values[slot] = value(indices[slot]);
    }

    // Fills the slots that a short row leaves over. This thread is number `first` of the `step` that share
    // the job.
    TOPK_DEVICE void pad(u32 k, u32 first = thread_index(), u32 step = block_size()) const {
        TOPK_NO_UNROLL
        for (u32 slot = winners + first; slot < k; slot += step) {
            indices[slot] = -1;
            if (values) values[slot] = value_of(MASKED_KEY);
        }
    }

private:
    TOPK_DEVICE static i64 input_offset(const Call& call, u64 row) {
        const i64* strides = call.buffers.input_strides;
        if (row < call.extents[0]) return i64(row) * strides[0];
        const u64 plane = row / call.extents[0], volume = plane / call.extents[1];
        return i64(row - plane * call.extents[0]) * strides[0] +
               i64(plane - volume * call.extents[1]) * strides[1] + i64(volume) * strides[2];
    }
};

} // namespace
} // namespace ggml_topk
