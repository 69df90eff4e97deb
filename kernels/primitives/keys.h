// Reads rows of a KV cache of any type, eight values at a time.
#pragma once

#include "row.h"

namespace ggml_topk {
namespace {

struct Octet {
    float value[8];
};

template <class Type> struct Plain {
    TOPK_DEVICE static Octet at(const char* values, u32 octet) {
        constexpr u32 CELLS = Vector<Type>::CELLS;
        const Vector<Type>* vectors = reinterpret_cast<const Vector<Type>*>(values) + octet * (8 / CELLS);
        const Vector<Type> both[2] = {vectors[0], vectors[7 / CELLS]};
        Octet result;
        TOPK_UNROLL
        for (u32 i = 0; i < 8; ++i) result.value[i] = both[i / CELLS][i % CELLS];
        return result;
    }
};

struct F8E4m3 {
    TOPK_DEVICE static Octet at(const char* values, u32 octet) {
        const u64 bytes = reinterpret_cast<const u64*>(values)[octet];
        Octet result;
        TOPK_UNROLL
        for (u32 i = 0; i < 8; ++i) {
            // In the same places of a half, the bits mean 1 / 256 of the value, subnormals included.
            const u32 sign = u32(bytes >> 8 * i) & 128, magnitude = u32(bytes >> 8 * i) & 127;
            result.value[i] = 256 * float_from_half(magnitude == 127 ? 0x7fff : sign << 8 | magnitude << 7);
        }
        return result;
    }
};

// A block of 32 values has a scale, perhaps a minimum, perhaps a word of fifth bits, and then its levels: a
// byte each, or the low and then the high nibbles of 16 bytes. It is aligned to two bytes only.
template <u32 BITS, bool HAS_MINIMUM> struct Quantised {
    static constexpr u32 FIFTHS = HAS_MINIMUM ? 4 : 2, LEVELS = FIFTHS + (BITS == 5 ? 4 : 0);
    static constexpr u32 BYTES = FIFTHS + 4 * BITS;

    TOPK_DEVICE static Octet at(const char* key, u32 octet) {
        const auto half = [&](u32 at) { return *reinterpret_cast<const u16*>(key + octet / 4 * BYTES + at); };
        const float scale = float_from_half(half(0));
        const float minimum = HAS_MINIMUM ? float_from_half(half(2)) : scale * -float(1 << (BITS - 1));
        Octet result;
        TOPK_UNROLL
        for (u32 four = 0; four < 2; ++four) {
            const u32 first = octet % 4 * 8 + 4 * four, place = LEVELS + (BITS == 8 ? first : first % 16);
            u32 levels = half(place) | u32(half(place + 2)) << 16;
            levels = BITS == 8 ? levels ^ 0x80808080 : levels >> first / 16 * 4 & 0x0f0f0f0f;
            // The product moves each of four bits to a byte of its own.
            if (BITS == 5)
                levels |= (half(FIFTHS + first / 16 * 2) >> first % 16 & 15) * 0x02040810u & 0x10101010;
            TOPK_UNROLL
            for (u32 i = 0; i < 4; ++i) {
                // A GPU converts an integer far more slowly than it subtracts.
                const float level = float_from(bits_of(0x1p23f) | (levels >> 8 * i & 255)) - 0x1p23f;
                result.value[4 * four + i] = fmaf(scale, level, minimum);
            }
        }
        return result;
    }
};

// A block has a scale and 16 bytes of nibbles, which stand for unevenly spaced levels.
struct Iq4Nl {
    static constexpr u32 BYTES = 18;

    // Four nibbles, one in each byte, as their levels plus 128.
    TOPK_DEVICE static u32 levels_of(u32 nibbles) {
        const u32 pairs = (nibbles | nibbles >> 4) & 0x00770077, places = pairs | pairs >> 8;
        const u32 low = select_bytes(0x3f2d1801, 0x766a5d4f, places),
                  high = select_bytes(0xa6998d81, 0xf1d9c5b5, places);
        const u32 is_high = (nibbles >> 3 & 0x01010101) * 255;
        return (low & ~is_high) | (high & is_high);
    }

    TOPK_DEVICE static Octet at(const char* key, u32 octet) {
        const u16* block = reinterpret_cast<const u16*>(key + octet / 4 * BYTES);
        const float scale = float_from_half(block[0]);
        Octet result;
        TOPK_UNROLL
        for (u32 four = 0; four < 2; ++four) {
            const u16* bytes = block + 1 + octet % 2 * 4 + 2 * four;
            const u32 levels = levels_of((bytes[0] | u32(bytes[1]) << 16) >> octet % 4 / 2 * 4 & 0x0f0f0f0f);
            TOPK_UNROLL
            for (u32 i = 0; i < 4; ++i)
                result.value[4 * four + i] = scale * (float(levels >> 8 * i & 255) - 128);
        }
        return result;
    }
};

template <class Use> TOPK_DEVICE void with_key_type(KeyType type, Use use) {
    switch (type) {
    case KeyType::f32: return use(Plain<F32>{});
    case KeyType::f16: return use(Plain<F16>{});
    case KeyType::bf16: return use(Plain<Bf16>{});
    case KeyType::f8e4m3: return use(F8E4m3{});
    case KeyType::q4_0: return use(Quantised<4, false>{});
    case KeyType::q4_1: return use(Quantised<4, true>{});
    case KeyType::q5_0: return use(Quantised<5, false>{});
    case KeyType::q5_1: return use(Quantised<5, true>{});
    case KeyType::q8_0: return use(Quantised<8, false>{});
    case KeyType::iq4_nl: return use(Iq4Nl{});
    }
}

} // namespace
} // namespace ggml_topk
