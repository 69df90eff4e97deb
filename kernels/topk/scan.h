// Long rows: one read, which keeps only the cells that pass a threshold.
//
//  1. Each warp has a stratum of the row, and reads one chunk of it in each pass. So the first pass is a
//     sample. It gives a threshold that enough cells pass, and not many more.
//  2. Each warp makes its passes at its own pace, with one comparison a cell, and appends what passes to the
//     buffer. There is no barrier in that loop.
//  3. A warp that finds the buffer full waits. When all have stopped, the block keeps the best candidates,
//     raises the threshold, and goes on from where each warp was.
#pragma once

#include "../primitives/candidates.h"
#include "../primitives/row.h"

namespace ggml_topk {
namespace {

constexpr u32 GOLDEN = 0x9e3779b9; // 2^32 over the golden ratio: its multiples spread evenly

// The aligned vectors of a row that is long enough to have one. The few cells at either end are its edges.
template <class Type> struct Body {
    static constexpr u32 CELLS = Vector<Type>::CELLS;

    const Row<Type>& row;
    u32 head, vectors;

    TOPK_DEVICE explicit Body(const Row<Type>& row) : row(row) {
        const u32 to_boundary = u32(0 - reinterpret_cast<uintptr_t>(row.cells)) % sizeof(Vec128);
        head = to_boundary / sizeof(*row.cells);
        vectors = (row.length - head) / CELLS;
    }

    TOPK_DEVICE u32 first_cell(u32 vector) const { return head + vector * CELLS; }

    // Past the end it repeats the last vector, which is cheaper than a guard.
    TOPK_DEVICE const Vec128* address(u32 vector) const {
        return reinterpret_cast<const Vec128*>(row.cells + head) + least(vector, vectors - 1);
    }

    TOPK_DEVICE u32 edges() const { return row.length - vectors * CELLS; }

    TOPK_DEVICE Rank edge(u32 i) const {
        const u32 index = i < head ? i : i + vectors * CELLS;
        return rank_of(row.key(index), index);
    }
};

// A slice names the vectors that a block reads. Each of its `size` positions is what a lane holds at once:
// DEPTH vectors from `first(position)` on, `stride()` apart. Those past the body's end do not exist.
struct WholeRow {
    static constexpr bool TAKES_SHORTCUT =
        false; // the shortcut would save too little to pay for its registers

    u32 size;

    TOPK_DEVICE explicit WholeRow(u32 vectors) : size(((vectors - 1) / (DEPTH * WARP) + 1) * WARP) {}
    TOPK_DEVICE u32 stride() const { return WARP; }
    TOPK_DEVICE u32 first(u32 position) const {
        return position + (position - position % WARP) * (DEPTH - 1);
    }
};

// An observer sees each cell of a slice once, and in the same lane and order on every run: `see` takes a
// lane's vectors, and the number of them that exist. A warp calls `rest` before each of the scan's
// barriers, and `forget` before it reads a row again.
struct NoObserver {
    TOPK_DEVICE void forget() {}
    TOPK_DEVICE void rest(Control&) {}
    template <class Vectors> TOPK_DEVICE void see(const Vectors&, u32) {}
};

// The best cell of each vector of the first pass.
struct Maxima {
    Rank ranks[DEPTH];
    TOPK_DEVICE u32 size() const { return DEPTH * block_size(); }
    template <class Visit> TOPK_DEVICE void each(Visit visit) const {
        TOPK_UNROLL
        for (const Rank rank : ranks) visit(rank);
    }
};

// A threshold, in the form that tests raw values. Ties pass in the vectors that start at or before the
// threshold's index, so what passes is still the top of the ranking, with less than a vector to spare.
struct ValueTest {
    float tie, above_tie;
    u32 ties_end;

