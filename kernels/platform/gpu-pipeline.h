// What feeds the MMAs: cp.async and named barriers. `emu-pipeline.h` says what each function does.
#pragma once

namespace ggml_topk {
namespace {

TOPK_DEVICE void warp_sync() {
#if defined(TOPK_HIP)
    // A wave's lanes run in step, so only the compiler needs telling.
    __builtin_amdgcn_fence(__ATOMIC_ACQ_REL, "wavefront");
    __builtin_amdgcn_wave_barrier();
#else
    __syncwarp();
#endif
}

#if defined(TOPK_HAS_CP_ASYNC)
// Only whole vectors can bypass L1. It takes no cache hint: some versions of ptxas turn a cp.async that has
// one into an illegal instruction.
template <u32 BYTES> TOPK_DEVICE void cp_async(void* shared, const void* global) {
    const u32 to = shared_address(shared);
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(to), "l"(global));
    else
        asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(to), "l"(global), "n"(BYTES));
}

// With a branch, the compiler would work out each address anew.
TOPK_DEVICE void cp_async_if(bool wanted, void* shared, const void* global) {
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %2, 0; @p cp.async.cg.shared.global [%0], [%1], 16; }" ::"r"(
                     shared_address(shared)),
                 "l"(global), "r"(u32(wanted)));
}

TOPK_DEVICE void cp_async_commit() { asm volatile("cp.async.commit_group;" ::: "memory"); }
TOPK_DEVICE void cp_async_wait_all() { asm volatile("cp.async.wait_all;" ::: "memory"); }

// The instruction takes only a constant. A predicate costs less than a branch.
template <u32 MOST = MOST_AHEAD - 1> TOPK_DEVICE void cp_async_wait(u32 later) {
    asm volatile("{ .reg .pred p; setp.le.u32 p, %0, %1; @p cp.async.wait_group %1; }" ::"r"(later), "n"(MOST)
                 : "memory");
    if constexpr (MOST > 0) cp_async_wait<MOST - 1>(later);
}

TOPK_DEVICE Vec128 load_now(const Vec128* shared) {
    Vec128 vector;
    asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : TOPK_WORDS("=r", vector)
                 : "r"(shared_address(shared)));
    return vector;
}

TOPK_DEVICE void named_barrier(u32 barrier, u32 threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

TOPK_DEVICE u32 named_barrier_count(u32 barrier, u32 threads, bool vote) {
    u32 count;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.popc.u32 %0, %1, %2, p; }"
                 : "=r"(count)
                 : "r"(barrier), "r"(threads), "r"(u32(vote))
                 : "memory");
    return count;
}

TOPK_DEVICE bool warpgroup_any(bool vote) {
    u32 any;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(any)
        : "r"(u32(vote)), "r"(1 + threadIdx.x / 128));
    return warp_ballot(any); // tells the compiler that the lanes agree
}
#else
// No kernel that runs here copies this way, or has a barrier for only part of its block.
template <u32 BYTES> TOPK_DEVICE void cp_async(void*, const void*) {}
TOPK_DEVICE void cp_async_if(bool, void*, const void*) {}
TOPK_DEVICE void cp_async_commit() {}
TOPK_DEVICE void cp_async_wait(u32) {}
TOPK_DEVICE void named_barrier(u32, u32) { block_sync(); }

TOPK_DEVICE Vec128 load_now(const Vec128* shared) { return *shared; }
TOPK_DEVICE bool warpgroup_any(bool vote) { return warp_ballot(vote); }
#endif

#if defined(TOPK_HAS_WGMMA)
TOPK_DEVICE void async_proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// The block starts with 168 registers a thread.
template <u32 COUNT> TOPK_DEVICE void set_registers() {
    if constexpr (COUNT > 168)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    else
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
#else
TOPK_DEVICE void async_proxy_fence() {}
#endif

} // namespace
} // namespace ggml_topk
