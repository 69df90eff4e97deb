// A GPU on one host thread: a fiber for each lane, which runs until it meets its warp or its block.
//
// A seed picks the order of blocks, warps and lanes, and the garbage in shared memory. Warps often run as far
// as they can, so a missing barrier reads that garbage. It cannot see a missing fence or a compiler's fault.
#pragma once

#include "../platform/types.h"

#include <functional>

namespace ggml_topk::emu {

struct Program {
    std::function<void(const void* argument)> entry;
    const void* argument;
    size_t argument_bytes;
};

// Where a kernel calls from. Lanes that meet at different sites have diverged.
struct Site {
    const char* file;
    u32 line;
    Site(const char* file = __builtin_FILE(), u32 line = __builtin_LINE()) : file(file), line(line) {}
};

struct Position {
    u32 thread, threads, block;
    char* shared;
};

// That of the running lane.
inline thread_local Position position;
// That of the running launch.
inline thread_local MmaKind mma;

// Meets the warp, and returns every lane's value.
const u32* exchange(u32 value, Site site);
// Meets the block, and returns whether any thread voted yes.
bool barrier(Site site, bool vote = false);
// Meets the first `threads` threads that come to this numbered barrier.
void group_barrier(u32 number, u32 threads, Site site);
void warp_barrier(Site site);
// The target holds garbage until this lane finishes its copies.
void copy_later(void* to, const void* from, u32 bytes);
void end_copy_group();
void finish_copies(u32 groups_left);
void note(Arm arm);
// Ends a lane's rehearsal: see rehearsal.h.
void await_previous_kernel(Site site);
// The address to read, for a load that may come before that wait.
const void* early(const void* address);

// Returns null, or what went wrong.
const char* run(const Program& program, const Launch& launch, u32 warp, Emulation& emulation);

} // namespace ggml_topk::emu
