#include "glue/private/inputs.h"

#include <algorithm>
#include <cmath>
#include <utility>

namespace topk {
namespace {

// The inputs that this thread is setting.
thread_local graph_inputs * current = nullptr;

Bits bits_of(const packed_mask & pair) { return { span_of<uint32_t>(pair.bits), (size_t) pair.bits->ne[0] }; }

std::string bytes_of(const ggml_tensor * tensor) { return { (const char *) tensor->data, ggml_nbytes(tensor) }; }

void pack(const packed_mask & pair) {
    const bool halves = pair.mask->type == GGML_TYPE_F16;
    if (!ggml_topk_glue_pack(bits_of(pair), halves ? span_of<uint16_t>(pair.mask) : Span<uint16_t>(), halves ? Span<uint32_t>() : span_of<uint32_t>(pair.mask))) {
        cannot_follow("biases in the cells", pair.mask);
    }
}

} // namespace

void cannot_follow(const char * what, const ggml_tensor * input) {
    GGML_ABORT("this llama.cpp puts %s of '%s', which ggml-topk cannot follow: update it, or set GGML_TOPK_DISABLE=1", what, input->name);
}

void graph_inputs::give_memory(ggml_tensor * input) {
    if (!input->buffer) {
        const auto & buffer = buffers.emplace_back(ggml_backend_buft_alloc_buffer(ggml_backend_cpu_buffer_type(), ggml_nbytes(input)));
        if (!buffer) {
            throw std::bad_alloc();
        }
        ggml_backend_tensor_alloc(buffer.get(), input, ggml_backend_buffer_get_base(buffer.get()));
    }
}

void graph_inputs::set_input(const llama_ubatch * batch) {
    for (const packed_mask & pair : done.masks) {
        give_memory(pair.mask);
    }
    for (const sparse_input & input : done.sparse_inputs) {
        give_memory(input.dense);
    }
    ubatch = batch;
    filled_bits.clear();
    claims.clear();
    last_memories = std::exchange(memories, {});
    {
        const std::unique_ptr<graph_inputs, void (*)(graph_inputs *)> scope(current = this, [](graph_inputs *) { current = nullptr; });
        for (const auto & input : upstream) {
            input->set_input(batch);
        }
    }
    for (const packed_mask & pair : done.masks) {
        if (!std::count(filled_bits.begin(), filled_bits.end(), pair.bits)) {
            pack(pair);
        }
    }
    for (const auto & [dense, places, terms] : done.sparse_inputs) {
        if (!ggml_topk_glue_find_terms(span_of<uint32_t>(dense), span_of<int32_t>(places), span_of<uint32_t>(terms))) {
            cannot_follow("several terms in a row", dense);
        }
    }
    for (const claim & each : claims) {
        llama_topk_note_comparison(each.feature, each.bytes == bytes_of(each.tensor));
    }
}

// Every input must be asked, since each also takes the batch's memory from `params`.
bool graph_inputs::can_reuse(const llm_graph_params & params) {
    return std::count_if(upstream.begin(), upstream.end(), [&](const auto & input) { return !input->can_reuse(params); }) == 0;
}

bool graph_inputs::stand_in(llama_topk_feature feature, const ggml_tensor * mask, const tensors & others, const filler & fill) {
    // llama.cpp fills a mask this small in some tens of microseconds, so it can be compared every time.
    constexpr int64_t SMALL_MASK = 1 << 14;

    if (!current) {
        return false;
    }
    const auto & masks = current->done.masks;
    const auto   pair  = std::find_if(masks.begin(), masks.end(), [&](const packed_mask & each) { return each.mask == mask; });
    if (pair == masks.end()) {
        return false;
    }
    const llama_ubatch & batch = *current->ubatch;

    uint64_t kind = pair - masks.begin();
    for (const int trait : { std::ilogb(batch.n_tokens), std::ilogb(mask->ne[0]), int(batch.n_seqs_unq > 1), int(batch.embd != nullptr) }) {
        kind = kind*64 + trait;
    }
    const llama_topk_turn turn = llama_topk_next_turn(feature, kind, ggml_nelements(mask) <= SMALL_MASK ? UINT64_MAX : 2);
    memory                kept = std::move(current->last_memories[mask]);
    if (turn == llama_topk_turn::upstream || !fill(bits_of(*pair), kept)) {
        return false;
    }
    current->memories[mask] = std::move(kept);
    if (turn == llama_topk_turn::ours) {
        current->filled_bits.push_back(pair->bits);
        return !pair->in_graph;
    }
    current->claims.push_back({ feature, pair->bits, bytes_of(pair->bits) });
    for (const ggml_tensor * other : others) {
        if (other) {
            current->claims.push_back({ feature, other, bytes_of(other) });
        }
    }
    return false;
}

} // namespace topk
