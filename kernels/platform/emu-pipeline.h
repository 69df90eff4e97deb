// The emulator's asynchronous copies and named barriers.
#pragma once

namespace ggml_topk {
namespace {

// Starts an aligned copy, which this thread sees once it has waited for it. Not every card can.
template <u32 BYTES> TOPK_DEVICE void cp_async(void* shared, const void* global) {
    if (has_cp_async()) emu::copy_later(shared, global, BYTES);
}
TOPK_DEVICE void cp_async_if(bool wanted, void* shared, const void* global) {
    if (wanted) cp_async<16>(shared, global);
}
// Makes a group of this thread's copies since the last call.
TOPK_DEVICE void cp_async_commit() { emu::end_copy_group(); }
// Waits for all this thread's groups but the `later` latest, which are fewer than MOST_AHEAD.
TOPK_DEVICE void cp_async_wait(u32 later) { emu::finish_copies(later); }
TOPK_DEVICE void cp_async_wait_all() { cp_async_commit(), cp_async_wait(0); }

// Reads shared memory here, where the compiler would put the load off until its result is needed.
TOPK_DEVICE Vec128 load_now(const Vec128* shared) { return *shared; }

TOPK_DEVICE void warp_sync(emu::Site site = {}) { emu::warp_barrier(site); }

// One of 16 barriers, which lets `threads` through once that many have come, from anywhere in the kernel.
// Without cp.async, they must be the whole block.
TOPK_DEVICE void named_barrier(u32 barrier, u32 threads, emu::Site site = {}) {
    has_cp_async() ? emu::group_barrier(barrier, threads, site) : block_sync(site);
}

// The same for the block's first `threads` threads. It returns how many of them voted.
TOPK_DEVICE u32 named_barrier_count(u32 barrier, u32 threads, bool vote, emu::Site site = {}) {
    static thread_local bool votes[MAX_THREADS];
    votes[thread_index()] = vote;
    named_barrier(barrier, threads, site);
    const u32 count = std::count(votes, votes + threads, true);
    named_barrier(barrier, threads, site);
    return count;
}

// Whether any lane of a warpgroup votes yes. Here each warp multiplies alone, and so votes alone.
TOPK_DEVICE bool warpgroup_any(bool vote, emu::Site site = {}) { return warp_ballot(vote, site); }

// Comes between a thread's writes to shared memory and the barrier before a wgmma reads them.
TOPK_DEVICE void async_proxy_fence() {}

// Each thread of the warpgroup gives up registers, or waits for more, until it has COUNT.
template <u32 COUNT> TOPK_DEVICE void set_registers() {}

} // namespace
} // namespace ggml_topk
