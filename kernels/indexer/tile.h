// A warp's 32 keys, as halves in its registers: the left operands of two products.
//
// Each lane names one key, and its quad holds all four that it named, a quarter of each in a lane. A sum does
// not care about the order of its terms, so a lane takes the quarter that is easiest to load, and the heads
// are stored to match. A key of 256 values counts as two: lanes 2 and 3 of a quad name the second halves of
// the keys of lanes 0 and 1.
#pragma once

#include "halves.h"

namespace ggml_topk {
namespace {

// Two lanes that are `bit` apart have a `low` and a `high` each. The first combines the lows, and the second
// the highs.
template <class Combine> TOPK_DEVICE float trade(u32 bit, float low, float high, Combine combine) {
    const bool second = lane_index() & bit;
    return combine(second ? high : low, warp_read_across(second ? low : high, bit));
}

TOPK_DEVICE i64 warp_read_offset(i64 offset, u32 lane) {
    return i64(u64(warp_read(u32(offset >> 32), lane)) << 32 | warp_read(u32(offset), lane));
}

// Whether a lane's quarter is four consecutive octets, and not every fourth.
TOPK_DEVICE bool is_blocked(KeyType type) {
    return type != KeyType::f32 && type != KeyType::f16 && type != KeyType::bf16;
}

class KeyTile {
public:
    Quad left[2][8];
    // What the weighted sums of this lane's key are multiplied by.
    float factor;

    TOPK_DEVICE void load(const Group& group, Group::Place place) {
        const i64 offset = group.key_offset(place) + half_offset(group, quarter());
        const char* keys[4];
        TOPK_UNROLL
        for (u32 key = 0; key < 4; ++key)
            keys[key] = group.keys() + warp_read_offset(offset, (lane_index() & ~3u) + key);
        factor = group.key_scale(place);
        with_key_type(group.call.form.key_type,
                      [&](auto type) TOPK_INLINE { load<true>(group, keys, type); });
    }

    // From shared memory, where `row(lane)` is the key that a lane names.
    template <class Row> TOPK_DEVICE void load_staged(const Group& group, Row row, float scale) {
        const char* keys[4];
        TOPK_UNROLL
        for (u32 key = 0; key < 4; ++key)
            keys[key] = row((lane_index() & ~3u) + key) + half_offset(group, key);
        factor = scale;
        with_key_type(group.call.form.key_type,
                      [&](auto type) TOPK_INLINE { load<false>(group, keys, type); });
    }

private:
    TOPK_DEVICE static u32 half_offset(const Group& group, u32 key) {
        return group.is_wide() && key >= 2 ? group.call.form.key_bytes / 2 : 0;
    }

    TOPK_DEVICE static u32 quarter() { return lane_index() % 4; }

    TOPK_DEVICE void set(u32 key, u32 octet, const Quad& halves) {
        TOPK_UNROLL
        for (u32 i = 0; i < 4; ++i)
            left[key / 2][2 * octet + i / 2].word[i % 2 * 2 + key % 2] = halves.word[i];
    }

    // A key of 64 values is padded with zeros.
    TOPK_DEVICE static Quad load_vector(const Group& group, const char* key, u32 octet, u32 vectors = 1,
                                        u32 vector = 0) {
        const Quad* address = reinterpret_cast<const Quad*>(key) + (4 * octet + quarter()) * vectors + vector;
        return octet >= 2 && group.is_narrow() ? Quad{} : *address;
    }

    template <bool GLOBAL>
    TOPK_DEVICE void load(const Group& group, const char* const (&keys)[4], Plain<F16>) {
        const auto load_octets = [&](u32 count) {
            TOPK_UNROLL
            for (u32 i = 0; i < 16; ++i) {
                const Quad* octet = reinterpret_cast<const Quad*>(keys[i / 4]) + i % 4 * 4 + quarter();
                Quad halves = i % 4 >= count ? Quad{} : GLOBAL ? load_once(octet) : *octet;
                // A product wants the words in other registers than the load. Multiplying by one moves them
                // now, and not before every product.
                if (!HAS_WARPGROUPS)
                    for (u32& pair : halves.word) pair = fma_halves(pair, 0x3c00 * TWICE, MINUS_ZEROS);
                set(i / 4, i % 4, halves);
            }
        };
        group.is_narrow() ? load_octets(2) : load_octets(4);
    }

