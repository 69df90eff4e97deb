// A key for each lane of a warp, as halves in its registers: the A fragments of two rows of MMAs.
//
// Each lane names one key, and a row group holds all four that it named, a quarter of each in a lane. A dot
// product does not care about the order of its terms, so a lane takes the quarter that is easiest to load,
// and the heads are stored to match. A key of 256 values counts as two: peers 2 and 3 name the second halves
// of the keys of peers 0 and 1.
#pragma once

#include "../platform/wgmma.h"
#include "../primitives/products.h"
#include "group.h"

namespace ggml_topk {
namespace {

static_assert(Mma::PEERS == 4, "a lane holds a quarter of a key");
static_assert(Mma::ROWS == 2, "two A fragments hold a row group's four keys");
static_assert(Mma::PAIRS == 2 && Mma::K == 16, "an octet of a lane's quarter fills two steps along K");
constexpr u32 KEY_STEPS = 8 * OCTETS / Mma::K;

// A quantised block whose scale and minimum are under 256 holds nothing too large for a half.
constexpr u32 HALF_256 = 0x5c00, HALF_256TH = 0x1c00;

// The power of two that brings a vector's largest magnitude to between 1 and 2^15, where halves keep the
// precision of its other values. It is 1 for a vector that is there already.
struct Scaling {
    float into_range, back;

    TOPK_DEVICE explicit Scaling(float largest) {
        const u32 exponent = most(bits_of(largest) >> 23, 1u), target = least(most(exponent, 127u), 141u);
        into_range = float_from((127 + target - exponent) << 23);
        back = float_from((127 + exponent - target) << 23);
    }
};

// Whether a lane's quarter is four consecutive octets, and not every fourth.
TOPK_DEVICE bool is_blocked(KeyType type) {
    return type != KeyType::f32 && type != KeyType::f16 && type != KeyType::bf16;
}

// Which of a tile's keys a lane names. Neighbouring row groups have neighbouring keys, which load best.
TOPK_DEVICE u32 place_of(u32 lane) { return Mma::peer(lane) * Mma::ROW_GROUPS + Mma::row_group(lane); }

class KeyTile {
public:
    Products::Operand a[2][KEY_STEPS];
    // What the weighted sums of this lane's key are multiplied by.
    float factor;

    TOPK_DEVICE void load(const Group& group, Place place) {
        const i64 offset = group.key_offset(place) + half_offset(group, peer_index());
        const char* keys[4];
        TOPK_UNROLL
        for (u32 key = 0; key < 4; ++key)
            keys[key] = group.keys() + i64(warp_read_wide(offset, lane_of_peer(key)));
        factor = group.key_scale(place);
        load<true>(group, keys);
    }

    // From shared memory, where `row(lane)` is the key that a lane names.
    template <class Row> TOPK_DEVICE void load_staged(const Group& group, Row row, float scale) {
        const char* keys[4];
        TOPK_UNROLL
        for (u32 key = 0; key < 4; ++key) keys[key] = row(lane_of_peer(key)) + half_offset(group, key);
        factor = scale;
        load<false>(group, keys);
    }

private:
    using Fragments = Mma::A[2][KEY_STEPS];

    template <bool GLOBAL> TOPK_DEVICE void load(const Group& group, const char* const (&keys)[4]) {
        const auto fill = [&](Fragments& to) TOPK_INLINE {
            with_key_type(group.call.form.keys.kind,
                          [&](auto type) TOPK_INLINE { load<GLOBAL>(to, group, keys, type); });
        };
        make_operands(a, fill);
    }

    // NVIDIA's operands are the fragments themselves.
    template <class Fill> TOPK_DEVICE static void make_operands(Fragments& operands, Fill fill) {
        fill(operands);
    }
    template <class Operand, class Fill>
    TOPK_DEVICE static void make_operands(Operand (&operands)[2][KEY_STEPS], Fill fill) {
        Fragments all = {};
        fill(all);
        TOPK_UNROLL
        for (u32 i = 0; i < 2 * KEY_STEPS; ++i) operands[i % 2][i / 2] = Products::operand(all[i % 2][i / 2]);
    }

