#include "machine.h"
#include "fiber.h"
#include "rehearsal.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <random>
#include <string>
#include <utility>
#include <vector>

namespace ggml_topk::emu {
namespace {

enum class Stop { warp, group, barrier, exit };

struct Warp {
    u32 first; // the thread that runs first
    // Lanes read one meeting's values while they write the next one's.
    u32 values[2][64];
    u32 meeting;
    u32 group, group_threads; // the numbered barrier that it waits at
};

struct Copy {
    void* to;
    const void* from;
    u32 bytes;
    u32 group;
};

struct Lane {
    Fiber fiber;
    Stop stop;
    Site site;
    Warp* warp;
    u32 place; // in its warp
    u32 next;  // the thread that runs after it, or LAST
    std::vector<Copy> copies;
    u32 copy_groups;
};

constexpr u32 LAST = ~0u;

// Without a barrier a block may never end. Counting its warps' turns tells that from a slow host.
constexpr u32 MOST_TURNS = 1 << 21;

// A plain pointer needs no guard for its first use.
thread_local class Machine* machine;

class Machine {
public:
    const char* run(const Program& given, const Launch& launch, u32 warp_width, Emulation& chosen) {
        width = warp_width;
        program = &given;
        emulation = &chosen;
        mma = chosen.mma;
        voting = voted = false;
        failure.clear();
        random.seed(emulation->seed);
        if (launch.blocks == 0) return "a grid has no blocks";
        if (launch.threads == 0 || launch.threads % width != 0) return "a block is not made of whole warps";
        if (lanes.size() < launch.threads) lanes.resize(launch.threads);
        warps.resize(launch.threads / width);
        for (u32 n = 0; n < warps.size(); ++n) {
            Warp& warp = warps[n] = {LAST, {}, 0, 0, 0};
            for (const u32 place : shuffled(width)) {
                Lane& lane = lanes[n * width + place];
                lane.warp = &warp;
                lane.place = place;
                lane.copies.clear();
                lane.copy_groups = 0;
                lane.next = std::exchange(warp.first, n * width + place);
            }
        }

        // Exactly as large as the plan says, so the sanitizer sees an access past it.
        const std::unique_ptr<u64[]> shared(new u64[launch.shared_bytes / 8]);
        const auto run_with = [&](u32 block, const void* its_argument) {
            std::generate_n(shared.get(), launch.shared_bytes / 8, std::ref(random));
            position = {0, launch.threads, block, reinterpret_cast<char*>(shared.get())};
            argument = its_argument;
            return run_block();
        };
        const std::vector<u32> blocks = shuffled(launch.blocks);
        on_early_access = [] { machine->fail_early_access(); };
        bool passed = run_with(blocks[0], spoiled_copy(given.argument, given.argument_bytes, chosen).data());
        on_early_access = nullptr;
        for (const u32 block : blocks) passed = passed && run_with(block, given.argument);
        return passed ? nullptr : failure.c_str();
    }

    void exit() { stop(Stop::exit, {"", 0}); }

    void await_previous_kernel(Site site) {
        if (on_early_access && !is_skipped(site)) exit();
    }

    const void* early(const void* address) {
        if (!on_early_access) return address;
        const u64 whole = u64(address) & ~SPOILED;
        const Region* region = region_of(whole, *emulation);
        if (!region || !region->settled) fail_early_access();
        return reinterpret_cast<const void*>(whole);
    }

    const u32* exchange(u32 value, Site site) {
        const Lane& lane = lanes[position.thread];
        u32* values = lane.warp->values[lane.warp->meeting % 2];
        values[lane.place] = value;
        stop(Stop::warp, site);
        return values;
    }

    bool barrier(Site site, bool vote) {
        voting |= vote;
        if (!is_skipped(site)) stop(Stop::barrier, site);
        return voted;
    }

    void copy_later(Copy copy) {
        if (on_early_access) fail_early_access();
        if ((uintptr_t(copy.to) | uintptr_t(copy.from)) % copy.bytes != 0) failure = "a copy is misaligned";
        std::memset(copy.to, 0x5a, copy.bytes);
        copy.group = lanes[position.thread].copy_groups;
        lanes[position.thread].copies.push_back(copy);
    }

    void end_copy_group() { ++lanes[position.thread].copy_groups; }

    void finish_copies(u32 groups_left) {
        Lane& lane = lanes[position.thread];
        std::erase_if(lane.copies, [&](const Copy& copy) {
            return copy.group + groups_left < lane.copy_groups && std::memcpy(copy.to, copy.from, copy.bytes);
        });
    }

    void group_barrier(u32 number, u32 threads, Site site) {
        Warp& warp = *lanes[position.thread].warp;
        warp.group = number, warp.group_threads = threads;
        if (!is_skipped(site)) stop(Stop::group, site);
    }

    void warp_barrier(Site site) {
        if (!is_skipped(site)) stop(Stop::warp, site);
    }

