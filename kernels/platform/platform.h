// The few things that a kernel may ask of its machine. Only this folder knows which machine that is.
//
// Every lane of a warp takes part in each warp_* call, and every thread of a block in each block_* call.
#pragma once

// Fast math would flush subnormals and delete the test for NaN. nvcc's own has no macro: build/cuda.rs looks
// for it.
#if defined(__FAST_MATH__) || (defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__) || defined(_M_FP_FAST)
#error "the kernels must not be compiled with fast math"
#endif

#include "types.h"

#if defined(TOPK_EMULATED_WARP)
#include "emu.h"
#else
#include "gpu.h"
#endif
#include "min-max.h"

// TOPK_RARELY keeps an arm out of the way of the usual path. TOPK_INLINE follows the parameters of a long
// lambda, whose call would spill registers. With MSVC as its host, nvcc takes none of GNU's extensions; clang
// defines _MSC_VER on Windows too, and takes only GNU's.
#if defined(_MSC_VER) && !defined(__clang__)
#define TOPK_RARELY(condition) bool(condition)
#define TOPK_INLINE [[msvc::forceinline]]
#else
#define TOPK_RARELY(condition) __builtin_expect(bool(condition), false)
#define TOPK_INLINE __attribute__((always_inline))
#endif

// Kernel code has internal linkage: the same source is compiled into one library at several warp widths.
namespace ggml_topk {
namespace {

template <class T> TOPK_DEVICE T least(T a, T b) { return a < b ? a : b; }
template <class T> TOPK_DEVICE T most(T a, T b) { return a < b ? b : a; }

template <class T> TOPK_DEVICE void exchange(T& a, T& b) {
    const T first = a;
    a = b;
    b = first;
}

// `count` strides further on. Strides are in bytes.
template <class T> TOPK_DEVICE T* advance(T* start, i64 count, i64 stride) {
    return (T*)((const char*)start + count * stride);
}

// The item at these coordinates of a strided array.
template <class T, u32 AXES, class... Place>
TOPK_DEVICE T* item_at(T* start, const i64 (&strides)[AXES], Place... place) {
    u32 axis = 0;
    ((start = advance(start, place, strides[axis++])), ...);
    return start;
}

// `items[place]`, for an array in registers, which cannot be indexed. Its size is a power of two.
template <class T, u32 SIZE> TOPK_DEVICE T item_of(const T (&items)[SIZE], u32 place) {
    if constexpr (SIZE == 1) {
        return items[0];
    } else {
        T half[SIZE / 2];
        TOPK_UNROLL
        for (u32 i = 0; i < SIZE / 2; ++i) {
            const T even = items[2 * i], odd = items[2 * i + 1];
            half[i] = place % 2 ? odd : even;
        }
        return item_of(half, place / 2);
    }
}

// Byte i of the result is the byte of `low` and `high` that nibble i of `places` numbers, from 0 to 7.
TOPK_DEVICE u32 select_bytes(u32 low, u32 high, u32 places) {
#if defined(TOPK_CUDA) || defined(TOPK_MUSA)
    return __byte_perm(low, high, places);
#else
    // HIP's __byte_perm indexes an array, which clang keeps in 4 KB of a block's LDS.
    u32 word = 0;
    TOPK_UNROLL
    for (u32 i = 0; i < 4; ++i)
        word |= u32((u64(high) << 32 | low) >> 8 * (places >> 4 * i & 7) & 255) << 8 * i;
    return word;
#endif
}

#if !defined(TOPK_HAS_PACK_BFLOATS)
TOPK_DEVICE u32 pack_bfloats(float low, float high) {
    const auto round = [](float value) {
        return value != value ? 0x7fff : (bits_of(value) + 0x7fff + (bits_of(value) >> 16 & 1)) >> 16;
    };
    return round(low) | round(high) << 16;
}
#endif

#if !defined(TOPK_HAS_FMA_HALVES)
// a x b + c, for each half of a word.
TOPK_DEVICE u32 fma_halves(u32 a, u32 b, u32 c) {
    const auto half = [&](u32 shift) {
        return fmaf(float_from_half(u16(a >> shift)), float_from_half(u16(b >> shift)),
                    float_from_half(u16(c >> shift)));
    };
    return pack_halves(half(0), half(16));
}
#endif

template <class T> TOPK_DEVICE T* shared_at(u32 offset) {
    return reinterpret_cast<T*>(shared_memory() + offset);
}

TOPK_DEVICE Vec128& vec128_at(u32* words) { return *reinterpret_cast<Vec128*>(words); }

} // namespace
} // namespace ggml_topk
