// A row as the survey leaves it: in groups of cells, each with its bounds and the logits that pairs changed.
#pragma once

#include "../primitives/row.h"
#include "bins.h"

namespace ggml_topk {
namespace {

// What a warp reads at once: GROUP_STRIPES cells a lane, WARP apart.
constexpr u32 GROUP = GROUP_STRIPES * WARP;

// A lane's logits of one group. Past the row's end they are NaN.
struct alignas(16) Cells {
    float logits[GROUP_STRIPES];

    TOPK_DEVICE float operator[](u32 stripe) const { return item_of(logits, stripe); }
};

// A lane with a logit that pairs have changed, or with a cell past the row's end, is `patched`: it takes its
// `Cells` from the row's patches, where those of a group follow each other.
struct alignas(8) GroupNote {
    u32 low, high; // the keys of its worst and its best token that may survive, crossed if it has none
    LaneMask patched;
    u32 first_patch;
};

static_assert(sizeof(GroupNote) == 8 + WARP / 4, "as the planner has it");

// The start of a row's scratch.
struct Head {
    Settings settings;
    u64 claimed, taken;  // the candidates, and the parts of a pass
    u32 weighed, joined; // the parts that are done
};

static_assert(sizeof(Head) <= HEAD_BYTES);

// Which of a row's groups a block takes: every `parts`-th run of four, from `part` on.
struct Share {
    u32 part = 0, parts = 1;
};

// A row's cells and its scratch. The type of the cells is looked at as they are read, so that the
// kernels are compiled once.
class SurveyedRow {
public:
    const u32 groups;
    Head* const head;
    u64* const sums; // the histogram, or the candidates of a shortlist
    Cells* const patches;
    GroupNote* const notes;

    TOPK_DEVICE SurveyedRow(const Request& request, const Call& call, u32 row_in_launch)
        : groups((call.cols - 1) / GROUP + 1),
          head(reinterpret_cast<Head*>(advance(call.scratch, row_in_launch, call.layout.scratch_pitch))),
          sums(reinterpret_cast<u64*>(head) + HEAD_BYTES / 8),
          patches(reinterpret_cast<Cells*>(sums + request.sampling.candidates)),
          notes(reinterpret_cast<GroupNote*>(patches + request.sampling.patches)), request(request) {}

    // Returns all the tokens that may survive; if there are none, its ends are crossed. It leaves the row's
    // settings in the notes, and in `counts` the best key of each thread's groups. It costs a barrier.
    TOPK_DEVICE Span open() const {
        const SampleMemory memory{request.sampling};
        const u32 place = least(thread_index(), u32(sizeof(Settings) - 1) / 4);
        const u32 word = reinterpret_cast<const u32*>(&head->settings)[place];
        u32 low = ~0u, high = 0;
        each_note({}, [&](const auto& own, u32, u32) {
            TOPK_UNROLL
            for (const GroupNote& note : own) low = least(low, note.low), high = most(high, note.high);
        });
        if (place == thread_index()) reinterpret_cast<u32*>(&memory.notes().settings)[place] = word;
        memory.counts()[thread_index()] = high;
        memory.reduce_bounds(low, high);
        return Span::of_ranks(rank_of(low, request.cols - 1), rank_of(high, 0));
    }

    TOPK_DEVICE Cells cells_of(u32 group) const {
        Cells cells;
        with_cell_type([&](auto type) {
            cells = load(type, lane_index(), group, notes[group].patched, notes[group].first_patch);
        });
        return cells;
    }

    // Calls `visit(group, cells)`, in every lane of one warp, for each group of the share that may hold a
    // token of `span`. It starts with a barrier, and another must come between two passes.
    template <class Visit> TOPK_DEVICE void each_group(Share share, AtLeast span, Visit visit) const {
        each_batch(share, span, [&](Batch& batch) {
            // Moving the batch along leaves one copy of the visit's code.
            TOPK_NO_UNROLL
            for (u32 left = batch.count; left > 0; --left) {
                visit(batch.groups[0], batch.cells[0]);
                TOPK_UNROLL
                for (u32 n = 1; n < AT_ONCE; ++n)
                    batch.groups[n - 1] = batch.groups[n], batch.cells[n - 1] = batch.cells[n];
            }
        });
    }

    // The same with `visit(rank)`, once in the block for each token. `span` is a `Span`, or has its tests.
    template <class Spans, class Visit>
    TOPK_DEVICE void each(const Spans span, Visit visit, Share share = {}) const {
        each_batch(share, span, [&](const Batch& batch) {
            float logits[AT_ONCE * GROUP_STRIPES];
            u32 passing = 0;
            TOPK_UNROLL
            for (u32 i = 0; i < AT_ONCE * GROUP_STRIPES; ++i) {
                logits[i] = batch.cells[i / GROUP_STRIPES].logits[i % GROUP_STRIPES];
                passing |= span.may_hold(logits[i]) ? 1u << i : 0;
            }
            TOPK_NO_UNROLL
            for (passing &= (1u << batch.count * GROUP_STRIPES) - 1; passing; passing &= passing - 1) {
                const u32 cell = lowest_bit(passing), group = item_of(batch.groups, cell / GROUP_STRIPES);
                const Rank rank = rank_of(key_of(item_of(logits, cell)),
                                          group * GROUP + cell % GROUP_STRIPES * WARP + lane_index());
                if (span.holds(rank)) visit(rank);
            }
        });
    }

private:
    // The groups that a warp loads before it looks at any, and the notes that a thread does. Cards with wide
    // warps have too few registers for more.
    static constexpr u32 AT_ONCE = WARP > 32 ? 2 : 4;

