// Each vendor's MMA instructions. `emu-mma.h` says what each function does.
#pragma once

namespace ggml_topk {
namespace {

#if defined(TOPK_HAS_NVIDIA_MMA)
TOPK_DEVICE u32 shared_address(const void* pointer) { return u32(__cvta_generic_to_shared(pointer)); }

// The operands of an instruction.
#define TOPK_WORDS(kind, vector)                                                                             \
    kind(vector.word[0]), kind(vector.word[1]), kind(vector.word[2]), kind(vector.word[3])
#define TOPK_A(a) "r"(a.pairs[0][0]), "r"(a.pairs[0][1]), "r"(a.pairs[1][0]), "r"(a.pairs[1][1])
#define TOPK_C(kind, c) kind(c.at[0][0]), kind(c.at[0][1]), kind(c.at[1][0]), kind(c.at[1][1])

TOPK_DEVICE void mma(Mma::C& c, const Mma::A& a, const Mma::B& b) {
#if __CUDA_ARCH__ >= 800
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, "
        "{%0, %1, %2, %3};"
        : TOPK_C("+f", c)
        : TOPK_A(a), "r"(b.pairs[0]), "r"(b.pairs[1]));
#else
    TOPK_UNROLL
    for (u32 i = 0; i < Mma::PAIRS; ++i)
        asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5}, {%6}, "
            "{%0, %1, %2, %3};"
            : TOPK_C("+f", c)
            : "r"(a.pairs[i][0]), "r"(a.pairs[i][1]), "r"(b.pairs[i]));
#endif
}

template <bool TRANSPOSED> TOPK_DEVICE Vec128 ldmatrix(const char* row) {
    Vec128 matrices;
    if constexpr (TRANSPOSED)
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : TOPK_WORDS("=r", matrices)
                     : "r"(shared_address(row)));
    else
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : TOPK_WORDS("=r", matrices)
                     : "r"(shared_address(row)));
    return matrices;
}
#endif

#if defined(TOPK_HAS_AMD_MMA)
template <u32 SHARES>
TOPK_DEVICE void amd_mma(AmdSums& sums, const AmdOperand<SHARES>& a, const AmdOperand<SHARES>& b) {
    using Halves = _Float16 __attribute__((ext_vector_type(4 * SHARES)));
    using Floats = float __attribute__((ext_vector_type(sizeof(AmdSums) / 4)));
    const Halves left = __builtin_bit_cast(Halves, a), right = __builtin_bit_cast(Halves, b);
    Floats all = __builtin_bit_cast(Floats, sums);
#if TOPK_HAS_AMD_MMA == 4
    all = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32(left, right, all);
#elif TOPK_HAS_AMD_MMA == 2
    all = __builtin_amdgcn_wmma_f32_16x16x16_f16_w32_gfx12(left, right, all);
#else
    all = __builtin_amdgcn_mfma_f32_16x16x16f16(left, right, all, 0, 0, 0);
#endif
    sums = __builtin_bit_cast(AmdSums, all);
}

// DPP rotates each 16 lanes by eight, and writes only to some of their four banks.
TOPK_DEVICE void trade_with_eighth(u32& first, u32& second) {
    constexpr int ROW_ROR_8 = 0x128;
    const u32 given = first;
    first = __builtin_amdgcn_update_dpp(first, second, ROW_ROR_8, 0b1111, 0b1100, false);
    second = __builtin_amdgcn_update_dpp(second, given, ROW_ROR_8, 0b1111, 0b0011, false);
}
#endif

#if defined(TOPK_HAS_WGMMA)
// Keeps the compiler from moving any use of the accumulators across the instruction beside this.
template <bool KEEPS, u32 COUNT> TOPK_DEVICE void pin(Mma::C (&c)[COUNT]) {
    TOPK_UNROLL
    for (u32 i = 0; i < COUNT; ++i) {
        if constexpr (KEEPS)
            asm volatile("" : TOPK_C("+f", c[i]));
        else
            asm volatile("" : TOPK_C("=f", c[i]));
    }
}

template <bool ADDS, u32 COUNT> TOPK_DEVICE void wgmma_fence(Mma::C (&c)[COUNT]) {
    pin<ADDS>(c);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

TOPK_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <u32 LATER = 0, u32 COUNT> TOPK_DEVICE void wgmma_wait(Mma::C (&c)[COUNT]) {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(LATER) : "memory");
    pin<true>(c);
}

// clang-format off
#define TOPK_2C(i) TOPK_C("+f", c[i]), TOPK_C("+f", c[i + 1])
#define TOPK_6C(i) TOPK_2C(i), TOPK_2C(i + 2), TOPK_2C(i + 4)
// The operands from %n0 to %n9.
#define TOPK_TEN(n) "%" #n "0, %" #n "1, %" #n "2, %" #n "3, %" #n "4, %" #n "5, %" #n "6, %" #n "7, %" #n "8, %" #n "9, "
#define TOPK_WGMMA(n) "wgmma.mma_async.sync.aligned.m64n" #n "k16.f32.f16.f16 {" TOPK_TEN() TOPK_TEN(1)

template <bool ADDS> TOPK_DEVICE void wgmma(Mma::C (&c)[6], const Mma::A& a, MatrixDescriptor b) {
    asm volatile(TOPK_WGMMA(48) "%20, %21, %22, %23}, {%24, %25, %26, %27}, %28, %29, 1, 1, 0;"
                 : TOPK_6C(0) : TOPK_A(a), "l"(b.bits), "n"(ADDS ? 1 : 0));
}

template <bool ADDS> TOPK_DEVICE void wgmma(Mma::C (&c)[8], const Mma::A& a, MatrixDescriptor b) {
    asm volatile(TOPK_WGMMA(64) TOPK_TEN(2) "%30, %31}, {%32, %33, %34, %35}, %36, %37, 1, 1, 0;"
                 : TOPK_6C(0), TOPK_2C(6) : TOPK_A(a), "l"(b.bits), "n"(ADDS ? 1 : 0));
}

template <bool TRANSPOSED> TOPK_DEVICE void wgmma_shared(Mma::C (&c)[6], MatrixDescriptor a, MatrixDescriptor b) {
    asm volatile(TOPK_WGMMA(48) "%20, %21, %22, %23}, %24, %25, 1, 1, 1, 0, %26;"
                 : TOPK_6C(0) : "l"(a.bits), "l"(b.bits), "n"(TRANSPOSED ? 1 : 0));
}

template <bool TRANSPOSED> TOPK_DEVICE void wgmma_shared(Mma::C (&c)[32], MatrixDescriptor a, MatrixDescriptor b) {
    asm volatile(TOPK_WGMMA(256) TOPK_TEN(2) TOPK_TEN(3) TOPK_TEN(4) TOPK_TEN(5) TOPK_TEN(6) TOPK_TEN(7) TOPK_TEN(8)
                 TOPK_TEN(9) TOPK_TEN(10) TOPK_TEN(11) "%120, %121, %122, %123, %124, %125, %126, %127}, "
                 "%128, %129, 1, 1, 1, 0, %130;"
                 : TOPK_6C(0), TOPK_6C(6), TOPK_6C(12), TOPK_6C(18), TOPK_6C(24), TOPK_2C(30)
                 : "l"(a.bits), "l"(b.bits), "n"(TRANSPOSED ? 1 : 0));
}
// clang-format on
#endif

} // namespace
} // namespace ggml_topk
