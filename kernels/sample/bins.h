// The bins that divide a span of tokens, and their sums.
#pragma once

#include "request.h"
#include "span.h"

namespace ggml_topk {
namespace {

// Deals a span's positions into bins, first to last.
class Binning {
public:
    // The bins divide the positions down to `dense_low`, and the last takes the rest. Keys crowd into a few
    // binades, so `by_value` asks for bins of equal width in logits. Otherwise each has a power of two of
    // positions.
    TOPK_DEVICE Binning(const Span& span, u64 dense_low, u32 bins, bool by_value) : span(span), bins(bins) {
        const u64 reach = (span.high - dense_low) >> (bit_width(bins) - 1);
        shift = reach >> 32 ? 32 + bit_width(u32(reach >> 32)) : bit_width(u32(reach));
        if (!by_value || span.by_id || key_in(dense_low) == key_in(span.high)) return;

        // The width is a power of two, so that the edges are exact.
        const float top = logit_in(span.high), spread = fminf(top - logit_in(dense_low), WIDEST_SPREAD);
        const float density = float_from(bits_of(float(bins) / spread) & bits_of(INFINITY));
        if (density >= 1 && fabsf(top * density) < 0x1p23f)
            bins_per_logit = density, top_bin = floorf(top * density);
    }

    // For bins by id: the ids of each.
    TOPK_DEVICE u32 ids() const { return 1u << (shift - 32); }

    TOPK_DEVICE u32 operator()(u64 position) const {
        return bins_per_logit > 0 ? of_logit(logit_in(position))
                                  : u32(least((span.high - position) >> shift, u64(bins - 1)));
    }

    // The same for a span of ranks, without making any unless it must. The ids are `step` apart.
    template <u32 N>
    TOPK_DEVICE void deal(const float (&logits)[N], u32 id, u32 step, u32 (&found)[N]) const {
        TOPK_UNROLL
        for (u32 i = 0; i < N; ++i) found[i] = of_logit(logits[i]);
        if (!TOPK_RARELY(bins_per_logit == 0)) return;
        TOPK_UNROLL
        for (u32 i = 0; i < N; ++i) found[i] = (*this)(rank_of(key_of(logits[i]), id + i * step));
    }

    TOPK_DEVICE Span span_of(u32 bin) const {
        return {lowest_of(bin), bin == 0 ? span.high : lowest_of(bin - 1) - 1, span.lowest, span.by_id};
    }

private:
    // Tokens this far below the best have almost no mass at temperature 1.
    static constexpr float WIDEST_SPREAD = 32;

    Span span;
    u32 bins, shift;
    float bins_per_logit = 0, top_bin = 0;

    TOPK_DEVICE u32 of_logit(float logit) const {
        return u32(fminf(top_bin - floorf(logit * bins_per_logit), float(bins - 1)));
    }

    TOPK_DEVICE u64 lowest_of(u32 bin) const {
        if (bin + 1 == bins) return span.low;
        if (bins_per_logit == 0) return span.high - least((u64(bin + 1) << shift) - 1, span.high - span.low);
        return most(span.low, Rank(key_of((top_bin - float(bin)) / bins_per_logit)) << 32);
    }
};

// Sums of 64 bits in shared memory, which adds only words atomically: all low words, and then all high words.
struct WideSums {
    u32* words;
    u32 count;

    TOPK_DEVICE void clear(u32 place) const { words[place] = words[count + place] = 0; }
    TOPK_DEVICE u64 operator[](u32 place) const { return u64(words[count + place]) << 32 | words[place]; }

    // The additions overlap, as there is no branch between them.
    template <u32 N> TOPK_DEVICE void add(const u32 (&places)[N], const u64 (&amounts)[N]) const {
        u32 lows[N];
        TOPK_UNROLL
        for (u32 i = 0; i < N; ++i) lows[i] = shared_sum(words + places[i], u32(amounts[i]));
        TOPK_UNROLL
        for (u32 i = 0; i < N; ++i) shared_sum(words + count + places[i], u32((amounts[i] + lows[i]) >> 32));
    }
};

// The weights of a row's tokens, summed by bin over all its blocks. There is a bin for each thread of the
// block that draws.
struct Histogram {
    u64* sums; // null if there is none
    Span span;
    u64 dense_low;
    u32 bins;

    TOPK_DEVICE u64& at(Weight weight, u32 bin) const { return sums[weight * bins + bin]; }
    TOPK_DEVICE Binning binning() const { return Binning(span, dense_low, bins, true); }
};

} // namespace
} // namespace ggml_topk
