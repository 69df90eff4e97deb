// The platform of real GPUs.
#pragma once

#include "vendor.h"

#define TOPK_DEVICE [[maybe_unused]] __device__ __forceinline__
#define TOPK_KERNEL __global__ __launch_bounds__(BLOCK_LIMIT, 1) void
// Its blocks are small enough for a thread to have every register that it can name.
#define TOPK_ROOMY_KERNEL __global__ __launch_bounds__(256, 1) void
#define TOPK_UNROLL _Pragma("unroll")
#define TOPK_NO_UNROLL _Pragma("unroll 1")

// For a long, rare arm, which ptxas would put in the middle of the usual path. Between a model's other
// kernels ours start with cold instruction caches, and code far from a kernel's start is then slow to arrive.
#if defined(TOPK_CUDA)
#define TOPK_OUT_OF_LINE __device__ __noinline__
#else
#define TOPK_OUT_OF_LINE TOPK_DEVICE
#endif

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define TOPK_HAS_WARP_REDUCE
#define TOPK_HAS_CP_ASYNC
// Its registers let that many blocks of that many threads share an SM.
#define TOPK_SIZED_KERNEL(threads, blocks) __global__ __launch_bounds__(threads, blocks) void
#else
// Other cards' operands take more registers.
#define TOPK_SIZED_KERNEL(threads, blocks) TOPK_ROOMY_KERNEL
#endif

// The MMA that this code is compiled for. TOPK_HAS_AMD_MMA is the SHARES of its operands.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 750
#define TOPK_HAS_NVIDIA_MMA
#if defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define TOPK_HAS_WGMMA
#endif
#elif defined(TOPK_HIP) && defined(__HIP_DEVICE_COMPILE__)
#if defined(__gfx1200__) || defined(__gfx1201__) || defined(__gfx12_generic__)
#define TOPK_HAS_AMD_MMA 2
#elif defined(__GFX11__) && __has_builtin(__builtin_amdgcn_wmma_f32_16x16x16_f16_w32)
#define TOPK_HAS_AMD_MMA 4
#elif __has_builtin(__builtin_amdgcn_mfma_f32_16x16x16f16)
#define TOPK_HAS_AMD_MMA 1
#endif
#if __has_builtin(__builtin_amdgcn_fdot2)
#define TOPK_HAS_DOT2
#endif
#endif

