#include "glue/private/inputs.h"
#include "llama-kv-cells.h"

#include <algorithm>

using namespace topk;

namespace {

// llama_kv_cells keeps a bit for each cell of each sequence, and has no accessor for them. An explicit instantiation
// may name a private member.
using sequence_bits = std::vector<uint64_t>[LLAMA_MAX_SEQ];
const sequence_bits & bits_by_sequence(const llama_kv_cells & cells);

template <sequence_bits llama_kv_cells::* member>
struct expose {
    friend const sequence_bits & bits_by_sequence(const llama_kv_cells & cells) { return cells.*member; }
};
template struct expose<&llama_kv_cells::seq_bits>;

bool fill_sequence(Bits bits, const llama_ubatch & ubatch, llama_seq_id sequence, const llama_kv_cells & cells) {
    // The cells of an image share a position.
    const auto is_after = [&](uint32_t cell, llama_pos position, llama_pos x, llama_pos y) {
        const llama_pos own = cells.pos_get(cell);
        return own > position || (own == position && ubatch.is_pos_2d() && cells.ext_get(cell).is_2d_gt(x, y));
    };
    std::vector<CausalToken> tokens;
    llama_pos                earliest = INT32_MAX;
    for (size_t i = 0; i < ubatch.n_tokens; i++) {
        if (ubatch.seq_id[i][0] == sequence) {
            tokens.push_back({ i, 0 });
            earliest = std::min(earliest, ubatch.pos[i]);
        }
    }

    std::vector<uint32_t> recent;
    const auto &          by_position = cells.seq_pos_get(sequence);
    std::for_each(by_position.lower_bound({ earliest, 0 }), by_position.end(), [&](const auto & pair) { recent.push_back(pair.second); });
    if (ubatch.is_pos_2d()) {
        std::sort(recent.begin(), recent.end(), [&](uint32_t a, uint32_t b) {
            return is_after(b, cells.pos_get(a), cells.ext_get(a).x, cells.ext_get(a).y);
        });
    }
    for (CausalToken & token : tokens) {
        const auto axis = [&](size_t n) { return ubatch.pos[token.row + (ubatch.is_pos_2d() ? n*ubatch.n_tokens : 0)]; };
        token.seen = std::partition_point(recent.begin(), recent.end(), [&](uint32_t cell) {
            return !is_after(cell, axis(0), axis(2), axis(1));
        }) - recent.begin();
    }
    return ggml_topk_glue_fill_causal(bits, span_of(bits_by_sequence(cells)[sequence]), span_of(recent), span_of(tokens));
}

} // namespace

bool llama_topk_fill_causal_mask(
        const llm_attn_mask & mask, const llama_ubatch & ubatch, bool causal, llama_swa_type window,
        const std::vector<llama_kv_cells> & streams, const std::vector<uint32_t> & seq_to_stream) {
    return causal && window == LLAMA_SWA_TYPE_NONE && !mask.rows && !mask.block_uniform &&
           graph_inputs::stand_in(llama_topk_feature::quick_masks, mask.raw, {}, [&](Bits bits, auto &) {
               return std::all_of(ubatch.seq_id_unq, ubatch.seq_id_unq + ubatch.n_seqs_unq, [&](llama_seq_id sequence) {
                   return fill_sequence(bits, ubatch, sequence, streams[seq_to_stream[sequence]]);
               });
           });
}

bool llama_topk_fill_prefix_mask(const ggml_tensor * mask, const std::vector<int32_t> & visible) {
    return graph_inputs::stand_in(llama_topk_feature::quick_masks, mask, {}, [&](Bits bits, auto &) {
        return ggml_topk_glue_fill_prefixes(bits, span_of(visible), mask->ne[0]);
    });
}
