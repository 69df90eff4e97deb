// Reads rows of a KV cache of any type, eight numbers at a time: `at` gives floats, and `halves` gives what
// an MMA takes. A type's CHUNK_BYTES hold 64 numbers.
#pragma once

#include "row.h"

#include <type_traits>

namespace ggml_topk {
namespace {

struct Octet {
    float value[8];

    TOPK_DEVICE Vec128 halves() const {
        return {pack_halves(value[0], value[1]), pack_halves(value[2], value[3]),
                pack_halves(value[4], value[5]), pack_halves(value[6], value[7])};
    }
};

// The same half twice.
constexpr u32 TWICE = 0x10001, MINUS_ZEROS = 0x8000 * TWICE;

template <class Type> struct Plain {
    static constexpr u32 CHUNK_BYTES = 64 * sizeof(typename Type::Cell);

    TOPK_DEVICE static Octet at(const char* values, u32 octet) {
        constexpr u32 CELLS = Vector<Type>::CELLS;
        const Vector<Type>* vectors = reinterpret_cast<const Vector<Type>*>(values) + octet * (8 / CELLS);
        const Vector<Type> both[2] = {vectors[0], vectors[7 / CELLS]};
        Octet result;
        TOPK_UNROLL
        for (u32 i = 0; i < 8; ++i) result.value[i] = both[i / CELLS][i % CELLS];
        return result;
    }

    TOPK_DEVICE static Vec128 halves(const char* values, u32 octet) { return at(values, octet).halves(); }
};

template <> TOPK_DEVICE Vec128 Plain<F16>::halves(const char* values, u32 octet) {
    return reinterpret_cast<const Vec128*>(values)[octet];
}

// In the same places of a half, its bits mean 1 / 256 of its value, subnormals included.
struct F8E4m3 {
    static constexpr u32 CHUNK_BYTES = 64;

    TOPK_DEVICE static Octet at(const char* values, u32 octet) {
        const u64 bytes = reinterpret_cast<const u64*>(values)[octet];
        Octet result;
        TOPK_UNROLL
        for (u32 i = 0; i < 8; ++i)
            result.value[i] = 256 * float_from_half(u16(shrunk(bytes, i / 2) >> i % 2 * 16));
        return result;
    }

