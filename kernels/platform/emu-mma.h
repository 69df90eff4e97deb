// The emulator's MMA instructions.
#pragma once

#include <algorithm>
#include <deque>
#include <functional>

namespace ggml_topk {
namespace {

// sums += a x b, for a wave. Lane l has row l % 16 of A, that column of B, and that column of the sums. Each
// 16 lanes have the next share of K, and the next rows of the sums. On RDNA3 both halves of the wave have all
// of K, and take the rows in turn.
template <u32 SHARES>
TOPK_DEVICE void amd_mma(AmdSums& sums, const AmdOperand<SHARES>& a, const AmdOperand<SHARES>& b,
                         emu::Site site = {}) {
    constexpr u32 DEPTH = 4 * SHARES, COUNT = sizeof sums / sizeof(float);
    static thread_local float all[MAX_THREADS][2][DEPTH];
    const u32 thread = thread_index(), first = thread / WARP * WARP, part = thread % WARP / 16;
    for (u32 i = 0; i < 2 * DEPTH; ++i) {
        const u16 half = (i < DEPTH ? a : b).pairs[i % DEPTH / 2 / SHARES][i / 2 % SHARES] >> i % 2 * 16;
        // As gfx90a does, CDNA here takes a subnormal half for 0.
        all[thread][i / DEPTH][i % DEPTH] = SHARES == 1 && !(half & 0x7c00) ? 0 : float_from_half(half);
    }
    emu::exchange(0, site);
    for (u32 i = 0; i < COUNT; ++i) {
        const u32 row = SHARES == 4 ? 2 * i + part : part * COUNT + i;
        for (u32 k = 0; k < 16; ++k) {
            const u32 lanes = first + 16 * (SHARES == 4 ? part : k / DEPTH);
            sums.at[i] += all[lanes + row][0][k % DEPTH] * all[lanes + thread % 16][1][k % DEPTH];
        }
    }
    emu::exchange(0, site);
}

// Of two lanes that are eight apart, the lower one's `second` and the upper one's `first` change places.
TOPK_DEVICE void trade_with_eighth(u32& first, u32& second, emu::Site site = {}) {
    u32& traded = thread_index() & 8 ? first : second;
    traded = warp_read(traded, thread_index() % WARP ^ 8, site);
}

#if defined(TOPK_HAS_NVIDIA_MMA)
TOPK_DEVICE u32 shared_address(const char* pointer) { return u32(pointer - shared_memory()); }
TOPK_DEVICE u16 shared_half(u32 address) { return *reinterpret_cast<const u16*>(shared_memory() + address); }

// What a lane's fragment of C needs: its rows of A, and its columns of B.
struct LaneOperands {
    float a[Mma::ROWS][Mma::K], b[Mma::COLS][Mma::K];
};

TOPK_DEVICE LaneOperands exchange_fragments(const Mma::A& a, const Mma::B& b, emu::Site site) {
    // For each warp, the rows of A and then the columns of B.
    static thread_local float all[MAX_THREADS / WARP][Mma::M + Mma::N][Mma::K];
    auto& vectors = all[thread_index() / WARP];
    const u32 lane = thread_index() % WARP;
    const auto put = [&](u32 vector, u32 pair, u32 halves) {
        for (u32 i = 0; i < 2; ++i)
            vectors[vector][Mma::depth(lane, pair) + i] = float_from_half(u16(halves >> 16 * i));
    };
    for (u32 pair = 0; pair < Mma::PAIRS; ++pair) {
        for (u32 i = 0; i < Mma::ROWS; ++i) put(Mma::row(lane, i), pair, a.pairs[pair][i]);
        put(Mma::M + Mma::row_group(lane), pair, b.pairs[pair]);
    }
    emu::exchange(0, site);
    LaneOperands own;
    for (u32 i = 0; i < Mma::ROWS; ++i) memcpy(own.a[i], vectors[Mma::row(lane, i)], sizeof own.a[i]);
    memcpy(own.b, vectors[Mma::M + Mma::col(lane)], sizeof own.b);
    emu::exchange(0, site);
    return own;
}

TOPK_DEVICE void accumulate(Mma::C& c, const LaneOperands& own) {
    for (u32 k = 0; k < Mma::K; ++k)
        for (u32 i = 0; i < Mma::ROWS; ++i)
            for (u32 j = 0; j < Mma::COLS; ++j) c.at[i][j] += own.a[i][k] * own.b[j][k];
}

// c += a x b, for a warp.
TOPK_DEVICE void mma(Mma::C& c, const Mma::A& a, const Mma::B& b, emu::Site site = {}) {
    accumulate(c, exchange_fragments(a, b, site));
}

// Four 8 x 8 matrices of halves. Lane 8m + r names row r of matrix m. Each quad of lanes receives one row of
// each matrix, or if TRANSPOSED one column.
template <bool TRANSPOSED> TOPK_DEVICE Vec128 ldmatrix(const char* row, emu::Site site = {}) {
    const u32* rows = emu::exchange(shared_address(row), site);
    Vec128 matrices = {};
    for (u32 i = 0; i < 8; ++i) {
        const u32 quad = thread_index() % WARP / 4, along = thread_index() % 4 * 2 + i % 2;
        const u32 address = rows[i / 2 * 8 + (TRANSPOSED ? along : quad)] + 2 * (TRANSPOSED ? quad : along);
        matrices.word[i / 2] |= u32(shared_half(address)) << i % 2 * 16;
    }
    return matrices;
}

// Fills `numbers` from a row of A, or a column of B, in shared memory. They lie side by side unless
// TRANSPOSED.
template <bool TRANSPOSED = false>
TOPK_DEVICE void read_operand(MatrixDescriptor matrix, u32 vector, float (&numbers)[Mma::K]) {
    const u32 start = u16(matrix.bits) * 16, leading = u16(matrix.bits >> 16) * 16,
              stride = u16(matrix.bits >> 32) * 16;
    for (u32 k = 0; k < Mma::K; ++k) {
        const u32 row = TRANSPOSED ? k : vector, at = TRANSPOSED ? vector : k;
        const bool swizzled = matrix.bits >> 62;
        const u32 run = swizzled ? 64 : 8;
        const u32 address = start + row / 8 * stride + at / run * leading + 2 * (row % 8 * run + at % run);
        numbers[k] = float_from_half(shared_half(swizzled ? address ^ address / 128 % 8 * 16 : address));
    }
}

// Each thread's wgmmas read shared memory only when they are awaited, so that a write meanwhile shows. An
// empty one ends a group.
thread_local std::deque<std::function<void()>> pending_wgmmas[HOPPER_THREADS];

template <bool TRANSPOSED, u32 COUNT>
TOPK_DEVICE void accumulate_all(Mma::C (&c)[COUNT], LaneOperands own, MatrixDescriptor b) {
    for (u32 i = 0; i < COUNT; ++i) {
        for (u32 j = 0; j < Mma::COLS; ++j)
            read_operand<TRANSPOSED>(b, i * Mma::N + Mma::col(thread_index() % WARP) + j, own.b[j]);
        accumulate(c[i], own);
    }
}

// Starts c += a x b, or unless it ADDS c = a x b. Each warp of a warpgroup has its own 16 rows of A and C,
// and all have the same B, with a column for each of C's.
template <bool ADDS, u32 COUNT>
TOPK_DEVICE void wgmma(Mma::C (&c)[COUNT], const Mma::A& a, MatrixDescriptor b, emu::Site site = {}) {
    if (!ADDS) memset(c, 0, sizeof c);
    const LaneOperands own = exchange_fragments(a, {}, site);
    pending_wgmmas[thread_index()].push_back([&c, own, b] { accumulate_all<false>(c, own, b); });
}

// The same with A in shared memory too. It always adds.
template <bool TRANSPOSED, u32 COUNT>
TOPK_DEVICE void wgmma_shared(Mma::C (&c)[COUNT], MatrixDescriptor a, MatrixDescriptor b) {
    pending_wgmmas[thread_index()].push_back([&c, a, b] {
        LaneOperands own = {};
        for (u32 i = 0; i < Mma::ROWS; ++i)
            read_operand(a, thread_index() / WARP % 4 * Mma::M + Mma::row(thread_index() % WARP, i),
                         own.a[i]);
        accumulate_all<TRANSPOSED>(c, own, b);
    });
}

// The first comes before a group of wgmmas, and the second ends it.
template <bool ADDS, u32 COUNT> TOPK_DEVICE void wgmma_fence(Mma::C (&)[COUNT]) {}
TOPK_DEVICE void wgmma_commit() { pending_wgmmas[thread_index()].emplace_back(); }

// Waits for all groups but the LATER latest, after which these accumulators may be read.
template <u32 LATER = 0, u32 COUNT> TOPK_DEVICE void wgmma_wait(Mma::C (&)[COUNT]) {
    auto& pending = pending_wgmmas[thread_index()];
    for (auto groups = std::count(pending.begin(), pending.end(), nullptr); groups > LATER;
         pending.pop_front())
        pending.front() ? pending.front()() : void(--groups);
}
#endif

} // namespace
} // namespace ggml_topk
