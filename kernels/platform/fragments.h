// The matrices of a warp's multiply-accumulate (MMA), and which numbers each lane holds of them.
//
// C (M x N, f32) += A (M x K, f16) x B (K x N, f16). A lane's share of a matrix is its fragment. Kernels know
// a layout only through the names of `Mma`, and assert whatever else they assume.
#pragma once

#include "platform.h"

namespace ggml_topk {
namespace {

TOPK_DEVICE bool has_amd_mma() { return mma_kind() >= MmaKind::rdna3; }
TOPK_DEVICE bool has_nvidia_mma() { return mma_kind() != MmaKind::none && !has_amd_mma(); }
// Whether rows can be copied to shared memory with cp.async. Such a card has named barriers too.
TOPK_DEVICE bool has_cp_async() { return mma_kind() == MmaKind::ampere || mma_kind() == MmaKind::hopper; }

// In warps of 32 these are the fragments of NVIDIA's mma.m16n8k16, and of each warp of a wgmma. AMD's
// instructions have other fragments, which `mma.h` makes from these.
struct Mma {
    static constexpr u32 M = WARP / 2, N = 8, K = 16;
    // The lanes that hold the same rows of A and C are peers, and make a row group.
    static constexpr u32 PEERS = 4, ROW_GROUPS = WARP / PEERS;
    // A lane has ROWS rows. Of each it has COLS adjacent columns of C, and PAIRS pairs of halves of A.
    static constexpr u32 ROWS = M / ROW_GROUPS, COLS = N / PEERS, PAIRS = K / 2 / PEERS;

    struct A {
        u32 pairs[PAIRS][ROWS];
    };
    // Of the column that has its row group's number.
    struct B {
        u32 pairs[PAIRS];
    };
    struct C {
        float at[ROWS][COLS];
    };

    // Peers are a quad, but AMD's instructions give neighbouring rows to neighbouring lanes.
    TOPK_DEVICE static u32 row_group(u32 lane) { return has_amd_mma() ? lane % ROW_GROUPS : lane / PEERS; }
    TOPK_DEVICE static u32 peer(u32 lane) { return has_amd_mma() ? lane / ROW_GROUPS : lane % PEERS; }
    TOPK_DEVICE static u32 lane_of(u32 group, u32 peer) {
        return has_amd_mma() ? peer * ROW_GROUPS + group : group * PEERS + peer;
    }
    // A lane's row `i`, its first column of C, and where along K its pair `i` starts.
    TOPK_DEVICE static u32 row(u32 lane, u32 i) { return row_group(lane) + ROW_GROUPS * i; }
    TOPK_DEVICE static u32 col(u32 lane) { return peer(lane) * COLS; }
    TOPK_DEVICE static u32 depth(u32 lane, u32 i) { return 2 * (peer(lane) + PEERS * i); }
};

// Calls `visit(number, fragment, row, column)` for each number of a lane's C fragments.
template <u32 COUNT, class Visit> TOPK_DEVICE void each_number(Mma::C (&c)[COUNT], Visit visit) {
    TOPK_UNROLL
    for (u32 i = 0; i < COUNT * Mma::ROWS * Mma::COLS; ++i) {
        const u32 fragment = i / Mma::COLS / Mma::ROWS, row = i / Mma::COLS % Mma::ROWS, col = i % Mma::COLS;
        visit(c[fragment].at[row][col], fragment, row, col);
    }
}

// An operand of AMD's 16 x 16 x 16 instructions: of one row of A or one column of B, the pairs that SHARES
// peers have in `Mma`. That is all of them on RDNA3, half on RDNA4, and a quarter on CDNA.
template <u32 SHARES> struct AmdOperand {
    u32 pairs[Mma::PAIRS][SHARES];
};

// A lane's numbers of the result, which are all in one of its columns.
struct AmdSums {
    float at[16 * 16 / WARP];
};

// How a wgmma finds an operand in shared memory, in the instruction's own format.
struct MatrixDescriptor {
    u64 bits;

    // `leading` and `stride` are the bytes between 8 x 8 matrices along each axis, as PTX defines them.
    TOPK_DEVICE static MatrixDescriptor of(u32 address, u32 leading, u32 stride, bool swizzled) {
        return {u64(address / 16 + (leading / 16 << 16)) | u64(stride / 16) << 32 | u64(swizzled) << 62};
    }

    TOPK_DEVICE MatrixDescriptor after(u32 bytes) const { return {bits + bytes / 16}; }
};

} // namespace
} // namespace ggml_topk
