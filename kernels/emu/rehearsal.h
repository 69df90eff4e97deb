// Catches a kernel that touches the call's memory before `await_previous_kernel`.
//
// Before each launch, one block runs as far as that wait with every pointer of its argument spoiled, so an
// early read or write faults. Only `load_early` undoes the spoiling.
#pragma once

#include "../platform/types.h"

#include <algorithm>
#include <csignal>
#include <cstring>
#include <vector>

namespace ggml_topk::emu {

// No address of x86-64 has this bit.
constexpr u64 SPOILED = u64(1) << 62;

inline const Region* region_of(u64 address, const Emulation& emulation) {
    const Region* end = emulation.regions + emulation.region_count;
    const auto holds = [&](const Region& region) { return region.start <= address && address < region.end; };
    const Region* found = std::find_if(emulation.regions, end, holds);
    return found == end ? nullptr : found;
}

inline std::vector<u64> spoiled_copy(const void* argument, size_t bytes, const Emulation& emulation) {
    std::vector<u64> words(bytes / 8 + 1);
    std::memcpy(words.data(), argument, bytes);
    for (u64& word : words) word |= region_of(word, emulation) ? SPOILED : 0;
    return words;
}

// Runs when a thread faults during a rehearsal, and does not return. Null at other times.
inline thread_local void (*on_early_access)();

// Any other fault goes to the handler that the process had.
template <int SIGNAL> void catch_early_accesses() {
    static struct sigaction earlier;
    [[maybe_unused]] static const int installed = [] {
        struct sigaction action = {};
        action.sa_flags = SA_ONSTACK | SA_NODEFER;
        action.sa_handler = [](int) {
            if (on_early_access) on_early_access();
            sigaction(SIGNAL, &earlier, nullptr);
        };
        return sigaction(SIGNAL, &action, &earlier);
    }();
}

} // namespace ggml_topk::emu