namespace ggml_topk {
namespace {

// Each target of a build has its own width. Host code asks the device.
#if defined(__GFX8__) || defined(__GFX9__)
constexpr u32 WARP = 64;
using LaneMask = u64;
#else
constexpr u32 WARP = 32;
using LaneMask = u32;
#endif
[[maybe_unused]] constexpr LaneMask ALL_LANES = ~LaneMask(0);

#if defined(TOPK_HIP)
// Blocks of 1024 would leave a lane of gfx906 with 64 registers, and the kernels would spill.
[[maybe_unused]] constexpr u32 BLOCK_LIMIT = 512, WIDEST_WARP = 64;
#else
[[maybe_unused]] constexpr u32 BLOCK_LIMIT = 1024, WIDEST_WARP = 32;
#endif

TOPK_DEVICE constexpr MmaKind mma_kind() {
#if defined(TOPK_HAS_WGMMA)
    return MmaKind::hopper;
#elif defined(TOPK_HAS_CP_ASYNC)
    return MmaKind::ampere;
#elif defined(TOPK_HAS_NVIDIA_MMA)
    return MmaKind::turing;
#elif defined(TOPK_HAS_AMD_MMA)
    return TOPK_HAS_AMD_MMA == 4 ? MmaKind::rdna3 : TOPK_HAS_AMD_MMA == 2 ? MmaKind::rdna4 : MmaKind::cdna;
#else
    return MmaKind::none;
#endif
}

TOPK_DEVICE u32 block_size() { return blockDim.x; }
TOPK_DEVICE u32 block_index() { return blockIdx.x; }

// Hides where a value came from, so the compiler neither recomputes it nor hoists what is derived from it out
// of a loop, at the cost of registers.
TOPK_DEVICE u32 opaque(u32 value) {
#if defined(TOPK_CUDA)
    asm volatile("" : "+r"(value));
#elif defined(TOPK_HIP)
    asm volatile("" : "+v"(value));
#endif
    return value;
}

// Keeps clang from moving instructions across this point. It would load a whole product's operands ahead, and
// then run out of registers.
TOPK_DEVICE void schedule_barrier() {
#if defined(TOPK_HIP)
    __builtin_amdgcn_sched_barrier(0);
#endif
}

// Opaque, or every address that a rare arm derives from it would be hoisted into the usual path.
TOPK_DEVICE u32 thread_index() { return opaque(threadIdx.x); }

TOPK_DEVICE char* shared_memory() {
    extern __shared__ uint4 memory[];
#if defined(TOPK_CUDA)
    // Opaque, because Hopper derives the address from a slow special register at every mention.
    return static_cast<char*>(__cvta_shared_to_generic(opaque(u32(__cvta_generic_to_shared(memory)))));
#else
    return reinterpret_cast<char*>(memory);
#endif
}

TOPK_DEVICE void block_sync() { __syncthreads(); }
// A barrier that returns whether any thread voted yes.
TOPK_DEVICE bool block_any(bool vote) { return __syncthreads_or(vote); }

// For a few lanes at a time, and amounts below 2^30. The offset is always 0: it keeps the compiler from
// merging the lanes' additions, with a vote and shuffles that cost more than they save.
TOPK_DEVICE u32 shared_add(u32* word, u32 amount) {
    return atomicAdd(word + (opaque(amount + threadIdx.x) >> 31), amount);
}

// Adds one to `word` if `counts`, and may add it to `spare` if not.
TOPK_DEVICE void shared_count(u32* word, bool counts, [[maybe_unused]] u32* spare) {
#if defined(TOPK_HAS_WARP_REDUCE)
    // From sm_80 a warp's increments of one word are merged, which is cheaper than a branch.
    atomicAdd(counts ? word : spare, 1);
#else
    if (counts) atomicAdd(word, 1);
#endif
}

// For any amount. Returns what the word held.
TOPK_DEVICE u32 shared_sum(u32* word, u32 amount) { return atomicAdd(word, amount); }
TOPK_DEVICE void shared_max(u32* word, u32 value) { atomicMax(word, value); }
TOPK_DEVICE u32 global_sum(u32* word, u32 amount) { return atomicAdd(word, amount); }
TOPK_DEVICE u64 global_sum(u64* word, u64 amount) {
    return atomicAdd(reinterpret_cast<unsigned long long*>(word), static_cast<unsigned long long>(amount));
}
TOPK_DEVICE u32 global_swap(u32* word, u32 value) { return atomicExch(word, value); }
TOPK_DEVICE void global_or(u32* word, u32 bits) { atomicOr(word, bits); }
TOPK_DEVICE void shared_or(u32* word, u32 bits) { atomicOr(word, bits); }

// Orders this thread's accesses to global memory, as other blocks see them.
TOPK_DEVICE void device_fence() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
    asm volatile("fence.acq_rel.gpu;" ::: "memory");
#else
    __threadfence();
#endif
}

// A barrier that adds this block's `own` parts to `arrived`, which starts at 0, and returns whether they were
// the last of `all`. That block sees all that the others wrote before. No block waits for another.
TOPK_DEVICE bool arrives_last(u32* arrived, u32 own, u32 all) {
    bool is_last = false;
    __syncthreads();
    if (threadIdx.x == 0) {
        device_fence();
        is_last = atomicAdd(arrived, own) + own == all;
        device_fence();
    }
    return __syncthreads_or(is_last);
}

// A barrier that returns whether the rest arrive soon; this block then sees their writes too. It gives up
// after some microseconds, since they may be waiting for this block's SM.
TOPK_DEVICE bool sees_all_arrive(const volatile u32* arrived, u32 all) {
    constexpr u32 POLLS = 32;
    bool seen = false;
    if (threadIdx.x == 0) {
        TOPK_NO_UNROLL
        for (u32 poll = 0; poll < POLLS && !seen; ++poll) seen = *arrived == all;
        device_fence();
    }
    return __syncthreads_or(seen);
}

#if defined(TOPK_HIP)
TOPK_DEVICE LaneMask warp_ballot(bool vote) { return LaneMask(__ballot(vote)); }
TOPK_DEVICE u32 warp_read(u32 value, u32 lane) { return __shfl(value, lane, WARP); }
TOPK_DEVICE u32 warp_read_first(u32 value) { return __builtin_amdgcn_readfirstlane(value); }
TOPK_DEVICE float warp_read_xor(float value, u32 bits) { return __shfl_xor(value, bits, WARP); }
TOPK_DEVICE u32 warp_read_below(u32 value, u32 distance) { return __shfl_up(value, distance, WARP); }
#else
TOPK_DEVICE LaneMask warp_ballot(bool vote) { return __ballot_sync(ALL_LANES, vote); }
TOPK_DEVICE u32 warp_read(u32 value, u32 lane) { return __shfl_sync(ALL_LANES, value, lane); }
TOPK_DEVICE u32 warp_read_first(u32 value) { return warp_read(value, 0); }
TOPK_DEVICE float warp_read_xor(float value, u32 bits) { return __shfl_xor_sync(ALL_LANES, value, bits); }
// Lanes with nobody `distance` below them get their own value.
TOPK_DEVICE u32 warp_read_below(u32 value, u32 distance) {
    return __shfl_up_sync(ALL_LANES, value, distance);
}
#endif

#if defined(TOPK_HAS_WARP_REDUCE)
TOPK_DEVICE u32 warp_sum(u32 value) { return __reduce_add_sync(ALL_LANES, value); }
TOPK_DEVICE u32 warp_min(u32 value) { return __reduce_min_sync(ALL_LANES, value); }
TOPK_DEVICE u32 warp_max(u32 value) { return __reduce_max_sync(ALL_LANES, value); }
#endif

TOPK_DEVICE u32 count_bits(u32 bits) { return __popc(bits); }
TOPK_DEVICE u32 count_bits(u64 bits) { return __popcll(bits); }
TOPK_DEVICE u32 lowest_bit(u32 bits) { return __ffs(bits) - 1; }
TOPK_DEVICE u32 bit_width(u32 bits) { return 32 - __clz(bits); }
TOPK_DEVICE u32 multiply_high(u32 a, u32 b) { return __umulhi(a, b); }

TOPK_DEVICE u32 bits_of(float value) { return __float_as_uint(value); }
TOPK_DEVICE float float_from(u32 bits) { return __uint_as_float(bits); }
TOPK_DEVICE float quick_log2(float value) { return __log2f(value); }
TOPK_DEVICE float float_from_half(u16 bits) { return __half2float(__ushort_as_half(bits)); }

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 800
#define TOPK_HAS_PACK_BFLOATS
TOPK_DEVICE u32 pack_halves(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

TOPK_DEVICE u32 pack_bfloats(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}
#else
TOPK_DEVICE u32 pack_halves(float low, float high) {
    return __half_as_ushort(__float2half(low)) | u32(__half_as_ushort(__float2half(high))) << 16;
}
#endif

// Most Pascal cards do this at a 64th of the rate of floats.
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 700
#define TOPK_HAS_FMA_HALVES
TOPK_DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
    asm("fma.rn.f16x2 %0, %0, %1, %2;" : "+r"(a) : "r"(b), "r"(c));
    return a;
}
#elif defined(TOPK_HIP)
#define TOPK_HAS_FMA_HALVES
using Half2 = _Float16 __attribute__((ext_vector_type(2)));
TOPK_DEVICE Half2 as_half2(u32 pair) { return __builtin_bit_cast(Half2, pair); }
TOPK_DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
    return __builtin_bit_cast(u32, __builtin_elementwise_fma(as_half2(a), as_half2(b), as_half2(c)));
}
#endif