    TOPK_DEVICE static u32 half_offset(const Group& group, u32 key) {
        return group.is_wide() && key >= 2 ? group.call.form.keys.bytes / 2 : 0;
    }

    TOPK_DEVICE static void set(Fragments& to, u32 key, u32 octet, const Vec128& halves) {
        // MFMA takes them as they are. Unless they are opaque, clang makes vectors that overlap, and keeps
        // them in memory.
        TOPK_UNROLL
        for (u32 i = 0; i < 4; ++i)
            to[key / 2][2 * octet + i / 2].pairs[i % 2][key % 2] =
                mma_kind() == MmaKind::cdna ? opaque(halves.word[i]) : halves.word[i];
    }

    // A key of 64 values is padded with zeros.
    TOPK_DEVICE static Vec128 load_vector(const Group& group, const char* key, u32 octet, u32 vectors = 1,
                                          u32 vector = 0) {
        const Vec128* address =
            reinterpret_cast<const Vec128*>(key) + (4 * octet + peer_index()) * vectors + vector;
        return octet >= 2 && group.is_narrow() ? Vec128{} : *address;
    }

    template <bool GLOBAL>
    TOPK_DEVICE void load(Fragments& to, const Group& group, const char* const (&keys)[4], Plain<F16>) {
        const auto load_octets = [&](u32 count) {
            TOPK_UNROLL
            for (u32 i = 0; i < 16; ++i) {
                const Vec128* octet = reinterpret_cast<const Vec128*>(keys[i / 4]) + i % 4 * 4 + peer_index();
                Vec128 halves = i % 4 >= count ? Vec128{} : GLOBAL ? load_once(octet) : *octet;
                // NVIDIA's MMA wants the words in other registers than the load. Multiplying by one moves
                // them now, and not before every MMA.
                if (has_nvidia_mma() && !HAS_WGMMA)
                    for (u32& pair : halves.word) pair = fma_halves(pair, 0x3c00 * TWICE, MINUS_ZEROS);
                set(to, i / 4, i % 4, halves);
            }
        };
        group.is_narrow() ? load_octets(2) : load_octets(4);
    }

    // These types have more range than a half. If a key turns out to need scaling, the tile is read again.
    template <bool GLOBAL, class Type>
    TOPK_DEVICE void load(Fragments& to, const Group& group, const char* const (&keys)[4], Plain<Type>) {
        constexpr u32 CELLS = Vector<Type>::CELLS, VECTORS = 8 / CELLS;
        Scaling own(1);
        TOPK_NO_UNROLL
        for (bool measured = false;; measured = true) {
            float largest[4] = {};
            TOPK_UNROLL
            for (u32 key = 0; key < 4; ++key) {
                const float into_range = float_from(warp_read(bits_of(own.into_range), lane_of_peer(key)));
                TOPK_UNROLL
                for (u32 octet = 0; octet < 4; ++octet) {
                    const Vector<Type> stored[2] = {
                        {load_vector(group, keys[key], octet, VECTORS)},
                        {load_vector(group, keys[key], octet, VECTORS, VECTORS - 1)}};
                    Octet scaled;
                    TOPK_UNROLL
                    for (u32 i = 0; i < 8; ++i) {
                        largest[key] = fmaxf(largest[key], fabsf(stored[i / CELLS][i % CELLS]));
                        scaled.value[i] = stored[i / CELLS][i % CELLS] * into_range;
                    }
                    set(to, key, octet, scaled.halves());
                }
            }
            if (measured) break;
            const float whole = peer_scatter(2, peer_scatter(1, largest[0], largest[1], Max{}),
                                             peer_scatter(1, largest[2], largest[3], Max{}), Max{});
            own = Scaling(group.is_wide() ? fmaxf(whole, peer_read_xor(whole, 2)) : whole);
            if (!warp_ballot(own.back != 1)) break;
        }
        factor *= own.back;
    }