    TOPK_DEVICE static Vec128 halves(const char* values, u32 octet) {
        const u64 bytes = reinterpret_cast<const u64*>(values)[octet];
        Vec128 result;
        TOPK_UNROLL
        for (u32 pair = 0; pair < 4; ++pair)
            result.word[pair] = fma_halves(shrunk(bytes, pair), 0x5c00 * TWICE, MINUS_ZEROS);
        return result;
    }

private:
    TOPK_DEVICE static u32 shrunk(u64 bytes, u32 pair) {
        const u32 both = select_bytes(u32(bytes >> pair / 2 * 32), 0, pair % 2 ? 0x3424 : 0x1404),
                  magnitudes = both >> 1 & 0x3f80 * TWICE;
        // Only the largest magnitude, which means NaN, carries into the exponent's top bit.
        return (both & MINUS_ZEROS) | magnitudes | ((magnitudes + 0x80 * TWICE) & 0x4000 * TWICE);
    }
};

// A block of 32 numbers has a scale, perhaps a minimum, perhaps a word of fifth bits, and then its levels: a
// byte each, or the low and then the high nibbles of 16 bytes. It is aligned to two bytes only. If UNEVEN,
// each nibble stands for a level of `iq4_nl`.
template <u32 BITS, bool HAS_MINIMUM, bool UNEVEN = false> struct Quantised {
    static constexpr u32 FIFTHS = HAS_MINIMUM ? 4 : 2, LEVELS = FIFTHS + (BITS == 5 ? 4 : 0);
    static constexpr u32 BYTES = FIFTHS + 4 * BITS, CHUNK_BYTES = 2 * BYTES;
    // The level that means zero.
    static constexpr u32 ZERO = HAS_MINIMUM ? 0 : UNEVEN ? 128 : 1 << (BITS - 1);

    TOPK_DEVICE static Octet at(const char* key, u32 octet) {
        const Header header(key + octet / 4 * BYTES);
        const float scale = float_from_half(u16(header.scales));
        const float minimum = HAS_MINIMUM ? float_from_half(u16(header.minimums)) : scale * -float(ZERO);
        Octet result;
        TOPK_UNROLL
        for (u32 four = 0; four < 2; ++four) {
            const u32 bytes = header.levels(octet % 4, four, level_word(key, octet, four));
            TOPK_UNROLL
            for (u32 i = 0; i < 4; ++i) {
                // A GPU converts an integer far more slowly than it subtracts.
                const float level = float_from(bits_of(0x1p23f) | (bytes >> 8 * i & 255)) - 0x1p23f;
                result.value[4 * four + i] = fmaf(scale, level, minimum);
            }
        }
        return result;
    }

    TOPK_DEVICE static Vec128 halves(const char* key, u32 octet) {
        return Header(key + octet / 4 * BYTES)
            .halves(octet % 4, level_word(key, octet, 0), level_word(key, octet, 1));
    }

    // Calls `put(octet, halves)` for the four octets of a block, in a key that is aligned to four bytes. It
    // loads whole words, and each only once.
    template <class Put> TOPK_DEVICE static void each_octet(const char* key, u32 block, Put put) {
        constexpr u32 WORDS = BITS == 8 ? 8 : 4;
        const Header header(key + block * BYTES);
        const u32 start = block * BYTES + LEVELS;
        const bool straddles = BYTES % 4 && start % 4;
        const u32* const aligned = reinterpret_cast<const u32*>(key + start / 4 * 4);
        u32 words[WORDS + 1];
        TOPK_UNROLL
        for (u32 i = 0; i <= WORDS; ++i) words[i] = i < WORDS || straddles ? aligned[i] : 0;
        const auto word = [&](u32 i) {
            return straddles ? select_bytes(words[i % WORDS], words[i % WORDS + 1], 0x5432)
                             : words[i % WORDS];
        };
        TOPK_UNROLL
        for (u32 octet = 0; octet < 4; ++octet)
            put(octet, header.halves(octet, word(2 * octet), word(2 * octet + 1)));
    }

private:
    // What precedes a block's levels.
    struct Header {
        u32 scales, minimums, fifths;

        TOPK_DEVICE explicit Header(const char* block)
            : scales(half(block, 0) * TWICE), minimums(HAS_MINIMUM ? half(block, 2) * TWICE : MINUS_ZEROS),
              fifths(BITS == 5 ? half(block, FIFTHS) | half(block, FIFTHS + 2) << 16 : 0) {}

        // The first or last four levels of an octet, as unsigned bytes, from the word that holds them.
        TOPK_DEVICE u32 levels(u32 octet, u32 four, u32 word) const {
            if (BITS == 8) return word ^ 0x80808080;
            const u32 nibbles = word >> octet / 2 * 4 & 0x0f0f0f0f;
            if (UNEVEN) return uneven_levels(nibbles);
            // The product moves each of four bits to a byte of its own.
            return nibbles | ((fifths >> (8 * octet + 4 * four) & 15) * 0x02040810u & 0x10101010);
        }

        // A byte under 0x64 is the half 1024 + that byte.
        TOPK_DEVICE Vec128 halves(u32 octet, u32 first, u32 second) const {
            const u32 bytes[2] = {levels(octet, 0, first), levels(octet, 1, second)};
            Vec128 result;
            TOPK_UNROLL
            for (u32 pair = 0; pair < 4; ++pair) {
                const u32 raised = select_bytes(bytes[pair / 2], 0x64, pair % 2 ? 0x4342 : 0x4140);
                result.word[pair] =
                    fma_halves(fma_halves(raised, 0x3c00 * TWICE, (0xe400 + ZERO) * TWICE), scales, minimums);
            }
            return result;
        }
    };

    TOPK_DEVICE static u32 half(const char* block, u32 at) {
        return *reinterpret_cast<const u16*>(block + at);
    }

    TOPK_DEVICE static u32 level_word(const char* key, u32 octet, u32 four) {
        const u32 at = octet / 4 * BYTES + LEVELS + (BITS == 8 ? octet % 4 : octet % 2) * 8 + 4 * four;
        return half(key, at) | half(key, at + 2) << 16;
    }

    TOPK_DEVICE static u32 uneven_levels(u32 nibbles) {
        const u32 pairs = (nibbles | nibbles >> 4) & 0x00770077, places = pairs | pairs >> 8;
        const u32 low = select_bytes(0x3f2d1801, 0x766a5d4f, places),
                  high = select_bytes(0xa6998d81, 0xf1d9c5b5, places);
        const u32 is_high = (nibbles >> 3 & 0x01010101) * 255;
        return (low & ~is_high) | (high & is_high);
    }
};

// Calls `put(octet, halves)` for the four octets of a block of 32 numbers.
template <class Type, class Put> TOPK_DEVICE void each_octet(Type, const char* key, u32 block, Put put) {
    TOPK_UNROLL
    for (u32 octet = 0; octet < 4; ++octet) put(octet, Type::halves(key, 4 * block + octet));
}
template <u32 BITS, bool HAS_MINIMUM, bool UNEVEN, class Put>
TOPK_DEVICE void each_octet(Quantised<BITS, HAS_MINIMUM, UNEVEN> type, const char* key, u32 block, Put put) {
    type.each_octet(key, block, put);
}

// Rounds floats to a type, and stores them in vectors of up to 16 bytes, to which `to` is aligned.
template <class Type, u32 COUNT> TOPK_DEVICE void store_as(Type, void* to, const float (&values)[COUNT]) {
    constexpr u32 WORDS = COUNT * sizeof(typename Type::Cell) / 4;
    struct alignas(WORDS < 4 ? 4 * WORDS : 16) Words {
        u32 at[WORDS];
    } words;
    TOPK_UNROLL
    for (u32 i = 0; i < WORDS; ++i) {
        if constexpr (std::is_same_v<Type, F32>) words.at[i] = bits_of(values[i]);
        if constexpr (std::is_same_v<Type, F16>) words.at[i] = pack_halves(values[2 * i], values[2 * i + 1]);
        if constexpr (std::is_same_v<Type, Bf16>)
            words.at[i] = pack_bfloats(values[2 * i], values[2 * i + 1]);
    }
    *static_cast<Words*>(to) = words;
}

template <class Use> TOPK_DEVICE void with_format(Format format, Use use) {
    switch (format) {
    case Format::f32: return use(F32{});
    case Format::f16: return use(F16{});
    case Format::bf16: return use(Bf16{});
    }
}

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
    case KeyType::iq4_nl: return use(Quantised<4, false, true>{});
    }
}

} // namespace
} // namespace ggml_topk
