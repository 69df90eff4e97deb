// The shape of each matrix multiply-accumulate instruction (MMA), and which numbers each lane holds for it.
//
// C (M x N, f32) += A (M x K, f16) x B (K x N, f16). A lane's share of a matrix is its fragment. Kernels know
// a layout only through the names of `Mma`, and assert whatever else they assume.
#pragma once

#include "platform.h"

namespace ggml_topk {
namespace {

// NVIDIA's mma.m16n8k16. Each warp of a wgmma has the same fragments of A and C.
struct M16N8K16 {
    static constexpr u32 M = 16, N = 8, K = 16, LANES = 32;
    // The lanes that hold the same rows of A and C are peers, and make a row group. NVIDIA's row groups are
    // its quads.
    static constexpr u32 PEERS = 4, ROW_GROUPS = LANES / PEERS, PEER_STRIDE = 1;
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

    TOPK_DEVICE static u32 row_group(u32 lane) { return lane / PEERS; }
    TOPK_DEVICE static u32 peer(u32 lane) { return lane % PEERS; }
    TOPK_DEVICE static u32 lane_of(u32 group, u32 peer) { return group * PEERS + peer; }
    // A lane's row `i`, its first column of C, and where along K its pair `i` starts.
    TOPK_DEVICE static u32 row(u32 lane, u32 i) { return row_group(lane) + ROW_GROUPS * i; }
    TOPK_DEVICE static u32 col(u32 lane) { return peer(lane) * COLS; }
    TOPK_DEVICE static u32 depth(u32 lane, u32 i) { return 2 * (peer(lane) + PEERS * i); }
};

using Mma = M16N8K16;

// Calls `visit(number, fragment, row, column)` for each number of a lane's C fragments.
template <u32 COUNT, class Visit> TOPK_DEVICE void each_number(Mma::C (&c)[COUNT], Visit visit) {
    TOPK_UNROLL
    for (u32 i = 0; i < COUNT * Mma::ROWS * Mma::COLS; ++i) {
        const u32 fragment = i / Mma::COLS / Mma::ROWS, row = i / Mma::COLS % Mma::ROWS, col = i % Mma::COLS;
        visit(c[fragment].at[row][col], fragment, row, col);
    }
}

// The B fragments of two neighbouring MMAs, which one ldmatrix loads.
struct TwoB {
    Mma::B b[2];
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