#if defined(TOPK_HAS_DOT2)
TOPK_DEVICE float dot2(u32 a, u32 b, float sum) {
    return __builtin_amdgcn_fdot2(as_half2(a), as_half2(b), sum, false);
}
#endif

#if defined(TOPK_CUDA)
// In two instructions, where the compiler would take three.
TOPK_DEVICE void set_if_at_least(u32& bits, u32 bit, float value, float threshold) {
    asm("{ .reg .pred p; setp.ge.f32 p, %2, %3; @p or.b32 %0, %0, %1; }"
        : "+r"(bits)
        : "r"(bit), "f"(value), "f"(threshold));
}

// In one instruction: a subnormal result becomes 0.
TOPK_DEVICE float quick_exp2(float power) {
    asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(power));
    return power;
}

// Marks the line as the first to evict. Otherwise a long scan flushes the cache of the kernel's own code.
TOPK_DEVICE Vec128 load_once(const Vec128* address) {
    const uint4 words = __ldcs(reinterpret_cast<const uint4*>(address));
    return {words.x, words.y, words.z, words.w};
}

TOPK_DEVICE void prefetch(const void* address) {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
}
#else
TOPK_DEVICE void set_if_at_least(u32& bits, u32 bit, float value, float threshold) {
    bits |= value >= threshold ? bit : 0;
}
#if defined(TOPK_HIP)
TOPK_DEVICE float quick_exp2(float power) { return __builtin_amdgcn_exp2f(power); }
#else
TOPK_DEVICE float quick_exp2(float power) { return exp2f(power); }
#endif
TOPK_DEVICE Vec128 load_once(const Vec128* address) { return *address; }
TOPK_DEVICE void prefetch(const void*) {}
#endif

// For an address that has come through a shuffle. clang cannot tell that it is not the LDS's, and would use
// flat loads, for which the LDS's reads wait too.
TOPK_DEVICE Vec128 load_global(const char* address) {
#if defined(TOPK_HIP)
    using Words = u32 __attribute__((ext_vector_type(4)));
    const Words words = *(const __attribute__((address_space(1))) Words*)address;
    return {words.x, words.y, words.z, words.w};
#else
    return *reinterpret_cast<const Vec128*>(address);
#endif
}

// Lets the stream's next kernel start, if that is a dependent launch.
TOPK_DEVICE void release_next_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Comes before a kernel's first access to global memory: a dependent launch starts it while the stream's
// previous kernel still runs. It also lets the next kernel start early in its turn.
TOPK_DEVICE void await_previous_kernel() {
#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
    release_next_kernel();
}

// Reads an input of the call before that wait. Only a call's later launches may: the first launch waited for
// whatever wrote the inputs before it let them start. The load bypasses this SM's cache, which may be stale.
template <class T> TOPK_DEVICE T load_early(const T* address) {
    return *static_cast<const volatile T*>(address);
}

TOPK_DEVICE void note(Arm) {}

} // namespace
} // namespace ggml_topk
