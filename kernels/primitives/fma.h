// The products of `products.h` on a card with no MMA, by packed dot products or plain FMA.
#pragma once

#include "../platform/swizzle.h"
#include "peers.h"

namespace ggml_topk {
namespace {

// Two halves, in the form that is quickest to multiply.
#if defined(TOPK_HAS_DOT2)
struct HalfPair {
    u32 halves;

    TOPK_DEVICE static HalfPair of(u32 halves) { return {halves}; }
    TOPK_DEVICE void add_dot(HalfPair other, float& sum) const { sum = dot2(halves, other.halves, sum); }
};
#else
struct HalfPair {
    float low, high;

    TOPK_DEVICE static HalfPair of(u32 halves) {
        return {float_from_half(u16(halves)), float_from_half(u16(halves >> 16))};
    }
    TOPK_DEVICE void add_dot(HalfPair other, float& sum) const {
        sum = fmaf(high, other.high, fmaf(low, other.low, sum));
    }
};
#endif

// Moves each item one place to the front, and the first to the end. A loop that does this in each turn finds
// its item at the front, so it need not be unrolled for them to stay in registers. Unrolled, the loops below
// would outgrow the instruction cache.
template <class T, u32 COUNT> TOPK_DEVICE void rotate(T (&items)[COUNT]) {
    TOPK_UNROLL
    for (u32 i = 1; i < COUNT; ++i) exchange(items[i - 1], items[i]);
}

struct FmaProducts {
    struct Operand {
        HalfPair pairs[Mma::PAIRS][Mma::ROWS];
    };

    TOPK_DEVICE static Operand operand(const Mma::A& a) {
        return {{{HalfPair::of(a.pairs[0][0]), HalfPair::of(a.pairs[0][1])},
                 {HalfPair::of(a.pairs[1][0]), HalfPair::of(a.pairs[1][1])}}};
    }

    // A lane multiplies its quarter of K for a column of each peer's, and the peers then add up.
    template <u32 STEPS, u32 STRIDE, u32 AS, u32 COUNT, class A, u32 SIZE>
    TOPK_DEVICE static void by_rows(Mma::C (&c)[AS][COUNT], A a, TileView<SIZE> tile) {
        constexpr u32 ROWS = AS * Mma::ROWS;
        TOPK_NO_UNROLL
        for (u32 fragment = 0; fragment < COUNT;
             ++fragment, tile.memory += Swizzled<SIZE>::offset(Mma::N, 0)) {
            TOPK_UNROLL
            for (u32 col = 0; col < Mma::COLS; ++col) {
                float dots[ROWS][Mma::PEERS] = {};
                TOPK_UNROLL
                for (u32 i = 0; i < STEPS * Mma::PAIRS * Mma::PEERS; ++i) {
                    const u32 step = i / Mma::PEERS / Mma::PAIRS, pair = i / Mma::PEERS % Mma::PAIRS,
                              peer = i % Mma::PEERS;
                    const HalfPair b =
                        HalfPair::of(own_word(tile, peer * Mma::COLS + col, pair, 2 * step * STRIDE));
                    TOPK_UNROLL
                    for (u32 row = 0; row < ROWS; ++row)
                        a(row / Mma::ROWS, step).pairs[pair][row % Mma::ROWS].add_dot(b, dots[row][peer]);
                    if (i % 32 == 31) schedule_barrier();
                }
                TOPK_UNROLL
                for (u32 row = 0; row < ROWS; ++row) {
                    const float low = peer_scatter(1, dots[row][0], dots[row][1], Add{}),
                                high = peer_scatter(1, dots[row][2], dots[row][3], Add{});
                    c[row / Mma::ROWS][0].at[row % Mma::ROWS][col] += peer_scatter(2, low, high, Add{});
                }
            }
            TOPK_UNROLL
            for (auto& fragments : c) rotate(fragments);
        }
    }

    // A lane fetches its peers' shares of A, and multiplies all of K for its own columns.
    template <u32 COUNT, u32 STEPS, u32 SIZE>
    TOPK_DEVICE static void by_columns(Mma::C (&c)[COUNT], const Mma::A (&a)[STEPS], TileView<SIZE> tile) {
        // The columns start a run of eight octets, so from there each offset is a constant.
        tile = {tile.at(0, 0, 0, 0), 0, 0, tile.lane};
        struct Rows {
            u32 pairs[Mma::ROWS];
        } octets[STEPS * Mma::PAIRS];
        TOPK_UNROLL
        for (u32 i = 0; i < STEPS * Mma::PAIRS; ++i)
            octets[i] = {a[i / 2].pairs[i % 2][0], a[i / 2].pairs[i % 2][1]};
        TOPK_NO_UNROLL
        for (u32 i = 0; i < STEPS * Mma::PAIRS;
             ++i, rotate(octets), tile.memory += Swizzled<SIZE>::offset(8, 0)) {
            TOPK_UNROLL
            for (u32 peer = 0; peer < Mma::PEERS; ++peer) {
                const HalfPair rows[Mma::ROWS] = {
                    HalfPair::of(warp_read(octets[0].pairs[0], lane_of_peer(peer))),
                    HalfPair::of(warp_read(octets[0].pairs[1], lane_of_peer(peer)))};
                TOPK_UNROLL
                for (u32 j = 0; j < COUNT; ++j) {
                    const u32 even = own_word(tile, 2 * peer, 0, j), odd = own_word(tile, 2 * peer + 1, 0, j);
                    const HalfPair cols[Mma::COLS] = {HalfPair::of((even & 0xffff) | odd << 16),
                                                      HalfPair::of(even >> 16 | (odd & 0xffff0000))};
                    TOPK_UNROLL
                    for (u32 k = 0; k < 4; ++k) rows[k / 2].add_dot(cols[k % 2], c[j].at[k / 2][k % 2]);
                }
            }
        }
    }

private:
    static_assert(Mma::PEERS == 4 && Mma::ROWS == 2 && Mma::COLS == 2 && Mma::PAIRS == 2);

    template <u32 SIZE> TOPK_DEVICE static u32 own_word(TileView<SIZE> tile, u32 row, u32 octet, u32 octets) {
        return reinterpret_cast<const u32*>(tile.at(row, octet, 0, octets))[Mma::peer(tile.lane)];
    }
};

} // namespace
} // namespace ggml_topk