    template <class Type>
    TOPK_DEVICE ValueTest(Rank threshold, const Body<Type>& body)
        : tie(value_of(key_in(threshold))), above_tie(value_of(key_in(threshold) + 1)) {
        const u32 index = index_in(threshold);
        ties_end = index < body.head ? 0 : least((index - body.head) / body.CELLS + 1, body.vectors);
    }
};

// The block's size is a power of two.
template <class Type, class Slice> class Scan {
public:
    // Starts the first pass's loads.
    TOPK_DEVICE Scan(const Body<Type>& body, Slice slice, BlockMemory memory)
        : body(body), slice(slice), memory(memory),
          passes(((slice.size - 1) >> bit_width(block_size() - 1)) + 1), left(passes),
          chunk(multiply_high(warp_index() * GOLDEN, passes)) {
        load();
    }

    // Returns the n-th best of the first pass's maxima. With n = `wanted`, enough cells are sure to pass it.
    // But only about wanted / passes of the maxima are winners, so n need only lie in the far tail of that
    // count. It also exceeds the vectors of one chunk, since the best cells of a row often lie together.
    TOPK_DEVICE Rank likely_threshold(u32 wanted) const {
        u32 n = wanted;
        if (passes > 1) {
            const float mean = float(wanted) / float(passes);
            n = least(n, most(u32(mean + 11 * sqrtf(mean)) + 8, DEPTH * WARP * 5 / 4));
        }
        Maxima maxima;
        TOPK_UNROLL
        for (u32 i = 0; i < DEPTH; ++i) {
            // The vector's last index stands in for that of its best cell, which can only lower the
            // threshold.
            const u32 key = id(i) < body.vectors ? key_of(held[i].largest()) : NO_KEY;
            maxima.ranks[i] = rank_of(key, body.first_cell(id(i)) + CELLS - 1);
        }
        // The test makes the prefetch wait for the first pass, whose loads it would otherwise delay.
        if (key_in(maxima.ranks[DEPTH - 1]) != NO_KEY) prefetch_next();
        if constexpr (Slice::TAKES_SHORTCUT) {
            if (const u32 key = floor_key(maxima, memory.control(), n)) return Rank(key) << 32;
        }
        return find_threshold(maxima, memory, n, n / 8);
    }

    // Adds the slice's cells that pass `threshold` to the `claimed` ones in the buffer, and returns their new
    // number. It may raise `threshold`, but never so far that fewer than `wanted` are left.
    template <class Observer = NoObserver>
    TOPK_DEVICE u32 sift(Rank& threshold, u32 wanted, Observer&& observer = {}) {
        Control& control = memory.control();
        for (;; load()) {
            const ValueTest test(threshold, body);
            while (left > 0 && append(passing(test))) {
                // Widen 16-bit cells again: keeping them widened across the append would take twice the
                // registers.
                if constexpr (CELLS > 4) forget_widened();
                observer.see(held, held_count());
                chunk = next_chunk();
                if (--left > 0) load();
            }
            observer.rest(control);
            block_sync();
            if (!TOPK_RARELY(control.claimed > memory.layout.capacity)) return control.claimed;

            note(Arm::refill);
            const Candidates candidates(memory.buffer(), control.filled);
            threshold = most(threshold, find_threshold(candidates, memory, wanted, wanted / 16));
            candidates.put_back(memory, threshold);
        }
    }

private:
    static constexpr u32 CELLS = Vector<Type>::CELLS;

    const Body<Type>& body;
    const Slice slice;
    const BlockMemory memory;
    const u32 passes; // and so the chunks of a stratum
    u32 left, chunk;  // each warp starts at a different chunk, so a periodic row cannot bias the sample
    u32 first;
    Vector<Type> held[DEPTH];

    TOPK_DEVICE u32 id(u32 depth) const { return first + depth * slice.stride(); }
    TOPK_DEVICE u32 next_chunk() const { return chunk + 1 == passes ? 0 : chunk + 1; }
    TOPK_DEVICE u32 first_of(u32 chunk) const {
        return slice.first((warp_index() * passes + chunk) * WARP + lane_index());
    }

    TOPK_DEVICE void load() {
        first = first_of(chunk);
        TOPK_UNROLL
        for (u32 i = 0; i < DEPTH; ++i) held[i] = {load_once(body.address(id(i)))};
    }

    // Keeps the memory busy while the block finds its threshold. Four lanes' vectors are adjacent, so they
    // share out the depths.
    TOPK_DEVICE void prefetch_next() const {
        if (left > 1) prefetch(body.address(first_of(next_chunk()) + lane_index() % DEPTH * slice.stride()));
    }

    // Registers cannot be indexed, so a tree of selections finds word `i` among `COUNT` from `FIRST` on.
    template <u32 FIRST = 0, u32 COUNT = 4 * DEPTH> TOPK_DEVICE u32 held_word(u32 i) const {
        if constexpr (COUNT == 1) {
            return held[FIRST / 4].bits.word[FIRST % 4];
        } else {
            const u32 lower = held_word<FIRST, COUNT / 2>(i),
                      upper = held_word<FIRST + COUNT / 2, COUNT / 2>(i);
            return i & COUNT / 2 ? upper : lower;
        }
    }

    TOPK_DEVICE void forget_widened() {
        TOPK_UNROLL
        for (u32 i = 0; i < 4 * DEPTH; ++i)
            held[i / 4].bits.word[i % 4] = opaque(held[i / 4].bits.word[i % 4]);
    }

    TOPK_DEVICE u32 held_count() const {
        u32 count = 0;
        TOPK_UNROLL
        for (u32 i = 0; i < DEPTH; ++i) count += id(i) < body.vectors;
        return count;
    }

    // A bit for each held cell that passes.
    TOPK_DEVICE u32 passing(const ValueTest& test) const {
        const float nothing = value_of(NAN_KEY);
        u32 bits = 0;
        TOPK_UNROLL
        for (u32 i = 0; i < DEPTH; ++i) {
            const float bound = id(i) < test.ties_end  ? test.tie
                                : id(i) < body.vectors ? test.above_tie
                                                       : nothing;
            TOPK_UNROLL
            for (u32 cell = 0; cell < CELLS; ++cell)
                set_if_at_least(bits, 1u << (i * CELLS + cell), held[i][cell], bound);
        }
        // Everything ties with NaN or beats it.
        if (bits_of(test.tie) == bits_of(nothing)) {
            TOPK_UNROLL
            for (u32 i = 0; i < DEPTH; ++i)
                bits |= id(i) < test.ties_end ? ((1u << CELLS) - 1) << i * CELLS : 0;
        }
        return opaque(bits);
    }

    // Stores the held cells that pass: all of them, or none if they do not fit.
    TOPK_DEVICE bool append(u32 passing) const {
        const u32 count = count_bits(passing), total = warp_sum(count);
        if (total == 0) return true;

        Control& control = memory.control();
        const u32 first = warp_claim(&control.claimed, total);
        Rank* next = memory.buffer() + first + warp_sum_below(count);
        if (first + total > memory.layout.capacity) {
            // Only the first claim to fail starts inside the buffer.
            if (first <= memory.layout.capacity && lane_index() == 0) control.filled = first;
            return false;
        }
        TOPK_NO_UNROLL
        while (passing) {
            const u32 cell = bit_width(passing) - 1;
            passing ^= 1u << cell;
            const float value = Vector<Type>::in_word(held_word(cell / (CELLS / 4)), cell);
            *next++ = rank_of(key_of(value), body.first_cell(id(cell / CELLS)) + cell % CELLS);
        }
        return true;
    }
};

} // namespace
} // namespace ggml_topk
