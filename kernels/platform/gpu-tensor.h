// NVIDIA's tensor cores and asynchronous copies, from sm_80. `emu-tensor.h` says what each function does.
#pragma once

namespace ggml_topk {
namespace {

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define TOPK_HAS_TENSOR_CORES

TOPK_DEVICE u32 global_add(u32* word, u32 amount) { return atomicAdd(word, amount); }

TOPK_DEVICE bool warpgroup_any(bool vote) {
    u32 any;
    asm volatile(
        "{ .reg .pred p; setp.ne.u32 p, %1, 0; bar.red.or.pred p, %2, 128, p; selp.u32 %0, 1, 0, p; }"
        : "=r"(any)
        : "r"(u32(vote)), "r"(1 + threadIdx.x / 128));
    return warp_ballot(any); // tells the compiler that the lanes agree
}

TOPK_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

template <u32 BYTES> TOPK_DEVICE void copy_async(void* shared, const void* global) {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(shared_address(shared)), "l"(global),
                 "n"(BYTES));
}

// Only whole vectors can bypass L1. If ptxas can split the shared address into a lane's part and the warp's,
// it turns a copy with a hint into an illegal instruction. The mask changes no address, but prevents that.
template <u32 BYTES> TOPK_DEVICE void copy_once(void* shared, const void* global) {
    const u32 to = shared_address(shared) & ~(BYTES - 1);
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global.L2::cache_hint [%0], [%1], 16, %2;" ::"r"(to), "l"(global),
                     "l"(policy));
    else
        asm volatile("cp.async.ca.shared.global.L2::cache_hint [%0], [%1], %2, %3;" ::"r"(to), "l"(global),
                     "n"(BYTES), "l"(policy));
}

TOPK_DEVICE void await_copies() { asm volatile("cp.async.wait_all;" ::: "memory"); }
TOPK_DEVICE u32 warp_or(u32 bits) { return __reduce_or_sync(ALL_LANES, bits); }
TOPK_DEVICE float warp_read_across(float value, u32 distance) {
    return __shfl_xor_sync(ALL_LANES, value, distance);
}

#define TOPK_FOUR(kind, array) kind(array[0]), kind(array[1]), kind(array[2]), kind(array[3])

TOPK_DEVICE Quad warp_load_matrices(const char* row) {
    Quad quad;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : TOPK_FOUR("=r", quad.word)
                 : "r"(shared_address(row)));
    return quad;
}

TOPK_DEVICE Quad load_now(const Quad* shared) {
    Quad quad;
    asm volatile("ld.volatile.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : TOPK_FOUR("=r", quad.word)
                 : "r"(shared_address(shared)));
    return quad;
}

TOPK_DEVICE void warp_multiply(float (&sums)[4], const Quad& left, u32 right_low, u32 right_high) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : TOPK_FOUR("+f", sums)
        : TOPK_FOUR("r", left.word), "r"(right_low), "r"(right_high));
}

// Only code that was compiled for sm_90a has these.
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TOPK_HAS_WARPGROUPS
constexpr bool HAS_WARPGROUPS = true;

TOPK_DEVICE void publish_tile() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

#define TOPK_SUMS(kind)                                                                                      \
    TOPK_FOUR(kind, sums[0]), TOPK_FOUR(kind, sums[1]), TOPK_FOUR(kind, sums[2]), TOPK_FOUR(kind, sums[3]),  \
        TOPK_FOUR(kind, sums[4]), TOPK_FOUR(kind, sums[5]), TOPK_FOUR(kind, sums[6]),                        \
        TOPK_FOUR(kind, sums[7])

// It recurses, because the compiler will not unroll a loop of these.
template <bool ADDS, u32 STEP>
TOPK_DEVICE void warpgroup_steps(float (&sums)[8][4], const Quad (&left)[8], u32 tile) {
    // The address, the bytes from eight rows to the next eight, and the swizzle of `tile_offset`.
    const u64 layout =
        (tile / 16 + tile_offset(0, 2 * STEP) / 16) | u64(tile_offset(8, 0) / 16) << 32 | u64(1) << 62;
    asm volatile(
        "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16 {%0, %1, %2, %3, %4, %5, %6, %7, %8, %9, %10, "
        "%11, %12, %13, %14, %15, %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, "
        "%30, %31}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;"
        : TOPK_SUMS("+f")
        : TOPK_FOUR("r", left[STEP].word), "l"(layout), "n"(ADDS || STEP > 0 ? 1 : 0));
    if constexpr (STEP < 7) warpgroup_steps<ADDS, STEP + 1>(sums, left, tile);
}

template <bool ADDS = false>
TOPK_DEVICE void warpgroup_multiply(float (&sums)[8][4], const Quad (&left)[8], const char* tile) {
    if constexpr (ADDS)
        asm volatile("wgmma.fence.sync.aligned;" : TOPK_SUMS("+f"));
    else
        asm volatile("wgmma.fence.sync.aligned;" : TOPK_SUMS("=f"));
    warpgroup_steps<ADDS, 0>(sums, left, shared_address(tile));
    asm volatile("wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned 0;" : TOPK_SUMS("+f"));
}

template <u32 LATER> TOPK_DEVICE void await_product(float (&sums)[8][4]) {
    asm volatile("wgmma.wait_group.sync.aligned %32;" : TOPK_SUMS("+f") : "n"(LATER));
}

template <class Use>
TOPK_DEVICE void warpgroup_multiply_both(const Quad (&left)[2][8], const char* tile, Use use) {
    float first[8][4], second[8][4];
    const auto start = [&](float(&sums)[8][4], const Quad(&own)[8]) TOPK_INLINE {
        asm volatile("wgmma.fence.sync.aligned;" : TOPK_SUMS("=f"));
        warpgroup_steps<false, 0>(sums, own, shared_address(tile));
        asm volatile("wgmma.commit_group.sync.aligned;" : TOPK_SUMS("+f"));
    };
    start(first, left[0]);
    start(second, left[1]);
    await_product<1>(first);
    use(0, first);
    await_product<0>(second);
    use(1, second);
}

// The copy engine takes whole vectors. The lines are the first that L2 evicts.
TOPK_DEVICE void prefetch_run(const char* start, u32 bytes) {
    const u32 skipped = u32(0 - uintptr_t(start)) % 16;
    u64 policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    asm volatile("cp.async.bulk.prefetch.L2.global.L2::cache_hint [%0], %1, %2;" ::"l"(start + skipped),
                 "r"((bytes - skipped) / 16 * 16), "l"(policy));
}
#else
constexpr bool HAS_WARPGROUPS = false;

TOPK_DEVICE void publish_tile() {}
template <bool ADDS = false>
TOPK_DEVICE void warpgroup_multiply(float (&)[8][4], const Quad (&)[8], const char*) {}
template <class Use> TOPK_DEVICE void warpgroup_multiply_both(const Quad (&)[2][8], const char*, Use) {}
TOPK_DEVICE void prefetch_run(const char*, u32) {}
#endif
#endif

} // namespace
} // namespace ggml_topk