    void note(Arm arm) {
        emulation->arms |= 1u << u32(arm);
        // Attention would mend the NaN that a race leaves, and so hide that the barrier is needed.
        if (arm == Arm::wide_range && emulation->skipped_line)
            failure = "heads overflowed without the barrier";
    }

private:
    const Program* program;
    const void* argument;
    Emulation* emulation;
    u32 width;
    bool voting, voted; // at the next barrier, and at the last
    std::mt19937_64 random;
    Fiber scheduler;
    std::vector<Lane> lanes;
    std::vector<Warp> warps;
    std::string failure;

    static void lane_main();

    bool is_skipped(Site site) const {
        return site.line == emulation->skipped_line &&
               std::string(site.file).ends_with(emulation->skipped_file);
    }

    void fail_early_access() {
        failure = "the kernel touches the call's memory before it has waited for the previous kernel";
        lanes[position.thread].fiber.switch_to(scheduler);
    }

    void stop(Stop reason, Site site) {
        Lane& lane = lanes[position.thread];
        lane.stop = reason;
        lane.site = site;
        // Straight to the next lane: it stopped in the same calls, so the processor predicts its returns.
        position.thread = lane.next;
        lane.fiber.switch_to(lane.next == LAST ? scheduler : lanes[lane.next].fiber);
    }

    std::vector<u32> shuffled(u32 count) {
        std::vector<u32> order(count);
        std::iota(order.begin(), order.end(), 0);
        std::shuffle(order.begin(), order.end(), random);
        return order;
    }

    bool run_block() {
        for (u32 thread = 0; thread < position.threads; ++thread)
            lanes[thread].fiber.restart(lane_main), lanes[thread].stop = Stop::warp;
        const bool interleaved = random() % 2;
        u32 turns = 0;
        do {
            for (std::vector<u32> ready = shuffled(warps.size()); !ready.empty();) {
                if (interleaved) std::swap(ready[random() % ready.size()], ready.back());
                const u32 first = ready.back() * width;
                Warp& warp = warps[ready.back()];
                position.thread = warp.first;
                scheduler.switch_to(lanes[warp.first].fiber);
                ++warp.meeting;
                if (emulation->skipped_line && ++turns > MOST_TURNS)
                    failure = "the kernel spins without its barrier";
                if (!failure.empty() || !together(first, first + width, 1)) return false;
                if (lanes[first].stop != Stop::warp) ready.pop_back();
                if (lanes[first].stop == Stop::group) release_group(warp, ready);
            }
            if (!together(0, position.threads, width)) return false;
            if (lanes[0].stop == Stop::group)
                return failure = "the block waits for more threads than it has", false;
            voted = std::exchange(voting, false);
        } while (lanes[0].stop == Stop::barrier);
        return failure.empty();
    }

    // Makes the warps at the same numbered barrier as `last` ready, if all have come.
    void release_group(const Warp& last, std::vector<u32>& ready) {
        std::vector<u32> waiting = shuffled(warps.size());
        std::erase_if(waiting, [&](u32 n) {
            return lanes[n * width].stop != Stop::group || warps[n].group != last.group;
        });
        if (waiting.size() * width != last.group_threads) return;
        for (const u32 n : waiting) lanes[n * width].stop = Stop::warp, ready.push_back(n);
    }

    // Whether these threads all stopped at one place.
    bool together(u32 begin, u32 end, u32 step) {
        const auto place = [&](u32 thread) {
            const Lane& lane = lanes[thread];
            const std::string site = std::string(lane.site.file) + ":" + std::to_string(lane.site.line);
            return "thread " + std::to_string(thread) +
                   (lane.stop == Stop::exit ? " has exited" : " waits at " + site);
        };
        for (u32 thread = begin; thread < end; thread += step) {
            const Lane &a = lanes[begin], &b = lanes[thread];
            if (a.stop == b.stop && a.site.line == b.site.line && a.site.file == b.site.file) continue;
            failure = "block " + std::to_string(position.block) + " diverged: " + place(begin) + ", and " +
                      place(thread);
            return false;
        }
        return true;
    }
};

void Machine::lane_main() {
    Fiber::arrive();
    machine->program->entry(machine->argument);
    if (!machine->lanes[position.thread].copies.empty()) machine->failure = "a copy outlives its thread";
    machine->exit();
}

} // namespace

const u32* exchange(u32 value, Site site) { return machine->exchange(value, site); }
bool barrier(Site site, bool vote) { return machine->barrier(site, vote); }
void copy_later(void* to, const void* from, u32 bytes) { machine->copy_later({to, from, bytes, 0}); }
void end_copy_group() { machine->end_copy_group(); }
void finish_copies(u32 groups_left) { machine->finish_copies(groups_left); }
void group_barrier(u32 number, u32 threads, Site site) { machine->group_barrier(number, threads, site); }
void warp_barrier(Site site) { machine->warp_barrier(site); }
void note(Arm arm) { machine->note(arm); }
void await_previous_kernel(Site site) { machine->await_previous_kernel(site); }
const void* early(const void* address) { return machine->early(address); }

const char* run(const Program& program, const Launch& launch, u32 warp, Emulation& emulation) {
    thread_local Machine own;
    machine = &own;
    catch_early_accesses<SIGSEGV>();
    catch_early_accesses<SIGBUS>();
    return machine->run(program, launch, warp, emulation);
}

} // namespace ggml_topk::emu
