// Gives a line of a working set to each cell that a call has missed. One block does this.
#pragma once

#include "../primitives/warp.h"

namespace ggml_topk {
namespace {

struct Evictor {
    const WorkingSet& set;
    u32 now, missed;
    u32* counts; // AGES zeros in shared memory, and room for as many words more

    // Takes empty lines from `hand` on, and returns where it stopped. Most calls end in their first round,
    // however large the set is.
    TOPK_DEVICE u32 take_empty_lines(u32 hand) const {
        for (u32 seen = 0; seen < set.capacity; seen += block_size()) {
            const u32 line = (hand + seen % set.capacity + thread_index()) % set.capacity;
            const bool is_empty = seen + thread_index() < set.capacity && set.tags[line].cell == 0;
            if (block_any(is_empty && offer(line, shared_sum(counts, 1)) + 1 == missed))
                return (hand + seen) % set.capacity;
        }
        return hand;
    }

    // A counting sort of the lines by age. The call's own come last, and so are never reached.
    TOPK_DEVICE void take_oldest_lines() const {
        note(Arm::eviction);
        u32* const starts = counts + AGES;
        for (u32 line = thread_index(); line < set.capacity; line += block_size())
            shared_count(counts + age_of(line), true, counts);
        block_sync();
        if (warp_index() == 0) {
            const u32 start = warp_sum_below(lane_index() < AGES ? counts[lane_index()] : 0);
            if (lane_index() < AGES) counts[lane_index()] = starts[lane_index()] = start;
        }
        block_sync();
        for (u32 line = thread_index(); line < set.capacity; line += block_size())
            if (const u32 age = age_of(line); starts[age] < missed) offer(line, shared_sum(counts + age, 1));
    }

private:
    // 0 for an empty line, and then two classes an octave, from the oldest down to this call's.
    TOPK_DEVICE u32 age_of(u32 line) const {
        const Tag tag = set.tags[line];
        const u32 half_octaves = (bits_of(float(now - tag.used)) - bits_of(1.0f)) >> 22;
        return tag.cell == 0 ? 0 : tag.used == now ? AGES - 1 : AGES - 2 - least(half_octaves, AGES - 3);
    }

    // Gives `line` to that miss, if there are so many, and returns its number.
    TOPK_DEVICE u32 offer(u32 line, u32 miss) const {
        if (miss < missed) {
            const u32 cell = least(set.misses[miss], set.cells - 1);
            set.tags[line] = {cell + 1, now};
            set.table[cell] = set.misses[miss] = line;
        }
        return miss;
    }
};

} // namespace
} // namespace ggml_topk