    template <bool GLOBAL>
    TOPK_DEVICE void load(Fragments& to, const Group& group, const char* const (&keys)[4], F8E4m3) {
        u64 stored[4][4];
        TOPK_UNROLL
        for (u32 i = 0; i < 16; ++i)
            stored[i / 4][i % 4] =
                is_padding(group) ? 0 : reinterpret_cast<const u64*>(keys[i / 4])[4 * peer_index() + i % 4];
        TOPK_UNROLL
        for (u32 i = 0; i < 16; ++i)
            set(to, i / 4, i % 4, F8E4m3::halves(reinterpret_cast<const char*>(stored[i / 4]), i % 4));
    }

    template <bool GLOBAL, u32 BITS, bool HAS_MINIMUM, bool UNEVEN>
    TOPK_DEVICE void load(Fragments& to, const Group& group, const char* const (&keys)[4],
                          Quantised<BITS, HAS_MINIMUM, UNEVEN> type) {
        constexpr u32 BYTES = type.BYTES, WORDS = (BYTES + 2) / 4, NUMBERS = HAS_MINIMUM ? 2 : 1;
        u32 words[4][WORDS + 1] = {};
        load_blocks<BYTES>(group, keys, words);
        u16 blocks[4][2 * WORDS];
        u32 large = 0; // a bit for each key whose values might overflow
        TOPK_UNROLL
        for (u32 key = 0; key < 4; ++key) {
            TOPK_UNROLL
            for (u32 i = 0; i < WORDS; ++i) {
                const u32 word = BYTES % 4 ? select_bytes(words[key][i], words[key][i + 1],
                                                          peer_index() % 2 ? 0x5432 : 0x3210)
                                           : words[key][i];
                blocks[key][2 * i] = u16(word);
                blocks[key][2 * i + 1] = u16(word >> 16);
            }
            TOPK_UNROLL
            for (u32 i = 0; i < NUMBERS; ++i) large |= u32((blocks[key][i] & 0x7fff) >= HALF_256) << key;
        }
        if (TOPK_RARELY(warp_ballot(large))) {
            large |= warp_read(large, lane_of_peer(peer_index() ^ 1));
            large |= warp_read(large, lane_of_peer(peer_index() ^ 2));
            if (group.is_wide()) large |= large << 2 | large >> 2;
            if (large >> peer_index() & 1) factor *= 256;
            TOPK_UNROLL
            for (u32 i = 0; i < 4 * NUMBERS; ++i)
                if (large >> i % 4 & 1)
                    blocks[i % 4][i / 4] = u16(fma_halves(blocks[i % 4][i / 4], HALF_256TH, 0));
        }
        TOPK_UNROLL
        for (u32 i = 0; i < 16; ++i)
            set(to, i / 4, i % 4, type.halves(reinterpret_cast<const char*>(blocks[i / 4]), i % 4));
    }

    TOPK_DEVICE static bool is_padding(const Group& group) { return peer_index() >= 2 && group.is_narrow(); }

    // The aligned words that cover this lane's block of each key.
    template <u32 BYTES, u32 ROOM>
    TOPK_DEVICE static void load_blocks(const Group& group, const char* const (&keys)[4],
                                        u32 (&words)[4][ROOM]) {
        // The commonest type is worth wider loads, which cover its blocks without passing the key's end.
        if constexpr (BYTES == 34) {
            if (!group.is_narrow()) {
                TOPK_UNROLL
                for (u32 i = 0; i < 20; ++i) {
                    const u64 both = reinterpret_cast<const u64*>(keys[i / 5])[4 * peer_index() + i % 5];
                    words[i / 5][i % 5 * 2] = u32(both);
                    words[i / 5][i % 5 * 2 + 1] = u32(both >> 32);
                }
                TOPK_UNROLL
                for (u32 i = 0; i < 36; ++i)
                    words[i / 9][i % 9] = peer_index() >= 2 ? words[i / 9][i % 9 + 1] : words[i / 9][i % 9];
                return;
            }
        }
        if (is_padding(group)) return;
        TOPK_UNROLL
        for (u32 i = 0; i < 4 * (ROOM - 1); ++i)
            words[i % 4][i / 4] = reinterpret_cast<const u32*>(keys[i % 4])[peer_index() * BYTES / 4 + i / 4];
    }
};

} // namespace
} // namespace ggml_topk
