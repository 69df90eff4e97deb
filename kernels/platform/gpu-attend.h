// What attention asks of NVIDIA's cards beyond `gpu-tensor.h`. `emu-attend.h` says what each function does.
#pragma once

#include <utility>

namespace ggml_topk {
namespace {

#if defined(TOPK_HAS_TENSOR_CORES)
TOPK_DEVICE void group_sync(u32 barrier, u32 threads) {
    asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}
TOPK_DEVICE u32 group_count(u32 barrier, u32 threads, bool vote) {
    u32 count;
    asm volatile("{ .reg .pred p; setp.ne.u32 p, %3, 0; bar.red.popc.u32 %0, %1, %2, p; }"
                 : "=r"(count)
                 : "r"(barrier), "r"(threads), "r"(u32(vote))
                 : "memory");
    return count;
}
TOPK_DEVICE void warp_sync() { __syncwarp(); }

template <u32 BYTES> TOPK_DEVICE void copy_reused(void* shared, const void* global) {
    if constexpr (BYTES == 16)
        asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(shared_address(shared)), "l"(global));
    else
        copy_async<BYTES>(shared, global);
}

TOPK_DEVICE void end_copy_group() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// The instruction takes only a constant. A predicate costs less than a branch.
template <u32 MOST = MOST_AHEAD - 1> TOPK_DEVICE void await_copies_but(u32 groups) {
    asm volatile("{ .reg .pred p; setp.le.u32 p, %0, %1; @p cp.async.wait_group %1; }" ::"r"(groups),
                 "n"(MOST)
                 : "memory");
    if constexpr (MOST > 0) await_copies_but<MOST - 1>(groups);
}

TOPK_DEVICE u32 pack_bfloats(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

TOPK_DEVICE Quad warp_load_transposed(const char* row) {
    Quad quad;
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : TOPK_FOUR("=r", quad.word)
                 : "r"(shared_address(row)));
    return quad;
}
#endif

#if defined(TOPK_HAS_WARPGROUPS)
// The block starts with 168 registers a thread.
template <u32 COUNT> TOPK_DEVICE void set_registers() {
    if constexpr (COUNT > 168)
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    else
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}

// Keeps the compiler from moving any use of the sums across the instruction beside this.
template <u32 EIGHTS> TOPK_DEVICE void pin(float (&sums)[EIGHTS][4]) {
    TOPK_UNROLL
    for (u32 i = 0; i < EIGHTS; ++i) asm volatile("" : TOPK_FOUR("+f", sums[i])::"memory");
}

// How a product finds a tile: its address, the bytes to the next 64 numbers and to the next eight rows, and
// the swizzle of `tile_offset`.
template <u32 SIZE> TOPK_DEVICE u64 tile_descriptor(u32 address) {
    return u64(address / 16 + (tile_offset<SIZE>(0, 8) / 16 << 16)) |
           u64(tile_offset<SIZE>(8, 0) / 16) << 32 | u64(1) << 62;
}

// The same for what `put_left` stored.
template <u32 PITCH> TOPK_DEVICE u64 left_descriptor(u32 address) {
    return u64(address / 16 + (PITCH / 16 << 16)) | u64(128 / 16) << 32;
}

// Calls `product(step)` for each of STEPS steps, as one group. The compiler will not unroll a loop of
// products.
template <class Product, u32... STEP>
TOPK_DEVICE void start_products(Product product, std::integer_sequence<u32, STEP...>) {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    (product(std::integral_constant<u32, STEP>{}), ...);
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// clang-format off
#define TOPK_TWO_SUMS(i) TOPK_FOUR("+f", sums[i]), TOPK_FOUR("+f", sums[i + 1])
#define TOPK_SIX_SUMS(i) TOPK_TWO_SUMS(i), TOPK_TWO_SUMS(i + 2), TOPK_TWO_SUMS(i + 4)
// The operands from %n0 to %n9.
#define TOPK_TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define TOPK_KEY_PRODUCT "wgmma.mma_async.sync.aligned.m64n48k16.f32.f16.f16 {" TOPK_TEN() TOPK_TEN(1) "%20, %21, %22, %23}, "

template <u32 SIZE, u32 STEPS>
TOPK_DEVICE void start_key_products(float (&sums)[6][4], const Quad (&left)[STEPS], const char* tile) {
    const u64 right = tile_descriptor<SIZE>(shared_address(tile));
    TOPK_UNROLL
    for (u32 i = 0; i < 6; ++i) asm volatile("" : TOPK_FOUR("=f", sums[i]));
    start_products([&](auto step) {
        asm volatile(TOPK_KEY_PRODUCT "{%24, %25, %26, %27}, %28, %29, 1, 1, 0;"
                     : TOPK_SIX_SUMS(0)
                     : TOPK_FOUR("r", left[step.value].word), "l"(right + tile_offset<SIZE>(0, 2 * step.value) / 16),
                       "n"(step.value > 0 ? 1 : 0));
    }, std::make_integer_sequence<u32, STEPS>{});
}

template <u32 SIZE, u32 PITCH, u32 STEPS>
TOPK_DEVICE void start_tail_products(float (&sums)[6][4], const char* stored, const char* tile) {
    const u64 left = left_descriptor<PITCH>(shared_address(stored)), right = tile_descriptor<SIZE>(shared_address(tile));
    start_products([&](auto step) {
        asm volatile(TOPK_KEY_PRODUCT "%24, %25, 1, 1, 1, 0, 0;"
                     : TOPK_SIX_SUMS(0)
                     : "l"(left + step.value * PITCH / 8), "l"(right + tile_offset<SIZE>(0, 2 * step.value) / 16));
    }, std::make_integer_sequence<u32, STEPS>{});
}

template <u32 SIZE, u32 PITCH, u32 STEPS>
TOPK_DEVICE void start_value_products(float (&sums)[32][4], const char* stored, const char* tile) {
    const u64 left = left_descriptor<PITCH>(shared_address(stored)), right = tile_descriptor<SIZE>(shared_address(tile));
    pin(sums);
    start_products([&](auto step) {
        asm volatile("wgmma.mma_async.sync.aligned.m64n256k16.f32.f16.f16 {"
                     TOPK_TEN() TOPK_TEN(1) TOPK_TEN(2) TOPK_TEN(3) TOPK_TEN(4) TOPK_TEN(5) TOPK_TEN(6) TOPK_TEN(7) TOPK_TEN(8)
                     TOPK_TEN(9) TOPK_TEN(10) TOPK_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "
                     "%128, %129, 1, 1, 1, 0, 1;"
                     : TOPK_SIX_SUMS(0), TOPK_SIX_SUMS(6), TOPK_SIX_SUMS(12), TOPK_SIX_SUMS(18), TOPK_SIX_SUMS(24), TOPK_TWO_SUMS(30)
                     : "l"(left + step.value * PITCH / 8), "l"(right + tile_offset<SIZE>(16 * step.value, 0) / 16));
    }, std::make_integer_sequence<u32, STEPS>{});
}
// clang-format on

template <u32 EIGHTS> TOPK_DEVICE void await_products(float (&sums)[EIGHTS][4]) {
    asm volatile("wgmma.wait_group.sync.aligned 0;" ::: "memory");
    pin(sums);
}
#endif

} // namespace
} // namespace ggml_topk