    struct Batch {
        Cells cells[AT_ONCE];
        u32 groups[AT_ONCE];
        u32 count;
    };

    const Request& request;
    mutable u32 listed_so_far = 0;

    template <class Use> TOPK_DEVICE void with_cell_type(Use use) const {
        const Format format = request.sampling.format;
        if (!TOPK_RARELY(format != Format::f32)) return use(F32{});
        format == Format::f16 ? use(F16{}) : use(Bf16{});
    }

    template <class Type>
    TOPK_DEVICE Cells load(Type, u32 lane, u32 group, LaneMask patched, u32 first_patch) const {
        const LaneMask bit = LaneMask(1) << lane;
        const bool is_patched = patched & bit;
        const auto* const source =
            reinterpret_cast<const typename Type::Cell*>(request.cells()) + (group * GROUP + lane);
        Cells cells;
        if (is_patched) {
            cells = patches[first_patch + count_bits(patched & (bit - 1))];
        } else {
            TOPK_UNROLL
            for (u32 i = 0; i < GROUP_STRIPES; ++i) cells.logits[i] = Type::widen(source[i * WARP]);
        }
        return cells;
    }

    // Calls `visit(notes, first, step)` with a few of the share's notes in each thread, `step` groups apart.
    // Past the row's end their keys are crossed.
    template <class Visit> TOPK_DEVICE void each_note(Share share, Visit visit) const {
        const u32 step = block_size() * share.parts,
                  own = (thread_index() / 4 * share.parts + share.part) * 4 + thread_index() % 4;
        TOPK_NO_UNROLL
        for (u32 start = 0; start < groups; start += AT_ONCE * step) {
            GroupNote loaded[AT_ONCE];
            TOPK_UNROLL
            for (u32 n = 0; n < AT_ONCE; ++n) {
                const u32 group = start + own + n * step;
                loaded[n] = group < groups ? notes[group] : GroupNote{~0u, NO_KEY, 0, 0};
            }
            visit(loaded, start + own, step);
        }
    }

    // Lists the groups of the share that may hold a token of the span, and returns their number.
    template <class Spans> TOPK_DEVICE u32 list_groups(Share share, const Spans& span) const {
        const SampleMemory memory{request.sampling};
        // The counter is never reset, which saves a barrier.
        const u32 start = listed_so_far;
        each_note(share, [&](const auto& own, u32 first, u32 step) {
            LaneMask wanted[AT_ONCE];
            u32 count = 0;
            TOPK_UNROLL
            for (u32 n = 0; n < AT_ONCE; ++n) {
                const u32 id = (first + n * step) * GROUP;
                wanted[n] =
                    warp_ballot(span.may_meet(rank_of(own[n].low, id + GROUP - 1), rank_of(own[n].high, id)));
                count += count_bits(wanted[n]);
            }
            u32 place = warp_claim(&memory.notes().groups, count) - start;
            TOPK_UNROLL
            for (u32 n = 0; n < AT_ONCE; ++n) {
                if (wanted[n] >> lane_index() & 1)
                    memory.groups()[place + count_bits(wanted[n] & lanes_below())] = u16(first + n * step);
                place += count_bits(wanted[n]);
            }
        });
        block_sync();
        listed_so_far = memory.notes().groups;
        return listed_so_far - start;
    }

    // Each warp has a run of the list, so that the first tokens to be visited are spread over the row.
    template <class Spans, class Visit>
    TOPK_DEVICE void each_batch(Share share, const Spans& span, Visit visit) const {
        const u32 count = list_groups(share, span), shift = bit_width(warp_count()) - 1;
        const u32 begin = warp_index() * count >> shift,
                  length = ((warp_index() + 1) * count >> shift) - begin;
        // Each lane looks up one of the next WARP groups.
        const u32 lane = lane_index();
        u32 group = 0;
        GroupNote note = {};
        TOPK_NO_UNROLL
        for (u32 at = 0; at < length; at += AT_ONCE) {
            if (at % WARP == 0) {
                group = SampleMemory{request.sampling}.groups()[begin + least(at + lane, length - 1)];
                note = notes[group];
            }
            Batch batch;
            LaneMask patched[AT_ONCE];
            u32 first_patches[AT_ONCE];
            batch.count = least(length - at, AT_ONCE);
            TOPK_UNROLL
            for (u32 n = 0; n < AT_ONCE; ++n) {
                const u32 from = at % WARP + n;
                batch.groups[n] = warp_read(group, from);
                first_patches[n] = warp_read(note.first_patch, from);
                patched[n] = WARP > 32 ? LaneMask(warp_read_wide(note.patched, from))
                                       : warp_read(u32(note.patched), from);
            }
            with_cell_type([&](auto type) {
                TOPK_UNROLL
                for (u32 n = 0; n < AT_ONCE; ++n)
                    batch.cells[n] = load(type, lane, batch.groups[n], patched[n], first_patches[n]);
            });
            // Only a long run repays a prefetch.
            if (TOPK_RARELY(at + 3 * AT_ONCE < length))
                prefetch_cells(warp_read(group, (at + AT_ONCE + lane / 8) % WARP));
            visit(batch);
        }
    }

    // Eight neighbouring lanes call it for each group.
    TOPK_DEVICE void prefetch_cells(u32 group) const {
        const u32 id = least(group * GROUP + lane_index() % 8 * (GROUP / 8), request.cols - 1);
        prefetch(request.cells() + id * (request.sampling.format == Format::f32 ? 4 : 2));
    }
};

} // namespace
} // namespace ggml_topk
