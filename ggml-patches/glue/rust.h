// The glue's functions in Rust. Generated from mod.rs by scripts/header: do not edit.

#pragma once

#include <cstddef>
#include <cstdint>
#include "ggml-topk.h"

namespace topk {

constexpr static const int64_t MIN_SLICE_QUERIES = 32;

constexpr static const int64_t CELL_PADDING = 256;

enum class Card {
    timed,
    counted,
    fma,
};

enum class Outcome {
    fused,
    gathered,
    sliced,
    turned_off,
    unknown_pattern,
    transposed_values,
    scores_read,
    few_heads,
    no_library,
    dense_is_better,
    graph_full,
};

template<typename T>
struct Span {
    T *data;
    size_t size;
};

struct Bits {
    Span<uint32_t> words;
    size_t row_words;
};

struct CausalToken {
    size_t row;
    size_t seen;
};

struct Member {
    int32_t position;
    uint32_t cell;
};

struct PooledSequence {
    Span<Member> members;
    Span<uint32_t> pools;
    Span<uint32_t> marks;
    size_t first_row;
    size_t pool_size;
    bool in_batch;
    int32_t edited;
};

struct PooledToken {
    size_t sequence;
    Member member;
};

struct PooledBatch {
    Span<PooledSequence> sequences;
    Span<PooledToken> tokens;
    bool by_order;
    uint32_t generation;
    size_t new_pools;
    int32_t no_cell;
};

struct Listed {
    bool in_batch;
    size_t start;
    size_t pools;
};

struct PoolInputs {
    Span<int32_t> rows;
    Span<int32_t> cells;
    Bits visible;
    Span<int32_t> tails;
    Span<int32_t> new_members;
    Span<int64_t> new_rows;
};

struct Route {
    Outcome outcome;
    int64_t step;
    int64_t scratch;
};

struct Attention {
    Card card;
    bool fuses;
    bool gathers;
    bool forced;
    bool on_cpu;
    bool over_link;
    bool flash;
    bool picked;
    bool by_head;
    int64_t heads_per_key;
    int64_t queries;
    int64_t streams;
    int64_t cells;
    int64_t slots;
    int64_t more_slots;
    int64_t slot_bytes;
    int64_t most_tokens;
    int64_t stream_tokens;
};

extern "C" {

bool ggml_topk_glue_fill_prefixes(Bits bits, Span<int32_t> visible, size_t cells);

bool ggml_topk_glue_fill_causal(Bits bits, Span<uint64_t> cells, Span<uint32_t> recent, Span<CausalToken> tokens);

bool ggml_topk_glue_pack(Bits bits, Span<uint16_t> halves, Span<uint32_t> floats);

bool ggml_topk_glue_find_terms(Span<uint32_t> dense, Span<int32_t> places, Span<uint32_t> terms);

bool ggml_topk_glue_fill_pools(PooledBatch batch, Span<Listed> listed, Span<uint8_t> taken, PoolInputs to);

int64_t ggml_topk_glue_slice_rows(int64_t rows, int64_t least, int64_t row_bytes, int64_t budget);

Card ggml_topk_glue_card(uint32_t mma);

Route ggml_topk_glue_route_attention(Attention attention);

int64_t ggml_topk_glue_pools_at_once(int64_t cells, int64_t pool_size, int64_t budget);

int64_t ggml_topk_glue_most_slices(int64_t tokens);

bool ggml_topk_glue_is_settled(const ggml_topk_sample_params *cuts, Span<float> legal, size_t unseen, float bound);

}  // extern "C"

}  // namespace topk