    // These types have more range than a half. If a key turns out to need scaling, the tile is read again.
    template <bool GLOBAL, class Type>
    TOPK_DEVICE void load(const Group& group, const char* const (&keys)[4], Plain<Type>) {
        constexpr u32 CELLS = Vector<Type>::CELLS, VECTORS = 8 / CELLS;
        Scaling own(1);
        TOPK_NO_UNROLL
        for (bool measured = false;; measured = true) {
            float largest[4] = {};
            TOPK_UNROLL
            for (u32 key = 0; key < 4; ++key) {
                const float into_range =
                    float_from(warp_read(bits_of(own.into_range), (lane_index() & ~3u) + key));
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
                    set(key, octet, scaled.halves());
                }
            }
            if (measured) break;
            const auto larger = [](float a, float b) { return fmaxf(a, b); };
            const float whole = trade(2, trade(1, largest[0], largest[1], larger),
                                      trade(1, largest[2], largest[3], larger), larger);
            own = Scaling(group.is_wide() ? fmaxf(whole, warp_read_across(whole, 2)) : whole);
            if (!warp_ballot(own.back != 1)) break;
        }
        factor *= own.back;
    }

    template <bool GLOBAL> TOPK_DEVICE void load(const Group& group, const char* const (&keys)[4], F8E4m3) {
        u64 stored[4][4];
        TOPK_UNROLL
        for (u32 i = 0; i < 16; ++i)
            stored[i / 4][i % 4] =
                is_padding(group) ? 0 : reinterpret_cast<const u64*>(keys[i / 4])[4 * quarter() + i % 4];
        TOPK_UNROLL
        for (u32 i = 0; i < 16; ++i)
            set(i / 4, i % 4, F8E4m3::halves(reinterpret_cast<const char*>(stored[i / 4]), i % 4));
    }

    template <bool GLOBAL, u32 BITS, bool HAS_MINIMUM, bool UNEVEN>
    TOPK_DEVICE void load(const Group& group, const char* const (&keys)[4],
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
                                                          quarter() % 2 ? 0x5432 : 0x3210)
                                           : words[key][i];
                blocks[key][2 * i] = u16(word);
                blocks[key][2 * i + 1] = u16(word >> 16);
            }
            TOPK_UNROLL
            for (u32 i = 0; i < NUMBERS; ++i) large |= u32((blocks[key][i] & 0x7fff) >= HALF_256) << key;
        }
        if (TOPK_RARELY(warp_ballot(large))) {
            large |= warp_read(large, lane_index() ^ 1);
            large |= warp_read(large, lane_index() ^ 2);
            if (group.is_wide()) large |= large << 2 | large >> 2;
            if (large >> quarter() & 1) factor *= 256;
            TOPK_UNROLL
            for (u32 i = 0; i < 4 * NUMBERS; ++i)
                if (large >> i % 4 & 1)
                    blocks[i % 4][i / 4] = u16(fma_halves(blocks[i % 4][i / 4], HALF_256TH, 0));
        }
        TOPK_UNROLL
        for (u32 i = 0; i < 16; ++i)
            set(i / 4, i % 4, type.halves(reinterpret_cast<const char*>(blocks[i / 4]), i % 4));
    }

    TOPK_DEVICE static bool is_padding(const Group& group) { return quarter() >= 2 && group.is_narrow(); }

    // The aligned words that cover this lane's block of each key.
    template <u32 BYTES, u32 ROOM>
    TOPK_DEVICE static void load_blocks(const Group& group, const char* const (&keys)[4],
                                        u32 (&words)[4][ROOM]) {
        // The commonest type is worth wider loads, which cover its blocks without passing the key's end.
        if constexpr (BYTES == 34) {
            if (!group.is_narrow()) {
                TOPK_UNROLL
                for (u32 i = 0; i < 20; ++i) {
                    const u64 both = reinterpret_cast<const u64*>(keys[i / 5])[4 * quarter() + i % 5];
                    words[i / 5][i % 5 * 2] = u32(both);
                    words[i / 5][i % 5 * 2 + 1] = u32(both >> 32);
                }
                TOPK_UNROLL
                for (u32 i = 0; i < 36; ++i)
                    words[i / 9][i % 9] = quarter() >= 2 ? words[i / 9][i % 9 + 1] : words[i / 9][i % 9];
                return;
            }
        }
        if (is_padding(group)) return;
        TOPK_UNROLL
        for (u32 i = 0; i < 4 * (ROOM - 1); ++i)
            words[i % 4][i / 4] = reinterpret_cast<const u32*>(keys[i % 4])[quarter() * BYTES / 4 + i / 4];
    }
};

} // namespace
} // namespace ggml_topk
