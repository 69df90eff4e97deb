// A warp's two matrix products, of A in its registers and B in a swizzled tile. `Products` has them in the
// instructions of the card, which the kernels need not know.
#pragma once

#include "../platform/mma.h"
#include "fma.h"

namespace ggml_topk {
namespace {

template <class Instruction> struct MmaProducts {
    using Operand = typename Instruction::Operand;

    // A fragment of A, ready for `by_rows`.
    TOPK_DEVICE static Operand operand(const Mma::A& a) { return Instruction::operand(a); }

    // Adds to each `c[i]` the dot products of the operands `a(i, step)` with the tile's rows. Those have
    // STRIDE steps along K from one of A's to the next.
    template <u32 STEPS, u32 STRIDE, u32 AS, u32 COUNT, class A, u32 SIZE>
    TOPK_DEVICE static void by_rows(Mma::C (&c)[AS][COUNT], A a, TileView<SIZE> tile) {
        TOPK_UNROLL
        for (auto& fragments : c) rearrange(fragments);
        TOPK_UNROLL
        for (u32 step = 0; step < STEPS; ++step) {
            TOPK_UNROLL
            for (u32 j = 0; j < COUNT; j += 2) {
                const auto b = Instruction::template load_b<false>(tile, Mma::N * j, 2 * step * STRIDE);
                TOPK_UNROLL
                for (u32 i = 0; i < AS; ++i) Instruction::multiply(c[i] + j, a(i, step), b);
                if ((step * COUNT + j) % 4 == 2) schedule_barrier();
            }
        }
        TOPK_UNROLL
        for (auto& fragments : c) rearrange(fragments);
    }

    // Adds to `c` the dot products of `a` with the tile's columns.
    template <u32 COUNT, u32 STEPS, u32 SIZE>
    TOPK_DEVICE static void by_columns(Mma::C (&c)[COUNT], const Mma::A (&a)[STEPS], TileView<SIZE> tile) {
        rearrange(c);
        TOPK_UNROLL
        for (u32 step = 0; step < STEPS; ++step) {
            const Operand own = operand(a[step]);
            TOPK_UNROLL
            for (u32 j = 0; j < COUNT; j += 2) {
                Instruction::multiply(c + j, own, Instruction::template load_b<true>(tile, Mma::K * step, j));
                schedule_barrier();
            }
        }
        rearrange(c);
    }

private:
    template <u32 COUNT> TOPK_DEVICE static void rearrange(Mma::C (&c)[COUNT]) {
        TOPK_UNROLL
        for (u32 j = 0; j < COUNT; j += 2) Instruction::rearrange(c + j);
    }
};

#if defined(TOPK_EMULATED_WARP)
// The emulator's card is known only when it runs, so its operands stay fragments until they are multiplied.
struct Products {
    using Operand = Mma::A;

    static Operand operand(const Mma::A& a) { return a; }

    template <u32 STEPS, u32 STRIDE, u32 AS, u32 COUNT, class A, u32 SIZE>
    static void by_rows(Mma::C (&c)[AS][COUNT], A a, TileView<SIZE> tile) {
        with_card([&]<class Card>(Card) {
            typename Card::Operand all[AS][STEPS];
            for (u32 i = 0; i < AS * STEPS; ++i)
                all[i / STEPS][i % STEPS] = Card::operand(a(i / STEPS, i % STEPS));
            Card::template by_rows<STEPS, STRIDE>(c, [&](u32 i, u32 step) { return all[i][step]; }, tile);
        });
    }

    static void by_columns(auto& c, const auto& a, auto tile) {
        with_card([&](auto card) { card.by_columns(c, a, tile); });
    }

private:
    static void with_card(auto use) {
        if (mma_kind() == MmaKind::none) return use(FmaProducts{});
#if TOPK_EMULATED_WARP == 32
        if (mma_kind() == MmaKind::rdna3) return use(MmaProducts<AmdMma<4>>{});
        if (mma_kind() == MmaKind::rdna4) return use(MmaProducts<AmdMma<2>>{});
        use(MmaProducts<NvidiaMma>{});
#else
        use(MmaProducts<AmdMma<1>>{});
#endif
    }
};
#elif defined(TOPK_HAS_NVIDIA_MMA)
using Products = MmaProducts<NvidiaMma>;
#elif defined(TOPK_HAS_AMD_MMA)
using Products = MmaProducts<AmdMma<TOPK_HAS_AMD_MMA>>;
#else
using Products = FmaProducts;
#endif

} // namespace
} // namespace ggml_topk
