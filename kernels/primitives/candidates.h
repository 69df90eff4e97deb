// The cells that have passed a threshold, in a block's registers and in no order.
#pragma once

#include "shortcut.h"

namespace ggml_topk {
namespace {

struct alignas(16) RankPair {
    Rank ranks[2];
};

class Candidates {
public:
    static constexpr u32 PER_THREAD = CANDIDATES_PER_THREAD;

    // Loads `count` ranks in pairs, so one more must be readable if `count` is odd. If the source is the
    // buffer, a barrier must have followed its last store, and it may be reused after the next barrier.
    TOPK_DEVICE Candidates(const Rank* source, u32 count) : count(count) {
        for (u32 i = 4; i < PER_THREAD; i += 4)
            held += i * block_size() + 4 * WARP * warp_index() < count ? 4 : 0;
        each_pair([&](u32 i, u32 place) {
            const RankPair pair =
                place < count ? *reinterpret_cast<const RankPair*>(source + place) : RankPair{};
            ranks[i] = pair.ranks[0];
            ranks[i + 1] = pair.ranks[1];
        });
        if (count % 2) each_place([&](Rank& rank, u32 place) { rank = place == count ? 0 : rank; });
    }

    TOPK_DEVICE u32 size() const { return count; }

    template <class Visit> TOPK_DEVICE void each(Visit visit) const {
        each_pair([&](u32 i, u32) {
            visit(ranks[i]);
            visit(ranks[i + 1]);
        });
    }

    // Calls `visit(rank, place)`, which may change the rank.
    template <class Visit> TOPK_DEVICE void each_place(Visit visit) {
        each_pair([&](u32 i, u32 place) {
            visit(ranks[i], place);
            visit(ranks[i + 1], place + 1);
        });
    }

    // Makes those that pass `threshold` the buffer's contents, and leaves their number in `claimed`.
    TOPK_DEVICE void put_back(BlockMemory memory, Rank threshold) const {
        u32* claimed = &memory.control().claimed;
        if (thread_index() == 0) *claimed = 0;
        block_sync();
        gather(*this, threshold, claimed, [&](u32 place, Rank rank) { memory.buffer()[place] = rank; });
        block_sync();
    }

private:
    Rank ranks[PER_THREAD] = {};
    u32 count, held = 4;

    // A warp takes four ranks a lane at a time, and stops when it is past the end.
    template <class Visit> TOPK_DEVICE void each_pair(Visit visit) const {
        const u32 thread = thread_index(), lane = thread % WARP;
        TOPK_UNROLL
        for (u32 i = 0; i < PER_THREAD; i += 4) {
            const u32 first = i * block_size() + 4 * (thread - lane);
            if (i > 0 && i >= held) return;
            visit(i, first + 2 * lane);
            visit(i + 2, first + 2 * lane + 2 * WARP);
        }
    }
};

// What a selection leaves: the winners are the candidates that pass the threshold.
struct Selection {
    Candidates candidates;
    Rank threshold;
};

} // namespace
} // namespace ggml_topk
